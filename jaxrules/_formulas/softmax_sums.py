"""The two sums over each row that the softmax's backward takes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrules._core.batching import max_over_examples
from jaxrules._core.dispatch import dispatch
from jaxrules._core.dtypes import at_least_float32
from jaxrules._core.fusion import (
    block_width,
    fuses_only_in_blocks,
    materialize_together,
    with_row_reduction,
)
from jaxrules._core.rounding import upcast
from jaxrules._core.sharding import is_local, vary_like
from jaxrules._formulas.blocked_matmuls import over_blocks
from jaxrules._formulas.elementary import LAST, Axes, row_sum
from jaxrules._formulas.softmax import normalized, zero_where_y_is_zero

_OUT_OF_CACHE = 2**20  # An array of so many entries no longer fits in a CPU's cache.
_GUARDED_BLOCKS = 64

Sums = tuple[Array, Array]


def mean_and_correction(dy: Array, y: Array, axis: Axes = LAST) -> Sums:
    """`Σ y ⊙ dy` under the probabilities `y`, and what rounding took from that sum.

    Beside a dominant class, the second term is as large as that class's whole gradient.
    """
    mean = row_sum(y * dy, axis)
    return mean, row_sum(y * (dy - mean), axis)


def guarded_mean_and_correction(dy: Array, y: Array, axis: Axes) -> Sums:
    """The same in at least float32, and without the entries of `dy` at which `y` is 0."""

    def plain(dy: Array, y: Array) -> Sums:
        return mean_and_correction(*_guarded(dy, y), axis)

    if axis != LAST or y.ndim < 2 or not is_local(dy, y):
        return plain(dy, y)
    is_large = not jax.export.is_symbolic_dim(y.size) and y.size >= _OUT_OF_CACHE
    return dispatch(
        plain,
        cpu=_guarded_if_needed if is_large else None,
        cuda=_in_gpu_blocks if fuses_only_in_blocks(y) else None,
    )(dy, y)


def _guarded(dy: Array, y: Array) -> tuple[Array, Array]:
    return upcast(zero_where_y_is_zero(dy, y)), upcast(y)


def _guarded_if_needed(dy: Array, y: Array) -> tuple[Array, ...]:
    """A CPU would store the guarded `dy`. So it guards only after a NaN, a few rows at a time."""
    mean, correction = mean_and_correction(upcast(dy), upcast(y))
    first, second = np.eye(2, dtype=mean.dtype)
    sums = mean * first + correction * second  # As one array, the two take one pass.

    def again() -> Array:
        dy_rows, y_rows = lax.collapse(dy, 0, -1), lax.collapse(y, 0, -1)

        def write(found: Array, block: Array, start: Array, _: Array) -> Array:
            own = _guarded(block, lax.dynamic_slice_in_dim(y_rows, start, len(block)))
            return lax.dynamic_update_slice_in_dim(
                found, jnp.hstack(mean_and_correction(*own)), start, 0
            )

        zeros = vary_like(jnp.zeros((len(y_rows), 2), at_least_float32(dy, y)), dy, y)
        return over_blocks(write, zeros, dy_rows, 0, _GUARDED_BLOCKS).reshape(sums.shape)

    is_needed = max_over_examples(jnp.isnan(sums).any())
    return tuple(jnp.split(lax.cond(is_needed, again, lambda: sums), 2, -1))


def _in_gpu_blocks(dy: Array, y: Array) -> Sums:
    """For rows too wide for one kernel. With each block's own mean, both sums take one pass."""
    width = block_width(y)
    dy, y = (x.reshape(*x.shape[:-1], x.shape[-1] // width, width) for x in _guarded(dy, y))
    y = with_row_reduction(y)
    masses = row_sum(y)
    means = normalized(row_sum(y * dy), masses)
    by_block = materialize_together((masses, means, row_sum(y * (dy - means))))
    masses, means, corrections = (x[..., 0] for x in by_block)
    mean, correction = mean_and_correction(means, masses)
    return mean, correction + row_sum(corrections)
