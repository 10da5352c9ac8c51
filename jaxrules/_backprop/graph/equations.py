"""A jaxpr as one flat list of equations, with the user's `jit` calls opened up."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax

from jaxrules._backprop.graph.notes import Captured, End, Layer, Name, Note, Subscript, note_of
from jaxrules._backprop.graph.sites import Site, is_defined_in_jax
from jaxrules._core.jaxprs import bind, called_jaxpr, evaluate, is_literal, name_of
from jaxrules._core.op import SCOPE_PREFIX, Op, ops_by_scope

_SCOPE = re.compile(rf"({re.escape(SCOPE_PREFIX)}[\w.]+)\)*$")


@dataclass(eq=False)
class Value:
    """An array in the computation. It has `data` if it is a constant."""

    type: Any
    data: Any = None
    is_literal: bool = False
    name: Name | None = None


@dataclass(eq=False)
class Indexing:
    """`array[items]`, where an item that is not an array is its text."""

    array: Value
    items: list[Value | str]
    is_mapped: bool

    def written(self, name: Callable[[Value], str]) -> str:
        """What stands between the brackets."""
        return ", ".join(x if isinstance(x, str) else name(x) for x in self.items)


@dataclass(eq=False)
class Equation:
    source: Any  # the jaxpr's own equation
    inputs: list[Value]
    outputs: list[Value]
    call: object  # the same for the equations of one call of an opened function
    layer: Layer | None
    indexing: Indexing | None  # that it is a part of
    site: Site = field(init=False)

    def __post_init__(self) -> None:
        self.site = Site.of(self.source.source_info.traceback)

    def run(self, operands: Sequence[Any]) -> list[Any]:
        return bind(self.source, operands)


@dataclass
class Program:
    inputs: list[Value]
    equations: list[Equation]
    outputs: list[Value]
    captured: list[Captured] = field(default_factory=list)


def flatten(closed_jaxpr: Any, *, open_checkpoints: bool = True) -> Program:
    program = Program([Value(var.aval) for var in closed_jaxpr.invars], [], [])
    spans: list[Layer | Indexing] = []

    def visit(jaxpr: Any, operands: Sequence[Value]) -> list[Value]:
        return evaluate(jaxpr, *operands, step=partial(step, object()), constant=_constant)

    def step(call: object, source: Any, inputs: Sequence[Value]) -> list[Value]:
        if note := note_of(source):
            _take_note(note, inputs, program, spans)
            return []
        if _is_users_jit(source) or (open_checkpoints and name_of(source) == "checkpoint"):
            return visit(called_jaxpr(source), inputs)
        outputs = [Value(var.aval) for var in source.outvars]
        layer = next((x for x in reversed(spans) if isinstance(x, Layer)), None)
        indexing = next((x for x in spans if isinstance(x, Indexing)), None)
        program.equations.append(Equation(source, list(inputs), outputs, call, layer, indexing))
        return outputs

    program.outputs = visit(closed_jaxpr, program.inputs)
    return program


def _take_note(
    note: Note, inputs: Sequence[Value], program: Program, spans: list[Layer | Indexing]
) -> None:
    match note:
        case Name():
            (x,) = inputs
            # A loop over the parameters for a penalty, after their use, does not rename them.
            is_late = x in program.inputs and any(x in e.inputs for e in program.equations)
            # A caller's name for what a helper returns comes after the helper's, and replaces it.
            if (note.is_assigned or x.name is None) and not is_late:
                x.name = note
        case Captured():
            program.captured.append(note)
        case Subscript():
            array, *traced = inputs
            spans.append(Indexing(array, [_item(x, traced) for x in note.items], note.is_mapped))
        case Layer():
            spans.append(note)
        case End():
            spans.pop()


def _item(item: Any, traced: list[Value]) -> Value | str:
    if item is None:
        return traced.pop(0)
    return item if isinstance(item, str) else Value(jax.typeof(item), item)


def _constant(atom: Any, data: Any) -> Value:
    return Value(atom.aval, data, is_literal(atom))


def rule_of(source: Any) -> Op | None:
    """The rule that an equation is a call of, transformed or not."""
    scope = _SCOPE.search(str(source.source_info.name_stack))
    rule = ops_by_scope.get(scope[1]) if scope and source.primitive.name == "jit" else None
    return rule if rule is not None and source.params["name"] == rule.name else None


def _is_users_jit(source: Any) -> bool:
    if source.primitive.name != "jit" or rule_of(source) is not None:
        return False
    jaxpr = called_jaxpr(source)
    if not is_defined_in_jax(jaxpr.debug_info.func_src_info):
        return True
    # A transformation's wrapper is defined in JAX too, but may hold the user's code.
    return any(rule_of(each) or _is_users_jit(each) for each in jaxpr.eqns)
