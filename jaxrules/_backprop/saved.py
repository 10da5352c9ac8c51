"""`saved_for_backward`: what the backward pass keeps, from shapes alone."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxrules._backprop.graph.arguments import Arguments
from jaxrules._backprop.graph.equations import Equation, Program, Value, flatten, rule_of
from jaxrules._backprop.graph.nodes import Node, nodes_of
from jaxrules._core.dtypes import is_float
from jaxrules._core.rule_validation import OUTPUT
from jaxrules._tilings.tokens import Tokens


@dataclass(frozen=True)
class Residual:
    """One array that is kept. If several ops read it, `op` is the first of them."""

    op: str
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    nbytes: int
    is_argument: bool
    location: str


@dataclass(frozen=True, repr=False)
class SavedForBackward:
    """The arrays that a backward pass keeps, each once. Print it for a table."""

    residuals: tuple[Residual, ...]

    @property
    def nbytes(self) -> int:
        """The total, including the arguments that are kept."""
        return sum(each.nbytes for each in self.residuals)

    def __repr__(self) -> str:
        if not self.residuals:
            return "The backward pass keeps no array."
        rows = [("op", "keeps", "type", "bytes", "called at")]
        for each, count in Counter(self.residuals).items():  # a loop's layers take one row
            type_ = f"{count} × " * (count > 1) + f"{each.dtype}{list(each.shape)}"
            rows.append((each.op, each.name, type_, f"{count * each.nbytes:,}", each.location))
        rows.append(("total", "", "", f"{self.nbytes:,}", ""))
        by_op = Counter[str]()
        for each in self.residuals:
            by_op[each.op] += 0 if each.is_argument else each.nbytes
        largest = ", ".join(f"{op} {_size(n)}" for op, n in by_op.most_common(5) if n)
        summary = f"{_size(by_op.total())} beyond the arguments" + (largest and f": {largest}")
        return "\n".join([*_table(rows), "", summary])


def saved_for_backward(f: Callable[..., Any], *args: Any) -> SavedForBackward:
    """List the arrays that `f`'s backward pass keeps from its forward pass. Nothing is computed.

    These are JAX's residuals for the gradients of all floating arguments. Within one `jit` the
    compiler may still recompute some of them, and the temporary memory of either pass is not
    included. An array that several ops keep counts once, and a sharded one has its global shape.

    Args:
        f: Any JAX function. Its result need not be a scalar.
        *args: Its arguments, as pytrees of arrays or of `jax.ShapeDtypeStruct`s.

    Returns:
        A table with the total as `.nbytes`, and `.residuals`, each with its `.op`, `.name`,
        `.shape`, `.dtype`, `.nbytes`, `.is_argument` and `.location`.

    Examples:
        >>> x = jax.ShapeDtypeStruct((1024, 512), jnp.bfloat16)
        >>> saved = jaxrules.saved_for_backward(lambda x: jaxrules.rms_norm(x), x)
        >>> [(each.name, each.nbytes) for each in saved.residuals]
        [('argument x', 1048576), ('rstd', 4096)]
    """
    arguments = Arguments("saved_for_backward", f, args)
    program = _trace_both_passes(arguments)
    if not program.outputs:
        return SavedForBackward(())
    cut = next(i for i, e in enumerate(program.equations) if program.outputs[0] in e.outputs)
    barrier = program.equations[cut]

    # Differentiated code is named after the derivative (`cos` for `sin`), so names come from `f`.
    calls = nodes_of(
        flatten(jax.make_jaxpr(_results_of(arguments))(*arguments.arrays), open_checkpoints=False)
    )
    by_site = defaultdict[Any, list[Node]](list)
    for call in calls:
        by_site[call.main.site.outside].append(call)
    made_by = {x: _call_of(e, by_site) for e in program.equations[:cut] for x in e.outputs}
    names = {value: f"from {node.name}" for value, node in made_by.items() if node}
    names |= {x: name for e in program.equations[:cut] for x, name in _names_of_results(e)}
    names |= {x: f"argument {n}" for x, n in zip(program.inputs, arguments.names, strict=True)}
    # The backward pass runs in reverse, so its last reader is the first op to keep an array.
    before = dict(zip(barrier.outputs, barrier.inputs, strict=True))
    readers = {before[x]: e for e in program.equations[cut + 1 :] for x in e.inputs if x in before}

    def residual(value: Value) -> Residual:
        keeper = _call_of(readers[value], by_site) if value in readers else made_by.get(value)
        shape, dtype = value.type.shape, value.type.dtype
        return Residual(
            op=keeper.name if keeper else "custom_vjp",
            name=names.get(value, "constant"),
            shape=shape,
            dtype=dtype,
            nbytes=math.prod(shape) * dtype.itemsize,
            is_argument=value in program.inputs,
            location=keeper.main.site.location if keeper else "",
        )

    kept = [value for value in dict.fromkeys(barrier.inputs) if not value.is_literal]
    turn = {each: -i for i, each in enumerate(program.equations)}
    kept.sort(key=lambda x: turn[readers[x]] if x in readers else 0)
    return SavedForBackward(tuple(map(residual, kept)))


def _results_of(arguments: Arguments) -> Callable[..., list[Any]]:
    return lambda *arrays: [y for y in jax.tree.leaves(arguments.call(*arrays)) if is_float(y)]


def _trace_both_passes(arguments: Arguments) -> Program:
    """A program whose outputs are the residuals, taken at a barrier between the two passes."""

    def both_passes(*arrays: Any) -> list[Any]:
        results, backward = jax.vjp(
            lambda *floats: _results_of(arguments)(*arguments.with_floats(arrays, floats)),
            *(arrays[i] for i in arguments.floats),
        )
        residuals, structure = jax.tree.flatten(backward)
        residuals = lax.optimization_barrier(residuals)
        jax.tree.unflatten(structure, residuals)(results)
        return residuals

    return flatten(jax.make_jaxpr(both_passes)(*arguments.arrays), open_checkpoints=False)


def _call_of(equation: Equation, by_site: dict[Any, list[Node]]) -> Node | None:
    """The call that an equation of either pass belongs to: it carries that call's traceback."""
    frames = equation.site.outside  # a custom derivative adds frames of its own
    calls = next((by_site[frames[i:]] for i in range(len(frames)) if frames[i:] in by_site), [])
    # One place can make several calls, as `for op in ops: x = op(x)` does.
    rule = rule_of(equation.source)
    return next((node for node in calls if node.rule is rule), calls[0] if calls else None)


def _names_of_results(equation: Equation) -> Iterable[tuple[Value, str]]:
    """A rule's call returns its outputs, and then its statistics in alphabetical order."""
    rule, results = rule_of(equation.source), equation.outputs
    if rule is None or isinstance(rule.tiling, Tokens):
        return []
    types = getattr(rule.declaration.backward, "__annotations__", {})
    statistics = [  # A named tuple gives an array for each of its fields.
        field
        for name in sorted(rule.declaration.statistics)
        for field in getattr(types.get(name), "_fields", [name])
    ]
    outputs = len(results) - len(statistics)
    if outputs < 1 or (outputs > 1 and OUTPUT in rule.declaration.saved):
        return []
    return zip(results, [f"output of {rule.name}"] * outputs + statistics, strict=True)


def _table(rows: list[tuple[str, str, str, str, str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<<><", widths, strict=True)
        ).rstrip()
        for row in rows
    ]


def _size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{nbytes} B"
