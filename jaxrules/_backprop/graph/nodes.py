"""Joins the equations of each call into one node."""

import math
import re
import string
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from jaxrules._backprop.graph.equations import Equation, Indexing, Program, Value, rule_of
from jaxrules._core.dtypes import is_float
from jaxrules._core.jaxprs import called_jaxpr, is_in_backward_pass, name_of
from jaxrules._core.op import Op

# A value, and which of its appearances in one equation is meant: `mul(x, x)` has two.
Use = tuple[Value, int]

_PRIMITIVE_NAMES = {"dot_general": "matmul", "integer_pow": "pow"}


@dataclass(eq=False)
class Node:
    """One call of an op or of a JAX function."""

    equations: list[Equation]
    outputs: list[Value] = field(default_factory=list)

    @property
    def main(self) -> Equation:
        """The rule's own equation, or else the last: the others prepare its operands."""
        return next((e for e in self.equations if rule_of(e.source)), self.equations[-1])

    @property
    def rule(self) -> Op | None:
        """The rule that is called. If `f` takes a gradient, a backward's node has None."""
        source = self.main.source
        return None if is_in_backward_pass(source) else rule_of(source)

    @property
    def indexing(self) -> Indexing | None:
        """What it indexes, if that is all it does. Under `jvp` it also indexes a tangent."""
        indexing = self.main.indexing
        if indexing is None:
            return None
        made = {y for each in self.equations for y in each.outputs}
        read = {x for each in self.equations for x in each.inputs if not x.is_literal} - made
        return None if any(is_float(x.type) for x in read - {indexing.array}) else indexing

    @property
    def name(self) -> str:
        source = self.main.source
        if rule := rule_of(source):
            return rule.name if self.rule else f"{rule.name}_backward"
        if name := self.main.site.function:
            return name
        name = name_of(source)
        if name == "jit":
            return source.params["name"].lstrip("_")
        if name.startswith("custom_") and (jaxpr := called_jaxpr(source)):
            function = jaxpr.debug_info.func_name
            return f"{name}_call" if function == "<lambda>" else function
        return _PRIMITIVE_NAMES.get(name, name)

    def operands(self) -> dict[str, Use]:
        """What the node reads from outside, by parameter name. Inner literals are left out."""
        if indexing := self.indexing:
            arrays = [x for x in indexing.items if isinstance(x, Value)]
            keys = ["index"] if len(arrays) == 1 else [f"index {i}" for i in range(len(arrays))]
            indices = {key: (x, 0) for key, x in zip(keys, arrays, strict=True)}
            return {"x": (indexing.array, 0), **indices}
        main = self.main
        made = {value for each in self.equations for value in each.outputs}
        outside = dict.fromkeys(
            use
            for each in self.equations
            for use in uses_of(each)
            if use[0] not in made and (not use[0].is_literal or _is_written_by_user(self, each))
        )
        # Each operand of the main equation gives its place to the first free input behind it.
        places = {use: i for i, use in enumerate(uses_of(main)) if use in outside}
        for i, value in enumerate(main.inputs):
            behind = self._behind(value) if value in made else set()
            if free := [use for use in outside if use[0] in behind and use not in places]:
                places[free[0]] = i
        uses = sorted(outside, key=lambda u: places.get(u, math.inf))
        if names := parameter_names(main):
            return {
                names[places[u]] if u in places else f"input {i}": u for i, u in enumerate(uses)
            }
        letters = string.ascii_lowercase if len(uses) <= 26 else [f"a{i}" for i in range(len(uses))]
        return dict(zip("x" if len(uses) == 1 else letters, uses, strict=False))

    def places(self) -> list[int]:
        """Which of the call's results each output is, whatever the order of their use."""
        results = self.main.outputs
        places = [
            next((i for i, x in enumerate(results) if x in self._behind(y)), -1)
            for y in self.outputs
        ]
        is_clear = len(set(places) - {-1}) == len(places)
        return places if is_clear else list(range(len(places)))

    def _behind(self, value: Value) -> set[Value]:
        found = {value}
        for each in reversed(self.equations):
            if found.intersection(each.outputs):
                found.update(each.inputs)
        return found


def uses_of(equation: Equation) -> list[Use]:
    seen = Counter[Value]()
    uses = []
    for value in equation.inputs:
        uses.append((value, seen[value]))
        seen[value] += 1
    return uses


def nodes_of(program: Program) -> list[Node]:
    nodes: list[Node] = []
    for equation in program.equations:
        if nodes and _continues(nodes[-1].equations, equation):
            nodes[-1].equations.append(equation)
        else:
            nodes.append(Node([equation]))
    return with_outputs(nodes, program)


def with_outputs(nodes: list[Node], program: Program) -> list[Node]:
    """Give each node the results that something reads, and an op all that it returns."""
    read_later = set(program.outputs)
    for node in reversed(nodes):
        made = [value for each in node.equations for value in each.outputs]
        returned = node.equations[-1].outputs if node.rule else []
        node.outputs = [value for value in made if value in read_later or value in returned]
        node.outputs.sort(key=dict(zip(node.outputs, node.places(), strict=True)).__getitem__)
        read_later.update(value for each in node.equations for value in each.inputs)
    return nodes


def _continues(group: list[Equation], equation: Equation) -> bool:
    first = group[0]
    if first.indexing or equation.indexing:
        return first.indexing is equation.indexing
    if equation.layer is not first.layer:
        return False
    if equation.call is not first.call or equation.site.outside != first.site.outside:
        return False
    if not first.site.outside or (rule_of(equation.source) and Node(group).rule):
        return False
    if equation.site.callee != first.site.callee:
        return False  # `for op in ops: x = op(x)`
    if first.site.is_in_op and not Node(group).rule:
        return True  # the op is still preparing its operands
    # In the user's loop the same place calls again. The equations of an inlined `jit` also have
    # equal tracebacks, but share the very object.
    repeated = [each for each in group if each.site == equation.site]
    if not repeated or _traceback(repeated[-1]) is _traceback(equation):
        return True
    is_chained = any(value in each.outputs for each in group for value in equation.inputs)
    return not is_chained and (repeated[0] is not first or equation.site.function == "stack")


def _traceback(equation: Equation) -> Any:
    return equation.source.source_info.traceback


def _is_written_by_user(node: Node, equation: Equation) -> bool:
    """Whether an equation's literals are the call's own arguments, as the 2 of `2 * x`."""
    if equation is not node.main:
        return False
    is_whole_call = len(node.equations) == 1 or equation.site.function is None
    return is_whole_call or node.rule is not None


def parameter_names(equation: Equation) -> list[str] | None:
    """The names of the operands of a rule's call, which are its inputs that were not None."""
    rule = rule_of(equation.source)
    if rule is None or "jvp(" in str(equation.source.source_info.name_stack):
        return None
    inputs = rule.declaration.inputs
    # JAX names the operands after the parameters of the function that `Op` jits.
    pattern = re.compile(r"^args\[(\d+)\]|^traced_options\['(\w+)'\]")
    names = [
        pattern.sub(lambda m: m[2] or inputs[int(m[1]) - 1], name)
        for name in called_jaxpr(equation.source).debug_info.arg_names or ()
        if pattern.match(name)
    ] or list(inputs)
    captured = len(equation.inputs) - len(names)
    return [f"captured {i}" for i in range(captured)] + names if captured >= 0 else None
