"""Runs a function and its rewritten form, and compares their values and gradients."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrules._core.dtypes import is_float, is_half
from jaxrules._core.jaxprs import equations, evaluate
from jaxrules._core.rule_validation import is_key
from jaxrules._rewrite.arguments import Trace
from jaxrules._rewrite.gradients import differentiable, results_and_gradients
from jaxrules._rewrite.program import Program

# A gradient that cancels, as that of the keys' bias does, is judged by this part of the median
# gradient. The largest would not do: that of an additive mask can be 1e9 times the others.
_FLOOR = 1e-2
# It may also be off by so many times what the original's moves when the parameters are rounded.
_NOISE = 4


@dataclass(frozen=True, repr=False)
class Verification:
    """How closely the rewritten function follows the original.

    Each error is the norm of a difference over that of the original's array. A gradient that is
    tiny, or mostly rounding, is measured against a larger size.

    Attributes:
        value_error: The largest over the results.
        gradient_error: The largest over the gradients of the arguments, or None if there are none.
        tolerance: What both are held to.
        has_changes: False if `rewrite` replaced nothing, so that the two are the same function.
    """

    value_error: float
    gradient_error: float | None
    tolerance: float
    has_changes: bool = True

    def __repr__(self) -> str:
        if not self.has_changes:
            return "Nothing was replaced at these sizes, so there is nothing to verify."
        error = self.gradient_error
        gradients = "there is no gradient" if error is None else f"gradients to {error:.1e}"
        return (
            f"Values agree to {self.value_error:.1e}, and {gradients} "
            f"(relative; the tolerance is {self.tolerance:.0e})."
        )


def verify(trace: Trace) -> Verification:
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in trace.arrays):
        raise TypeError(
            "verify: it runs the function, so it needs arrays and not only their shapes"
        )
    floats = [i for i, x in enumerate(trace.arrays) if is_float(x)]
    places = differentiable(trace, _weighted_sum, floats, trace.parameters)
    program = Program(trace.jaxpr)
    original, rewritten = (
        jax.jit(partial(results_and_gradients, f, _weighted_sum, places))
        for f in (partial(evaluate, trace.jaxpr), program)
    )
    has_half = any(is_half(x.aval) for each in equations(trace.jaxpr) for x in each.outvars)
    tolerance, precision = (1e-1, jnp.bfloat16) if has_half else (1e-3, jnp.float32)
    values, gradients = original(*trace.arrays)
    new_values, new_gradients = rewritten(*trace.arrays)
    _, moved = original(*_with_other_rounding(trace, float(jnp.finfo(precision).eps)))

    of_values = {f"result {i}": _error(new_values[i], x, 0) for i, x in enumerate(values)}
    floor = _FLOOR * statistics.median_high(
        [*filter(None, map(_typical, gradients.values()))] or [0]
    )
    of_gradients = {}
    for i, x in gradients.items():
        noise = _typical(_as_numbers(moved[i]) - _as_numbers(x))
        name = f"the gradient of {''.join(trace.names[i])}"
        of_gradients[name] = _error(new_gradients[i], x, max(floor, _NOISE * noise / tolerance))
    errors = of_values | of_gradients
    if wrong := [f"{name} by {x:.1e}" for name, x in errors.items() if not x <= tolerance]:
        raise AssertionError(
            "verify: the rewritten function differs from the original by more than "
            f"{tolerance:.0e}: {', '.join(wrong[:5])}"
        )
    value_error = max(of_values.values(), default=0.0)
    gradient_error = max(of_gradients.values(), default=None)
    return Verification(value_error, gradient_error, tolerance, program.has_changes)


def _with_other_rounding(trace: Trace, eps: float) -> list[Any]:
    """The arrays, with the parameters moved by about a unit in the last place.

    Whole numbers stay, as they may be masks or labels.
    """
    arrays, rng = list(trace.arrays), np.random.default_rng(0)
    for i in trace.parameters:
        x = jnp.asarray(arrays[i])
        change = x * rng.choice([-eps, eps], x.shape).astype(x.dtype)
        arrays[i] = jnp.where(x == jnp.round(x), x, x + change)
    return arrays


def _weighted_sum(results: Sequence[Any]) -> Any:
    """The weights are random, and the same in every call."""
    weights = partial(jax.random.uniform, dtype=jnp.float32, minval=0.5, maxval=1.5)
    floats = (x.astype(jnp.float32) for x in results if is_float(x))
    return sum(jnp.sum(x * weights(jax.random.key(i), x.shape)) for i, x in enumerate(floats))


def _as_numbers(x: Any) -> np.ndarray:
    x = np.asarray(jax.random.key_data(x) if is_key(x) else x)
    return x if x.dtype.kind == "c" else x.astype(np.float64)


def _typical(x: Any) -> float:
    finite = np.abs(x := _as_numbers(x))[np.isfinite(x)]
    return float(np.sqrt(np.mean(finite**2))) if finite.size else 0.0


def _error(got: Any, want: Any, floor: float) -> float:
    """Only the places where the original is finite count."""
    is_index = not jnp.issubdtype(want.dtype, jnp.inexact)
    got, want = _as_numbers(got), _as_numbers(want)
    if is_index:  # Rounding may break a tie of an argmax the other way.
        return float(np.mean(got != want)) if want.size else 0.0
    difference = (got - want)[np.isfinite(want)]
    size = float(np.sqrt(np.mean(np.abs(difference) ** 2))) if difference.size else 0.0
    return size / max(_typical(want), floor, 1e-30)
