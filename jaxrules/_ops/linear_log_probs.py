"""A linear layer fused with what training reads from its logits."""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jaxrules._core.call import Arrays, Call
from jaxrules._core.dtypes import at_least_float32
from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.sharding import sum_across
from jaxrules._core.validation import Number, as_array, as_integer, as_scalar
from jaxrules._formulas.elementary import (
    LAST,
    row_sum,
    soft_cap,
    soft_cap_grad,
    zero_where,
)
from jaxrules._formulas.head import head_gradients, head_logits
from jaxrules._formulas.information import best_class, entropy_grad, expected_gap, tempered
from jaxrules._formulas.labels import (
    IGNORED,
    at_ids,
    checked_labels,
    nan_where_invalid,
    nan_where_invalid_is_used,
    onto_ids,
)
from jaxrules._formulas.softmax import (
    MeshAxes,
    SoftmaxStatistics,
    probabilities,
    shifted_logits,
    softmax_minus,
)
from jaxrules._formulas.softmax_statistics import loss_statistics
from jaxrules._formulas.strong_zeros import masking_mul, strong_mul
from jaxrules._formulas.targets import local_labels
from jaxrules._ops.head import class_count, head_options, logits_reference, on_every_device
from jaxrules._ops.products import linear_operands
from jaxrules._tilings.tokens import Tokens

OP = "linear_log_probs"


class LogProbs(NamedTuple):
    log_probs: Array
    entropy: Array
    logsumexp: Array
    argmax: Array


jax.export.register_namedtuple_serialization(LogProbs, serialized_name="jaxrules.LogProbs")


def is_spoiled(ids: Array, lse: Array) -> Array:
    """Tokens that must not leak a NaN: those with only ignored ids, and no finite logits."""
    return jnp.all(ids == IGNORED, -1, keepdims=True) & ~jnp.isfinite(lse)


def if_used(cotangent: Array | None, grad: Array) -> Array | float:
    return 0.0 if cotangent is None else masking_mul(cotangent[..., None], grad)


def temperature_gradient(
    dz: Array,
    dlogsumexp: Array | None,
    z: Array,
    stats: SoftmaxStatistics,
    dropped: Array,
    temperature: Number,
) -> Array | None:
    """`−Σ dz·z / T`, less the maximum of `z`, which only the logsumexp's part of `dz` sees."""
    if not isinstance(temperature, Array):
        return None
    terms = strong_mul(dz, shifted_logits(z, stats))
    terms += if_used(dlogsumexp, probabilities(z, stats) * stats.max)
    return -jnp.sum(zero_where(dropped, terms)) / temperature


def linear_log_probs_forward(
    x: Array,
    weight: Array,
    bias: Array | None,
    ids: Array,
    *,
    transpose_weight: bool,
    precision: PrecisionLike,
    temperature: Number,
    softcap: Number | None,
    across: MeshAxes,
) -> tuple[tuple[Array, ...], dict]:
    logits = head_logits(x, weight, bias, transpose_weight, precision)
    z = tempered(soft_cap(logits, softcap), temperature)
    stats = loss_statistics(z, LAST, None, across)
    gap = expected_gap(z, stats, LAST, across)
    dropped = is_spoiled(ids, stats.logsumexp)
    chosen = sum_across(at_ids(z, local_labels(ids, z.shape[-1], across)), across)
    log_probs = zero_where(ids == IGNORED, shifted_logits(chosen, stats) - stats.log_sum)
    columns = stats.log_sum + gap, stats.logsumexp, best_class(logits, across)
    entropy, logsumexp, argmax = (zero_where(dropped, each)[..., 0] for each in columns)
    saved = {
        "logits": logits,
        "stats": stats,
        "gap": gap,
        "dropped": dropped,
    }
    return (nan_where_invalid(log_probs, ids), entropy, logsumexp, argmax), saved


def linear_log_probs_backward(
    dy: tuple[Array, Array | None, Array | None, None],
    x: Array,
    weight: Array,
    ids: Array,
    logits: Array,
    stats: SoftmaxStatistics,
    gap: Array,
    dropped: Array,
    *,
    transpose_weight: bool,
    precision: PrecisionLike,
    temperature: Number,
    softcap: Number | None,
    across: MeshAxes,
) -> tuple[Array, Array, Array, Array | None]:
    dlog_probs, dentropy, dlogsumexp, _ = dy
    z = tempered(soft_cap(logits, softcap), temperature)
    g = nan_where_invalid_is_used(zero_where(ids == IGNORED, dlog_probs), ids)
    at_classes = onto_ids(g, local_labels(ids, z.shape[-1], across), z.shape[-1])
    grad = entropy_grad(z, stats, gap)
    dz = (
        -softmax_minus(at_classes, row_sum(g), z, stats)
        + if_used(dentropy, grad)
        + if_used(dlogsumexp, probabilities(z, stats))
    )
    dcapped = dz if softcap is None else masking_mul(dz, soft_cap_grad(logits, softcap))
    dlogits = zero_where(dropped, tempered(dcapped, temperature))
    dx, dweight = head_gradients(
        dlogits, x, weight, ids, dropped, across, transpose_weight, precision
    )
    dbias = dlogits
    dtemperature = temperature_gradient(dz, dlogsumexp, z, stats, dropped, temperature)
    return dx, dweight, dbias, dtemperature


