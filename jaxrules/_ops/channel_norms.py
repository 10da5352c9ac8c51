"""Batch and group normalization, with the channels last."""

from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrules._core.dtypes import at_least_float32, like_first, promoted_float
from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.sharding import axis_names, like_x, mesh_of
from jaxrules._core.validation import as_array, as_integer, as_number, describe
from jaxrules._formulas.elementary import LAST
from jaxrules._formulas.moments import (
    across_devices,
    batch_moments,
    batch_size,
    by_channel,
    deviations,
    group_mean,
    group_moments,
    mean_from,
    over_positions,
    standardized,
    sum_with_standardized,
)
from jaxrules._formulas.row_moments import parameter_sum
from jaxrules._ops.norms import norm_parameter


def _operands(op: str, x: ArrayLike, scale: Any, bias: Any) -> tuple[Array, Any, Any]:
    x = as_array(op, "x", x)
    if x.ndim < 2:
        raise ValueError(f"{op}: `x` must be [batch, ..., channels], got shape {x.shape}")
    scale = norm_parameter(op, "scale", scale, x, LAST, 1.0)
    return x, scale, norm_parameter(op, "bias", bias, x, LAST, 0.0)


def batch_norm_forward(
    x: Array, scale: Array, bias: Array, *, epsilon: float, axis_name: Hashable
) -> tuple[tuple[Array, Array, Array], dict]:
    mean, correction, variance, rstd = batch_moments(x, epsilon, axis_name)
    normed = standardized(x, mean, correction, rstd) * by_channel(scale, x) + by_channel(bias, x)
    return (normed, mean, variance), {"mean": mean, "correction": correction, "rstd": rstd}


def batch_norm_backward(
    dy: tuple[Array, Array, Array],
    x: Array,
    scale: Array,
    mean: Array,
    correction: Array,
    rstd: Array,
    bias_shape: tuple[int, ...],
    *,
    axis_name: Hashable,
) -> tuple[Array, Array, Array]:
    dnormed, dmean, dvariance = dy
    x_hat = standardized(x, mean, correction, rstd)
    dscale = sum_with_standardized(dnormed, x, mean, correction, rstd, scale.shape)
    dbias = parameter_sum(dnormed, bias_shape, LAST)
    through_norm = by_channel(rstd, x) * (
        dnormed * by_channel(scale, x)
        - by_channel(mean_from(parameter_sum(dnormed, scale.shape, LAST), scale, x, axis_name), x)
        - x_hat * by_channel(mean_from(dscale, scale, x, axis_name), x)
    )
    through_mean = by_channel(across_devices(dmean, axis_name) / batch_size(x), x)
    through_variance = deviations(x, mean, correction) * by_channel(
        2 * across_devices(dvariance, axis_name) / batch_size(x), x
    )
    dx = through_norm + through_mean + through_variance
    return dx, dscale, dbias


def batch_norm_reference(
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-5,
    axis_name: Hashable = None,
) -> tuple[Array, Array, Array]:
    def average(values: Array) -> Array:
        own = values.mean(tuple(range(values.ndim - 1)))
        return own if axis_name is None else lax.pmean(own, axis_name)

    x = 1.0 * jnp.asarray(x)
    mean = average(x)
    variance = average((x - mean) ** 2)
    y = (x - mean) / jnp.sqrt(variance + epsilon)
    y = y if scale is None else y * scale
    return y if bias is None else y + bias, mean, variance


BATCH_NORM = declare(
    batch_norm_forward,
    batch_norm_backward,
    layout=like_x,
    reference=batch_norm_reference,
    output_dtype=lambda x, scale, bias: (promoted_float(x), *[at_least_float32(x)] * 2),
)


@register(BATCH_NORM)
def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    axis_name: Hashable = None,
) -> tuple[Array, Array, Array]:
    """Batch normalization in training mode, with statistics over all axes but the last.

    The output is `y = x̂ ⊙ scale + bias`, where `x̂ = (x − mean) / √(variance + ε)`. The variance
    is computed from centred values, so it stays accurate when the mean is large.

    Backward: `dx = (dx̂ − mean(dx̂) − x̂ ⊙ mean(dx̂ ⊙ x̂)) / √(variance + ε)` with
    `dx̂ = dy ⊙ scale`, `dscale = Σ(dy ⊙ x̂)` and `dbias = Σ(dy)`. The returned mean and variance
    are differentiable too. The op saves `x`, the scale and three statistics for each channel.

    Args:
        x: An array of shape `[batch, ..., channels]`.
        scale: An array of shape `[channels]`, a scalar, or None. It may also have the rank of `x`
            and broadcast to it, as `[batch, 1, 1, channels]` does in FiLM.
        bias: The shift, which takes the same forms as `scale`.
        epsilon: A Python number `ε` that is added to the variance.
        axis_name: Inside `shard_map` or `vmap`, the named axis or axes over which the batch is
            split. A batch that is sharded under `jit` alone does not need it.

    Returns:
        The tuple `(y, mean, variance)`, where `y` has the shape and dtype of `x`. The batch's mean
        and variance have the shape `[channels]` and are at least float32. Updating running
        statistics from them is left to the caller. The variance is the biased one, as in Flax.

    Examples:
        >>> x = jnp.array([[1.0], [5.0]])
        >>> y, mean, variance = jaxrules.batch_norm(x, epsilon=0.0)
        >>> print(y[:, 0].round(3), mean, variance)
        [-1.  1.] [3.] [4.]
    """
    op = "batch_norm"
    x, scale, bias = _operands(op, x, scale, bias)
    epsilon = as_number(op, "epsilon", epsilon, minimum=0)
    if axis_name is None:
        return BATCH_NORM(x, scale, bias, epsilon=epsilon, axis_name=None)
    axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
    try:
        lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"{op}: `axis_name` must name an axis of an enclosing shard_map or vmap, "
            f"got {describe(axis_name)}"
        ) from None
    if set(axis_names(axis_name)) - set(mesh_of(x).manual_axes):
        # `vmap` carries its axis into the backward pass only if something is mapped over it.
        x = jnp.where(lax.axis_index(axis_name) > 0, x, x)
    y, *moments = BATCH_NORM(x, scale, bias, epsilon=epsilon, axis_name=axis_name)
    # The rule gives each device a copy of its own. This tells JAX that they are all the same.
    return y, *lax.pmean(moments, axis_name)


