"""Softmax, its logarithms and its entropy."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrules._core.op import Op, declare
from jaxrules._core.registry import register
from jaxrules._core.rounding import upcast
from jaxrules._core.validation import Axis, as_array, as_axes, as_mask
from jaxrules._formulas.elementary import Axes, row_sum
from jaxrules._formulas.information import entropy_grad, expected_gap
from jaxrules._formulas.softmax import (
    SoftmaxStatistics,
    finite_row_max,
    log_probabilities,
    masked,
    minus_max,
    normalized,
    probabilities,
    softmax_minus,
    zero_where_y_is_zero,
)
from jaxrules._formulas.softmax_statistics import loss_statistics, softmax_statistics
from jaxrules._formulas.softmax_sums import guarded_mean_and_correction
from jaxrules._formulas.strong_zeros import masking_mul
from jaxrules._kernels.table import Choice, Implementation, choose_for_logits, logits_for_a_kernel
from jaxrules._ops.reductions import reduction_options, spread
from jaxrules._tilings.rows import Rows


def _over_rows(rule: Op, x: ArrayLike, axis: Axis, where: Any, **options: Any) -> Array:
    op = rule.name
    x = as_array(op, "x", x)
    axis, where = as_axes(op, axis, x.shape), as_mask(op, "where", where, x.shape)
    return rule(x, where, axis=axis, **options)


def softmax_forward(x: Array, where: Array | None, *, axis: Axes) -> Array:
    z = masked(x, where)
    e = jnp.exp(minus_max(z, finite_row_max(z, axis)))
    return normalized(e, row_sum(e, axis))


def softmax_backward(dy: Array, y: Array, *, axis: Axes) -> Array:
    mean, correction = guarded_mean_and_correction(dy, y, axis)
    return masking_mul(upcast(y), upcast(zero_where_y_is_zero(dy, y)) - mean - correction)


def softmax_reference(
    x: Array, axis: Any = -1, where: Array | None = None, *, implementation: Implementation = None
) -> Array:
    e = jnp.exp(x) if where is None else jnp.exp(x) * where
    return e / e.sum(axis, keepdims=True)


SOFTMAX = declare(
    softmax_forward,
    softmax_backward,
    Rows(needs_fusion_hints=True),
    materialized_gradients=("x",),
    backward_upcasts=True,  # A CPU would store float32 copies, to pass them to the guard's `cond`.
    reference=softmax_reference,
    constants=("where",),
    notes="""A row in which everything is masked gives zeros. An entry of probability 0 gets the
    gradient 0, whatever its dy is.""",
)


@register(SOFTMAX)
def softmax(
    x: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    implementation: Implementation = None,
) -> Array:
    """The softmax along `axis`, `eˣ / Σ(eˣ)`.

    Backward: `dx = y ⊙ (dy − Σ(dy ⊙ y))`. A second sum corrects the rounding error of the first,
    which would otherwise erase the gradient of a class whose probability is near 1. The op saves
    only its output.

    Args:
        x: The logits. An entry of `-inf` is masked.
        axis: The axis or axes to normalize over.
        where: Booleans that broadcast to `x`. False masks an entry.
        implementation: "xla", "mosaic" for the Mosaic GPU kernel, or None to choose automatically.

    Returns:
        Probabilities with the shape of `x`. A fully masked row is all zeros.

    Examples:
        >>> print(jaxrules.softmax(jnp.zeros(3), where=jnp.array([True, True, False])))
        [0.5 0.5 0. ]
    """
    return _over_rows(SOFTMAX, x, axis, where, implementation=implementation)


def log_softmax_forward(x: Array, where: Array | None, *, axis: Axes) -> tuple[Array, dict]:
    z = masked(x, where)
    stats = softmax_statistics(z, axis)
    y = log_probabilities(z, stats)
    return y, {"stats": stats}


def log_softmax_backward(
    dy: Array, x: Array, where: Array | None, stats: SoftmaxStatistics, *, axis: Axes
) -> Array:
    z = masked(x, where)
    g = masked(dy, where, 0)
    return masked(-softmax_minus(g, row_sum(g, axis), z, stats), where, 0)


def log_softmax_reference(
    x: Array, axis: Any = -1, where: Array | None = None, *, implementation: Implementation = None
) -> Array:
    y = x - jnp.log(jnp.sum(jnp.exp(x), axis, keepdims=True, where=where))
    return y if where is None else jnp.where(where, y, -jnp.inf)


LOG_SOFTMAX = declare(
    log_softmax_forward,
    log_softmax_backward,
    Rows(needs_fusion_hints=True),
    materialized_gradients=("x",),
    reference=log_softmax_reference,
    constants=("where",),
    notes="A masked entry gives −∞, also in a row in which everything is masked.",
)


@register(LOG_SOFTMAX)
def log_softmax(
    x: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    implementation: Implementation = None,
) -> Array:
    """The logarithm of the softmax along `axis`, `x − log Σ(eˣ)`.

    Backward: `dx = dy − softmax(x)·Σ(dy)`, for each row.

    Args:
        x: The logits.
        axis: The axis or axes to normalize over.
        where: Booleans that broadcast to `x`. False masks an entry.
        implementation: "xla", "mosaic" for the Mosaic GPU kernel, or None to choose automatically.

    Returns:
        Log-probabilities with the shape of `x`, and `-inf` at masked entries.

    Examples:
        >>> print(f"{jaxrules.log_softmax(jnp.array([20.0, 0.0]))[0]:.4e}")
        -2.0612e-09
    """
    return _over_rows(LOG_SOFTMAX, x, axis, where, implementation=implementation)


def squeezed(per_row: Array, x: Array, axis: Axes, keepdims: bool) -> Array:
    """A per-row value in the shape that a reduction of `x` has."""
    kept = per_row if x.ndim > 1 or not axis else per_row[None]
    return kept if keepdims else jnp.squeeze(kept, axis)


def logsumexp_forward(
    x: Array, where: Array | None, *, axis: Axes, keepdims: bool, implementation: Choice | None
) -> tuple[Array, dict]:
    stats = loss_statistics(masked(x, where), axis, implementation=implementation)
    y = squeezed(stats.logsumexp, x, axis, keepdims)
    return y, {"stats": stats}


def logsumexp_backward(
    dy: Array,
    x: Array,
    where: Array | None,
    stats: SoftmaxStatistics,
    *,
    axis: Axes,
    keepdims: bool,
) -> Array:
    p = probabilities(masked(x, where), stats)
    return masked(zero_where_y_is_zero(spread(dy, x.shape, axis, keepdims) * p, p), where, 0)


def logsumexp_reference(
    x: Array, axis: Any = None, *, implementation: Implementation = None, **options: Any
) -> Array:
    return jnp.log(jnp.sum(jnp.exp(x), axis, **options))


LOGSUMEXP = declare(
    logsumexp_forward,
    logsumexp_backward,
    not_upcast=logits_for_a_kernel,
    materialized_gradients=("x",),
    reference=logsumexp_reference,
    constants=("where",),
    notes="A row in which everything is masked gives −∞, with the gradient 0.",
)


@register(LOGSUMEXP)
def logsumexp(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The logarithm of the sum of exponentials along `axis`, `log Σ(eˣ)`.

    Backward: `dx = dy·softmax(x)`, for each row.

    Args:
        x: An array of any shape.
        axis: The axis or axes to reduce, or None for all.
        keepdims: Whether to keep the reduced axes, with size 1.
        where: Booleans that broadcast to `x`. False leaves an entry out of the sum.
        implementation: "xla", "mosaic" for the Mosaic GPU kernel, or None to choose automatically.

    Returns:
        The reduced array, with `-inf` for a fully masked row.

    Examples:
        >>> print(jax.grad(jaxrules.logsumexp)(jnp.array([1e8, 1e8])))
        [0.5 0.5]
    """
    op = "logsumexp"
    x = as_array(op, "x", x)
    options = reduction_options(op, x, axis, keepdims)
    where = as_mask(op, "where", where, x.shape)
    kernel = choose_for_logits(op, implementation, options["axis"], x=x, where=where)
    return LOGSUMEXP(x, where, implementation=kernel, **options)


