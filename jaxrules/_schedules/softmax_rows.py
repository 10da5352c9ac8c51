"""Softmax's backward on a CPU, where XLA would take a pass and a whole array for the guard."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrules._core.call import Arrays, Call
from jaxrules._core.dtypes import widen
from jaxrules._core.platforms import Forms
from jaxrules._core.sharding import is_local
from jaxrules._formulas.elementary import LAST, row_sum
from jaxrules._formulas.softmax import where_possible
from jaxrules._schedules.fused_rows import FusedRows
from jaxrules._schedules.row_blocks import worth_blocking

Centres = tuple[Array, Array]

PARTS = 64


class SoftmaxRows(FusedRows):
    """Takes its sums without the guard, and again with it only if one has come out NaN."""

    def backward_forms(self, call: Call, dy: Any, saved: Arrays) -> Forms:
        forms = dict(super().backward_forms(call, dy, saved))
        *leading, width = dy.shape or (0,)
        is_large = worth_blocking(math.prod(leading), width)
        if is_large and call.options["axis"] == LAST and is_local(dy, saved):
            forms["cpu"] = partial(_guarded_if_needed, call)
        return forms


def _guarded_if_needed(call: Call, dy: Array, saved: Arrays) -> Arrays:
    # In parts, so that the guard's temporaries are small. A reshape would cost whole copies.
    y, length = saved["y"], max(dy.shape[:-1])
    axis, size = dy.shape.index(length), -(-length // PARTS)

    def with_the_guard(index: Array, centres: Centres) -> Centres:
        start = index * size  # the last part moves back until it fits
        part_dy, part_y = (lax.dynamic_slice_in_dim(x, start, size, axis) for x in (dy, y))
        write = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=axis)
        return jax.tree.map(write, centres, _centres(where_possible(part_dy, part_y), part_y))

    centres = _centres(dy, y)
    parts = jnp.where(_in_any_example(jnp.isnan(centres[1]).any()), -(-length // size), 0)
    first, second = lax.fori_loop(0, parts, with_the_guard, centres)
    return call.project({"x": widen(y) * (widen(where_possible(dy, y)) - first - second)})


def _centres(dy: Array, y: Array) -> Centres:
    dy, y = widen(dy), widen(y)
    first = row_sum(y * dy)
    return first, row_sum(y * (dy - first))


@jax.custom_batching.custom_vmap
def _in_any_example(flag: Array) -> Array:
    """With a flag for each example, `vmap` would turn the loop's slices into gathers."""
    return flag


_in_any_example.def_vmap(lambda size, is_mapped, flags: (_in_any_example(flags.any()), False))
