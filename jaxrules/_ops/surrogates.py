"""Ops whose gradient is, on purpose, not their derivative."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrules._core.dtypes import cast, like_first, promoted_float
from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.validation import (
    Number,
    as_array,
    as_scalar,
    as_shaped,
    broadcastable_to,
    known_value,
    raise_if,
)
from jaxrules._formulas.elementary import keep_nan, nan_where


def unless_nan(x: Array, other: Array) -> Array:
    """Exactly `x`, but NaN where `other` is."""
    return jnp.where(jnp.isnan(other), other.astype(x.dtype), x)


def _is_infinite(x: Any) -> Any:
    """`debug_infs` would object to the constant in `jnp.isinf`."""
    return np.isinf(x) if isinstance(x, np.ndarray) else ~(jnp.isfinite(x) | jnp.isnan(x))


def _as_setting(
    op: str, name: str, value: Any, x: Array, expected: str, is_bad: Callable[[Any], Any]
) -> Array:
    """An array that broadcasts to `x`. A bad entry raises, or becomes NaN if it is traced."""
    array, message = as_array(op, name, value), f"{op}: `{name}` must be {expected}"
    broadcastable_to(op, name, array, x.shape)
    if (known := known_value(value)) is not None:
        if (are_bad := is_bad(known)).any():
            raise ValueError(f"{message}, got {known[are_bad][0]}")
        return array
    raise_if(lambda: is_bad(array).any(), array, message)
    with jax.numpy_dtype_promotion("standard"):
        return nan_where(is_bad(array), array)


def straight_through_forward(value: Array, surrogate: Array) -> Array:
    return unless_nan(value, surrogate)


def straight_through_backward(dy: Array) -> Array:
    dsurrogate = dy
    return dsurrogate


STRAIGHT_THROUGH = declare(
    straight_through_forward,
    straight_through_backward,
    reference=lambda value, surrogate: (
        lax.stop_gradient(1.0 * value) + (surrogate - lax.stop_gradient(surrogate))
    ),
    constants=("value",),
    notes="No gradient goes to the value. A NaN in the surrogate shows in the output.",
)


@register(STRAIGHT_THROUGH)
def straight_through(value: ArrayLike, surrogate: ArrayLike) -> Array:
    """The straight-through estimator, which returns `value` but differentiates as `surrogate`.

    Backward: `dsurrogate = dy`, and `value` gets no gradient. This is not the true derivative. The
    usual `surrogate + stop_gradient(value − surrogate)` has the same gradient, but loses the value
    to rounding if the surrogate is large.

    Args:
        value: The result, such as a sign, a rounded number or a one-hot sample.
        surrogate: A differentiable approximation of it, with the same shape.

    Returns:
        Exactly `value`, in the floating-point dtype that the two arguments promote to. It is NaN
        where either argument is.

    Examples:
        >>> f = lambda x: jaxrules.straight_through(jnp.sign(x), x)
        >>> print(*jax.value_and_grad(f)(jnp.bfloat16(600)))
        1 1
    """
    op = "straight_through"
    value = as_array(op, "value", value)
    surrogate = as_shaped(op, "surrogate", surrogate, value.shape, "that of `value`")
    dtype = promoted_float(value, surrogate)
    return STRAIGHT_THROUGH(cast(lax.stop_gradient(value), dtype), cast(surrogate, dtype))


def scale_gradient_forward(x: Array, factor: Array) -> Array:
    return unless_nan(x, factor)


def scale_gradient_backward(dy: Array, factor: Array) -> Array:
    dx = factor * dy
    return dx


SCALE_GRADIENT = declare(
    scale_gradient_forward,
    scale_gradient_backward,
    reference=lambda x, factor: lax.stop_gradient(x) + 1.0 * factor * (x - lax.stop_gradient(x)),
    constants=("factor",),
)


@register(SCALE_GRADIENT)
def scale_gradient(x: ArrayLike, factor: ArrayLike) -> Array:
    """Return `x` unchanged, and multiply its gradient by `factor`.

    Backward: `dx = factor ⊙ dy`. This is not the true derivative.

    Args:
        x: An array of any shape.
        factor: A finite number, or an array that broadcasts to `x`. A factor of −1 reverses the
            gradient. It may be traced, and has no gradient. A NaN in it makes the output NaN.

    Returns:
        An array with the shape and dtype of `x`.

    Examples:
        >>> print(*jax.value_and_grad(jaxrules.scale_gradient)(3.0, -1))
        3.0 -1.0
    """
    op = "scale_gradient"
    x = as_array(op, "x", x)
    return SCALE_GRADIENT(x, _as_setting(op, "factor", factor, x, "finite", _is_infinite))


def clip_gradient_forward(x: Array, limit: Array) -> Array:
    return unless_nan(x, limit)


def clip_gradient_backward(dy: Array, limit: Array) -> Array:
    bound = limit.astype(dy.dtype)
    dx = jnp.clip(dy, -bound, bound)
    return dx


def clip_gradient_reference(x: Array, limit: Array) -> Array:
    """No `stop_gradient` can spell a gradient that is not linear in `dy`."""
    identity = jax.custom_vjp(lambda x, limit: x)
    identity.defvjp(
        lambda x, limit: (x, limit),
        lambda limit, dy: (jnp.where(abs(dy) > limit, jnp.sign(dy) * limit, dy), None),
    )
    x = 1.0 * jnp.asarray(x)
    return identity(x, jnp.asarray(limit, x.dtype))


CLIP_GRADIENT = declare(
    clip_gradient_forward,
    clip_gradient_backward,
    reference=clip_gradient_reference,
    constants=("limit",),
    is_reverse_only=True,
    notes="An infinite gradient is clipped, and a NaN stays. Forward mode raises an error.",
)


@register(CLIP_GRADIENT)
def clip_gradient(x: ArrayLike, limit: ArrayLike) -> Array:
    """Return `x` unchanged, and clip each entry of its gradient to `±limit`.

    Backward: `dx = clip(dy, −limit, limit)`. This is not the true derivative. Nor is it linear in
    `dy`, so there is no forward mode, and `jvp` and `hessian` raise an error.

    Args:
        x: An array of any shape.
        limit: A non-negative number, or an array of them that broadcasts to `x`. It may be traced,
            and has no gradient. A NaN in it makes the output NaN.

    Returns:
        An array with the shape and dtype of `x`.

    Examples:
        >>> loss = lambda x: (jaxrules.clip_gradient(x, 1.0) ** 2).sum()
        >>> print(jax.jit(jax.grad(loss))(jnp.array([0.25, -3.0])))
        [ 0.5 -1. ]
    """
    op = "clip_gradient"
    x = as_array(op, "x", x)
    return CLIP_GRADIENT(x, _as_setting(op, "limit", limit, x, "at least 0", lambda x: x < 0))


def fake_quantize_forward(x: Array, step: Array, *, low: Number, high: Number) -> Array:
    return step * jnp.round(jnp.clip(x / step, low, high))


def fake_quantize_backward(
    dy: Array, x: Array, step: Array, *, low: Number, high: Number
) -> tuple[Array, Array]:
    v = jnp.clip(x / step, low, high)
    is_inside = (low < v) & (v < high)
    dx = keep_nan(jnp.where(is_inside, dy, 0), v)
    # The rounding counts as the identity in higher derivatives too, so its error is a constant.
    dstep = dy * lax.stop_gradient(jnp.round(v) - jnp.where(is_inside, v, 0))
    return dx, dstep


def fake_quantize_reference(x: Array, step: Array, low: Number, high: Number) -> Array:
    v = x / step
    v = jnp.where(v <= low, low, jnp.where(v >= high, high, v))
    return step * (v + lax.stop_gradient(jnp.round(v) - v))


FAKE_QUANTIZE = declare(
    fake_quantize_forward,
    fake_quantize_backward,
    reference=fake_quantize_reference,
    output_dtype=like_first,
    notes="""An entry exactly at either end of the range counts as outside it, as in the paper. The
    paper also scales the step's gradient. The op leaves that to `scale_gradient`.""",
)


