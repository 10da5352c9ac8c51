"""Dropout that draws its mask again in place of saving it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrules._core.dtypes import cast, promoted_float
from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.sharding import like_x
from jaxrules._core.validation import as_array, as_key, as_number, describe
from jaxrules._formulas.elementary import Axes


def dropout_forward(key: Array, x: Array, *, rate: float, shared: Axes) -> Array:
    shape = [1 if axis in shared else size for axis, size in enumerate(x.shape)]
    return jnp.where(jax.random.bernoulli(key, 1 - rate, shape), x / float(1 - rate), 0)


def dropout_backward(dy: Array, key: Array, *, rate: float, shared: Axes) -> Array:
    """The same key gives the same mask."""
    return dropout_forward(key, dy, rate=rate, shared=shared)


def dropout_reference(key: Array, x: Array, rate: float, *, broadcast_dims: Any = ()) -> Array:
    shape = list(jnp.shape(x))
    for axis in broadcast_dims:
        shape[axis] = 1
    return x * jax.random.bernoulli(key, 1 - rate, shape) / (float(1 - rate) or 1.0)


DROPOUT = declare(
    dropout_forward,
    dropout_backward,
    layout=like_x,
    reference=dropout_reference,
    constants=("key",),
    is_linear=True,
    notes="A dropped entry is 0 even if it was NaN, and a rate of 1 drops them all.",
)


@register(DROPOUT)
def dropout(key: Array, x: ArrayLike, rate: float, *, broadcast_dims: Sequence[int] = ()) -> Array:
    """Set each entry to 0 with the probability `rate`, and divide the others by `1 − rate`.

    Backward: `dx = dy ⊙ mask / (1 − rate)`. The op saves only the key, and draws the mask again
    from it. Within one `jit`, XLA may still draw the mask once and keep it.

    Args:
        key: A random key, which gives the same mask as in Flax. Inside `shard_map`, fold
            `lax.axis_index` into it, or every device draws the same mask.
        x: An array of any shape.
        rate: A Python number from 0 to 1.
        broadcast_dims: The axes along which the mask is shared.

    Returns:
        An array with the shape and dtype of `x`.

    Examples:
        >>> y = jaxrules.dropout(jax.random.key(0), jnp.ones(100), 0.5)
        >>> print(jnp.unique(y))
        [0. 2.]
    """
    op = "dropout"
    key, x = as_key(op, "key", key), as_array(op, "x", x)
    number = as_number(op, "rate", rate, minimum=0, maximum=1)
    # The mask is drawn in the rate's precision, as in Flax. A Python float's follows `enable_x64`.
    rate = rate if isinstance(rate, np.floating) else number
    if not isinstance(broadcast_dims, Sequence) or not all(
        isinstance(axis, int) and -x.ndim <= axis < x.ndim for axis in broadcast_dims
    ):
        raise ValueError(
            f"{op}: `broadcast_dims` must be a sequence of axes of `x` {x.shape}, "
            f"got {describe(broadcast_dims)}"
        )
    if rate == 0:
        return cast(x, promoted_float(x))
    if rate == 1:
        return jnp.zeros_like(x, promoted_float(x))
    return DROPOUT(key, x, rate=rate, shared=tuple(axis % x.ndim for axis in broadcast_dims))
