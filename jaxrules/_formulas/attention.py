"""The matmuls of attention, with several query heads to each key head.

Queries are `[..., queries, heads, dim]`, keys `[..., keys, key heads, dim]`, and scores
`[..., heads, queries, keys]`.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import Precision, PrecisionLike

from jaxrules._core.dispatch import dispatch
from jaxrules._core.dtypes import at_least_float32, cast, is_half
from jaxrules._core.fusion import can_fuse_rows, with_row_reduction
from jaxrules._core.rounding import upcast
from jaxrules._core.validation import Number
from jaxrules._formulas.attention_dropout import dropped
from jaxrules._formulas.attention_mask import Mask
from jaxrules._formulas.elementary import nan_where, row_sum, soft_cap, soft_cap_grad
from jaxrules._formulas.matmuls import contract, plus
from jaxrules._formulas.softmax import masked, normalized
from jaxrules._formulas.strong_zeros import zero_at

_FEWEST_FUSED_QUERIES = 64

# Each matmul below leaves the scores in their own layout and transposes only the small arrays.


def _by_key_head(x: Array, key_heads: int) -> Array:
    """`[..., heads, queries, n]` as one matrix for each key head."""
    *batch, heads, queries, n = x.shape
    # Under `vmap` over an Explicit axis, JAX 0.10 cannot split and merge axes in one reshape.
    x = x.reshape(*batch, key_heads, heads // key_heads, queries, n)
    return x.reshape(*batch, key_heads, heads // key_heads * queries, n)


def _by_head(x: Array, heads: int, queries: int) -> Array:
    """The inverse of `_by_key_head`."""
    *batch, key_heads, _, n = x.shape
    return x.reshape(*batch, key_heads, heads // key_heads, queries, n).reshape(
        *batch, heads, queries, n
    )


def _heads_first(x: Array) -> Array:
    return jnp.swapaxes(x, -2, -3)


def scores(query: Array, key: Array, precision: PrecisionLike) -> Array:
    """`Q @ Kᵀ`."""
    query = _heads_first(query)
    matrices = _by_key_head(query, key.shape[-2])
    s = contract("...td,...sd->...ts", matrices, _heads_first(key), precision)
    s = _by_head(s, *query.shape[-3:-1])
    # On a GPU, the kernel that works on the rows would stop short at this reshape.
    return dispatch(lambda s: s, cuda=lax.optimization_barrier if _has_many_rows(s) else None)(s)


def _has_many_rows(s: Array) -> bool:
    """Whether scores have enough queries for a GPU to gain from fusing the work on each."""
    return not jax.export.is_symbolic_dim(s.shape[-2]) and s.shape[-2] >= _FEWEST_FUSED_QUERIES


def end_of_row_kernel(s: Array) -> Array:
    """`s`, which from here on only matmuls read. A GPU makes it in one kernel."""
    fuses = _has_many_rows(s) and can_fuse_rows(s, s.shape[-1])
    fused = (lambda s: lax.optimization_barrier(with_row_reduction(s))) if fuses else None
    return dispatch(lambda s: s, cuda=fused)(s)


def matmul_pv(weights: Array, value: Array, precision: PrecisionLike) -> Array:
    """`P @ V`: for each query, a weighted sum over the keys."""
    matrices = _by_key_head(weights.astype(value.dtype), value.shape[-2])
    y = contract("...ts,...sd->...td", matrices, _heads_first(value), precision)
    return _heads_first(_by_head(y, *weights.shape[-3:-1]))


def weighted_mean(e: Array, keep: Array | None, value: Array, precision: PrecisionLike) -> Array:
    """`P @ V`, for weights `e` that do not sum to 1 yet. Dropped ones still count in the sum."""
    total = per_query(row_sum(upcast(e)))
    return normalized(matmul_pv(dropped(e, keep), value, precision), total)


def matmul_ds_k(ds: Array, key: Array, precision: PrecisionLike) -> Array:
    """`dS @ K`, in float32. A row of `dS` sums to 0, which cancels what the keys have in common.

    Rounded to half precision it no longer would, and trained keys have much in common.
    """
    return matmul_pv(ds, key.astype(ds.dtype), upcast_precision(key, precision))


def upcast_precision(x: Array, precision: PrecisionLike) -> PrecisionLike:
    """That of a matmul with `x` upcast. By default, a TPU would round to bfloat16 again."""
    return Precision.HIGH if is_half(x) and precision is None else precision


def matmul_tn(weights: Array, rows: Array, like: Array, precision: PrecisionLike) -> Array:
    """`Pᵀ @ X`: for each key, a weighted sum over the queries of every head that shares it."""
    matrices = _by_key_head(weights.astype(rows.dtype), like.shape[-2])
    rows = _by_key_head(_heads_first(rows), like.shape[-2])
    return jnp.moveaxis(contract("...td,...ts->...ds", rows, matrices, precision), -1, -3)


def attention_logits(
    query: Array,
    key: Array,
    bias: Array | None,
    mask: Mask,
    scale: Number,
    softcap: Number | None,
    precision: PrecisionLike,
) -> tuple[Array, Array]:
    """The scaled scores, and what the softmax gets: those capped, with the bias, and masked."""
    # In this order: on a GPU, `scale * key_factors` would be a kernel of its own in each tile.
    s = scaled_by(mask.key_factors, scores(query, key, precision) * scale)
    visible = mask.visible()
    if visible is not None:  # A CPU would compare the positions again for each head.
        visible = dispatch(lambda x: x, cpu=lax.optimization_barrier)(visible)
    return s, masked(plus(soft_cap(s, softcap), bias), visible)


def logits_backward(
    dz: Array,
    s: Array,
    query: Array,
    key: Array,
    scale: Number,
    softcap: Number | None,
    precision: PrecisionLike,
) -> tuple[Array, Array, Array | None]:
    """The gradients of the query, the key and a traced scale, from that of the logits."""
    ds = end_of_row_kernel(dz * soft_cap_grad(finite(s), softcap))
    ds_k, query = matmul_ds_k(ds, key, precision), cast(finite(query), ds.dtype)
    # `Σ dS ⊙ (Q @ Kᵀ)` is `Σ (dS @ K) ⊙ Q`, which needs no matmul of its own.
    dscale = jnp.sum(ds_k * query, keepdims=True) if isinstance(scale, Array) else None
    return scale * ds_k, scale * matmul_tn(ds, query, key, precision), dscale


def scaled_by(factor: Array | None, x: Array) -> Array:
    return x if factor is None else factor * x


def per_query(statistic: Any) -> Any:
    """A statistic of the rows of scores, laid out like the queries, or back. None stays None."""
    return None if statistic is None else _heads_first(statistic)


# A product with a weight of 0 would still spread a NaN from a masked position, such as the unused
# part of a cache. So NaNs enter only through the scores, where the mask can stop them.


def finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def bad_keys(key: Array, value: Array) -> Array:
    """`[..., keys, key heads]`: where the key or its value is not finite."""
    return ~(jnp.isfinite(key).all(-1) & jnp.isfinite(value).all(-1))


def with_finite_keys(
    query: Array, key: Array, value: Array, mask: Mask, **_: Any
) -> dict[str, Any]:
    """The keys and values made finite, with `key_factors` that are NaN where they were not."""
    is_bad = jnp.swapaxes(bad_keys(key, value), -1, -2)
    factors = nan_where(is_bad, jnp.ones((), at_least_float32(key)))
    factors = jnp.repeat(factors, query.shape[-2] // key.shape[-2], -2)[..., None, :]
    return {"key": finite(key), "value": finite(value), "mask": replace(mask, key_factors=factors)}


def where_attended(dvalue: Array, z: Array) -> Array:
    """`dvalue`. Forward mode is to skip a value that no query sees, or that is not finite."""
    is_used = _by_key_head(z > -jnp.inf, dvalue.shape[-2]).any(-2)
    return zero_at(dvalue, ~jnp.swapaxes(is_used, -1, -2)[..., None])
