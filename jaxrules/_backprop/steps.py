"""The steps of a walk, made from a recording."""

import textwrap
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jax import Array

from jaxrules._backprop.chain.calls import StepCall
from jaxrules._backprop.chain.lines import Line
from jaxrules._backprop.chain.working import Working, forward_lines, gradient_line, working_of
from jaxrules._backprop.graph.equations import Value
from jaxrules._backprop.graph.nodes import Node
from jaxrules._backprop.graph.notes import Layer
from jaxrules._backprop.loops import Inside, look_inside
from jaxrules._backprop.nonfinite import Birth
from jaxrules._backprop.recording import Recording
from jaxrules._backprop.variables import Variable, variables_of


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """One op's part of the backward pass.

    Attributes:
        op: The name of the op, or of the JAX function.
        location: `file:line` of the call, if it is known. A notebook's cell is `In[3]`.
        operands: The arrays that it read, by parameter name.
        shares: What it adds to each operand's gradient. Constants have no entry.
        iterations: For an `origin`, the iteration of each loop around it, the outermost first.
    """

    op: str
    location: str
    operands: dict[str, Any]
    shares: dict[str, Array]
    iterations: tuple[int, ...]
    _call: StepCall
    _taken: frozenset[str]
    _birth: Birth | None
    _fault: str
    _inner: "Step | None" = None

    @property
    def value(self) -> Any:
        """The op's result, or a tuple of them."""
        return _one_or_all([y.value for y in self._call.outputs])

    @property
    def cotangent(self) -> Any:
        """The gradient that comes in for `value`. It is None for a result that gets none."""
        return _one_or_all([y.gradient for y in self._call.outputs])

    @property
    def layer(self) -> str:
        """The path of the Flax module that made the call, or else the empty string."""
        return self._layer.path if self._layer else ""

    @property
    def _layer(self) -> Layer | None:
        return self._call.node.main.layer

    @property
    def origin(self) -> "Step":
        """If a NaN or inf is born inside this loop or `cond`, the step there. Else this one."""
        return self._inner or self

    @property
    def _is_born_backward(self) -> bool:
        return self._birth is not None and self._birth.output is None

    @cached_property
    def _forward(self) -> list[Line]:
        return forward_lines(self._call)

    @cached_property
    def _working(self) -> Working:
        return working_of(self._call, self._taken)

    @property
    def _reads(self) -> list[Line]:
        operands = dict.fromkeys(self._call.inputs.values())
        return [Line(x.name, (), x.value) for x in operands if not x.is_number]

    @property
    def _receives(self) -> list[Line]:
        return [gradient_line(y) for y in self._call.outputs if y.gradient is not None]

    def __repr__(self) -> str:
        about = ", ".join(filter(None, ["plain JAX" * (not self._call.node.rule), self.location]))
        title, *results = self._forward
        rows: dict[str, list[Any]] = {
            "reads": self._reads,
            "gives": results,
            "receives": self._receives,
            "passes": [*self._working.lines, *self._working.remarks],
            "!": [self._fault] * bool(self._fault),
        }
        lines = [f"{title}" + (about and f"   [{about}]")]
        for label, texts in rows.items():
            lines += [f"  {'' if i else label:<9}{text}" for i, text in enumerate(texts)]
        if self._inner:
            lines.append(textwrap.indent(repr(self._inner), " " * 11))
        return "\n".join(lines)


def steps_of(
    walked: list[Node], recording: Recording, variables: dict[Value, Variable], birth: Birth | None
) -> list[Step]:
    """The steps in the order of the backward pass."""
    taken = frozenset(d + x.name for x in variables.values() for d in ("", "d"))
    steps = []
    for node in reversed(walked):
        step = _step(StepCall.of(node, recording, variables), taken, birth)
        if step._birth and (inside := look_inside(step._birth, recording)):
            inner = _inner_step(inside)
            at = inner.location and f" at {inner.location}"
            fault = f"{inside.place}, {inner.op}{at}: {inner._fault}{step._birth.aside}"
            step = replace(step, _fault=fault, _inner=inner)
        steps.append(step)
    return steps


def _inner_step(inside: Inside) -> Step:
    """The step inside a loop is shown alone, so its variables are named after its parameters."""
    node, recording = inside.birth.node, inside.recording
    operands = reversed(recording.operands[node].items())
    names = {value: name for name, (value, _) in operands if not value.is_literal}
    result = "output" if "y" in names.values() else "y"
    for y, place in zip(node.outputs, node.places(), strict=True):
        names[y] = f"{result}[{place}]" if len(node.outputs) > 1 else result
    call = StepCall.of(node, recording, variables_of([node], recording, names))
    taken = frozenset(d + name for name in names.values() for d in ("", "d"))
    return replace(_step(call, taken, inside.birth), iterations=inside.iterations)


def _step(call: StepCall, taken: frozenset[str], birth: Birth | None) -> Step:
    node, fault = call.node, ""
    birth = birth if birth and birth.node is node else None
    if birth:
        fault = birth.cause.format(birth.operand and call.inputs[birth.operand].name) + birth.aside
    return Step(
        op=node.name,
        location=node.main.site.location,
        operands={name: x.value for name, x in call.inputs.items()},
        shares=call.shares,
        iterations=(),
        _call=call,
        _taken=taken,
        _birth=birth,
        _fault=fault,
    )


def _one_or_all(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else tuple(items)