def entropy_forward(logits: Array, where: Array | None, *, axis: Axes) -> tuple[Array, dict]:
    z = masked(logits, where)
    stats = loss_statistics(z, axis)
    gap = expected_gap(z, stats, axis, ())
    y = squeezed(stats.log_sum + gap, logits, axis, False)
    return y, {"stats": stats, "gap": gap}


def entropy_backward(
    dy: Array,
    logits: Array,
    where: Array | None,
    stats: SoftmaxStatistics,
    gap: Array,
    *,
    axis: Axes,
) -> Array:
    grad = entropy_grad(masked(logits, where), stats, gap)
    return masked(masking_mul(spread(dy, logits.shape, axis, False), grad), where, 0)


def entropy_reference(logits: Array, axis: Any = -1, where: Array | None = None) -> Array:
    log_q = logits - jnp.log(jnp.sum(jnp.exp(logits), axis, keepdims=True, where=where))
    return -jnp.sum(jnp.exp(log_q) * log_q, axis, where=where)


ENTROPY = declare(
    entropy_forward,
    entropy_backward,
    materialized_gradients=("logits",),
    reference=entropy_reference,
    constants=("where",),
    notes="A row in which everything is masked has the entropy 0, and the gradient 0.",
)


@register(ENTROPY)
def entropy(logits: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    """The entropy of `p = softmax(logits)` along `axis`, `y = −Σ(p ⊙ log p)`, in nats.

    Backward: `dlogits = −dy·p ⊙ (log p + y)` for each row, where `p` is recomputed and not saved.

    Args:
        logits: Unnormalized scores. An entry of `-inf` is masked.
        axis: The axis or axes of the classes.
        where: Booleans that broadcast to `logits`. False masks an entry.

    Returns:
        The entropy of each row. It stays accurate when it is close to 0.

    Examples:
        >>> print(f"{jaxrules.entropy(jnp.array([30.0, 0.0, -jnp.inf])):.4e}")
        2.9009e-12
    """
    logits = as_array("entropy", "logits", logits)
    return _over_rows(ENTROPY, logits, axis, where)
