"""The pieces that softmax, logsumexp, cross-entropy and attention share.

A row of logits `z` is summed up by two numbers: `peak = max z` and `rest = Σ exp(z − peak) − 1`.
Keeping them apart, and the peak's own 1 out of the sum, preserves both a large common offset and
the small probabilities beside a dominant class. A row with nothing left in it has `rest = −1`.
"""

from collections.abc import Hashable

import jax.numpy as jnp
from jax import Array, lax

from jaxrules._maths import LAST, Axes, row_max, row_sum
from jaxrules._sharding import sum_across

MeshAxes = tuple[Hashable, ...]


def masked(x: Array, where: Array | None, fill: float = -jnp.inf) -> Array:
    return x if where is None else jnp.where(where, x, fill)


def finite_or_zero(peak: Array) -> Array:
    """A row's maximum as a shift: `−inf − −inf` would be NaN."""
    return jnp.where(jnp.abs(peak) == jnp.inf, 0, peak)


def row_peak(z: Array, axis: Axes = LAST) -> Array:
    # Any shift gives the same softmax, so it needs no derivative of any order. It must be
    # finite, and XLA on the CPU fuses a maximum into the row's other work, but not a `where`.
    return jnp.maximum(row_max(lax.stop_gradient(z), axis), jnp.finfo(z.dtype).min)


def normalized(e: Array, total: Array) -> Array:
    """`e / total`, but 0 in a row with nothing left. Any other total is at least 1."""
    return e * (1 / jnp.maximum(total, 0.5))


def softmax_statistics(z: Array, axis: Axes = LAST, across: MeshAxes = ()) -> tuple[Array, Array]:
    """Each row's `peak` and `rest`. Inside `shard_map` a row may continue `across` mesh axes."""
    top = row_max(lax.stop_gradient(z), axis)
    top = lax.pmax(top, across) if across else top
    peak = finite_or_zero(top)
    e = jnp.exp(z - peak)
    # As e ≤ 1, the floor drops the peak's own 1. XLA on the CPU would not fuse a comparison.
    total, others = sum_across((row_sum(e, axis), row_sum(e - jnp.floor(e), axis)), across)
    is_dominant = (total < 1.5) & (total - others > 0.5)
    return peak, jnp.where(top == jnp.inf, top, jnp.where(is_dominant, others, total - 1))


def merged_statistics(tops: Array, rests: Array, across: MeshAxes = ()) -> tuple[Array, Array]:
    """A row's `peak` and `rest`, from the largest logit and the `rest` of each of its parts."""
    peak, rest = softmax_statistics(tops, LAST, across)
    within = sum_across(row_sum(jnp.exp(tops - peak) * rests), across)
    return peak, jnp.where(rest == jnp.inf, rest, rest + within)


def log_total(rest: Array) -> Array:
    """`log Σ exp(z − peak)`, but 0 in a row with nothing left."""
    return jnp.log1p(jnp.where(rest == -1, 0, rest))


def log_sum_exp(peak: Array, rest: Array) -> Array:
    return jnp.where(rest == -1, -jnp.inf, peak + log_total(rest))


def probabilities(z: Array, peak: Array, rest: Array) -> Array:
    return normalized(jnp.exp(z - peak), 1 + rest)


def log_probabilities(z: Array, peak: Array, rest: Array) -> Array:
    return (z - peak) - log_total(rest)


def softmax_minus(q: Array, mass: Array, z: Array, peak: Array, rest: Array) -> Array:
    """`mass · softmax(z) − q`, where `mass = Σ q`, and 0 in a row with nothing left.

    Over the common denominator, the dominant class's two large terms cancel exactly.
    """
    return normalized((mass * jnp.exp(z - peak) - q) - q * rest, 1 + rest)


def where_possible(dy: Array, y: Array) -> Array:
    """`dy`, but 0 where the probability `y` is: `log` or `sqrt` send back NaN from there."""
    return jnp.where(y == 0, 0, dy)
