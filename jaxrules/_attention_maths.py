"""The products and masks of attention, with several query heads to each key head.

Queries are `[..., queries, heads, dim]`, keys `[..., keys, key heads, dim]`, and scores
`[..., heads, queries, keys]`.
"""

import functools

import jax.numpy as jnp
from jax import Array

from jaxrules._products import contract


def _grouped(x: Array, axis: int, key_heads: int) -> Array:
    """Split the heads into `[key heads, group]`."""
    return x.reshape(*x.shape[:axis], key_heads, x.shape[axis] // key_heads, *x.shape[axis + 1 :])


def scores(query: Array, key: Array) -> Array:
    """`Q·Kᵀ`."""
    s = contract("...tkgd,...skd->...kgts", _grouped(query, -2, key.shape[-2]), key, None)
    return s.reshape(*s.shape[:-4], query.shape[-2], *s.shape[-2:])


def mix(weights: Array, value: Array) -> Array:
    """`P·V`: for each query, a weighted sum over the keys."""
    grouped = _grouped(weights.astype(value.dtype), -3, value.shape[-2])
    y = contract("...kgts,...skd->...tkgd", grouped, value, None)
    return y.reshape(*y.shape[:-3], weights.shape[-3], value.shape[-1])


def mix_transposed(weights: Array, rows: Array, like: Array) -> Array:
    """`Pᵀ·X`: for each key, a weighted sum over the queries of every head that shares it."""
    key_heads = like.shape[-2]
    grouped = _grouped(weights.astype(rows.dtype), -3, key_heads)
    return contract("...kgts,...tkgd->...skd", grouped, _grouped(rows, -2, key_heads), None)


def per_query(statistic: Array) -> Array:
    """A statistic of the rows of scores, laid out like the queries."""
    return jnp.swapaxes(statistic, -2, -3)


def visible(
    mask: Array | None,
    query_ids: Array | None,
    key_ids: Array | None,
    query_positions: Array,
    key_positions: Array,
    window: tuple[int | None, int | None],
) -> Array | None:
    """Which keys each query sees, or None for all."""
    before, after = window
    conditions = [] if mask is None else [mask]
    if query_ids is not None and key_ids is not None:
        conditions.append(jnp.equal(query_ids, key_ids))
    if before is not None:
        conditions.append(query_positions - key_positions <= before)
    if after is not None:
        conditions.append(key_positions - query_positions <= after)
    return functools.reduce(jnp.logical_and, conditions) if conditions else None


# A product with a weight of 0 would still spread a NaN from a masked position, such as the unused
# part of a cache. So NaNs enter only through the scores, where the mask can stop them.


def finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def flagged(key: Array, value: Array) -> Array:
    """`key`, but NaN wherever it or its value is not finite."""
    return jnp.where(jnp.isfinite(key) & jnp.isfinite(value).all(-1, keepdims=True), key, jnp.nan)


def where_attending(dy: Array, total: Array) -> Array:
    """`dy`, but 0 for a query that sees nothing."""
    return jnp.where(per_query(total) == 0, 0, dy)
