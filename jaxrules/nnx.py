"""Drop-in Flax NNX layers that run the hand-written rules. Needs the `flax` extra.

Every other name is `flax.nnx`'s own, so `from jaxrules import nnx` replaces
`from flax import nnx`.
"""

import typing  # not `from typing import Any`, which would hide the filter `nnx.Any`
from collections.abc import Callable, Mapping
from types import MappingProxyType

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

import jaxrules
from jaxrules._flax import extra as _extra

with _extra.needs_flax(__name__):
    from flax import nnx as _stock
    from flax.nnx.nn import dtypes as _dtypes

from jaxrules._flax import coverage as _coverage
from jaxrules._flax.conversion import ConversionReport, switch_classes
from jaxrules._flax.gate import gate_shape, gated_operands

__all__ = ["ConversionReport", "LayerNorm", "Linear", "RMSNorm", "SkipGate", "convert", "revert"]


def __getattr__(name: str) -> typing.Any:
    return _extra.stock_attribute(__name__, _stock, name)


# The three drop-ins add no attribute to Flax's classes: that is what lets `convert` switch them.


class Linear(_stock.Linear):
    """`flax.nnx.Linear`, with the same arguments and parameters, run by `jaxrules.linear`.

    Flax's own code runs for what the rule does not cover, such as complex input or a
    `dot_general`, `promote_dtype` or `preferred_element_type` of your own.

    Examples:
        >>> from jaxrules import nnx
        >>> nnx.Linear(3, 2, rngs=nnx.Rngs(0))(jnp.ones((5, 3))).shape
        (5, 2)
    """

    def __call__(self, inputs: Array, out_sharding: typing.Any = None) -> Array:
        """Map `[..., in_features]` to `[..., out_features]`, sharded as `out_sharding` if given."""
        if not _obstacle(self):
            x, kernel, bias = _promoted(self, inputs, self.kernel, self.bias)
            if _coverage.linear_covers(x, kernel, bias):
                return jaxrules.linear(
                    x, kernel, bias, precision=self.precision, out_sharding=out_sharding
                )
        return super().__call__(inputs, out_sharding=out_sharding)


class LayerNorm(_stock.LayerNorm):
    """`flax.nnx.LayerNorm`, with the same arguments and parameters, run by `jaxrules.layer_norm`.

    Flax's own code runs for what the rule does not cover, such as a `mask`, an `axis_name`, or
    `reduction_axes` other than the `feature_axes`.

    Examples:
        >>> from jaxrules import nnx
        >>> print(f"{nnx.LayerNorm(4, rngs=nnx.Rngs(0))(1e4 + jnp.arange(4.0))[3]:.5f}")
        1.34164
    """

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        """Normalize `x`, with statistics from the positions where `mask` is true, if given."""
        y = _normalized(jaxrules.layer_norm, self, x, mask, self.scale, self.bias)
        return super().__call__(x, mask=mask) if y is None else y


class RMSNorm(_stock.RMSNorm):
    """`flax.nnx.RMSNorm`, with the same arguments and parameters, run by `jaxrules.rms_norm`.

    Flax's own code runs in the same cases as for `LayerNorm`.

    Examples:
        >>> from jaxrules import nnx
        >>> print(nnx.RMSNorm(2, epsilon=0.0, rngs=nnx.Rngs(0))(jnp.array([2.0, -2.0])))
        [ 1. -1.]
    """

    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        """Normalize `x`, with statistics from the positions where `mask` is true, if given."""
        y = _normalized(jaxrules.rms_norm, self, x, mask, self.scale)
        return super().__call__(x, mask=mask) if y is None else y


class SkipGate(_stock.Module):
    """A skip connection with a learned gate: `σ(gate)·branch + (1 − σ(gate))·skip`.

    Args:
        num_features: The size of the last axis, for one gate per feature. None for one in all.
        dtype: The result's dtype. By default the promotion of the inputs and the gate.
        param_dtype: The gate's dtype.
        gate_init: Initializes the logit `gate`. The default, zero, mixes the two equally.
        rngs: Provides the key for `gate_init`.
        gate_metadata: Metadata for the parameter, such as its sharding.

    Examples:
        >>> from jaxrules import nnx
        >>> print(nnx.SkipGate(2, rngs=nnx.Rngs(0))(jnp.array([3.0, 5.0]), jnp.ones(2)))
        [2. 3.]
    """

    def __init__(
        self,
        num_features: int | None = None,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        gate_init: Callable[..., typing.Any] = jax.nn.initializers.zeros,
        rngs: _stock.Rngs,
        gate_metadata: Mapping[str, typing.Any] = MappingProxyType({}),
    ) -> None:
        shape = gate_shape("num_features", num_features)
        self.gate = _stock.Param(gate_init(rngs.params(), shape, param_dtype), **gate_metadata)
        self.num_features = num_features
        self.dtype = dtype
        self.param_dtype = param_dtype

    def __call__(self, branch: ArrayLike, skip: ArrayLike) -> Array:
        """Mix `branch`, which an open gate passes, with `skip`, which a closed gate passes."""
        operands = gated_operands(self.gate[...], branch, skip)
        return jaxrules.skip_gate(*_dtypes.promote_dtype(tuple(operands), dtype=self.dtype))


