"""Connectionist temporal classification."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxrules._core.dtypes import at_least_float32
from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.rounding import upcast
from jaxrules._core.sharding import mesh_of, spec_of, with_auto_axes
from jaxrules._core.validation import (
    REDUCTIONS,
    as_array,
    as_choice,
    as_flag,
    as_integer,
    as_integers,
    as_shaped,
    defer_check,
    known_value,
    with_rank,
)
from jaxrules._formulas.alignments import (
    IMPOSSIBLE,
    Frames,
    Paths,
    States,
    backward_recursion,
    forward_recursion,
    log_likelihood,
    paths_at_start,
)
from jaxrules._formulas.chunks import scan_chunks
from jaxrules._formulas.elementary import LAST, row_sum, zero_where
from jaxrules._formulas.labels import (
    IGNORED,
    INVALID,
    checked_labels,
    nan_where_invalid,
    nan_where_invalid_is_used,
)
from jaxrules._formulas.softmax import SoftmaxStatistics, masked, probabilities, shifted_logits
from jaxrules._formulas.softmax_statistics import softmax_statistics
from jaxrules._formulas.strong_zeros import masking_mul

LARGEST_SAVED_TABLE = 2**24  # entries, one for each frame and state of each sequence
CHUNK = 64  # frames. For a larger table the paths are saved once in so many.


def _is_real(logits: Array, logit_lengths: Array) -> Array:
    frame = lax.broadcasted_iota(jnp.int32, (*logits.shape[:-1], 1), logits.ndim - 2)
    return frame < logit_lengths[..., None, None]


def _with_an_end(labels: Array) -> Array:
    return lax.pad(labels, jnp.int32(IGNORED), [(0, 0, 0)] * (labels.ndim - 1) + [(0, 1, 0)])


def _saves_table(logits: Array, labels: Array) -> bool:
    entries = 2 * labels.size * logits.shape[-2]
    return jax.export.is_symbolic_dim(entries) or entries <= LARGEST_SAVED_TABLE


def _softmax_minus_posterior(frames: Frames, posterior: Array) -> Array:
    """Both add up to 1. So a dominant class, whose two terms would cancel, uses the others'."""
    z, stats = frames.z, frames.stats
    is_dominant = (shifted_logits(z, stats) == 0) & (stats.sum_exp_minus_one < 0.5)
    others = zero_where(is_dominant, probabilities(z, stats) - posterior)
    return jnp.where(is_dominant, -row_sum(others), others)


def ctc_loss_forward(
    logits: Array,
    labels: Array,
    logit_lengths: Array,
    label_lengths: Array,
    *,
    blank: int,
    zero_infinity: bool,
) -> tuple[Array, dict]:
    labels, is_real = _with_an_end(labels), _is_real(logits, logit_lengths)
    z = masked(upcast(logits), is_real, 0)
    frames, start = Frames(logits, softmax_statistics(z, LAST), is_real), paths_at_start(labels, z)

    def chunk(paths: Paths, frames: Frames) -> tuple[Paths, None, Paths]:
        return forward_recursion(paths, frames, labels, blank)[0], None, paths

    if _saves_table(logits, labels):
        paths, history = forward_recursion(start, frames, labels, blank)
    else:
        paths, _, history = scan_chunks(chunk, start, frames, axis=logits.ndim - 2, size=CHUNK)
    log_p, gamma = log_likelihood(paths, labels, label_lengths)
    is_impossible = (log_p < IMPOSSIBLE / 2) & (label_lengths != INVALID)
    loss = jnp.where(is_impossible, 0 if zero_infinity else jnp.inf, -log_p)
    saved = {"stats": frames.stats, "history": history, "gamma": gamma, "dropped": is_impossible}
    return nan_where_invalid(loss, label_lengths), saved


