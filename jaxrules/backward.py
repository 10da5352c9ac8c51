"""Every op's backward pass as a plain function, `<op>_backward(dy, <the op's arguments>)`.

Use these functions to backpropagate by hand, or inside a rule of your own. They run the same code
as the ops. Like the ops, they compute in at least float32, round each result once, and sum each
gradient over any axes along which its argument was broadcast.

- **`dy`** is the gradient of the loss with respect to the op's output `y`, and has the shape of
  `y`. If the op returns a tuple, `dy` is a matching tuple, with None for an output that the loss
  does not use. The entry for an integer output, such as an argmax, is ignored.
- **The result** has a gradient for each array that the op differentiates, in the order of the
  arguments. It is a single array if there is one gradient, and a tuple otherwise. It leaves out a
  loss's target and weights, and any argument whose default is a number, such as `elu`'s `alpha`.
  For those gradients, use `jax.vjp` of the op.
- **An optional array** that is None gets None as its gradient, so the tuple's length is fixed.
- **Each gradient** has the shape and dtype of its argument. For an integer argument, it has the
  floating-point dtype that the arguments promote to.

A few functions take different arguments from their op, and none of its keyword-only arguments:

- `sigmoid_backward`, `tanh_backward` and `softmax_backward` take the output `y` in place of `x`.
- `layer_norm_backward` and `rms_norm_backward` take the forward pass's statistics. If `scale` is
  None, they return the gradient that a scale of ones would get.
- `linear_backward` takes no bias, and `softmax_backward` takes no mask.
- `cross_entropy_loss_backward` names its arguments `prediction` and `target`.

If `dy` is more precise than the op's output, the functions for attention, `conv`, `embedding`,
`max_pool` and `rope` first round it to the output's dtype, as `jax.vjp` would require.

Examples:
    >>> x, target = jnp.array([0.5, 3.0]), jnp.zeros(2)
    >>> y = jaxrules.relu_squared(x)
    >>> dy = jaxrules.backward.huber_loss_backward(1.0, y, target, "sum")
    >>> print(dy, jaxrules.backward.relu_squared_backward(dy, x))
    [0.25 1.  ] [0.25 6.  ]
"""

import typing
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrules._backward import backward_function as _generated
from jaxrules._backward.gradients import gradients_from_saved
from jaxrules._core.dtypes import promoted_float
from jaxrules._core.registry import entries as _entries
from jaxrules._core.rounding import upcast
from jaxrules._core.validation import Axis, as_array, as_axes, as_number, as_shaped
from jaxrules._formulas.elementary import LAST
from jaxrules._formulas.row_moments import mean_correction
from jaxrules._ops import norms, softmax, solvers


def __getattr__(name: str) -> Callable[..., Any]:
    """Makes the functions that are not written below, each when it is first asked for."""
    op = name.removesuffix("_backward")
    if op != name and op in _entries:
        return _generated(_entries[op])
    if name == "__all__":  # it grows as ops are registered
        return typing.cast(Any, _names())
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_names(), "__all__"})


def _names() -> list[str]:
    return sorted(f"{op}_backward" for op in _entries)


def _from_output(op: str, dy: ArrayLike, y: ArrayLike, formula: Callable[..., Array]) -> Array:
    y = as_array(op, "y", y)
    dy = as_shaped(op, "dy", dy, y.shape, "that of `y`")
    return formula(upcast(dy), upcast(y)).astype(promoted_float(y))


def sigmoid_backward(dy: ArrayLike, y: ArrayLike) -> Array:
    """Return `dx = dy ⊙ y ⊙ (1 − y)`, given the output `y`.

    Unlike the op's own gradient, this is 0 where `y` has rounded to 1.
    """
    return _from_output("sigmoid_backward", dy, y, lambda dy, y: dy * y * (1 - y))


def tanh_backward(dy: ArrayLike, y: ArrayLike) -> Array:
    """Return `dx = dy ⊙ (1 − y²)`, given the output `y`.

    Unlike the op's own gradient, this is 0 where `y` has rounded to ±1.
    """
    return _from_output("tanh_backward", dy, y, lambda dy, y: dy * (1 - y**2))


