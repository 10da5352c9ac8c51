"""Leads XLA on an NVIDIA GPU to do all the work on a row in one kernel.

XLA starts such a kernel only where a row meets its own plain reduction, as in `x − max(x)`. It
then draws the neighbouring steps in, as long as they end in a single array. Nothing here changes
a value.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrules._core.dtypes import at_least_float32, is_float
from jaxrules._kernels.cudnn import compute_capability

# For wider rows, and before Ampere, XLA makes no such kernel, and `seeded` costs a pass.
WIDEST = 16_384
_NARROWEST_BLOCK, _WIDEST_BLOCK = 128, 1024


def can_fuse(rows: Any, width: Any) -> bool:
    """Whether pieces of `rows` that are `width` wide can get such a kernel."""
    if jax.export.is_symbolic_dim(width) or not 1 < width <= WIDEST:
        return False
    is_narrow_float = is_float(rows) and rows.dtype.itemsize <= 4
    return is_narrow_float and rows.ndim > 1 and (compute_capability() or 8) >= 8


def block_width(rows: Any) -> int:
    """That of the rows, or if they are too wide of equal parts of them. 1 if there are none."""
    width = rows.shape[-1]
    if jax.export.is_symbolic_dim(width):
        return 1
    if width <= WIDEST:
        return width
    return math.gcd(width, _WIDEST_BLOCK) if width % _NARROWEST_BLOCK == 0 else 1


def in_blocks(rows: Array) -> Array:
    """`[..., blocks, block_width(rows)]`."""
    width = block_width(rows)
    return rows.reshape(*rows.shape[:-1], rows.shape[-1] // width, width)


def seeded(x: Array, reduction: Callable[..., Array] = jnp.max) -> Array:
    """`x`, times a 1 that is made from the reduction which XLA looks for.

    After different reductions, XLA cannot tell that two copies of the same work are equal.
    """
    wide = x.astype(at_least_float32(x))
    top = reduction(lax.stop_gradient(wide), -1, keepdims=True)
    return (wide * jnp.maximum((top == top).astype(wide.dtype), 1)).astype(x.dtype)


def stored_together(statistics: Any) -> Any:
    """A pytree of arrays `[..., 1]`, passed through one array so that one kernel can write them."""
    columns, structure = jax.tree.flatten(statistics)
    if len(columns) < 2:
        return statistics
    # XLA would not draw a concatenation in.
    table = columns[0]
    index = jnp.expand_dims(jnp.arange(len(columns)), range(table.ndim - 1))
    for i, column in enumerate(columns[1:], 1):
        table = jnp.where(index == i, column, table)
    stored = lax.optimization_barrier(table)
    return jax.tree.unflatten(structure, jnp.split(stored, len(columns), -1))


def in_one_kernel(x: Array) -> Array:
    """`x`, as the only result of one kernel, even where a sum of its rows follows."""
    return lax.optimization_barrier(seeded(x)) if can_fuse(x, x.shape[-1]) else x
