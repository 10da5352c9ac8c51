"""Runs a backward pass over blocks of rows, so that on a CPU its temporaries stay in cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

# Entries in a block: 512 KiB of float32.
BLOCK_ENTRIES = 2**17
# With fewer blocks the whole array is in cache anyway.
MIN_BLOCKS = 4


def rows_per_block(width: int) -> int:
    return max(BLOCK_ENTRIES // width, 4)


def worth_blocking(rows: int, width: int) -> bool:
    return width > 0 and rows >= MIN_BLOCKS * rows_per_block(width)


def map_row_blocks(
    function: Callable[[Any], tuple[Any, Any]], matrices: Any, rows: int, block: int
) -> tuple[Any, Any]:
    """Apply `function` to each block of rows of a pytree of matrices.

    It returns a pair of pytrees: rows to put together, and partial sums to add up.
    """

    def run(start: Any, size: int) -> tuple[Any, Any]:
        return function(jax.tree.map(lambda x: _slice(x, start, size), matrices))

    def step(state: tuple[Any, Any], start: Any) -> tuple[tuple[Any, Any], None]:
        results, sums = run(start, block)
        whole = jax.tree.map(lambda buffer, part: _write(buffer, part, start), state[0], results)
        return (whole, jax.tree.map(jnp.add, state[1], sums)), None

    # The first block takes the odd rows, so nothing is padded or copied.
    first = rows % block or block
    results, sums = run(0, first)
    whole = jax.tree.map(lambda x: _write(lax.empty((rows, x.shape[1]), x.dtype), x, 0), results)
    return lax.scan(step, (whole, sums), jnp.arange(first, rows, block))[0]


def _slice(matrix: jax.Array, start: Any, size: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(matrix, start, size, allow_negative_indices=False)


def _write(matrix: jax.Array, part: jax.Array, start: Any) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(matrix, part, start, 0, allow_negative_indices=False)
