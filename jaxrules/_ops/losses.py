"""Losses that compare a prediction with a target of the same shape, entry by entry."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrules._core.dtypes import at_least_float32, is_half
from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.validation import REDUCTIONS, Number, as_array, as_choice, as_scalar, as_shaped
from jaxrules._formulas.signs import ZERO, saved_difference, saved_sign

EMPTY_MEAN = "The mean of no entries is 0."


def reduce(losses: Array, reduction: str) -> Array:
    if reduction == "none":
        return losses
    return jnp.sum(losses) / (max(losses.size, 1) if reduction == "mean" else 1)


def unreduce(dy: Array, like: Array, reduction: str) -> Array:
    """Each entry's cotangent: `dy`, over the count for a mean."""
    return dy / max(like.size, 1) if reduction == "mean" else dy


def loss_operands(
    op: str, prediction: ArrayLike, target: ArrayLike, reduction: str, name: str = "prediction"
) -> tuple[Array, Array]:
    as_choice(op, "reduction", reduction, REDUCTIONS)
    prediction = as_array(op, name, prediction)
    return prediction, as_shaped(op, "target", target, prediction.shape, f"that of `{name}`")


def _reference(entry: Callable[..., Array]) -> Callable[..., Array]:
    def reference(
        prediction: Array, target: Array, reduction: str = "mean", **options: Any
    ) -> Array:
        losses = entry(1.0 * jnp.asarray(prediction), 1.0 * jnp.asarray(target), **options)
        return {"none": losses, "mean": losses.mean(), "sum": losses.sum()}[reduction]

    return reference


def mse_loss_forward(prediction: Array, target: Array, *, reduction: str) -> Array:
    return reduce((prediction - target) ** 2, reduction)


def mse_loss_backward(
    dy: Array, prediction: Array, target: Array, *, reduction: str
) -> tuple[Array, Array]:
    dprediction = unreduce(dy, prediction, reduction) * 2 * (prediction - target)
    dtarget = -dprediction
    return dprediction, dtarget


def _difference(_: tuple[str, ...], prediction: Array, target: Array) -> dict:
    if is_half(prediction) or is_half(target):  # it would be in float32, and no smaller
        return {}
    return {"prediction": saved_difference(prediction, target), "target": ZERO}


MSE_LOSS = declare(
    mse_loss_forward,
    mse_loss_backward,
    saves_instead=_difference,
    materialized_gradients=("prediction",),
    reference=_reference(lambda p, t: (p - t) ** 2),
    output_dtype=at_least_float32,
    notes=f"""Like PyTorch's, it has no factor ½. optax.l2_loss has one. {EMPTY_MEAN}

    Except in half precision, only the difference is saved.""",
)


@register(MSE_LOSS)
def mse_loss(prediction: ArrayLike, target: ArrayLike, reduction: str = "mean") -> Array:
    """The squared error `(x − t)²` between a prediction `x` and its target `t`.

    Backward: `dx = 2·dy·(x − t)` and `dt = −dx`. For a mean, the gradients are also divided by the
    number of entries.

    Args:
        prediction: An array of any shape.
        target: An array of the same shape.
        reduction: "mean", "sum" or "none".

    Returns:
        The loss, in at least float32.

    Examples:
        >>> print(jax.grad(jaxrules.mse_loss)(jnp.array([1.0, 3.0]), jnp.zeros(2)))
        [1. 3.]
    """
    operands = loss_operands("mse_loss", prediction, target, reduction)
    return MSE_LOSS(*operands, reduction=reduction)


def l1_loss_forward(prediction: Array, target: Array, *, reduction: str) -> Array:
    return reduce(jnp.abs(prediction - target), reduction)


def l1_loss_backward(
    dy: Array, prediction: Array, target: Array, *, reduction: str
) -> tuple[Array, Array]:
    dprediction = unreduce(dy, prediction, reduction) * jnp.sign(prediction - target)
    dtarget = -dprediction
    return dprediction, dtarget


def _sign_of_difference(_: tuple[str, ...], prediction: Array, target: Array) -> dict:
    return {"prediction": saved_sign(prediction, target), "target": ZERO}


L1_LOSS = declare(
    l1_loss_forward,
    l1_loss_backward,
    saves_instead=_sign_of_difference,
    materialized_gradients=("prediction",),
    reference=_reference(lambda p, t: jnp.maximum(p - t, t - p)),
    output_dtype=at_least_float32,
    notes=f"""The gradient is 0 where the two are equal. That of jnp.abs is 1 there.
    {EMPTY_MEAN}

    Only the sign of the difference is saved.""",
)


@register(L1_LOSS)
def l1_loss(prediction: ArrayLike, target: ArrayLike, reduction: str = "mean") -> Array:
    """The absolute error `|x − t|` between a prediction `x` and its target `t`.

    Backward: `dx = dy·sign(x − t)` and `dt = −dx`. For a mean, the gradients are also divided by
    the number of entries.

    Args:
        prediction: An array of any shape.
        target: An array of the same shape.
        reduction: "mean", "sum" or "none".

    Returns:
        The loss, in at least float32.

    Examples:
        >>> print(jax.grad(jaxrules.l1_loss)(jnp.array([0.0, 3.0]), jnp.zeros(2)))
        [0.  0.5]
    """
    operands = loss_operands("l1_loss", prediction, target, reduction)
    return L1_LOSS(*operands, reduction=reduction)


def huber_loss_forward(prediction: Array, target: Array, *, reduction: str, delta: Number) -> Array:
    error = prediction - target
    clipped = jnp.clip(error, -delta, delta)
    return reduce(clipped * (error - clipped / 2), reduction)


def huber_loss_backward(
    dy: Array, prediction: Array, target: Array, *, reduction: str, delta: Number
) -> tuple[Array, Array]:
    dprediction = unreduce(dy, prediction, reduction) * jnp.clip(prediction - target, -delta, delta)
    dtarget = -dprediction
    return dprediction, dtarget


def _huber_entry(p: Array, t: Array, delta: Number = 1.0) -> Array:
    distance = jnp.abs(p - t)
    return jnp.where(distance <= delta, distance**2 / 2, delta * (distance - delta / 2))


HUBER_LOSS = declare(
    huber_loss_forward,
    huber_loss_backward,
    materialized_gradients=("prediction",),
    reference=_reference(_huber_entry),
    output_dtype=at_least_float32,
    notes=EMPTY_MEAN,
)


@register(HUBER_LOSS)
def huber_loss(
    prediction: ArrayLike, target: ArrayLike, reduction: str = "mean", *, delta: Number = 1.0
) -> Array:
    """The Huber loss, which is quadratic for small errors and linear for large ones.

    For a prediction `x` within `delta` of its target `t`, the loss is `(x − t)² / 2`. Further away
    it is `delta·(|x − t| − delta / 2)`.

    Backward: `dx = dy·clip(x − t, −delta, delta)` and `dt = −dx`. For a mean, the gradients are
    also divided by the number of entries.

    Args:
        prediction: An array of any shape.
        target: An array of the same shape.
        reduction: "mean", "sum" or "none".
        delta: The error at which the loss becomes linear. It must be positive, and may be traced.

    Returns:
        The loss, in at least float32.

    Examples:
        >>> print(jax.grad(jaxrules.huber_loss)(5.0, 0.0))
        1.0
    """
    operands = loss_operands("huber_loss", prediction, target, reduction)
    delta = as_scalar("huber_loss", "delta", delta, positive=True)
    return HUBER_LOSS(*operands, reduction=reduction, delta=delta)
