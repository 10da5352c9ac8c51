"""Matmuls in which each group of consecutive rows has its own matrix.

The groups' sizes are known only at run time, but shapes are fixed. So each group is cut into blocks
of one length, of which its last is padded, and every block takes an ordinary matmul.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.lax import PrecisionLike

from jaxrules._core.batching import max_over_examples
from jaxrules._core.dispatch import dispatch
from jaxrules._core.dtypes import at_least_float32
from jaxrules._core.sharding import is_local, vary_like
from jaxrules._formulas.elementary import nan_where
from jaxrules._formulas.matmuls import contract, outer_sum, times_weight

_LONGEST_ON_A_CPU = 256  # rows of a block. Longer ones multiply no faster, and pad more.
# Up to this many rows, a GPU multiplies each by every matrix sooner than it copies the matrices.
FEW_ROWS = 1024


def sizes_are_invalid(sizes: Array, rows: Any) -> Array:
    """Whether one is negative, or they add up to more than the rows."""
    return jnp.any((sizes < 0) | (sizes > rows) | (jnp.cumsum(sizes) > rows))


@dataclass(frozen=True)
class Blocks:
    """Block `b` holds up to `length` rows of `group[b]`, from `start[b]` to before `end[b]`.

    There are as many as any sizes could need. Those after the first `used` are empty.
    """

    length: int
    group: Array
    start: Array
    end: Array
    used: Array

    @classmethod
    def of(cls, sizes: Array, rows: Any, length: int) -> "Blocks":
        counts = (sizes + length - 1) // length
        most = (rows + len(sizes) * (length - 1)) // length
        block, last_blocks, ends = jnp.arange(most), jnp.cumsum(counts), jnp.cumsum(sizes)
        group = jnp.sum(block[:, None] >= last_blocks[:-1], 1)
        start = (ends - sizes)[group] + (block - (last_blocks - counts)[group]) * length
        return cls(length, group, start, jnp.minimum(start + length, ends[group]), counts.sum())

    def rows(self, count: Any) -> Array:
        """`[blocks, length]` indices. Those of the padding are out of range."""
        index = self.start[:, None] + jnp.arange(self.length)
        return jnp.where(index < self.end[:, None], index, count)

    def window(self, block: Array, count: int) -> tuple[Array, Array]:
        """The start of `length` rows that hold a block, and which of those rows are its own."""
        first = jnp.minimum(self.start[block], count - self.length)
        index = first + jnp.arange(self.length)[:, None]
        return first, (self.start[block] <= index) & (index < self.end[block])


def _mean_size(rows: Any, sizes: Array) -> int:
    """Rounded down to a power of two. Blocks of this length at most double the rows."""
    if jax.export.is_symbolic_dim(rows):
        return _LONGEST_ON_A_CPU
    return 2 ** (max(rows // len(sizes), 1).bit_length() - 1)


def _padded(x: Array, index: Array) -> Array:
    return x.at[index].get(mode="fill", fill_value=0)


def _matmul_at_once(
    x: Array, weights: Array, sizes: Array, transposed: bool, precision: PrecisionLike
) -> Array:
    rows = x.shape[0]
    blocks = Blocks.of(sizes, rows, _mean_size(rows, sizes))
    index, subscripts = blocks.rows(rows), "bik,bjk->bij" if transposed else "bik,bkj->bij"
    y = contract(subscripts, _padded(x, index), weights[blocks.group], precision, wide=False)
    # Each row is fetched from its place among the blocks, as a gather is faster than a scatter.
    places = jnp.arange(index.size).reshape(index.shape)
    place = jnp.full(rows, index.size).at[index].set(places, mode="drop")
    return _padded(y.reshape(index.size, y.shape[-1]), place)


def _outer_sum_at_once(x: Array, dy: Array, sizes: Array, precision: PrecisionLike) -> Array:
    blocks = Blocks.of(sizes, x.shape[0], _mean_size(x.shape[0], sizes))
    index = blocks.rows(x.shape[0])
    terms = contract("bik,bij->bkj", _padded(x, index), _padded(dy, index), precision)
    return jax.ops.segment_sum(terms, blocks.group, len(sizes), indices_are_sorted=True)


def _over_used_blocks(step: Callable[..., Array], shape: Any, sizes: Array, *arrays: Array) -> Any:
    """Runs `step(total, group, first row, which rows are the group's, *rows of the arrays)`."""
    rows = len(arrays[0])
    blocks = Blocks.of(sizes, rows, min(_mean_size(rows, sizes), _LONGEST_ON_A_CPU))

    def on_block(block: Array, total: Array) -> Array:
        first, is_own = blocks.window(block, rows)
        windows = (lax.dynamic_slice_in_dim(each, first, blocks.length) for each in arrays)
        return step(total, blocks.group[block], first, is_own, *windows)

    zeros = vary_like(jnp.zeros(shape, at_least_float32(*arrays)), sizes, arrays)
    return lax.fori_loop(0, max_over_examples(blocks.used), on_block, zeros)


def _matmul_in_turn(
    x: Array, weights: Array, sizes: Array, transposed: bool, precision: PrecisionLike
) -> Array:
    def step(y: Array, group: Array, first: Array, is_own: Array, x: Array) -> Array:
        new = times_weight(x, weights[group], transposed, precision, wide=True)
        old = lax.dynamic_slice_in_dim(y, first, len(x))
        return lax.dynamic_update_slice_in_dim(y, jnp.where(is_own, new, old), first, 0)

    shape = len(x), weights.shape[1 if transposed else 2]
    return _over_used_blocks(step, shape, sizes, x).astype(x.dtype)


def _outer_sum_in_turn(x: Array, dy: Array, sizes: Array, precision: PrecisionLike) -> Array:
    def step(total: Array, group: Array, _: Array, is_own: Array, x: Array, dy: Array) -> Array:
        x, dy = jnp.where(is_own, x, 0), jnp.where(is_own, dy, 0)
        term = outer_sum(x, dy, False, precision, wide=True)
        return lax.dynamic_update_index_in_dim(total, total[group] + term, group, 0)

    return _over_used_blocks(step, (len(sizes), x.shape[1], dy.shape[1]), sizes, x, dy)


def _matmul_by_ragged_dot(
    x: Array, weights: Array, sizes: Array, transposed: bool, precision: PrecisionLike
) -> Array:
    y = lax.ragged_dot(x, weights.mT if transposed else weights, sizes, precision)
    return jnp.where(jnp.arange(x.shape[0])[:, None] < sizes.sum(), y, 0)


def _outer_sum_by_ragged_dot(x: Array, dy: Array, sizes: Array, precision: PrecisionLike) -> Array:
    axes = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
    return lax.ragged_dot_general(x, dy, sizes, axes, precision, at_least_float32(x))


def _by_platform(
    forms: tuple[Callable[..., Array], ...], a: Array, b: Array, sizes: Array, **options: Any
) -> Array:
    """Runs one of the three forms of a product. Invalid sizes give NaN."""
    at_once, in_turn, ragged_dot = (partial(each, **options) for each in forms)
    mappable = custom_vmap(ragged_dot)

    @mappable.def_vmap
    def mapped(_: int, are_mapped: list[bool], *args: Array) -> tuple[Array, bool]:
        """`ragged_dot` cannot be mapped over only some of its operands."""
        return jax.vmap(at_once, [0 if each else None for each in are_mapped])(*args), True

    rows, dtype = a.shape[0], jnp.result_type(a, b)
    is_static = not jax.export.is_symbolic_dim(rows)
    run = dispatch(
        at_once,
        cpu=in_turn if is_static and is_local(a, b) else None,
        cuda=mappable if is_static and rows <= FEW_ROWS else None,
        tpu=mappable,
    )
    is_invalid = sizes_are_invalid(sizes, rows)
    y = run(a.astype(dtype), b.astype(dtype), jnp.where(is_invalid, 0, sizes))
    return nan_where(is_invalid, y)


def grouped_matmul(
    x: Array, weights: Array, sizes: Array, precision: PrecisionLike, *, transposed: bool = False
) -> Array:
    """`x_g @ W_g` for each group `g` of rows, or `x_g @ W_gᵀ`. Rows in no group get 0."""
    if 0 in (*x.shape, *weights.shape):
        return jnp.zeros((x.shape[0], weights.shape[1 if transposed else 2]), x.dtype)
    forms = _matmul_at_once, _matmul_in_turn, _matmul_by_ragged_dot
    return _by_platform(forms, x, weights, sizes, transposed=transposed, precision=precision)


def grouped_outer_sum(x: Array, dy: Array, sizes: Array, precision: PrecisionLike) -> Array:
    """`x_gᵀ @ dy_g` for each group `g` of rows, added up in at least float32."""
    if 0 in (*x.shape, *dy.shape, *sizes.shape):
        return jnp.zeros((len(sizes), x.shape[1], dy.shape[1]), x.dtype)
    forms = _outer_sum_at_once, _outer_sum_in_turn, _outer_sum_by_ragged_dot
    return _by_platform(forms, x, dy, sizes, precision=precision)
