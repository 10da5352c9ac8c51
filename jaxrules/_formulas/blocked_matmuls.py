"""Matmuls with a large weight that is narrower than the other operand.

XLA would first convert the whole weight. Here it converts a block of columns at a time.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import PrecisionLike

from jaxrules._core.dtypes import is_float, is_half
from jaxrules._core.sharding import is_local, vary_like
from jaxrules._formulas.matmuls import times_weight, times_weight_transpose

BLOCKS = 8
FEWEST_ENTRIES = 2**20  # a smaller weight is converted whole


def times_weight_in_blocks(
    x: Array, weight: Array, transposed: bool, precision: PrecisionLike
) -> Array:
    """`x @ W`, in at least float32."""
    if not _is_blocked(x, weight):
        return times_weight(x, weight, transposed, precision, wide=True)

    def write(y: Array, block: Array, start: Array, _: Array) -> Array:
        part = times_weight(x, block, transposed, precision, wide=True)
        return lax.dynamic_update_slice_in_dim(y, part, start, -1, allow_negative_indices=False)

    y = lax.empty((*x.shape[:-1], weight.shape[int(not transposed)]), x.dtype)
    return over_blocks(write, vary_like(y, x, weight), weight, int(not transposed))


def times_weight_transpose_in_blocks(
    dy: Array, weight: Array, transposed: bool, precision: PrecisionLike, wide: bool
) -> Array:
    """`dy @ Wᵀ`."""
    if not _is_blocked(dy, weight):
        return times_weight_transpose(dy, weight, transposed, precision, wide=wide)

    def add(dx: Array, block: Array, start: Array, is_new: Array) -> Array:
        part = lax.dynamic_slice_in_dim(dy, start, len(is_new), -1, allow_negative_indices=False)
        return dx + times_weight_transpose(jnp.where(is_new, part, 0), block, transposed, precision)

    dx = jnp.zeros((*dy.shape[:-1], weight.shape[int(transposed)]), dy.dtype)
    return over_blocks(add, vary_like(dx, dy, weight), weight, int(not transposed))


def _is_blocked(other: Array, weight: Array) -> bool:
    if not is_half(weight) or not is_float(other) or is_half(other):
        return False
    is_large = not jax.export.is_symbolic_dim(weight.size) and weight.size >= FEWEST_ENTRIES
    return is_large and is_local(other, weight)  # slices of a sharded axis would be gathered


def over_blocks(
    step: Callable[..., Array], state: Array, matrix: Array, axis: int, blocks: int = BLOCKS
) -> Array:
    """The last block may overlap the one before, so `step` is told which columns are new."""
    columns = matrix.shape[axis]
    size = -(-columns // blocks)

    def on_block(state: Array, first: Array) -> tuple[Array, Any]:
        start = jnp.minimum(first, columns - size)
        block = lax.dynamic_slice_in_dim(matrix, start, size, axis, allow_negative_indices=False)
        return step(state, block, start, start + jnp.arange(size) >= first), None

    return lax.scan(on_block, state, jnp.arange(0, columns, size))[0]
