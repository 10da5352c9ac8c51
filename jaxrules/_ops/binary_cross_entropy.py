"""Binary cross-entropy, of probabilities and of logits."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrules._core.dtypes import at_least_float32
from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.validation import as_array, broadcastable_to
from jaxrules._formulas.elementary import both_sigmoids, both_softpluses, mul_zero_inf, softplus
from jaxrules._formulas.strong_zeros import masking_mul
from jaxrules._ops.losses import EMPTY_MEAN, loss_operands, unreduce

BCE_CLAMP = 1e-7


def unless_masked(value: Array, weights: Array | None) -> Array:
    return value if weights is None else jnp.where((weights == 0) & ~jnp.isfinite(value), 0, value)


def weighted(value: Array, weights: Array | None) -> Array:
    return value if weights is None else weights * unless_masked(value, weights)


def averaged(value: Array, like: Array, weights: Array | None, reduction: str) -> Array:
    if weights is None or reduction != "mean":
        return unreduce(value, like, reduction)
    total = jnp.broadcast_to(weights, like.shape).sum()
    return value * jnp.where(total == 0, 0, 1 / jnp.where(total == 0, 1, total))


def reduce(losses: Array, weights: Array | None, reduction: str) -> Array:
    parts = weighted(losses, weights)
    return averaged(parts if reduction == "none" else parts.sum(), losses, weights, reduction)


def weights_grad(losses: Array, weights: Array | None, reduction: str) -> Array:
    mean = reduce(losses, weights, reduction) if reduction == "mean" else 0
    return unless_masked(losses, weights) - mean


def _factors(op: str, name: str, value: Any, like: Array) -> Array | None:
    return (
        None if value is None else broadcastable_to(op, name, as_array(op, name, value), like.shape)
    )


def _reduced_reference(losses: Array, reduction: str, weights: Array | None) -> Array:
    weights = jnp.ones_like(losses) * (1 if weights is None else weights)
    losses = weights * losses
    return {"none": losses, "mean": losses.sum() / weights.sum(), "sum": losses.sum()}[reduction]


def clamp(p: Array) -> Array:
    return jnp.clip(p, BCE_CLAMP, 1 - BCE_CLAMP)


def binary_cross_entropy(p: Array, complement: Array, target: Array) -> Array:
    """`−t·log p − (1 − t)·log(1 − p)`, from the smaller of `p` and `1 − p`: it has more digits."""
    smaller = jnp.where(p < 0.5, p, complement)
    of_smaller, of_larger = -jnp.log(smaller), -jnp.log1p(-smaller)
    return jnp.where(
        p < 0.5,
        target * of_smaller + (1 - target) * of_larger,
        target * of_larger + (1 - target) * of_smaller,
    )


def minus_target(p: Array, complement: Array, target: Array) -> Array:
    """`p − target`, likewise."""
    return jnp.where(p < 0.5, p - target, (1 - target) - complement)


def bce_loss_forward(
    prediction: Array, target: Array, weights: Array | None, *, reduction: str
) -> Array:
    p = clamp(prediction)
    q = clamp(1 - prediction)
    losses = binary_cross_entropy(p, q, target)
    return reduce(losses, weights, reduction)


def bce_loss_backward(
    dy: Array, prediction: Array, target: Array, weights: Array | None, *, reduction: str
) -> tuple[Array, ...]:
    p = clamp(prediction)
    q = clamp(1 - prediction)
    factor = averaged(dy, prediction, weights, reduction)
    dprediction = masking_mul(factor, weighted(minus_target(p, q, target) / (p * q), weights))
    dtarget = masking_mul(factor, weighted(jnp.log(q / p), weights))
    losses = binary_cross_entropy(p, q, target)
    dweights = masking_mul(factor, weights_grad(losses, weights, reduction))
    return dprediction, dtarget, dweights


def bce_loss_reference(
    prediction: Array, target: Array, reduction: str = "mean", *, weights: Array | None = None
) -> Array:
    p, t = 1.0 * jnp.asarray(prediction), 1.0 * jnp.asarray(target)
    fixed = lax.stop_gradient(p)
    p = jnp.clip(fixed, 1e-7, 1 - 1e-7) + (p - fixed)  # clamped, with its gradient kept
    return _reduced_reference(-t * jnp.log(p) - (1 - t) * jnp.log(1 - p), reduction, weights)


BCE_LOSS = declare(
    bce_loss_forward,
    bce_loss_backward,
    materialized_gradients=("prediction",),
    reference=bce_loss_reference,
    output_dtype=at_least_float32,
    notes=f"""Outside the clamp, the gradient is on purpose the one at the clamped point, and
    not 0. So a saturated prediction still learns. {EMPTY_MEAN}""",
)


@register(BCE_LOSS)
def bce_loss(
    prediction: ArrayLike,
    target: ArrayLike,
    reduction: str = "mean",
    *,
    weights: ArrayLike | None = None,
) -> Array:
    """The binary cross-entropy of probabilities. If you have logits, use `bce_with_logits_loss`.

    For a prediction `p` and a target `t`, the loss is `−t ⊙ log p − (1 − t) ⊙ log(1 − p)`.

    Backward: `dp = dy·(p − t) / (p ⊙ (1 − p))` and `dt = dy·log((1 − p) / p)`. For a mean, the
    gradients are also divided by the total weight.

    Args:
        prediction: Probabilities. They are clamped to `[1e-7, 1 − 1e-7]`, and the gradient is
            evaluated at the clamped value.
        target: Probabilities, or labels of 0 and 1, with the same shape.
        reduction: "mean", "sum" or "none".
        weights: A factor for each entry's loss, which broadcasts to `prediction`. A weight of 0
            masks its entry. The mean divides by the total weight, whereas PyTorch's divides by the
            number of entries.

    Returns:
        The loss, in at least float32.

    Examples:
        >>> print(jax.grad(jaxrules.bce_loss)(0.25, 1.0))
        -4.0
    """
    operands = loss_operands("bce_loss", prediction, target, reduction)
    weights = _factors("bce_loss", "weights", weights, operands[0])
    return BCE_LOSS(*operands, weights, reduction=reduction)


def logit_losses(logits: Array, target: Array, pos_weight: Array | None) -> Array:
    return both_softpluses(
        logits, target if pos_weight is None else pos_weight * target, 1 - target
    )


def logit_grads(logits: Array, target: Array, pos_weight: Array | None) -> tuple[Array, Array]:
    """For the logits and for the target."""
    p, q = both_sigmoids(logits)
    if pos_weight is None:
        return minus_target(p, q, target), -logits
    return (
        (1 - target) * p - pos_weight * target * q,
        pos_weight * softplus(-logits) - softplus(logits),
    )


def bce_with_logits_loss_forward(
    logits: Array,
    target: Array,
    weights: Array | None,
    pos_weight: Array | None,
    *,
    reduction: str,
) -> Array:
    losses = logit_losses(logits, target, pos_weight)
    return reduce(losses, weights, reduction)


def bce_with_logits_loss_backward(
    dy: Array,
    logits: Array,
    target: Array,
    weights: Array | None,
    pos_weight: Array | None,
    *,
    reduction: str,
) -> tuple[Array, ...]:
    factor = averaged(dy, logits, weights, reduction)
    for_logits, for_target = logit_grads(logits, target, pos_weight)
    dlogits = masking_mul(factor, weighted(for_logits, weights))
    dtarget = masking_mul(factor, weighted(for_target, weights))
    losses = logit_losses(logits, target, pos_weight)
    dweights = masking_mul(factor, weights_grad(losses, weights, reduction))
    dpos_weight = masking_mul(factor, weighted(mul_zero_inf(target, softplus(-logits)), weights))
    return dlogits, dtarget, dweights, dpos_weight


def bce_with_logits_loss_reference(
    logits: Array,
    target: Array,
    reduction: str = "mean",
    *,
    weights: Array | None = None,
    pos_weight: Array | None = None,
) -> Array:
    z, t = 1.0 * jnp.asarray(logits), 1.0 * jnp.asarray(target)
    of_positives = t * jnp.log(1 + jnp.exp(-z)) * (1 if pos_weight is None else pos_weight)
    return _reduced_reference(of_positives + (1 - t) * jnp.log(1 + jnp.exp(z)), reduction, weights)


BCE_WITH_LOGITS_LOSS = declare(
    bce_with_logits_loss_forward,
    bce_with_logits_loss_backward,
    materialized_gradients=("logits",),
    reference=bce_with_logits_loss_reference,
    output_dtype=at_least_float32,
    notes=f"""An infinite logit on the target's side has loss 0 and gradient 0. {EMPTY_MEAN}""",
)


