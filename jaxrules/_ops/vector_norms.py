"""Euclidean norms of vectors, unit vectors, and the angle between two vectors."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.validation import (
    Axis,
    as_array,
    as_axes,
    as_flag,
    as_number,
    broadcasting,
    with_rank,
)
from jaxrules._formulas.elementary import Axes
from jaxrules._formulas.vector_norms import (
    at_least,
    direction,
    divided,
    length,
    sum_along,
    times_reciprocal,
    within_one,
)


def l2_norm_forward(x: Array, *, axis: Axes) -> tuple[Array, dict]:
    norm = length(x, axis, 0.0)
    y = jnp.squeeze(norm, axis)
    return y, {"norm": norm}


def l2_norm_backward(dy: Array, x: Array, norm: Array, *, axis: Axes) -> Array:
    return jnp.expand_dims(dy, axis) * direction(x, norm)


def l2_norm_reference(x: Array, axis: Any = -1, keepdims: bool = False) -> Array:
    return jnp.sqrt(jnp.sum((1.0 * x) ** 2, axis, keepdims=keepdims))


L2_NORM = declare(
    l2_norm_forward, l2_norm_backward, materialized_gradients=("x",), reference=l2_norm_reference
)


@register(L2_NORM)
def l2_norm(x: ArrayLike, axis: Axis = -1, keepdims: bool = False) -> Array:
    """The Euclidean norm `‖x‖ = √Σ(x²)`, accurate even if the squares overflow or underflow.

    Backward: `dx = dy·x / ‖x‖`. A vector of zeros gets the gradient 0. On a CPU, an array that
    contains such a vector takes a second pass.

    Args:
        x: An array of any shape.
        axis: The axis or axes to sum over, or None for all.
        keepdims: Whether to keep those axes, with size 1.

    Returns:
        The norm of each vector.

    Examples:
        >>> print(f"{jaxrules.l2_norm(jnp.array([3e30, 4e30])):.1e}")
        5.0e+30
        >>> print(jax.grad(jaxrules.l2_norm)(jnp.zeros(2)))
        [0. 0.]
    """
    x = as_array("l2_norm", "x", x)
    axes = as_axes("l2_norm", axis, x.shape)
    y = L2_NORM(x, axis=axes)
    return jnp.expand_dims(y, axes) if as_flag("l2_norm", "keepdims", keepdims) else y


def normalize_forward(x: Array, *, axis: Axes, epsilon: float) -> tuple[Array, dict]:
    norm = at_least(length(x, axis, epsilon), epsilon)
    y = within_one(divided(x, norm))
    return y, {"norm": norm}


def normalize_backward(dy: Array, x: Array, norm: Array, *, axis: Axes, epsilon: float) -> Array:
    x_hat = divided(x, norm)
    return (dy - x_hat * jnp.where(norm > epsilon, sum_along(dy * x_hat, axis), 0)) / norm


def normalize_reference(x: Array, axis: Any = -1, epsilon: float = 1e-12) -> Array:
    return x / jnp.maximum(l2_norm_reference(x, axis, keepdims=True), epsilon)


NORMALIZE = declare(
    normalize_forward,
    normalize_backward,
    materialized_gradients=("x",),
    reference=normalize_reference,
)


@register(NORMALIZE)
def normalize(x: ArrayLike, axis: Axis = -1, epsilon: float = 1e-12) -> Array:
    """Scale each vector to unit norm, `y = x / max(‖x‖, ε)`, as in PyTorch.

    The result is accurate even if the squares of `x` overflow or underflow.

    Backward: `dx = (dy − y·Σ(dy ⊙ y)) / ‖x‖`. If the norm is below `ε`, `dx = dy / ε`, so the
    gradient at 0 is finite.

    Args:
        x: An array of any shape.
        axis: The axis or axes along which the vectors lie, or None for all.
        epsilon: A positive Python number `ε`, the smallest norm to divide by.

    Returns:
        An array with the shape and dtype of `x`. Rounding never takes an entry outside [−1, 1].

    Examples:
        >>> print(jaxrules.normalize(jnp.array([3e30, 4e30])).round(3))
        [0.6 0.8]
    """
    op = "normalize"
    x = as_array(op, "x", x)
    epsilon = as_number(op, "epsilon", epsilon, positive=True)
    return NORMALIZE(x, axis=as_axes(op, axis, x.shape), epsilon=epsilon)


def cosine_similarity_forward(
    a: Array, b: Array, *, axis: Axes, epsilon: float
) -> tuple[Array, dict]:
    norm_a = at_least(length(a, axis, epsilon), epsilon)
    norm_b = at_least(length(b, axis, epsilon), epsilon)
    cosine = sum_along(divided(a, norm_a) * divided(b, norm_b), axis)
    y = within_one(jnp.squeeze(cosine, axis))
    return y, {"norm_a": norm_a, "norm_b": norm_b, "cosine": cosine}


def cosine_similarity_backward(
    dy: Array,
    a: Array,
    b: Array,
    norm_a: Array,
    norm_b: Array,
    cosine: Array,
    *,
    axis: Axes,
    epsilon: float,
) -> tuple[Array, Array]:
    a_hat = times_reciprocal(a, norm_a)
    b_hat = times_reciprocal(b, norm_b)
    dy = jnp.expand_dims(dy, axis)
    da = dy / norm_a * (b_hat - a_hat * jnp.where(norm_a > epsilon, cosine, 0))
    db = dy / norm_b * (a_hat - b_hat * jnp.where(norm_b > epsilon, cosine, 0))
    return da, db


def cosine_similarity_reference(a: Array, b: Array, axis: Any = -1, epsilon: float = 1e-8) -> Array:
    a, b = jnp.broadcast_arrays(a, b)
    units = normalize_reference(a, axis, epsilon) * normalize_reference(b, axis, epsilon)
    return units.sum(axis)


COSINE_SIMILARITY = declare(
    cosine_similarity_forward,
    cosine_similarity_backward,
    materialized_gradients=("a", "b"),
    reference=cosine_similarity_reference,
)


@register(COSINE_SIMILARITY)
def cosine_similarity(a: ArrayLike, b: ArrayLike, axis: Axis = -1, epsilon: float = 1e-8) -> Array:
    """The cosine of the angle between two vectors, `y = Σ(â ⊙ b̂)`, with `â = a / max(‖a‖, ε)`.

    The result is accurate even if the squares of the entries overflow or underflow.

    Backward: `da = dy·(b̂ − y·â) / ‖a‖`. If the norm is below `ε`, `da = dy·b̂ / ε`, so the
    gradient at 0 is finite. The same holds for `b`.

    Args:
        a: An array of any shape.
        b: An array that broadcasts with `a`.
        axis: The axis or axes along which the vectors lie, or None for all.
        epsilon: A positive Python number `ε`, the smallest norm to divide by.

    Returns:
        An array of the broadcast shape without `axis`. Rounding never takes an entry outside [−1,
        1], so its `arccos` is finite.

    Examples:
        >>> a, b = jnp.array([3.0, 4.0]), jnp.array([2.0, 0.0])
        >>> print(f"{jaxrules.cosine_similarity(a, b):.3f}")
        0.600
    """
    op = "cosine_similarity"
    a, b = broadcasting(op, a=a, b=b)
    shape = jnp.broadcast_shapes(a.shape, b.shape)
    axes = as_axes(op, axis, shape)

    def whole_vectors(x: Array) -> Array:  # a repeated entry counts in the length each time
        own = with_rank(x, len(shape)).shape
        return jnp.broadcast_to(x, [(shape if i in axes else own)[i] for i in range(-len(own), 0)])

    epsilon = as_number(op, "epsilon", epsilon, positive=True)
    return COSINE_SIMILARITY(whole_vectors(a), whole_vectors(b), axis=axes, epsilon=epsilon)
