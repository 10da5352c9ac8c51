"""Tells whether a `stop_gradient` cuts an argument off from a function's outputs."""

from collections.abc import Sequence
from typing import Any

from jaxrules._core import jaxprs

# How a value depends on the argument. A value with several paths to it takes the highest.
UNRELATED, STOPPED, OPEN = range(3)

# The last operands of these are the arguments of their inner jaxprs. Custom rules are left out,
# because a `stop_gradient` in a rule's forward has no effect on its gradient.
_TRANSPARENT = {"jit", "closed_call", "checkpoint", "scan", "cond"}


def is_stopped(jaxpr: Any, position: int) -> bool:
    """Whether that input reaches the outputs, but only by way of a `stop_gradient`."""
    inputs = [OPEN if i == position else UNRELATED for i in range(len(jaxpr.invars))]
    return max(_follow(jaxpr, inputs)) == STOPPED


def _follow(jaxpr: Any, inputs: Sequence[int]) -> list[int]:
    return jaxprs.evaluate(jaxpr, *inputs, step=_step, constant=lambda *_: UNRELATED)


def _step(equation: Any, operands: Sequence[int]) -> list[int]:
    name = jaxprs.name_of(equation)
    if name == "stop_gradient":
        return [min(each, STOPPED) for each in operands]
    if name in _TRANSPARENT:
        branches = [
            _follow(inner, operands[len(operands) - len(inner.invars) :])
            for inner in jaxprs.inner_jaxprs(equation)
        ]
        return [max(results) for results in zip(*branches, strict=True)]
    return [max(operands, default=UNRELATED)] * len(equation.outvars)