def ctc_loss_backward(
    dy: Array,
    logits: Array,
    labels: Array,
    logit_lengths: Array,
    label_lengths: Array,
    stats: SoftmaxStatistics,
    history: Any,
    gamma: States,
    dropped: Array,
    *,
    blank: int,
) -> Array:
    labels, is_real = _with_an_end(labels), _is_real(logits, logit_lengths)
    frames = Frames(logits, stats, is_real)

    def gradient(gamma: States, frames: Frames, log_odds: States) -> tuple[States, Array]:
        gamma, posterior = backward_recursion(gamma, log_odds, labels, blank, logits.shape[-1])
        return gamma, _softmax_minus_posterior(frames, posterior)

    def chunk(gamma: States, frames: Frames, paths: Paths) -> tuple[States, Array, None]:
        return *gradient(gamma, frames, forward_recursion(paths, frames, labels, blank)[1]), None

    if _saves_table(logits, labels):
        _, grad = gradient(gamma, frames, history)
    else:
        axis = logits.ndim - 2
        _, grad, _ = scan_chunks(chunk, gamma, frames, history, axis=axis, size=CHUNK, reverse=True)
    dy = nan_where_invalid_is_used(dy, label_lengths)[..., None, None]
    is_unused = dropped[..., None, None] | (~is_real & (label_lengths != INVALID)[..., None, None])
    return zero_where(is_unused, masking_mul(dy, grad))


def ctc_loss_reference(
    logits: Array,
    labels: Array,
    reduction: str = "mean",
    *,
    logit_lengths: Array | None = None,
    label_lengths: Array | None = None,
    blank: int = 0,
    zero_infinity: bool = False,
) -> Array:
    def likelihood(logits: Array, labels: Array, frames: Array, length: Array) -> Array:
        p = jnp.exp(logits) / jnp.exp(logits).sum(-1, keepdims=True)
        extended = jnp.full(2 * len(labels) + 1, blank).at[1::2].set(labels)
        s = jnp.arange(len(extended))
        ahead, differs = s[None] - s[:, None], extended[None] != extended[:, None]
        moves = ((ahead == 0) | (ahead == 1) | (ahead == 2) & differs).astype(p.dtype)

        def step(alpha: Array, t: Array) -> tuple[Array, None]:
            return jnp.where(t < frames, (alpha @ moves) * p[t, extended], alpha), None

        alpha, _ = lax.scan(step, (s == 0).astype(p.dtype), jnp.arange(len(p)))
        return jnp.where((s == 2 * length) | (s == 2 * length - 1), alpha, 0).sum()

    frames = logits.shape[-2] if logit_lengths is None else logit_lengths
    length = labels.shape[-1] if label_lengths is None else label_lengths
    p = jnp.vectorize(likelihood, signature="(t,k),(l),(),()->()")(logits, labels, frames, length)
    losses = jnp.where(p == 0, 0 if zero_infinity else jnp.inf, -jnp.log(jnp.where(p == 0, 1, p)))
    return {"none": losses, "sum": losses.sum(), "mean": losses.mean()}[reduction]


CTC_LOSS = declare(
    ctc_loss_forward,
    ctc_loss_backward,
    reference=ctc_loss_reference,
    constants=("labels", "logit_lengths", "label_lengths"),
    output_dtype=at_least_float32,
    not_upcast=lambda call: ("logits",),  # A loop or a branch would store their float32 copy.
    materialized_gradients=("logits",),
    notes="""A sequence that cannot be aligned has an infinite loss, or 0 with `zero_infinity`, and
    no gradient.

    A label or a length out of range raises an error, and so does a blank among the labels. Under
    `jit` it makes its sequence's loss NaN, and the gradient too, unless its dy is 0.""",
)


def _lengths(op: str, name: str, lengths: Any, batch: tuple[int, ...], most: int) -> Array:
    if lengths is None:
        return jnp.full(batch, most, jnp.int32)
    as_shaped(op, name, lengths, batch, "one per sequence")
    return checked_labels(op, name, lengths, most + 1)


def _labels(
    op: str, labels: Any, lengths: Any, batch: tuple[int, ...], classes: int, blank: int
) -> tuple[Array, Array]:
    """The labels, which are `IGNORED` beyond their lengths, and those. Either may be `INVALID`."""
    is_blank = as_integers(op, "labels", labels).astype(jnp.int32) == blank
    if is_blank.ndim == 0 or is_blank.shape[:-1] != batch:
        raise ValueError(
            f"{op}: `labels` must have logits' axes {batch} and a length, got {is_blank.shape}"
        )
    position = with_rank(jnp.arange(is_blank.shape[-1], dtype=jnp.int32), is_blank.ndim)
    lengths = _lengths(op, "label_lengths", lengths, batch, is_blank.shape[-1])
    is_label = position < lengths[..., None]
    labels = checked_labels(op, "labels", labels, classes, weights=is_label.astype(jnp.int32))
    if (known := known_value(is_blank & is_label)) is not None and known.any():
        raise ValueError(
            f"{op}: `labels` must not hold the blank, {blank}. For padding, pass `label_lengths`"
        )
    defer_check(lambda: is_blank & is_label)
    return jnp.where(is_label, jnp.where(is_blank, INVALID, labels), IGNORED), lengths