def group_norm_forward(
    x: Array, scale: Array, bias: Array, *, groups: int, epsilon: float
) -> tuple[Array, dict]:
    mean, correction, rstd = group_moments(x, epsilon, groups)
    y = standardized(x, mean, correction, rstd) * by_channel(scale, x) + by_channel(bias, x)
    return y, {"mean": mean, "correction": correction, "rstd": rstd}


def group_norm_backward(
    dy: Array,
    x: Array,
    scale: Array,
    mean: Array,
    correction: Array,
    rstd: Array,
    bias_shape: tuple[int, ...],
    *,
    groups: int,
) -> tuple[Array, Array, Array]:
    x_hat = standardized(x, mean, correction, rstd)
    dx = by_channel(rstd, x) * (
        dy * by_channel(scale, x)
        - by_channel(group_mean(dy, scale, groups), x)
        - x_hat * by_channel(group_mean(dy * x_hat, scale, groups), x)
    )
    dscale = parameter_sum(over_positions(dy * x_hat, scale.shape), scale.shape, LAST)
    dbias = parameter_sum(over_positions(dy, bias_shape), bias_shape, LAST)
    return dx, dscale, dbias


def group_norm_reference(
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    groups: int,
    epsilon: float = 1e-6,
) -> Array:
    grouped = 1.0 * jnp.reshape(x, (*x.shape[:-1], groups, x.shape[-1] // groups))
    axes = (*range(1, x.ndim - 1), x.ndim)
    mean, variance = grouped.mean(axes, keepdims=True), grouped.var(axes, keepdims=True)
    y = ((grouped - mean) / jnp.sqrt(variance + epsilon)).reshape(x.shape)
    y = y if scale is None else y * scale
    return y if bias is None else y + bias


GROUP_NORM = declare(
    group_norm_forward,
    group_norm_backward,
    layout=like_x,
    reference=group_norm_reference,
    output_dtype=like_first,
)


@register(GROUP_NORM)
def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    groups: int,
    epsilon: float = 1e-6,
) -> Array:
    """Group normalization, with statistics over each group of channels of each example.

    The output is `y = x̂ ⊙ scale + bias`, where `x̂ = (x − mean) / √(variance + ε)`. The variance
    is computed from centred values, so it stays accurate when the mean is large.

    Backward: `dx = (dx̂ − mean(dx̂) − x̂ ⊙ mean(dx̂ ⊙ x̂)) / √(variance + ε)` with
    `dx̂ = dy ⊙ scale`, `dscale = Σ(dy ⊙ x̂)` and `dbias = Σ(dy)`. The op saves `x`, the scale and
    three statistics.

    Args:
        x: An array of shape `[batch, ..., channels]`. Only the first axis is a batch axis, as in
            Flax.
        scale: An array of shape `[channels]`, a scalar, or None. It may also have the rank of `x`
            and broadcast to it, as `[batch, 1, 1, channels]` does in FiLM.
        bias: The shift, which takes the same forms as `scale`.
        groups: The number of groups of consecutive channels. It must divide the number of channels.
        epsilon: A Python number `ε` that is added to the variance.

    Returns:
        An array with the shape and dtype of `x`.

    Examples:
        >>> x = jnp.array([[1.0, 3.0, 20.0, 0.0]])
        >>> print(jaxrules.group_norm(x, groups=2).round(3))
        [[-1.  1.  1. -1.]]
    """
    op = "group_norm"
    x, scale, bias = _operands(op, x, scale, bias)
    groups = as_integer(op, "groups", groups, minimum=1)
    if x.shape[-1] % groups:
        raise ValueError(
            f"{op}: `groups` must divide the channels, the last axis of `x` {x.shape}, got {groups}"
        )
    epsilon = as_number(op, "epsilon", epsilon, minimum=0)
    return GROUP_NORM(x, scale, bias, groups=groups, epsilon=epsilon)
