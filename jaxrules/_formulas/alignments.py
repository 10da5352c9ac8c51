"""CTC's forward-backward recursion, over all the ways to align some labels with the frames.

A path is in one of two states for each label: at the blank before it, or at the label itself. The
labels end with at least one `IGNORED`, whose blank is the one after the last true label.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrules._core.batching import max_over_examples
from jaxrules._core.rounding import upcast
from jaxrules._core.sharding import vary_like
from jaxrules._formulas.elementary import both_sigmoids, zero_where
from jaxrules._formulas.labels import one_hot
from jaxrules._formulas.softmax import SoftmaxStatistics, log_probabilities, masked, probabilities

# The logarithm of 0. It is finite, so that neither a difference nor a derivative of it is NaN.
IMPOSSIBLE = -1e30
_LIKELY = math.log(0.5)


class States(NamedTuple):
    """A number for each state of a path, in two arrays `[..., labels]`."""

    blank: Array
    label: Array


class Frames(NamedTuple):
    """Arrays `[..., frames, classes or 1]`. A frame of padding emits a blank for certain."""

    logits: Array
    stats: SoftmaxStatistics
    is_real: Array

    @property
    def z(self) -> Array:
        """The logits in at least float32, without whatever the padding holds."""
        return masked(upcast(self.logits), self.is_real, 0)


class Paths(NamedTuple):
    """How likely the frames so far are to lead to each state, and to have `strayed` from them all.

    The common `log_scale` is kept apart, or it would take the digits of a long sequence's states.
    """

    log_alpha: States
    log_scale: Array
    strayed: Array


def _shifted(x: Array, by: int, fill: float) -> Array:
    """Entry `i` is `x[..., i − by]`."""
    return lax.pad(x, jnp.array(fill, x.dtype), [(0, 0, 0)] * (x.ndim - 1) + [(by, -by, 0)])


def _logaddexp(a: Array, b: Array) -> Array:
    """Unlike `jnp.logaddexp` it needs no cases for infinities, which makes it faster."""
    return jnp.where(a >= b, a, b) + jnp.log(1 + jnp.exp(jnp.where(a >= b, b - a, a - b)))


def _may_skip_blank(labels: Array) -> Array:
    """Two equal labels in a row would merge without a blank between them."""
    return labels != _shifted(labels, 1, -1)


def _positions(labels: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, labels.shape, labels.ndim - 1)


def paths_at_start(labels: Array, like: Array) -> Paths:
    nowhere = jnp.full(labels.shape, IMPOSSIBLE, like.dtype)
    zeros = jnp.zeros(labels.shape[:-1], like.dtype)
    log_alpha = States(jnp.where(_positions(labels) == 0, 0, nowhere), nowhere)
    return vary_like(Paths(log_alpha, zeros, zeros), labels, like)


def _log_emissions(frames: Frames, labels: Array, blank: int) -> States:
    """The log-probability with which each frame emits each state's class."""
    logits, stats, is_real = frames.z, frames.stats, frames.is_real
    labels = labels[..., None, :]
    z = States(logits[..., blank, None], jnp.take_along_axis(logits, labels, -1, mode="clip"))
    log_p = States(*(jnp.maximum(log_probabilities(each, stats), IMPOSSIBLE) for each in z))
    return States(
        jnp.where(is_real, log_p.blank, 0),
        jnp.where(is_real & (labels >= 0), log_p.label, IMPOSSIBLE),
    )


def forward_recursion(
    paths: Paths, frames: Frames, labels: Array, blank: int
) -> tuple[Paths, States]:
    """The paths after these frames, and the log-odds that a path in a state was there a frame ago.

    A path stays, or comes from the state before. To a label it may also come from the label before.
    """
    may_skip = _may_skip_blank(labels)

    def step(alpha: States, log_p: States) -> tuple[States, Any]:
        from_label = _shifted(alpha.label, 1, IMPOSSIBLE)
        to_blank = _logaddexp(alpha.blank, from_label)
        from_before = jnp.where(may_skip, to_blank, alpha.blank)
        to_label = _logaddexp(alpha.label, from_before)
        shift = lax.stop_gradient(jnp.maximum(*alpha).max(-1, keepdims=True))
        after = States(to_blank - shift + log_p.blank, to_label - shift + log_p.label)
        return after, (States(alpha.blank - from_label, alpha.label - from_before), alpha, shift)

    log_p = jax.tree.map(lambda x: jnp.moveaxis(x, -2, 0), _log_emissions(frames, labels, blank))
    log_alpha, by_frame = lax.scan(step, paths.log_alpha, log_p)
    log_odds, before, shifts = by_frame
    log_scale = paths.log_scale + shifts.sum((0, -1))

    def with_these_frames() -> Array:
        log_scales = paths.log_scale[None, ..., None] + jnp.cumsum(shifts, 0) - shifts
        alpha = States(*(jnp.exp(each + log_scales) for each in before))
        return paths.strayed + _straying(alpha, frames, labels, blank)

    # Only a likely sequence needs to know what strayed, and no state can gain what all have lost.
    log_left = log_scale + jax.nn.logsumexp(_logaddexp(*log_alpha), -1)
    is_needed = max_over_examples(jnp.any(log_left > 2 * _LIKELY).astype(jnp.int32))
    strayed = lax.cond(is_needed, with_these_frames, lambda: paths.strayed)
    return Paths(log_alpha, log_scale, strayed), log_odds