@register(BCE_WITH_LOGITS_LOSS)
def bce_with_logits_loss(
    logits: ArrayLike,
    target: ArrayLike,
    reduction: str = "mean",
    *,
    weights: ArrayLike | None = None,
    pos_weight: ArrayLike | None = None,
) -> Array:
    """The binary cross-entropy of `sigmoid(logits)`, which is accurate for logits of any size.

    Backward: `dz = dy·(sigmoid(z) − t)` and `dt = −dy·z`, for logits `z` and targets `t`. For a
    mean, the gradients are also divided by the total weight.

    Args:
        logits: An array of any shape.
        target: Probabilities, or labels of 0 and 1, with the same shape.
        reduction: "mean", "sum" or "none".
        weights: A factor for each entry's loss, as in `bce_loss`.
        pos_weight: A factor for the positive class's term, `−t ⊙ log sigmoid(z)`, as in PyTorch. It
            broadcasts to the logits, and does not change what a mean divides by.

    Returns:
        The loss, in at least float32.

    Examples:
        >>> print(f"{jax.grad(jaxrules.bce_with_logits_loss)(20.0, 1.0):.4e}")
        -2.0612e-09
    """
    op = "bce_with_logits_loss"
    logits, target = loss_operands(op, logits, target, reduction, "logits")
    weights = _factors(op, "weights", weights, logits)
    pos_weight = _factors(op, "pos_weight", pos_weight, logits)
    return BCE_WITH_LOGITS_LOSS(logits, target, weights, pos_weight, reduction=reduction)
