"""The Euclidean length of each row, also where its squares overflow or underflow."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrules._formulas.elementary import Axes, nan_where
from jaxrules._formulas.squares import scaled_squares


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def length(x: Array, axis: Axes, epsilon: float) -> Array:
    """`√(Σ x²)`. One that is far below `epsilon` may lose its digits."""

    def squares(scale: Any, x: Array) -> Array:
        return sum_along((x * scale) ** 2, axis)

    total, scale = scaled_squares(squares, epsilon * epsilon, x)
    return jnp.sqrt(total) / scale


@length.defjvp
def _length_jvp(axis: Axes, epsilon: float, primals: Any, tangents: Any) -> Any:
    (x,), (dx,) = primals, tangents
    norm = length(x, axis, epsilon)
    return norm, sum_along(direction(x, norm) * dx, axis)


def _shrunk(x: Array, norm: Array) -> tuple[Array, Array]:
    """Both at a size at which the length's reciprocal does not flush to 0."""
    shrink = jnp.where(norm > 4, 0.25, jnp.ones_like(norm))
    return x * shrink, norm * shrink


def divided(x: Array, norm: Array) -> Array:
    x, norm = _shrunk(x, norm)  # JAX 0.10 multiplies by the reciprocal
    return x / norm


def times_reciprocal(x: Array, norm: Array) -> Array:
    """It rounds twice, but XLA on the CPU would store a quotient that two gradients share."""
    x, norm = _shrunk(x, norm)
    return x * (1 / norm)


def direction(x: Array, norm: Array) -> Array:
    return divided(x, jnp.where(norm == 0, jnp.inf, nan_where(norm == jnp.inf, norm)))


def at_least(norm: Array, epsilon: float) -> Array:
    """A length that itself overflows becomes NaN: dividing by it would quietly give zeros."""
    return jnp.where(norm <= epsilon, epsilon, nan_where(norm == jnp.inf, norm))


def within_one(x: Array) -> Array:
    # Unlike a `clip`, this keeps a NaN on every version of JAX.
    return jnp.where(x > 1, 1, jnp.where(x < -1, -1, x))


def sum_along(x: Array, axis: Axes) -> Array:
    return jnp.sum(x, axis, keepdims=True)