def _straying(alpha: States, frames: Frames, labels: Array, blank: int) -> Array:
    """The probability that one of the frames emits a class that its path cannot take.

    It adds up the wrong classes, as 1 minus the right ones would cancel.
    """
    p = jnp.where(frames.is_real, probabilities(frames.z, frames.stats), 0)
    is_blank, is_own, is_following = (
        one_hot(each[..., None], p.shape[-1])
        for each in (jnp.full_like(labels, blank), labels, _shifted(labels, -1, -1))
    )
    from_blank, from_label = (
        jnp.matmul(jnp.moveaxis(each, 0, -1), p, precision=lax.Precision.HIGHEST) for each in alpha
    )
    wrong = zero_where(is_blank | is_own, from_blank + zero_where(is_following, from_label))
    return jnp.sum(wrong, (-2, -1))


def _is_final(labels: Array, label_lengths: Array) -> States:
    """A path ends at the last label, or at the blank after it."""
    remaining = label_lengths[..., None] - _positions(labels)
    return States(remaining == 0, remaining == 1)


def log_likelihood(paths: Paths, labels: Array, label_lengths: Array) -> tuple[Array, States]:
    """The log-probability of all the alignments, and the posterior of the state they end in.

    Near 1, the probability is taken as 1 minus that of the other paths, which keeps a tiny loss.
    """
    is_final, log_scale = _is_final(labels, label_lengths), paths.log_scale[..., None]
    at_blank, at_label = (
        jnp.where(final, each, IMPOSSIBLE).max(-1, keepdims=True)
        for final, each in zip(is_final, paths.log_alpha, strict=True)
    )
    log_p = (log_scale + _logaddexp(at_blank, at_label))[..., 0]
    alpha = States(*(jnp.exp(each + log_scale) for each in paths.log_alpha))
    unfinished = jax.tree.map(zero_where, is_final, alpha)
    failure = paths.strayed + jnp.sum(unfinished.blank + unfinished.label, -1)
    is_likely = log_p > _LIKELY
    log_p = jnp.where(is_likely, jnp.log1p(-jnp.where(is_likely, failure, 0)), log_p)
    shares = States(*both_sigmoids(at_blank - at_label))
    return log_p, jax.tree.map(lambda final, share: jnp.where(final, share, 0), is_final, shares)


def backward_recursion(
    gamma: States, log_odds: States, labels: Array, blank: int, classes: int
) -> tuple[States, Array]:
    """From the states' posterior after some frames: that before them, and each frame's classes'.

    This is `γ = α ⊙ β / Z`, without `β`: each state passes its `γ` back along its paths.
    """
    may_skip = _may_skip_blank(labels)

    def step(gamma: States, log_odds: States) -> tuple[States, States]:
        (blank_stayed, blank_came), (label_stayed, label_came) = map(both_sigmoids, log_odds)
        to_label = gamma.label * label_came
        to_blank = gamma.blank + jnp.where(may_skip, to_label, 0)
        before = States(
            to_blank * blank_stayed + jnp.where(may_skip, 0, to_label),
            gamma.label * label_stayed + _shifted(to_blank * blank_came, -1, 0),
        )
        return before, States(gamma.blank.sum(-1, keepdims=True), gamma.label)

    gamma, by_frame = lax.scan(step, gamma, log_odds, reverse=True)
    of_blank, of_labels = (jnp.moveaxis(x, 0, -2) for x in by_frame)
    is_class = one_hot(labels[..., None], classes).astype(of_labels.dtype)
    of_classes = jnp.matmul(of_labels, is_class, precision=lax.Precision.HIGHEST)
    return gamma, jnp.where(_positions(of_classes) == blank, of_blank, of_classes)