def linear_log_probs_reference(
    x: Array,
    weight: Array,
    ids: Array,
    *,
    bias: Array | None = None,
    transpose_weight: bool = False,
    temperature: Number = 1.0,
    softcap: Number | None = None,
    ignore_index: int | None = -100,
    chunk_size: int | None = None,
    precision: PrecisionLike = None,
    vocab_axis_name: Hashable | None = None,
) -> LogProbs:
    z = logits_reference(x, weight, bias, transpose_weight, precision, vocab_axis_name)
    z = (z if softcap is None else softcap * jnp.tanh(z / softcap)) / temperature
    ids = jnp.asarray(ids).astype(int)
    lse = jnp.log(jnp.exp(z).sum(-1))
    log_q = z - lse[..., None]
    rows = log_q if ids.ndim < z.ndim else log_q[..., None, :]
    log_probs = (jax.nn.one_hot(ids, z.shape[-1], dtype=z.dtype) * rows).sum(-1)
    log_probs = log_probs if ignore_index is None else log_probs * (ids != ignore_index)
    outputs = log_probs, -(jnp.exp(log_q) * log_q).sum(-1), lse, z.argmax(-1).astype(jnp.int32)
    return LogProbs(*(on_every_device(each, vocab_axis_name) for each in outputs))


def _has_an_id(_: Call, inputs: Arrays) -> Array:
    return jnp.any(inputs["ids"] != IGNORED, -1)


LINEAR_LOG_PROBS = declare(
    linear_log_probs_forward,
    linear_log_probs_backward,
    Tokens({"x": 0, "ids": IGNORED}, _has_an_id, "ids"),
    reference=linear_log_probs_reference,
    constants=("ids",),
    learned_options=("temperature",),
    output_dtype=at_least_float32,
    widen=False,
)


@register(LINEAR_LOG_PROBS)
def linear_log_probs(
    x: ArrayLike,
    weight: ArrayLike,
    ids: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    transpose_weight: bool = False,
    temperature: Number = 1.0,
    softcap: Number | None = None,
    ignore_index: int | None = -100,
    chunk_size: int | None = None,
    precision: PrecisionLike = None,
    vocab_axis_name: Hashable | None = None,
) -> LogProbs:
    """The log-probabilities of given ids under a linear layer, without storing all the logits.

    The op computes `z = (x @ W + bias) / temperature` and `p = softmax(z)` for one chunk of tokens
    at a time. It returns each token's `log p[id]`, entropy `H`, logsumexp `s` and argmax. Under
    `jit`, an output that you do not use costs nothing. If you use only `log_probs`, tokens whose
    ids are all ignored are skipped, within the limits that `linear_cross_entropy_loss` describes.

    Backward: for each token, `dz = dlog_probs·(onehot(id) − p) − dH·p ⊙ (log p + H) + ds·p`. Then
    `dx = dz @ Wᵀ / temperature` and `dW += xᵀ @ dz / temperature`. The logits are recomputed, so
    the two passes take four matrix products, or three with a frozen `weight`.

    Args:
        x: The hidden states, of shape `[..., features]`.
        weight: The weight `W`, of shape `[features, classes]`.
        ids: Integers of shape `[...]`, or `[..., k]` for `k` classes at each token. An id out of
            range raises an error, or under `jit` gives NaN.
        bias: An array of shape `[classes]`, or None. An entry of `-inf` masks its class, such as
            the padding of a vocabulary.
        transpose_weight: Whether the weight has the shape `[classes, features]`, as a tied
            embedding does.
        temperature: A positive number that divides the logits, after any `softcap`. It may be
            traced, and has the gradient `−Σ(dz ⊙ z) / temperature`.
        softcap: As in `cross_entropy_loss`.
        ignore_index: An id whose log-probability is returned as 0.
        chunk_size: The largest number of tokens in a chunk. For a large vocabulary, the default is
            about 512 on a CPU and a few thousand on an accelerator.
        precision: The precision of the matrix products in both passes, as in `jnp.matmul`.
        vocab_axis_name: As in `linear_cross_entropy_loss`.

    Returns:
        A named tuple of `log_probs`, with the shape of `ids`, and `entropy`, `logsumexp` and
        `argmax`, each with an entry for every token, ignored or not. The first three are
        differentiable and at least float32.

    Examples:
        >>> ids = jnp.array([3, -100])
        >>> out = jaxrules.linear_log_probs(jnp.ones((2, 8)), jnp.zeros((8, 4)), ids)
        >>> print(jnp.exp(out.log_probs), jnp.exp(out.entropy))
        [0.25 1.  ] [4. 4.]
    """
    x, weight, bias = linear_operands(OP, x, weight, bias, transpose_weight)
    options = head_options(OP, transpose_weight, chunk_size, precision, vocab_axis_name)
    options["temperature"] = as_scalar(OP, "temperature", temperature, positive=True)
    options["softcap"] = (
        softcap if softcap is None else as_scalar(OP, "softcap", softcap, positive=True)
    )
    tokens, shape = x.shape[:-1], as_array(OP, "ids", ids).shape
    if shape != tokens and (shape[:-1] != tokens or shape[-1:] == (0,)):
        raise ValueError(
            f"{OP}: `ids` must have shape {tokens} (one per token), or one more axis for several "
            f"per token, got {shape}"
        )
    if ignore_index is not None:
        ignore_index = as_integer(OP, "ignore_index", ignore_index)
    classes = class_count(OP, weight, transpose_weight) * lax.axis_size(options["across"])
    ids = checked_labels(OP, "ids", ids, classes, ignore_index=ignore_index)
    ids = ids[..., None] if shape == tokens else ids
    log_probs, *others = LINEAR_LOG_PROBS(x, weight, bias, ids, **options)
    return LogProbs(log_probs[..., 0] if shape == tokens else log_probs, *others)