@register(FAKE_QUANTIZE)
def fake_quantize(x: ArrayLike, step: ArrayLike, low: Number, high: Number) -> Array:
    """Round `x` to a uniform grid in floating point, for quantization-aware training.

    The output is `step ⊙ round(clip(v, low, high))`, where `v = x / step`. A NaN in any argument
    makes the output NaN.

    Backward: the gradients are those of learned step size quantization (LSQ), and not the true
    derivatives. Where `v` is strictly inside the range, `dx = dy`, and `dstep` adds up
    `dy ⊙ (round(v) − v)`. Elsewhere `dx = 0`, and `dstep` adds up `dy·low` or `dy·high`. LSQ also
    scales `dstep` by `1 / √(x.size·high)`. To do that, pass `step` through `scale_gradient`.

    Args:
        x: An array of any shape.
        step: The grid's spacing, as a positive number or an array of them that broadcasts to `x`,
            such as one for each channel. A step that is not positive and finite raises a
            `ValueError`, or under `jit` or `vmap` gives NaN.
        low: The lowest integer level, such as −128. It may be traced, and has no gradient.
        high: The highest integer level, such as 127. It may be traced, and has no gradient.

    Returns:
        An array with the shape and dtype of `x`. A tie is rounded to the even level.

    Examples:
        >>> x = jnp.array([0.625, 9.0])
        >>> print(jaxrules.fake_quantize(x, 0.5, -8, 7))
        [0.5 3.5]
        >>> print(jax.jit(jax.grad(lambda h: jaxrules.fake_quantize(x, h, -8, 7).sum()))(0.5))
        6.75
    """
    op = "fake_quantize"
    x = as_array(op, "x", x)
    step = _as_setting(
        op, "step", step, x, "finite and positive", lambda x: (x <= 0) | _is_infinite(x)
    )
    low, high = as_scalar(op, "low", low), as_scalar(op, "high", high)
    if isinstance(low, Array) or isinstance(high, Array):
        high = nan_where(jnp.greater(low, high), jnp.asarray(high))
    elif low > high:
        raise ValueError(f"{op}: `low` must be at most `high`, got {low:g} and {high:g}")
    return FAKE_QUANTIZE(x, step, low=low, high=high)
