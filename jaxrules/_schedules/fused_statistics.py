"""Takes `peak` and `rest` on an NVIDIA GPU in one kernel, which reads the logits once."""

import jax.numpy as jnp
from jax import Array

from jaxrules._core.dtypes import widen
from jaxrules._formulas.elementary import LAST, nan_where, row_max, row_sum, soft_cap
from jaxrules._formulas.softmax import MeshAxes, below, merged_statistics, with_infinities
from jaxrules._schedules.gpu_fusion import (
    WIDEST,
    block_width,
    can_fuse,
    in_blocks,
    seeded,
    stored_together,
)

_FEWEST_CLASSES = 16  # with fewer, passing on the statistics costs what the kernel saves
_NEAR = 0.25  # two logits this close give a total so far above 1 that `total − 1` loses nothing


def has_fusible_blocks(logits: Array) -> bool:
    return can_fuse(logits, block_width(logits)) and logits.shape[-1] >= _FEWEST_CLASSES


def in_fused_blocks(logits: Array, softcap: float | None, across: MeshAxes) -> tuple[Array, Array]:
    """A row that is too wide for one kernel has the statistics of its blocks merged."""
    z, is_whole = soft_cap(widen(logits), softcap), logits.shape[-1] <= WIDEST
    peaks, rests = with_one_sum(seeded(z if is_whole else in_blocks(z)))
    # A block's NaN must show in its peak, also where a maximum drops it, as on JAX 0.10's CPU.
    peaks, rests = stored_together((nan_where(jnp.isnan(rests), peaks), rests))
    if not is_whole:
        peaks, rests = peaks[..., 0], rests[..., 0]
    elif not across:
        return peaks, rests
    return merged_statistics(jnp.where(rests == -1, -jnp.inf, peaks), rests, across)


def with_one_sum(z: Array) -> tuple[Array, Array]:
    """`softmax_statistics` of the last axis, with a count in place of one of its two sums.

    XLA pads a row to a power of two. It then finds an exponential too dear to draw into a kernel,
    or to repeat for a second sum. So this one has a single reader, and starts a kernel itself.
    """
    top = row_max(z, LAST)
    peak = jnp.maximum(top, jnp.finfo(z.dtype).min)
    depth = below(z, peak)
    is_near = depth > -_NEAR
    is_alone = row_sum(is_near.astype(z.dtype)) == 1
    total = row_sum(seeded(jnp.exp(jnp.where(is_near & is_alone, -jnp.inf, depth))))
    rest = jnp.where(is_alone, total, jnp.maximum(total - 1, 0))
    return with_infinities(top, peak, total, rest)
