"""Convolution, with the channels last."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.rounding import upcast
from jaxrules._core.sharding import spec_of
from jaxrules._core.validation import as_array, as_integer, as_precision, as_shaped
from jaxrules._formulas.convolution import Convolution, correlate, correlate_back, tap_sums
from jaxrules._formulas.matmuls import plus
from jaxrules._formulas.moments import channel_sum
from jaxrules._formulas.windows import Padding, PerAxis, checked_window


def conv_forward(x: Array, kernel: Array, bias: Array | None, *, how: Convolution) -> Array:
    return plus(correlate(x, kernel, how), bias)


def conv_backward(
    dy: Array, x: Array, kernel: Array, *, how: Convolution
) -> tuple[Array, Array, Array]:
    dx = correlate_back(dy, kernel, how)
    dkernel = tap_sums(x, dy, how)
    dbias = channel_sum(upcast(dy))
    return dx, dkernel, dbias


def conv_reference(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    strides: Any = 1,
    padding: Any = "SAME",
    dilation: Any = 1,
    input_dilation: Any = 1,
    groups: int = 1,
    precision: PrecisionLike = None,
) -> Array:
    rank, dtype = kernel.ndim - 2, jnp.result_type(1.0 * x, kernel)
    strides, dilation, input_dilation = (
        np.broadcast_to(each, rank).tolist() for each in (strides, dilation, input_dilation)
    )
    spans = [(k - 1) * d + 1 for k, d in zip(kernel.shape, dilation, strict=False)]
    if padding == "CAUSAL":
        padding = [(spans[0] - 1, 0)]
    elif isinstance(padding, str):
        sizes = [
            (n - 1) * d + 1 for n, d in zip(x.shape[-rank - 1 :], input_dilation, strict=False)
        ]
        padding = lax.padtype_to_pads(sizes, spans, strides, padding)
    else:
        listed = padding if hasattr(padding, "__len__") else [padding] * rank
        padding = [np.broadcast_to(each, 2).tolist() for each in listed]
    spatial = "DHW"[:rank]
    y = lax.conv_general_dilated(
        lax.collapse(jnp.asarray(x, dtype)[None], 0, x.ndim - rank),
        jnp.asarray(kernel, dtype),
        strides,
        padding,
        input_dilation,
        dilation,
        (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=groups,
        precision=precision,
    )
    y = y.reshape(x.shape[: -rank - 1] + y.shape[1:])
    return y if bias is None else y + bias


def _layout(x: Array, kernel: Array, bias: Array | None) -> tuple[Any, ...]:
    *positions, channels = spec_of(x)
    return *positions, spec_of(kernel)[-1] or (channels if kernel.shape[-2] == 1 else None)


CONV = declare(
    conv_forward,
    conv_backward,
    layout=_layout,
    # A depthwise kernel is far smaller than the activations.
    has_large_weight=lambda options: not options["how"].is_depthwise,
    reference=conv_reference,
    widen=False,
    is_linear=True,
    notes="""The kernel is not flipped in the forward pass, as in Flax and PyTorch.

    On a CPU, a depthwise convolution with few outputs for each channel is a sum over its taps.""",
)


@register(CONV)
def conv(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    input_dilation: PerAxis = 1,
    groups: int = 1,
    precision: PrecisionLike = None,
) -> Array:
    """A convolution with the channels last. As in Flax and PyTorch, the kernel is not flipped.

    Along one axis, with the kernel `W` and the stride `s`, the output at position `i` is
    `y[i] = Σₜ x[s·i + t] @ W[t] + bias`, where `t` runs over the kernel's positions, or taps.

    Backward: `dx[j] = Σᵢ dy[i] @ W[j − s·i]ᵀ`, which is a transposed convolution,
    `dW[t] = Σᵢ outer(x[s·i + t], dy[i])` and `dbias = Σᵢ dy[i]`. The op saves its inputs. An entry
    of `x` that no window reads affects no value or gradient, even if it is NaN.

    The op runs XLA's convolution, except on a CPU, where it has faster code for small depthwise
    convolutions and for the gradient of a grouped or 1×1 kernel. With several CPU devices and no
    mesh, or with Auto or Explicit mesh axes, it uses XLA's slower forms.

    Args:
        x: An array of shape `[..., *spatial, in]`, with one to three spatial axes and any number of
            batch axes.
        kernel: An array of shape `[*window, in / groups, out]`.
        bias: An array of shape `[out]`, or None.
        strides: The step between windows, as one integer or one for each spatial axis.
        padding: "SAME", "SAME_LOWER", "VALID", or "CAUSAL" if there is one spatial axis. It may
            also be an integer, or a sequence with an integer or a `(low, high)` pair for each
            spatial axis. Negative numbers crop the input.
        dilation: The spacing of the kernel's taps.
        input_dilation: The spacing of the input's entries, between which zeros are inserted. It is
            applied before the padding.
        groups: The number of independent groups of channels. With one for each input channel, the
            convolution is depthwise.
        precision: The precision of both passes, as in `lax.conv_general_dilated`.

    Returns:
        An array of shape `[..., *spatial, out]`, with an entry for each position of the window.

    Examples:
        >>> x, kernel = jnp.arange(4.0)[:, None], jnp.ones((2, 1, 1))
        >>> print(jaxrules.conv(x, kernel, padding="CAUSAL")[:, 0])
        [0. 1. 3. 5.]
    """
    op = "conv"
    x, kernel = as_array(op, "x", x), as_array(op, "kernel", kernel)
    if not 3 <= kernel.ndim <= 5 or kernel.size == 0:
        raise ValueError(
            f"{op}: `kernel` must be [*window, in / groups, out], not empty, with one to three "
            f"window axes, got {kernel.shape}"
        )
    *shape, inputs, outputs = kernel.shape
    window = checked_window(op, x, tuple(shape), strides, padding, dilation, input_dilation)
    groups = as_integer(op, "groups", groups, minimum=1)
    if inputs * groups != x.shape[-1] or outputs % groups:
        raise ValueError(
            f"{op}: `kernel` must be [*window, in / groups, out], where `groups` = {groups} "
            f"divides out and in = {x.shape[-1]}, `x`'s last axis, got {kernel.shape}"
        )
    if bias is not None:
        bias = as_shaped(op, "bias", bias, (outputs,), "one per output")
    how = Convolution(window, groups, groups > 1 and inputs == 1, as_precision(op, precision))
    return CONV(x, kernel, bias, how=how)
