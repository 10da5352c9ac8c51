"""Drop-in Flax NNX layers that run the library's ops. They need the `flax` extra.

Any name that is not defined here comes from `flax.nnx`, so `from jaxrules import nnx` replaces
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
from jaxrules._flax import hooks as _hooks
from jaxrules._flax.advice import by_hand
from jaxrules._flax.attention import attend
from jaxrules._flax.conversion import ConversionReport, switch_class, switch_classes
from jaxrules._flax.drop_in import Hooked, instead_of, matching_stock, signed_like
from jaxrules._flax.functions import (
    avg_pool,
    elu,
    gelu,
    log_softmax,
    max_pool,
    sigmoid,
    silu,
    softmax,
    softplus,
    swish,
    tanh,
)
from jaxrules._flax.gate import gate_shape, gated_operands

__all__ = [
    "BatchNorm",
    "Conv",
    "ConversionReport",
    "Dropout",
    "Embed",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "LinearGeneral",
    "MultiHeadAttention",
    "RMSNorm",
    "SkipGate",
    "avg_pool",
    "convert",
    "dot_product_attention",
    "elu",
    "gelu",
    "log_softmax",
    "max_pool",
    "revert",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "swish",
    "tanh",
]


def __getattr__(name: str) -> typing.Any:
    return _extra.stock_attribute(__name__, _stock, name)


@signed_like(_stock.dot_product_attention)
@instead_of(_stock.dot_product_attention)
def dot_product_attention(*args: typing.Any, **kwargs: typing.Any) -> Array | None:
    """A drop-in `flax.nnx.dot_product_attention` that runs `jaxrules.dot_product_attention`.

    It takes Flax's arguments, so it can be an `attention_fn`, and draws the same dropout mask. It
    falls back to Flax's code for calls that the op does not support, such as one with a `module`
    that sows the attention weights.
    """
    return attend(_stock.dot_product_attention, *args, **kwargs)


# The drop-ins add no attribute to Flax's classes: that is what lets `convert` switch them.


class Linear(_stock.Linear):
    """A drop-in `flax.nnx.Linear` that runs `jaxrules.linear`.

    It falls back to Flax's code for calls that the op does not support, such as complex input or a
    custom `dot_general`, `promote_dtype` or `preferred_element_type`.

    Examples:
        >>> from jaxrules import nnx
        >>> nnx.Linear(3, 2, rngs=nnx.Rngs(0))(jnp.ones((5, 3))).shape
        (5, 2)
    """

    def __call__(self, inputs: Array, out_sharding: typing.Any = None) -> Array:
        """Map `[..., in_features]` to `[..., out_features]`, sharded as `out_sharding` if given."""
        if not _coverage.unsupported_reason(self, _stock.Linear):
            x, kernel, bias = _promoted(self, inputs, self.kernel, self.bias)
            if _coverage.linear_covers(x, kernel, bias):
                return jaxrules.linear(
                    x, kernel, bias, precision=self.precision, out_sharding=out_sharding
                )
        return super().__call__(inputs, out_sharding=out_sharding)


class LayerNorm(_stock.LayerNorm):
    """A drop-in `flax.nnx.LayerNorm` that runs `jaxrules.layer_norm`.

    It falls back to Flax's code for calls that the op does not support, such as a `mask`, an
    `axis_name`, or `reduction_axes` that differ from the `feature_axes`.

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
    """A drop-in `flax.nnx.RMSNorm` that runs `jaxrules.rms_norm`.

    It falls back to Flax's code in the same cases as `LayerNorm`.

    Examples:
        >>> from jaxrules import nnx
        >>> print(nnx.RMSNorm(2, epsilon=0.0, rngs=nnx.Rngs(0))(jnp.array([2.0, -2.0])))
        [ 1. -1.]
    """

    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        """Normalize `x`, with statistics from the positions where `mask` is true, if given."""
        y = _normalized(jaxrules.rms_norm, self, x, mask, self.scale)
        return super().__call__(x, mask=mask) if y is None else y


@matching_stock
class LinearGeneral(_stock.LinearGeneral):
    """A drop-in `flax.nnx.LinearGeneral`. A product over the last axes runs `jaxrules.linear`."""

    @signed_like(_stock.LinearGeneral.__call__)
    def __call__(self, *args: typing.Any, **kwargs: typing.Any) -> Array:
        """Map the `axis` of the input to `out_features`."""
        layer: typing.Any = Hooked(self, dot_general=_hooks.dot_general)
        return _stock.LinearGeneral.__call__(layer, *args, **kwargs)


