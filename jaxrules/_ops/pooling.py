"""Max and average pooling, with the channels last."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.sharding import like_x
from jaxrules._core.validation import as_array, as_flag, describe
from jaxrules._formulas.pooling import to_all, to_winners, window_count, window_max, window_sum
from jaxrules._formulas.windows import Padding, PerAxis, Window, checked_window, per_axis


def _window(op: str, x: Array, shape: Any, strides: PerAxis | None, padding: Padding) -> Window:
    if not isinstance(shape, Sequence) or not shape:
        raise TypeError(
            f"{op}: `window_shape` must have a size for each spatial axis, such as (2, 2), "
            f"got {describe(shape)}"
        )
    shape = per_axis(op, "window_shape", shape, len(shape))
    window = checked_window(op, x, shape, 1 if strides is None else strides, padding)
    # A lone window, as in global pooling, overlaps with none, whatever its stride.
    each = zip(window.outputs, window.strides, window.padded_sizes, strict=True)
    return replace(window, strides=tuple(size if n == 1 else step for n, step, size in each))


def _pooled(x: Array, start: Any, reduce: Any, shape: Any, strides: Any, padding: Any) -> Array:
    """For the references."""
    rank, batch = len(shape), x.ndim - len(shape) - 1
    strides = np.broadcast_to(strides or 1, rank).tolist()
    if padding == "CAUSAL":
        padding = [(shape[0] - 1, 0)]
    if not isinstance(padding, str):
        listed = padding if hasattr(padding, "__len__") else [padding] * rank
        padding = [(0, 0)] * batch + [tuple(np.broadcast_to(p, 2).tolist()) for p in listed]
        padding += [(0, 0)]
    ones = [1] * batch
    return lax.reduce_window(x, start, reduce, (*ones, *shape, 1), (*ones, *strides, 1), padding)


def max_pool_forward(x: Array, *, window: Window) -> tuple[Array, dict]:
    y, winner = window_max(x, window)
    return y, {"winner": winner}


def max_pool_backward(dy: Array, winner: Array, *, window: Window) -> Array:
    return to_winners(dy, winner, window)


def max_pool_reference(
    x: Array, window_shape: Any, strides: Any = None, padding: Any = "VALID"
) -> Array:
    lowest = np.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, jnp.integer) else -np.inf
    return _pooled(x, np.array(lowest, x.dtype), lax.max, window_shape, strides, padding)


MAX_POOL = declare(
    max_pool_forward,
    max_pool_backward,
    layout=like_x,
    reference=max_pool_reference,
    output_dtype=jnp.result_type,
    widen=False,
    notes="""A tie goes to the first entry, in row-major order. Padding counts as −∞.

    A winner takes one byte, if the window has at most 256 entries.""",
)


@register(MAX_POOL)
def max_pool(
    x: ArrayLike,
    window_shape: Sequence[int],
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
) -> Array:
    """The maximum of each window, for each channel.

    Backward: each entry of `dy` goes to the position of its window's maximum, and in a tie to the
    first such position. The op saves only those positions, in one byte each for windows of up to
    256 entries. An entry of `x` that no window reads affects no value or gradient, even if it is
    NaN.

    On a CPU, the op is fastest on a single device. With several devices and no mesh, or with Auto
    or Explicit mesh axes, it uses XLA's slower form.

    Args:
        x: An array of shape `[..., *spatial, channels]`.
        window_shape: The window's size along each spatial axis.
        strides: The step between windows. None means 1, as in Flax, and not the window's size.
        padding: As in `conv`. The input is padded with −∞.

    Returns:
        An array of shape `[..., *spatial, channels]`, with an entry for each position of the
        window.

    Examples:
        >>> x = jnp.array([[1.0], [3.0], [2.0], [2.0]])
        >>> print(jax.grad(lambda x: jaxrules.max_pool(x, (2,), (2,)).sum())(x)[:, 0])
        [0. 1. 1. 0.]
    """
    x = as_array("max_pool", "x", x)
    return MAX_POOL(x, window=_window("max_pool", x, window_shape, strides, padding))


def avg_pool_forward(x: Array, *, window: Window, count_include_pad: bool) -> Array:
    return window_sum(x, window) / window_count(x, window, count_include_pad)


def avg_pool_backward(dy: Array, *, window: Window, count_include_pad: bool) -> Array:
    return to_all(dy / window_count(dy, window, count_include_pad), window)


def avg_pool_reference(
    x: Array,
    window_shape: Any,
    strides: Any = None,
    padding: Any = "VALID",
    count_include_pad: bool = True,
) -> Array:
    x = 1.0 * jnp.asarray(x)
    total = _pooled(x, 0.0, lax.add, window_shape, strides, padding)
    if count_include_pad:
        return total / int(np.prod(window_shape))
    return total / _pooled(jnp.ones_like(x), 0.0, lax.add, window_shape, strides, padding)


AVG_POOL = declare(
    avg_pool_forward, avg_pool_backward, layout=like_x, reference=avg_pool_reference, is_linear=True
)


@register(AVG_POOL)
def avg_pool(
    x: ArrayLike,
    window_shape: Sequence[int],
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
) -> Array:
    """The mean of each window, for each channel.

    Backward: each entry of `x` gets the sum of `dy / n` over the windows that contain it, where `n`
    is the number of entries in a window. The op saves no array. An entry of `x` that no window
    reads affects no value or gradient, even if it is NaN.

    Args:
        x: An array of shape `[..., *spatial, channels]`.
        window_shape: The window's size along each spatial axis.
        strides: The step between windows. None means 1, as in Flax, and not the window's size.
        padding: As in `conv`. The input is padded with zeros.
        count_include_pad: Whether `n` includes the padding in a window.

    Returns:
        An array of shape `[..., *spatial, channels]`, with an entry for each position of the
        window.

    Examples:
        >>> print(jaxrules.avg_pool(jnp.arange(4.0)[:, None], (2,), (2,))[:, 0])
        [0.5 2.5]
    """
    op = "avg_pool"
    x = as_array(op, "x", x)
    window = _window(op, x, window_shape, strides, padding)
    counted = as_flag(op, "count_include_pad", count_include_pad)
    return AVG_POOL(x, window=window, count_include_pad=counted)