def softmax_backward(dy: ArrayLike, y: ArrayLike, axis: Axis = -1) -> Array:
    """Return `dx = y ⊙ (dy − Σ(dy ⊙ y))`, given the output `y`. The sum is along `axis`."""
    y = as_array("softmax_backward", "y", y)
    axis = as_axes("softmax_backward", axis, y.shape)
    return gradients_from_saved(softmax.SOFTMAX, dy, {"x": y}, {"y": y}, axis=axis)[0]


def cross_entropy_loss_backward(
    dy: ArrayLike, prediction: ArrayLike, target: ArrayLike, reduction: str = "mean"
) -> Array:
    """Return `dprediction = dy·(softmax(prediction) − onehot(target))`.

    `prediction` contains the logits. For a mean, the gradient is also divided by the number of
    labels that are not ignored. A `target` of probabilities replaces `onehot(target)`.
    """
    return _generated(_entries["cross_entropy_loss"])(dy, prediction, target, reduction)


def linear_backward(dy: ArrayLike, x: ArrayLike, weight: ArrayLike) -> tuple[Array, Array]:
    """Return `(dx, dweight) = (dy @ weightᵀ, xᵀ @ dy)`, for a weight of shape `[in, out]`.

    If the layer has a bias, its gradient is the sum of `dy` over all axes but the last.
    """
    return _generated(_entries["linear"])(dy, x, weight)[:2]


def fixed_point_backward(
    dy: Any,
    f: Callable[[Any, Any], Any],
    params: Any,
    initial: Any,
    *,
    tolerance: float = 1e-6,
    max_steps: int = 200,
) -> Any:
    """Return `dparams = (∂f/∂params)ᵀ @ u`, where `u` solves `u = dy + (∂f/∂z)ᵀ @ u`.

    `dy`, `params` and `initial` may be pytrees. If you already have the solution `z`, pass it as
    `initial`, and the forward iteration ends at once.
    """
    solve = partial(solvers.fixed_point, f, initial=initial, tolerance=tolerance)
    return jax.vjp(partial(solve, max_steps=max_steps), params)[1](dy)[0]


def _norm_inputs(op: str, x: ArrayLike, scale: ArrayLike | None) -> tuple[Array, Array]:
    x = as_array(op, "x", x)
    as_axes(op, LAST, x.shape)
    if scale is None:
        scale = jnp.ones(x.shape[-1], promoted_float(x))
    scale = as_array(op, "scale", scale)
    norms.norm_parameter(op, "scale", scale, x, LAST, 1.0)  # its gradient keeps any leading ones
    return x, scale


def _per_row(op: str, name: str, value: ArrayLike, x: Array) -> Array:
    value = as_array(op, name, value)
    value = value[..., None] if value.shape == x.shape[:-1] else value
    return upcast(as_shaped(op, name, value, (*x.shape[:-1], 1), "one per row of `x`"))


def layer_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    scale: ArrayLike | None,
    mean: ArrayLike,
    variance: ArrayLike,
    epsilon: float = 1e-6,
) -> tuple[Array, Array, Array]:
    """Return `(dx, dscale, dbias)` for a layer normalization over the last axis.

    `mean` and `variance` have one entry for each row, with or without a last axis of size 1.
    """
    op = "layer_norm_backward"
    x, scale = _norm_inputs(op, x, scale)
    epsilon = as_number(op, "epsilon", epsilon, minimum=0)
    rstd = lax.rsqrt(_per_row(op, "variance", variance, x) + epsilon)
    mean = _per_row(op, "mean", mean, x)
    saved = {"mean": mean, "correction": mean_correction(upcast(x), mean, LAST), "rstd": rstd}
    inputs = {"x": x, "scale": scale, "bias": scale}  # of the bias, only the type matters
    return gradients_from_saved(norms.LAYER_NORM, dy, inputs, saved, axis=LAST, epsilon=epsilon)


def rms_norm_backward(
    dy: ArrayLike, x: ArrayLike, scale: ArrayLike | None, rms: ArrayLike
) -> tuple[Array, Array]:
    """Return `(dx, dscale)` for an RMS normalization over the last axis.

    `rms` is `√(mean(x²) + ε)`. It has one entry for each row, with or without a last axis of size
    1.
    """
    op = "rms_norm_backward"
    x, scale = _norm_inputs(op, x, scale)
    saved = {"rstd": 1 / _per_row(op, "rms", rms, x)}
    options = {"axis": LAST, "epsilon": 0.0, "scale_offset": 0.0}
    return gradients_from_saved(norms.RMS_NORM, dy, {"x": x, "scale": scale}, saved, **options)