@matching_stock
class Conv(_stock.Conv):
    """A drop-in `flax.nnx.Conv` that runs `jaxrules.conv`."""

    @signed_like(_stock.Conv.__call__)
    def __call__(self, *args: typing.Any, **kwargs: typing.Any) -> Array:
        """Convolve `[..., *spatial, in_features]`."""
        layer: typing.Any = Hooked(self, conv_general_dilated=_hooks.conv_general_dilated)
        return _stock.Conv.__call__(layer, *args, **kwargs)


@matching_stock
class MultiHeadAttention(_stock.MultiHeadAttention):
    """A drop-in `flax.nnx.MultiHeadAttention` that runs the library's attention and `linear`.

    It uses Flax's dropout masks and Flax's decoding cache. A custom `attention_fn` is kept.
    """

    @signed_like(_stock.MultiHeadAttention.__init__)
    def __init__(self, *args: typing.Any, **kwargs: typing.Any) -> None:
        super().__init__(*args, **kwargs)
        for part in (self.query, self.key, self.value, self.out, self.query_ln, self.key_ln):
            if part is not None:
                switch_class(part, _DROP_INS)

    @signed_like(_stock.MultiHeadAttention.__call__)
    def __call__(self, *args: typing.Any, **kwargs: typing.Any) -> Array:
        """Attend from `inputs_q` to `inputs_k` and `inputs_v`, which default to it."""
        layer: typing.Any = Hooked(self, attention_fn=dot_product_attention)
        return _stock.MultiHeadAttention.__call__(layer, *args, **kwargs)


@matching_stock
class Embed(_stock.Embed):
    """A drop-in `flax.nnx.Embed` that runs `jaxrules.embedding`.

    It sums the table's gradient in at least float32.
    """

    def __call__(self, inputs: Array, out_sharding: typing.Any = None) -> Array:
        """Look up a row of the table for each id."""
        y = None
        if out_sharding is None and not _coverage.unsupported_reason(self, _stock.Embed):
            y = _hooks.embedded(self.embedding[...], inputs, self.dtype)
        return super().__call__(inputs, out_sharding=out_sharding) if y is None else y


