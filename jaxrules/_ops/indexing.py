"""Picking entries by index."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrules._core.dtypes import is_float
from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.validation import as_array, as_axis, broadcastable_to
from jaxrules._formulas.labels import (
    INVALID,
    at_label,
    checked_labels,
    nan_where_invalid,
    nan_where_invalid_is_used,
    one_hot,
)


def pick_forward(x: Array, index: Array) -> Array:
    """`x[..., index]`. A bad index gives NaN, or for integers `jnp.take`'s fill value."""
    found = at_label(x, index[..., None])[..., 0]
    if is_float(x):
        return nan_where_invalid(found, index)
    fill = jnp.take(jnp.zeros(1, x.dtype), 1, mode="fill")
    return jnp.where(index == INVALID, fill, found)


def pick_backward(dy: Array, index: Array, x_shape: tuple[int, ...]) -> Array:
    """`dy·onehot(index)`, with exact zeros elsewhere, and a row of NaN for a bad index."""
    dy, index = nan_where_invalid_is_used(dy, index)[..., None], index[..., None]
    return jnp.where(one_hot(index, x_shape[-1]) | (index == INVALID), dy, 0)


def pick_reference(x: Array, index: Array, axis: int = -1) -> Array:
    rows = jnp.moveaxis(x, axis, -1)
    return jnp.vectorize(lambda row, i: row[i], signature="(n),()->()")(rows, index)


PICK = declare(
    pick_forward,
    pick_backward,
    reference=pick_reference,
    constants=("index",),
    output_dtype=jnp.result_type,
    is_linear=True,
    notes="""An entry that is picked twice gets the sum of both gradients.

    An index out of range raises an error. Under `jit` it makes its value NaN, and its row's
    gradient too, unless its dy is 0.""",
)


@register(PICK)
def pick(x: ArrayLike, index: ArrayLike, axis: int = -1) -> Array:
    """Select one entry from each row along `axis`.

    Backward: `dx = dy·onehot(index)`, for each row.

    Args:
        x: An array with at least one axis.
        index: One integer for all rows, or integers that broadcast to the shape of `x` without
            `axis`. If `x` is a vector, they may have any shape. A negative index counts from the
            end. An index out of range raises an error, or under `jit` gives NaN.
        axis: The axis to index.

    Returns:
        An array with the shape of `x` without `axis`. If `x` is a vector, it has the shape of
        `index`.

    Examples:
        >>> print(jaxrules.pick(jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([1, 0])))
        [2. 3.]
    """
    x = as_array("pick", "x", x)
    rows = jnp.moveaxis(x, as_axis("pick", axis, x.shape), -1)
    index = checked_labels("pick", "index", index, rows.shape[-1], from_end=True)
    if rows.ndim > 1:
        index = broadcastable_to("pick", "index", index, rows.shape[:-1])
    return PICK(rows, index)
