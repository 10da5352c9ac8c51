"""Reductions along axes."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrules._core.op import Op, declare
from jaxrules._core.registry import register
from jaxrules._core.validation import Axis, as_array, as_axes, as_flag
from jaxrules._formulas.elementary import Axes, count, keep_nan, row_sum

Shape = tuple[int, ...]


def spread(reduced: Array, x_shape: Shape, axis: Axes, keepdims: bool) -> Array:
    """Repeat each entry of a reduction's result over the entries that it came from."""
    return jnp.broadcast_to(reduced if keepdims else jnp.expand_dims(reduced, axis), x_shape)


def reduction_options(op: str, x: Array, axis: Axis, keepdims: bool) -> dict[str, Any]:
    return {"axis": as_axes(op, axis, x.shape), "keepdims": as_flag(op, "keepdims", keepdims)}


def _reduce(rule: Op, x: ArrayLike, axis: Axis, keepdims: bool) -> Array:
    x = as_array(rule.name, "x", x)
    options = reduction_options(rule.name, x, axis, keepdims)
    if rule in (MAX, MIN) and count(x.shape, options["axis"]) == 0:
        raise ValueError(
            f"{rule.name}: `x` must not be empty along the reduced axes, got shape {x.shape} "
            f"with axis={axis}"
        )
    return rule(x, **options)


def sum_forward(x: Array, *, axis: Axes, keepdims: bool) -> Array:
    return jnp.sum(x, axis, keepdims=keepdims)


def sum_backward(dy: Array, x_shape: Shape, *, axis: Axes, keepdims: bool) -> Array:
    return spread(dy, x_shape, axis, keepdims)


SUM = declare(
    sum_forward,
    sum_backward,
    reference=lambda x, axis=None, keepdims=False: jnp.sum(x, axis, keepdims=keepdims),
    output_dtype=jnp.result_type,
    is_linear=True,
)


@register(SUM)
def sum(x: ArrayLike, axis: Axis = None, keepdims: bool = False) -> Array:
    """The sum along `axis`.

    Backward: `dx` is `dy`, broadcast along the reduced axes. The op saves no array.

    Args:
        x: An array of any shape.
        axis: The axis or axes to reduce, or None for all.
        keepdims: Whether to keep the reduced axes, with size 1.

    Returns:
        The sums.

    Examples:
        >>> print(jax.grad(jaxrules.sum)(jnp.zeros(2)))
        [1. 1.]
    """
    return _reduce(SUM, x, axis, keepdims)


def mean_forward(x: Array, *, axis: Axes, keepdims: bool) -> Array:
    return jnp.mean(x, axis, keepdims=keepdims)


def mean_backward(dy: Array, x_shape: Shape, *, axis: Axes, keepdims: bool) -> Array:
    return spread(dy / count(x_shape, axis), x_shape, axis, keepdims)


MEAN = declare(
    mean_forward,
    mean_backward,
    reference=lambda x, axis=None, keepdims=False: jnp.mean(x, axis, keepdims=keepdims),
    is_linear=True,
    notes="The mean of no entries is NaN, as in NumPy. A loss's mean of no entries is 0.",
)


@register(MEAN)
def mean(x: ArrayLike, axis: Axis = None, keepdims: bool = False) -> Array:
    """The mean along `axis`.

    Backward: `dx` is `dy / n`, broadcast along the reduced axes, where `n` is the number of entries
    in each mean. The op saves no array.

    Args:
        x: An array of any shape.
        axis: The axis or axes to reduce, or None for all.
        keepdims: Whether to keep the reduced axes, with size 1.

    Returns:
        The means.

    Examples:
        >>> print(jax.grad(jaxrules.mean)(jnp.zeros(2)))
        [0.5 0.5]
    """
    return _reduce(MEAN, x, axis, keepdims)


def extremum_backward(dy: Array, x: Array, y: Array, *, axis: Axes, keepdims: bool) -> Array:
    extreme = spread(y, x.shape, axis, keepdims)
    ties = row_sum((x == extreme).astype(x.dtype), axis)
    # Unlike a product, the `where` gives exact zeros even beside an infinite `dy`.
    dx = jnp.where(x == extreme, spread(dy, x.shape, axis, keepdims) / ties, 0)
    return keep_nan(dx, extreme)


def max_forward(x: Array, *, axis: Axes, keepdims: bool) -> Array:
    return jnp.max(x, axis, keepdims=keepdims)


MAX = declare(
    max_forward,
    extremum_backward,
    reference=lambda x, axis=None, keepdims=False: jnp.max(x, axis, keepdims=keepdims),
    output_dtype=jnp.result_type,
)


@register(MAX)
def max(x: ArrayLike, axis: Axis = None, keepdims: bool = False) -> Array:
    """The maximum along `axis`.

    Backward: `dx = dy·[x = y] / k`, where `k` is the number of entries that equal the maximum. So
    tied entries share the gradient equally.

    Args:
        x: An array that is not empty along `axis`.
        axis: The axis or axes to reduce, or None for all.
        keepdims: Whether to keep the reduced axes, with size 1.

    Returns:
        The maxima.

    Examples:
        >>> print(jax.grad(jaxrules.max)(jnp.array([1.0, 3.0, 3.0])))
        [0.  0.5 0.5]
    """
    return _reduce(MAX, x, axis, keepdims)


def min_forward(x: Array, *, axis: Axes, keepdims: bool) -> Array:
    return jnp.min(x, axis, keepdims=keepdims)


MIN = declare(
    min_forward,
    extremum_backward,
    reference=lambda x, axis=None, keepdims=False: jnp.min(x, axis, keepdims=keepdims),
    output_dtype=jnp.result_type,
)


@register(MIN)
def min(x: ArrayLike, axis: Axis = None, keepdims: bool = False) -> Array:
    """The minimum along `axis`.

    Backward: `dx = dy·[x = y] / k`, where `k` is the number of entries that equal the minimum. So
    tied entries share the gradient equally.

    Args:
        x: An array that is not empty along `axis`.
        axis: The axis or axes to reduce, or None for all.
        keepdims: Whether to keep the reduced axes, with size 1.

    Returns:
        The minima.

    Examples:
        >>> print(jax.grad(jaxrules.min)(jnp.array([1.0, 3.0, 3.0])))
        [1. 0. 0.]
    """
    return _reduce(MIN, x, axis, keepdims)