@matching_stock
class BatchNorm(_stock.BatchNorm):
    """A drop-in `flax.nnx.BatchNorm` that runs `jaxrules.batch_norm` in training mode.

    It updates the running averages as Flax does.
    """

    def __call__(
        self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        """Normalize each channel over the batch, or by its running averages."""
        is_training = _is_off(use_running_average, self.use_running_average)
        if (
            is_training
            and mask is None
            and not _coverage.unsupported_reason(self, _stock.BatchNorm)
        ):
            # The averages take part in Flax's promotion.
            *operands, _, _ = _promoted(self, x, self.scale, self.bias, self.mean, self.var)
            if _coverage.has_channels(*operands):
                y, *moments = jaxrules.batch_norm(
                    *operands, epsilon=self.epsilon, axis_name=self.axis_name
                )
                for average, new in zip((self.mean, self.var), moments, strict=True):
                    value = _hooks.updated(average[...], new, self.momentum)
                    average[...] = jax.lax.stop_gradient(value)
                return y
        return super().__call__(x, use_running_average, mask=mask)


@matching_stock
class GroupNorm(_stock.GroupNorm):
    """A drop-in `flax.nnx.GroupNorm` that runs `jaxrules.group_norm`."""

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        """Normalize each example's groups of channels."""
        if mask is None and not _coverage.unsupported_reason(self, _stock.GroupNorm):
            operands = _promoted(self, x, self.scale, self.bias)
            if (
                _coverage.has_channels(*operands)
                and _coverage.are_integers([self.num_groups], minimum=1)
                and operands[0].shape[-1] == self.num_groups * self.group_size
            ):
                return jaxrules.group_norm(*operands, groups=self.num_groups, epsilon=self.epsilon)
        return super().__call__(x, mask=mask)


@matching_stock
class Dropout(_stock.Dropout):
    """A drop-in `flax.nnx.Dropout` that runs `jaxrules.dropout`.

    It draws the same masks as Flax, but does not save them for the backward pass.
    """

    def __call__(
        self, inputs: Array, *, deterministic: bool | None = None, rngs: typing.Any = None
    ) -> Array:
        """Drop entries of `inputs`, unless `deterministic`."""
        if _coverage.drops(self, _stock.Dropout, inputs) and _is_off(
            deterministic, self.deterministic
        ):
            rngs = self.rngs if rngs is None else rngs
            rngs = rngs[self.rng_collection] if isinstance(rngs, _stock.Rngs) else rngs
            rngs = rngs() if isinstance(rngs, _stock.RngStream) else rngs
            if isinstance(rngs, jax.Array):
                shared = tuple(map(int, self.broadcast_dims))
                return jaxrules.dropout(rngs, inputs, self.rate, broadcast_dims=shared)
        return super().__call__(inputs, deterministic=deterministic, rngs=rngs)


class SkipGate(_stock.Module):
    """A skip connection with a learned gate, `s ⊙ branch + (1 − s) ⊙ skip`.

    Here `s = sigmoid(gate)`, and `gate` is the layer's parameter.

    Args:
        num_features: The size of the last axis, for one gate per feature, or None for a single
            gate.
        dtype: The result's dtype. By default it is the promotion of the inputs and the gate.
        param_dtype: The gate's dtype.
        gate_init: The initializer for `gate`. The default, zero, mixes the two inputs equally.
        rngs: The source of the key for `gate_init`.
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
        """Mix `branch` with `skip`. A large gate selects `branch`."""
        operands = gated_operands(self.gate[...], branch, skip)
        return jaxrules.skip_gate(*_dtypes.promote_dtype(tuple(operands), dtype=self.dtype))


def _is_off(argument: typing.Any, attribute: typing.Any) -> bool:
    """Whether a flag is given, and false. If it is missing, Flax's code says so."""
    flag = attribute if argument is None else argument
    return flag is not None and not flag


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
    stock = _stock.LayerNorm if isinstance(layer, _stock.LayerNorm) else _stock.RMSNorm
    if mask is not None or _coverage.unsupported_reason(layer, stock):
        return None
    x, *values = _promoted(layer, x, *parameters)
    axes = _coverage.norm_axes(layer, x, *values)
    if axes is None:
        return None
    shape = [x.shape[axis] for axis in axes]  # NNX keeps the parameters flat
    values = [None if each is None else each.reshape(shape) for each in values]
    return op(x, *values, epsilon=layer.epsilon, axis=axes)


_LAYERS = (Linear, LinearGeneral, Conv, MultiHeadAttention, Embed, Dropout)
_NORMS = (LayerNorm, RMSNorm, BatchNorm, GroupNorm)
_ORIGINALS: dict[type, type] = {ours: ours.__bases__[0] for ours in (*_LAYERS, *_NORMS)}
_DROP_INS = {stock: ours for ours, stock in _ORIGINALS.items()}


def convert(model: typing.Any) -> ConversionReport:
    """Switch a model's Flax layers to the drop-in layers, in place.

    Only the layers' classes change, so state, shared parameters, optimizers and checkpoints stay
    valid. Subclasses of Flax's layers, and layers with options that the ops do not support, are
    left unchanged.

    Args:
        model: An NNX module, or a pytree that contains modules.

    Returns:
        A `ConversionReport` that lists the changed layers, and the unchanged ones with the reason.
        It also lists what you have to change by hand, such as activation functions and the loss.

    Examples:
        >>> from flax import nnx
        >>> from jaxrules.nnx import convert
        >>> rngs = nnx.Rngs(0)
        >>> convert(nnx.Sequential(nnx.Conv(3, 4, 3, rngs=rngs), nnx.gelu, nnx.PReLU()))
        1 changed, 1 left
          changed  layers.0  Conv
          left     layers.2  PReLU has no drop-in
          by hand  layers    uses stock functions: write jaxrules.nnx.gelu
    """

    def reason_to_leave(layer: _stock.Module) -> str | None:
        if type(layer) in _DROP_INS:
            return _coverage.unsupported_reason(layer, type(layer))
        if type(layer) in (*_ORIGINALS, SkipGate):
            return f"{type(layer).__name__} is already from jaxrules"
        return _as_subclass(layer) or f"{type(layer).__name__} has no drop-in"

    return switch_classes("convert", model, _DROP_INS, reason_to_leave, by_hand)


def revert(model: typing.Any) -> ConversionReport:
    """Switch a model's drop-in layers back to Flax's own classes, in place.

    This undoes `convert`, and also switches layers that were created as drop-ins. Subclasses and
    `SkipGate` are left unchanged.

    Args:
        model: An NNX module, or a pytree that contains modules.

    Returns:
        A `ConversionReport` that lists the changed layers, and the unchanged ones with the reason.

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