def _obstacle(layer: typing.Any) -> str | None:
    """Which of the layer's options no rule covers, if any."""
    if isinstance(layer, _stock.Linear):
        return _coverage.linear_obstacle(layer, _stock.Linear)
    stock = _stock.LayerNorm if isinstance(layer, _stock.LayerNorm) else _stock.RMSNorm
    return _coverage.norm_obstacle(layer, stock)


def _promoted(layer: typing.Any, x: Array, *parameters: typing.Any) -> tuple[typing.Any, ...]:
    values = [None if each is None else each[...] for each in parameters]
    return layer.promote_dtype((x, *values), dtype=layer.dtype)


def _normalized(
    op: Callable[..., Array],
    layer: typing.Any,
    x: Array,
    mask: Array | None,
    *parameters: typing.Any,
) -> Array | None:
    """The rule's result, or None if it does not cover the call."""
    if mask is not None or _obstacle(layer):
        return None
    x, *values = _promoted(layer, x, *parameters)
    axes = _coverage.norm_axes(layer, x, *values)
    if axes is None:
        return None
    shape = [x.shape[axis] for axis in axes]  # NNX keeps the parameters flat
    values = [None if each is None else each.reshape(shape) for each in values]
    return op(x, *values, epsilon=layer.epsilon, axis=axes)


_DROP_INS: dict[type, type] = {
    _stock.Linear: Linear,
    _stock.LayerNorm: LayerNorm,
    _stock.RMSNorm: RMSNorm,
}
_ORIGINALS = {ours: stock for stock, ours in _DROP_INS.items()}


def convert(model: typing.Any) -> ConversionReport:
    """Switch a model's `Linear`, `LayerNorm` and `RMSNorm` layers to the drop-ins, in place.

    Only their classes change, so state, sharing, optimizers and checkpoints stay valid. It leaves
    subclasses, and layers whose options no rule covers.

    Args:
        model: An NNX module, or a pytree that holds some.

    Returns:
        The layers that were changed, and those that were left, with the reason.

    Examples:
        >>> from flax import nnx
        >>> from jaxrules.nnx import convert
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Sequential(nnx.Embed(9, 4, rngs=rngs), nnx.LayerNorm(4, rngs=rngs))
        >>> convert(model)
        1 changed, 1 left
          changed  layers.1  LayerNorm
          left     layers.0  Embed has no drop-in
    """

    def reason_to_leave(layer: _stock.Module) -> str | None:
        if type(layer) in _DROP_INS:
            return _obstacle(layer)
        if type(layer) in (*_ORIGINALS, SkipGate):
            return f"{type(layer).__name__} is already from jaxrules"
        return _as_subclass(layer) or f"{type(layer).__name__} has no drop-in"

    return switch_classes("convert", model, _DROP_INS, reason_to_leave)


def revert(model: typing.Any) -> ConversionReport:
    """Switch a model's drop-in layers to Flax's own classes, in place. It undoes `convert`.

    Layers that were built as drop-ins are switched too. It leaves subclasses and `SkipGate`.

    Args:
        model: An NNX module, or a pytree that holds some.

    Returns:
        The layers that were changed, and those that were left, with the reason.

    Examples:
        >>> from jaxrules import nnx
        >>> nnx.revert(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
        1 changed, 0 left
          changed  (model)  Linear
    """

    def reason_to_leave(layer: _stock.Module) -> str | None:
        if type(layer) in _ORIGINALS:
            return None
        if isinstance(layer, SkipGate):
            return "SkipGate has no counterpart in Flax"
        return _as_subclass(layer) or f"{type(layer).__name__} is not from jaxrules"

    return switch_classes("revert", model, _ORIGINALS, reason_to_leave)


def _as_subclass(layer: _stock.Module) -> str | None:
    for stock in _DROP_INS:
        if isinstance(layer, stock) and type(layer) is not stock:
            return f"{type(layer).__name__} is a subclass of {stock.__name__}"
    return None
