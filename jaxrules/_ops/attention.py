"""Scaled dot-product attention."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jaxrules._core.dtypes import promoted_float
from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.validation import Number, as_flag, as_precision, with_rank
from jaxrules._formulas.attention import (
    attention_logits,
    end_of_row_kernel,
    logits_backward,
    matmul_tn,
    per_query,
    scaled_by,
    scores,
    weighted_mean,
    where_attended,
)
from jaxrules._formulas.attention_dropout import Dropout, dropout_mask, dropped, rescaled
from jaxrules._formulas.attention_mask import Mask
from jaxrules._formulas.attention_rows import Rows, exponentials, row_softmax, without_dominant_key
from jaxrules._formulas.attention_totals import (
    logsumexp_backward,
    sink_fractions,
    totals_backward,
    with_totals,
)
from jaxrules._formulas.matmuls import plus
from jaxrules._formulas.softmax import masked, zero_where_y_is_zero
from jaxrules._formulas.softmax_sums import mean_and_correction
from jaxrules._formulas.strong_zeros import masking_mul
from jaxrules._ops import attention_arguments as arguments
from jaxrules._ops.attention_arguments import OP
from jaxrules._tilings.flash import FlashOrScores


def dot_product_attention_forward(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    sinks: Array | None,
    mask: Mask,
    dropout: Dropout | None,
    *,
    scale: Number,
    softcap: Number | None,
    precision: PrecisionLike,
    return_residual: bool,
    masks_tangents: bool = True,
) -> Any:
    _, z = attention_logits(query, key, bias, mask, scale, softcap, precision)
    e, rows = exponentials(z, mask.key_positions)
    e = end_of_row_kernel(e.astype(value.dtype))
    y = rescaled(weighted_mean(e, dropout_mask(dropout), value, precision), dropout)
    return with_totals(y, rows, sinks, return_residual), {"rows": rows}


def dot_product_attention_backward(
    dy: Any,
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    sinks: Array | None,
    mask: Mask,
    dropout: Dropout | None,
    rows: Rows | None,
    *,
    scale: Number,
    softcap: Number | None,
    precision: PrecisionLike,
    return_residual: bool,
    masks_tangents: bool,
) -> tuple[Array | None, ...]:
    s, z = attention_logits(query, key, bias, mask, scale, softcap, precision)
    p, rows = row_softmax(z, mask.key_positions, rows)
    (to_keys, _), keep = sink_fractions(rows, sinks), dropout_mask(dropout)
    dy, dlse = dy if return_residual else (dy, None)
    dy = masked(dy, per_query(mask.attending(bias) if rows.mean is None else ~rows.is_empty), 0)
    dp = scaled_by(to_keys, rescaled(dropped(scores(dy, value, precision), keep), dropout))
    dp = zero_where_y_is_zero(dp, p)
    mean, correction = mean_and_correction(dp, p) if rows.mean is None else (rows.mean, 0)
    dtotal, dsinks = totals_backward(mean, per_query(dlse), rows, sinks)
    dz = plus(masking_mul(p, dp - mean - correction), logsumexp_backward(dtotal, p))
    dz = without_dominant_key(dz, mask.key_positions, rows)
    dquery, dkey, dscale = logits_backward(dz, s, query, key, scale, softcap, precision)
    weights = scaled_by(to_keys, rescaled(dropped(p, keep), dropout))
    dvalue = matmul_tn(end_of_row_kernel(weights.astype(value.dtype)), dy, value, precision)
    dvalue = where_attended(dvalue, z) if masks_tangents else dvalue
    dbias = dz
    return dquery, dkey, dvalue, dbias, dsinks, dscale


def dot_product_attention_reference(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    scale: Number | None = None,
    is_causal: bool = False,
    local_window_size: Any = None,
    segment_ids: Any = None,
    softcap: Number | None = None,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    query_offset: Any = 0,
    sinks: Any = None,
    dropout_rate: float = 0.0,
    dropout_key: Any = None,
    broadcast_dropout: bool = False,
    precision: PrecisionLike = None,
    return_residual: bool = False,
    implementation: Any = None,
    dropout_rng: Any = None,
    deterministic: bool = False,
) -> Any:
    def per_sequence(x: Any) -> Array:
        return jnp.asarray(x).astype(int)[..., None, None, None]

    group = query.shape[-2] // key.shape[-2]
    key, value = jnp.repeat(key, group, -2), jnp.repeat(value, group, -2)
    z = jnp.einsum("...thd,...shd->...hts", 1.0 * query, key, precision=precision)
    z = z / math.sqrt(query.shape[-1] or 1) if scale is None else z * scale
    z = z if softcap is None else softcap * jnp.tanh(z / softcap)
    e = jnp.exp(z if bias is None else z + bias)
    rows, columns = jnp.arange(query.shape[-3])[:, None], jnp.arange(key.shape[-3])
    ahead = columns - (rows + per_sequence(query_offset))
    if mask is not None:
        e = e * mask
    if is_causal:
        e = e * (ahead <= 0)
    if local_window_size is not None:
        sides = local_window_size
        sides = sides if isinstance(sides, Sequence) else (sides, sides)
        before, after = (min(int(side), 2**31 - 1) for side in sides)
        e = e * (-before <= ahead) * (ahead <= after)
    if segment_ids is not None:
        of_query, of_key = segment_ids if isinstance(segment_ids, tuple) else (segment_ids,) * 2
        e = e * (of_query[..., None, :, None] == of_key[..., None, None, :])
    if query_seq_lengths is not None:
        e = e * (rows < per_sequence(query_seq_lengths))
    if key_value_seq_lengths is not None:
        e = e * (columns < per_sequence(key_value_seq_lengths))
    e = e.reshape(z.shape)  # a mask or a bias may have a batch axis of 1 that the queries lack
    total = e.sum(-1) if sinks is None else e.sum(-1) + jnp.exp(sinks)[:, None]
    divisor = jnp.where(total > 0, total, 1)
    p = e / divisor[..., None]
    if dropout_rate and not deterministic:
        dropout_key = dropout_rng if dropout_key is None else dropout_key
        with jax.threefry_partitionable(True):
            shape = p.shape[-2:] if broadcast_dropout else p.shape
            keep = jax.random.bernoulli(dropout_key, jnp.float32(1 - dropout_rate), shape)
        p = p * keep / ((1 - dropout_rate) or 1)
    y = jnp.einsum("...hts,...shd->...thd", p, value, precision=precision)
    return (y, jnp.where(total > 0, jnp.log(divisor), -jnp.inf).mT) if return_residual else y


DOT_PRODUCT_ATTENTION = declare(
    dot_product_attention_forward,
    dot_product_attention_backward,
    FlashOrScores(),
    reference=dot_product_attention_reference,
    constants=("mask", "dropout"),
    learned_options=("scale",),
    output_dtype=lambda query, key, value, bias, sinks: promoted_float(query, key, value),
    widen=False,
    notes="""A query that sees nothing gives zeros.

    A key head that several query heads share gets the sum of their gradients.""",
)


@register(DOT_PRODUCT_ATTENTION)
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: Number | None = None,
    is_causal: bool = False,
    local_window_size: int | tuple[int, int] | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    softcap: Number | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    query_offset: ArrayLike = 0,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    broadcast_dropout: bool = False,
    precision: PrecisionLike = None,
    return_residual: bool = False,
    implementation: Literal["xla", "cudnn", "splash"] | None = None,
    dropout_rng: Array | None = None,
    deterministic: bool = False,
) -> Any:
    """Scaled dot-product attention, in memory that is linear in the sequence length.

    For each head, the scores are `S = scale·(Q @ Kᵀ) + bias`, where `Q`, `K` and `V` are the
    queries, keys and values. The output is `y = P @ V`, with `P = softmax(S)`. Long sequences are
    processed in tiles of scores, and tiles that are entirely masked are skipped.

    Backward: recompute `P`, then `dV = Pᵀ @ dy`, `dP = dy @ Vᵀ`, `dS = P ⊙ (dP − Σ_row(dP ⊙ P))`,
    `dQ = scale·(dS @ K)` and `dK = scale·(dSᵀ @ Q)`.

    Args:
        query: The queries, of shape `[..., queries, heads, d_k]`, where `d_k` is the head size.
        key: The keys, of shape `[..., keys, key heads, d_k]`. With fewer key heads than query
            heads, consecutive query heads share a key head, as in grouped-query attention.
        value: The values, of shape `[..., keys, key heads, d_v]`.
        bias: An array that is added to the scores, after `softcap`. It must broadcast to
            `[..., heads, queries, keys]`.
        mask: Booleans that broadcast to the same shape. False hides a key from a query.
        scale: The factor for the scores, by default `1 / √d_k`. It may be traced, and has a
            gradient.
        is_causal: Whether query `i` attends only to the keys up to `i`.
        local_window_size: A pair `(before, after)`, or one number for both. Query `i` then attends
            only to the keys from `i − before` to `i + after`.
        segment_ids: For packed sequences, integers of shape `[..., length]`, or a pair of such
            arrays for the queries and the keys. A query attends only to the keys of its own
            segment.
        softcap: If given, each scaled score `s` is replaced by `softcap·tanh(s / softcap)`. It may
            be traced.
        query_seq_lengths: The number of real queries in each sequence, as integers that broadcast
            to the batch axes. Later queries attend to nothing.
        key_value_seq_lengths: The number of real keys in each sequence. Later keys are hidden.
        query_offset: The position of the first query among the keys, as when decoding with a cache.
            `is_causal` and `local_window_size` then place query `i` at `i + query_offset`. It is an
            integer, or integers that broadcast to the batch axes.
        sinks: Attention sinks, of shape `[heads]`. Each is an extra, unscaled logit in every row's
            softmax, with no value vector.
        dropout_rate: The probability that an entry of `P` is dropped, as a Python number in
            `[0, 1]`. The other entries are divided by `1 − dropout_rate`.
        dropout_key: A random key. Under JAX's default random settings, the dropout mask is the one
            that Flax draws: `jax.random.bernoulli` of shape `[..., heads, queries, keys]`. Each
            pass draws it tile by tile, and it is never stored.
        broadcast_dropout: Whether all sequences and heads share one dropout mask.
        precision: The precision of the matrix products in both passes, as in `jnp.matmul`.
        return_residual: Whether to return each row's logsumexp too.
        implementation: "xla", or flash attention from "cudnn" (NVIDIA GPUs) or "splash" (TPUs).
            None chooses flash attention for half-precision calls that suit it, and "xla" otherwise.
            In flash attention, a causal mask or a window alone does not stop a NaN in a hidden key
            from reaching other queries.
        dropout_rng: Flax's name for `dropout_key`, so that the op can be a Linen `attention_fn`.
        deterministic: Whether to turn dropout off, as in Flax.

    Returns:
        An array of shape `[..., queries, heads, d_v]`, with zeros for a query that attends to
        nothing. With `return_residual`, a pair of that array and the logsumexp, of shape
        `[..., queries, heads]`. The logsumexp is differentiable and at least float32. It includes
        the sink, ignores dropout, and is −∞ for an empty row.

    Examples:
        >>> q = k = jnp.zeros((3, 1, 4))
        >>> v = jnp.arange(3.0).reshape(3, 1, 1)
        >>> print(jaxrules.dot_product_attention(q, k, v, is_causal=True).ravel())
        [0.  0.5 1. ]
        >>> second = {"is_causal": True, "query_offset": 1}
        >>> print(jaxrules.dot_product_attention(q[:1], k, v, **second))
        [[[0.5]]]
    """
    q, k, v = arguments.operands(query, key, value)
    shape = (*q.shape[:-3], q.shape[-2], q.shape[-3], k.shape[-3])
    rows = with_rank(jnp.arange(shape[-2])[:, None], q.ndim)
    columns = with_rank(jnp.arange(shape[-1]), q.ndim)
    bias, mask = arguments.bias_and_mask(bias, mask, shape)
    query_mask = arguments.within("query_seq_lengths", query_seq_lengths, rows, shape)
    key_mask = arguments.within("key_value_seq_lengths", key_value_seq_lengths, columns, shape)
    ids = arguments.segments(segment_ids, shape)
    window, offset = arguments.window_and_offset(is_causal, local_window_size, query_offset, shape)
    sinks = arguments.sinks_by_head(sinks, shape)
    if dropout_rng is not None and dropout_key is not None:
        raise ValueError(f"{OP}: `dropout_rng` is another name for `dropout_key`, got both")
    dropout_key = dropout_rng if dropout_key is None else dropout_key
    dropout_rate = 0.0 if deterministic else dropout_rate
    dropout = arguments.dropout_of(dropout_rate, dropout_key, broadcast_dropout, columns, shape)
    scale = (
        max(q.shape[-1], 1) ** -0.5 if scale is None else arguments.scalar("scale", scale, shape)
    )
    softcap = (
        None if softcap is None else arguments.scalar("softcap", softcap, shape, positive=True)
    )
    return_residual = as_flag(OP, "return_residual", return_residual)

    extras = {  # what a flash kernel may refuse
        "bias": bias,
        "mask": mask,
        "segment_ids": segment_ids,
        "softcap": softcap,
        "a traced scale": scale if isinstance(scale, Array) else None,
        "a traced softcap": softcap if isinstance(softcap, Array) else None,
        "query_seq_lengths": query_mask,
        "key_value_seq_lengths": key_mask,
        # To a kernel a number is just another window, if that still holds the diagonal.
        "query_offset": query_offset if any((side or 0) < 0 for side in window) else offset,
        "sinks": sinks,
        "dropout_rate": dropout,
        "precision": None if arguments.is_default_precision(precision) else precision,
        "return_residual": return_residual or None,
    }
    result = DOT_PRODUCT_ATTENTION(
        *(q, k, v, bias, sinks),
        Mask(rows, columns, window, mask, query_mask, key_mask, *ids, offset),
        dropout,
        scale=scale,
        softcap=softcap,
        precision=as_precision(OP, precision),
        return_residual=return_residual,
        implementation=implementation,
        extras=tuple(name for name, x in extras.items() if x is not None),
    )
    return (result[0], result[1][..., 0]) if return_residual else result
