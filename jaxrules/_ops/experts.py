"""The dense layer of a mixture of experts."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.sharding import spec_of
from jaxrules._core.validation import (
    as_array,
    as_integers,
    as_precision,
    as_shaped,
    defer_check,
    known_value,
)
from jaxrules._formulas.groups import grouped_matmul, grouped_outer_sum, sizes_are_invalid


def grouped_linear_forward(
    x: Array, weights: Array, group_sizes: Array, *, precision: PrecisionLike
) -> Array:
    return grouped_matmul(x, weights, group_sizes, precision)


def grouped_linear_backward(
    dy: Array, x: Array, weights: Array, group_sizes: Array, *, precision: PrecisionLike
) -> tuple[Array, Array]:
    dx = grouped_matmul(dy, weights, group_sizes, precision, transposed=True)
    dweights = grouped_outer_sum(x, dy, group_sizes, precision)
    return dx, dweights


def grouped_linear_reference(
    x: Array, weights: Array, group_sizes: Array, *, precision: PrecisionLike = None
) -> Array:
    ends, row = jnp.cumsum(group_sizes), jnp.arange(len(x))[:, None]
    is_member = (ends - group_sizes <= row) & (row < ends)
    by_every_expert = jnp.einsum("ik,gkj->igj", 1.0 * x, weights, precision=precision)
    return jnp.where(is_member[..., None], by_every_expert, 0).sum(1)


def _rows_and_outputs(x: Array, weights: Array, **_: Any) -> tuple[Any, ...]:
    return spec_of(x)[0], spec_of(weights)[2]


GROUPED_LINEAR = declare(
    grouped_linear_forward,
    grouped_linear_backward,
    reference=grouped_linear_reference,
    constants=("group_sizes",),
    layout=_rows_and_outputs,
    widen=False,
    is_linear=True,
    notes="""Rows after the last group give 0 and get the gradient 0, whatever they hold. The
    weights of an empty group get the gradient 0.""",
)


def _checked_sizes(value: Any, groups: int, rows: Any) -> Array:
    """As int32. A size that does not fit in it becomes −1."""
    op, name = "grouped_linear", "group_sizes"
    sizes = as_shaped(op, name, as_integers(op, name, value), (groups,), "one for each expert")
    known = known_value(value)  # before JAX narrows int64, which could wrap it into range
    if known is not None and (known < 0).any():
        raise ValueError(f"{op}: `{name}` must not be negative, got {known.min()}")
    if known is not None and isinstance(rows, int) and (total := sum(known.tolist())) > rows:
        raise ValueError(f"{op}: `{name}` must add up to at most `x`'s {rows} rows, got {total}")
    narrow = sizes.astype(jnp.int32)
    sizes = jnp.where(narrow.astype(sizes.dtype) == sizes, narrow, -1)
    defer_check(lambda: sizes_are_invalid(sizes, rows))
    return sizes


@register(GROUPED_LINEAR)
def grouped_linear(
    x: ArrayLike, weights: ArrayLike, group_sizes: ArrayLike, *, precision: PrecisionLike = None
) -> Array:
    """The dense layer of a mixture of experts, in which each expert multiplies only its own rows.

    It computes the same product as `lax.ragged_dot`.

    Backward: `dx_g = dy_g @ W_gᵀ` and `dW_g = x_gᵀ @ dy_g`, for the rows and the weight `W_g` of
    each group `g`.

    A TPU runs `lax.ragged_dot`, and so does an NVIDIA GPU for up to 1,024 rows. For more rows, a
    GPU copies a weight matrix for each block of rows, which takes temporary memory of several times
    the size of the weights. On a mesh, sharded rows or experts are gathered. To keep them sharded,
    call the op inside `shard_map`.

    Args:
        x: An array of shape `[rows, in]`, whose rows are sorted by expert.
        weights: An array of shape `[experts, in, out]`.
        group_sizes: The number of consecutive rows for each expert, as integers of shape
            `[experts]`. A size may be 0, and the sizes may add up to fewer than `rows`. A negative
            size, or a sum above `rows`, raises an error, or under `jit` gives NaN.
        precision: The precision of the matrix products in both passes, as in `jnp.matmul`.

    Returns:
        A floating-point array of shape `[rows, out]`, with zeros in any rows after the last group.

    Examples:
        >>> weights = jnp.array([2.0, 3.0, 5.0]).reshape(3, 1, 1)
        >>> print(jaxrules.grouped_linear(jnp.ones((4, 1)), weights, jnp.array([2, 0, 1]))[:, 0])
        [2. 2. 5. 0.]
    """
    op = "grouped_linear"
    x, weights = as_array(op, "x", x), as_array(op, "weights", weights)
    if x.ndim != 2:
        raise ValueError(f"{op}: `x` must be [rows, in], got {x.shape}; for a batch use jax.vmap")
    if weights.ndim != 3 or weights.shape[1] != x.shape[1]:
        raise ValueError(
            f"{op}: `weights` must be [experts, in, out] with in = {x.shape[1]}, the last axis of "
            f"`x` {x.shape}, got {weights.shape}"
        )
    sizes = _checked_sizes(group_sizes, weights.shape[0], x.shape[0])
    return GROUPED_LINEAR(x, weights, sizes, precision=as_precision(op, precision))
