"""Layer and RMS normalization."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrules._core.dtypes import like_first, promoted_float
from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.validation import Axis, as_array, as_axes, as_number, as_shaped
from jaxrules._formulas.elementary import LAST, Axes, row_mean
from jaxrules._formulas.row_moments import (
    centred,
    inverse_deviation,
    inverse_rms,
    mean_correction,
    parameter_sum,
    scaled_mean,
)
from jaxrules._kernels.table import Implementation
from jaxrules._tilings.rows import Rows


def norm_parameter(op: str, name: str, value: Any, x: Array, axis: Axes, neutral: float) -> Any:
    """A scale or bias, shaped to broadcast along `x`."""
    if value is None:
        return neutral
    value = as_array(op, name, value)
    if value.ndim == 0:
        return value
    sizes = tuple(x.shape[each] for each in axis)
    if value.shape != sizes:
        pairs = zip(value.shape, x.shape, strict=False)
        if value.ndim != x.ndim or any(have not in (1, want) for have, want in pairs):
            raise ValueError(
                f"{op}: `{name}` must have shape {sizes} (the normalized axes of `x` {x.shape}), "
                f"or have the rank of `x` and broadcast to it, got {value.shape}"
            )
        # Without its leading ones, a parameter that all rows share can go to a kernel.
        while value.shape[:1] == (1,):
            value = value.squeeze(0)
        return value
    between = [each for each in range(axis[0], 0) if each not in axis]
    return jnp.expand_dims(value, between) if between else value


def _options(op: str, x: Array, axis: Axis, epsilon: float) -> dict[str, Any]:
    return {
        "axis": as_axes(op, axis, x.shape),
        "epsilon": as_number(op, "epsilon", epsilon, minimum=0),
    }


def _offset_scale(op: str, scale: Any, scale_offset: float, x: Array, axis: Axes) -> dict[str, Any]:
    offset = as_number(op, "scale_offset", scale_offset)
    return {
        "scale": norm_parameter(op, "scale", scale, x, axis, 1.0),
        "scale_offset": 0.0 if scale is None else offset,
    }


def _along(parameter: Array, x: Array, axis: Any) -> Array:
    """For the references: a parameter with ones at the axes that are not normalized."""
    if jnp.ndim(parameter) in (0, x.ndim):
        return parameter
    listed = range(x.ndim) if axis is None else axis if hasattr(axis, "__len__") else [axis]
    axes = [each % x.ndim for each in listed]
    return parameter.reshape([size if i in axes else 1 for i, size in enumerate(x.shape)])


def layer_norm_forward(
    x: Array, scale: Array, bias: Array, *, epsilon: float, axis: Axes
) -> tuple[Array, dict]:
    mean = row_mean(x, axis)
    correction = mean_correction(x, mean, axis)
    rstd = inverse_deviation(x, mean, correction, epsilon, axis)
    y = centred(x, mean, correction) * rstd * scale + bias
    return y, {"mean": mean, "correction": correction, "rstd": rstd}


def layer_norm_backward(
    dy: Array,
    x: Array,
    scale: Array,
    mean: Array,
    correction: Array,
    rstd: Array,
    bias_shape: tuple[int, ...],
    *,
    axis: Axes,
) -> tuple[Array, Array, Array]:
    x_hat = centred(x, mean, correction) * rstd
    mean_h, mean_h_x_hat = scaled_mean(dy, scale, axis), scaled_mean(dy * x_hat, scale, axis)
    dx = rstd * (dy * scale - mean_h - x_hat * mean_h_x_hat)
    dscale = parameter_sum(dy * x_hat, scale.shape, axis)
    dbias = parameter_sum(dy, bias_shape, axis)
    return dx, dscale, dbias


def layer_norm_reference(
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-6,
    axis: Any = -1,
    implementation: Implementation = None,
) -> Array:
    x = 1.0 * jnp.asarray(x)
    y = (x - x.mean(axis, keepdims=True)) / jnp.sqrt(x.var(axis, keepdims=True) + epsilon)
    y = y if scale is None else y * _along(scale, x, axis)
    return y if bias is None else y + _along(bias, x, axis)


LAYER_NORM = declare(
    layer_norm_forward,
    layer_norm_backward,
    Rows(parameters=("scale", "bias"), needs_fusion_hints=True),
    reference=layer_norm_reference,
    output_dtype=like_first,
)


@register(LAYER_NORM)
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    axis: Axis = -1,
    implementation: Implementation = None,
) -> Array:
    """Layer normalization, with statistics along `axis`.

    The output is `y = x̂ ⊙ scale + bias`, where `x̂ = (x − mean) / √(variance + ε)`.

    Backward: `dx = (dx̂ − mean(dx̂) − x̂ ⊙ mean(dx̂ ⊙ x̂)) / √(variance + ε)` with
    `dx̂ = dy ⊙ scale`, `dscale = Σ(dy ⊙ x̂)` and `dbias = Σ(dy)`.

    Args:
        x: An array with at least one axis.
        scale: An array with the shape of the normalized axes, a scalar, or None. It may also have
            the rank of `x` and broadcast to it, as `[batch, 1, features]` does in adaLN.
        bias: The shift, which takes the same forms as `scale`.
        epsilon: A Python number `ε` that is added to the variance.
        axis: The axis or axes to normalize over.
        implementation: "xla", "mosaic" for the Mosaic GPU kernel, or None to choose automatically.

    Returns:
        An array with the shape and dtype of `x`.

    Examples:
        >>> print(f"{jaxrules.layer_norm(1e4 + jnp.arange(4.0))[3]:.5f}")
        1.34164
    """
    op = "layer_norm"
    x = as_array(op, "x", x)
    options = _options(op, x, axis, epsilon)
    scale = norm_parameter(op, "scale", scale, x, options["axis"], 1.0)
    bias = norm_parameter(op, "bias", bias, x, options["axis"], 0.0)
    return LAYER_NORM(x, scale, bias, implementation=implementation, **options)


def rms_norm_forward(
    x: Array, scale: Array, *, epsilon: float, axis: Axes, scale_offset: float
) -> tuple[Array, dict]:
    rstd = inverse_rms(x, epsilon, axis)
    y = x * rstd * (scale + scale_offset)
    return y, {"rstd": rstd}


def rms_norm_backward(
    dy: Array, x: Array, scale: Array, rstd: Array, *, axis: Axes, scale_offset: float
) -> tuple[Array, Array]:
    x_hat = x * rstd
    gain = scale + scale_offset
    dx = rstd * (dy * gain - x_hat * scaled_mean(dy * x_hat, gain, axis))
    dscale = parameter_sum(dy * x_hat, scale.shape, axis)
    return dx, dscale


def rms_norm_reference(
    x: Array,
    scale: Array | None = None,
    *,
    epsilon: float = 1e-6,
    axis: Any = -1,
    scale_offset: float = 0.0,
    implementation: Implementation = None,
) -> Array:
    x = 1.0 * jnp.asarray(x)
    y = x / jnp.sqrt(jnp.mean(x**2, axis, keepdims=True) + epsilon)
    return y if scale is None else y * (_along(scale, x, axis) + scale_offset)


RMS_NORM = declare(
    rms_norm_forward,
    rms_norm_backward,
    Rows(parameters=("scale",)),
    reference=rms_norm_reference,
    output_dtype=like_first,
    notes="`scale_offset` is added to the scale in float32, before anything is rounded.",
)


@register(RMS_NORM)
def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    axis: Axis = -1,
    scale_offset: float = 0.0,
    implementation: Implementation = None,
) -> Array:
    """Root mean square normalization along `axis`.

    The output is `y = x̂ ⊙ (scale + scale_offset)`, where `x̂ = x / rms` and
    `rms = √(mean(x²) + ε)`.

    Backward: `dx = (dx̂ − x̂ ⊙ mean(dx̂ ⊙ x̂)) / rms` with `dx̂ = dy ⊙ (scale + scale_offset)`, and
    `dscale = Σ(dy ⊙ x̂)`.

    Args:
        x: An array with at least one axis.
        scale: An array with the shape of the normalized axes, a scalar, or None for no scaling. It
            may also have the rank of `x` and broadcast to it, as `[1, 1, heads, d_k]` does when
            normalizing queries.
        epsilon: A Python number `ε` that is added to the mean square.
        axis: The axis or axes to normalize over.
        scale_offset: A number that is added to `scale`, if a scale is given. Gemma uses 1.
        implementation: "xla", "mosaic" for the Mosaic GPU kernel, or None to choose automatically.

    Returns:
        An array with the shape and dtype of `x`.

    Examples:
        >>> print(jaxrules.rms_norm(jnp.array([2.0, -2.0]), epsilon=0.0))
        [ 1. -1.]
    """
    op = "rms_norm"
    x = as_array(op, "x", x)
    options = _options(op, x, axis, epsilon)
    options |= _offset_scale(op, scale, scale_offset, x, options["axis"])
    return RMS_NORM(x, implementation=implementation, **options)


def add_rms_norm_forward(
    x: Array, residual: Array, scale: Array, *, epsilon: float, axis: Axes, scale_offset: float
) -> tuple[tuple[Array, Array], dict]:
    total = x + residual
    rstd = inverse_rms(total, epsilon, axis)
    normed = total * rstd * (scale + scale_offset)
    return (normed, total), {"total": total, "rstd": rstd}


def add_rms_norm_backward(
    dy: tuple[Array, Array],
    total: Array,
    scale: Array,
    rstd: Array,
    *,
    axis: Axes,
    scale_offset: float,
) -> tuple[Array, Array, Array]:
    dnormed, dtotal = dy
    through_norm, dscale = rms_norm_backward(
        dnormed, total, scale, rstd, axis=axis, scale_offset=scale_offset
    )
    dx = through_norm + dtotal
    dresidual = dx
    return dx, dresidual, dscale


def add_rms_norm_reference(
    x: Array, residual: Array, scale: Array | None = None, **options: Any
) -> tuple[Array, Array]:
    total = 1.0 * jnp.asarray(x) + residual
    return rms_norm_reference(total, scale, **options), total


ADD_RMS_NORM = declare(
    add_rms_norm_forward,
    add_rms_norm_backward,
    Rows(parameters=("scale",)),
    reference=add_rms_norm_reference,
    output_dtype=lambda x, residual, scale: (promoted_float(x), promoted_float(x, residual)),
)


@register(ADD_RMS_NORM)
def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """Add a block's output to the residual stream, and RMS-normalize the sum for the next block.

    Backward: `dx` and `dresidual` are equal. Each is the gradient that comes back through
    `rms_norm`, plus the gradient of the returned sum.

    Args:
        x: The block's output, of shape `[..., features]`.
        residual: The residual stream, with the same shape. It may be float32 while `x` is in half
            precision.
        scale: An array of shape `[features]`, a scalar, or None for no scaling. It may also have
            the rank of `x` and broadcast to it.
        epsilon: A Python number that is added to the mean square.
        scale_offset: A number that is added to `scale`, if a scale is given.
        implementation: "xla", "mosaic" for the Mosaic GPU kernel, or None to choose automatically.

    Returns:
        The pair `(rms_norm(x + residual, scale), x + residual)`. The first has the dtype of `x`.

    Examples:
        >>> normed, total = jaxrules.add_rms_norm(jnp.ones(2), jnp.ones(2), epsilon=0.0)
        >>> print(normed, total)
        [1. 1.] [2. 2.]
    """
    op = "add_rms_norm"
    x = as_array(op, "x", x)
    if x.ndim == 0:
        raise ValueError(f"{op}: `x` must be [..., features], got a scalar")
    residual = as_shaped(op, "residual", residual, x.shape, "that of `x`")
    options = _options(op, x, LAST, epsilon)
    options |= _offset_scale(op, scale, scale_offset, x, LAST)
    return ADD_RMS_NORM(x, residual, implementation=implementation, **options)