@register(CTC_LOSS)
def ctc_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    reduction: str = "mean",
    *,
    logit_lengths: ArrayLike | None = None,
    label_lengths: ArrayLike | None = None,
    blank: int = 0,
    zero_infinity: bool = False,
) -> Array:
    """The connectionist temporal classification (CTC) loss, for labels without an alignment.

    Each frame emits a class according to the softmax of its logits. Repeats are then merged, and
    blanks are removed. The loss is the negative log-probability that the result equals the labels.
    A loss near 0 stays accurate, which takes extra time when a sequence's loss is below about 1.4.

    Backward: `dlogits = dy·(softmax(logits) − posterior)`, where the posterior is the probability
    that a frame emitted a class, given the labels. Where two classes both fit a frame, the
    gradient's error is relative to the probability of the less likely one. The op saves two numbers
    for each frame and label. If there are more than 2²⁴ of those, it recomputes them in chunks.

    Args:
        logits: Unnormalized scores, of shape `[..., frames, classes]`. A logit of `-inf` rules its
            class out.
        labels: Integers of shape `[..., length]`. A label that is out of range or equals `blank`
            raises an error, or under `jit` makes its sequence's loss NaN. So does a length that is
            out of range.
        reduction: "mean", "sum" or "none". The mean is over the sequences. Unlike PyTorch's, it
            does not divide each loss by its number of labels.
        logit_lengths: The number of real frames in each sequence, as integers of shape `[...]`.
            Later frames may contain any values.
        label_lengths: The number of real labels in each sequence, as integers of shape `[...]`.
            Later labels may contain any values.
        blank: The class that stands for no label.
        zero_infinity: Whether a sequence that cannot be aligned has the loss 0 instead of infinity.
            Its gradient is 0 either way. An alignment needs a frame for each label, and one more
            between two equal neighbouring labels.

    Returns:
        The loss, in at least float32.

    Examples:
        >>> logits = jnp.array([[0.0, 0.0, -jnp.inf]] * 2)
        >>> print(f"{jaxrules.ctc_loss(logits, jnp.array([1])):.4f}")
        0.2877
    """
    op = "ctc_loss"
    logits = as_array(op, "logits", logits)
    as_choice(op, "reduction", reduction, REDUCTIONS)
    if logits.ndim < 2:
        raise ValueError(f"{op}: `logits` must be [..., frames, classes], got {logits.shape}")
    batch, (frames, classes) = logits.shape[:-2], logits.shape[-2:]
    blank = as_integer(op, "blank", blank, minimum=0)
    if blank >= classes:
        raise ValueError(f"{op}: `blank` must be one of the {classes} classes, got {blank}")
    logit_lengths = _lengths(op, "logit_lengths", logit_lengths, batch, frames)
    labels, label_lengths = _labels(op, labels, label_lengths, batch, classes, blank)
    is_invalid = (logit_lengths == INVALID) | jnp.any(labels == INVALID, -1)
    label_lengths = jnp.where(is_invalid, INVALID, label_lengths)

    rule = partial(CTC_LOSS, blank=blank, zero_infinity=as_flag(op, "zero_infinity", zero_infinity))
    # JAX would refuse the recursion's shifts on Explicit axes, so the compiler lays them out.
    rule = with_auto_axes(rule, mesh_of(logits, labels), PartitionSpec(*spec_of(logits)[:-2]))
    losses = rule(logits, labels, logit_lengths, label_lengths)
    if reduction == "none":
        return losses
    count = jax.core.max_dim(math.prod(batch), 1) if reduction == "mean" else 1
    return jnp.sum(losses) / jnp.asarray(count, losses.dtype)
