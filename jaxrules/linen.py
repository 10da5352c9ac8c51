"""Drop-in Flax Linen layers that run the library's ops. They need the `flax` extra.

Any name that is not defined here comes from `flax.linen`, so `from jaxrules import linen as nn`
replaces `from flax import linen as nn`.
"""

from abc import ABCMeta
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

import jaxrules
from jaxrules._flax import extra as _extra

with _extra.needs_flax(__name__):
    from flax import linen as _stock
    from flax.linen import dtypes as _dtypes

from jaxrules._flax import coverage as _coverage
from jaxrules._flax import hooks as _hooks
from jaxrules._flax import linen_calls as _calls
from jaxrules._flax.attention import attend
from jaxrules._flax.drop_in import instead_of, matching_stock, signed_like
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
    "Dense",
    "DenseGeneral",
    "Dropout",
    "Embed",
    "GroupNorm",
    "LayerNorm",
    "MultiHeadAttention",
    "MultiHeadDotProductAttention",
    "RMSNorm",
    "SkipGate",
    "avg_pool",
    "dot_product_attention",
    "elu",
    "gelu",
    "log_softmax",
    "max_pool",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "swish",
    "tanh",
]


def __getattr__(name: str) -> Any:
    return _extra.stock_attribute(__name__, _stock, name)


@signed_like(_stock.dot_product_attention)
@instead_of(_stock.dot_product_attention)
def dot_product_attention(*args: Any, **kwargs: Any) -> Array | None:
    """A drop-in `flax.linen.dot_product_attention` that runs `jaxrules.dot_product_attention`.

    It takes Flax's arguments, so it can be an `attention_fn`, and draws the same dropout mask. It
    falls back to Flax's code for calls that the op does not support, such as one with a `module`
    that sows the attention weights.
    """
    return attend(_stock.dot_product_attention, *args, **kwargs)


# The drop-ins keep Flax's class names, because Linen names parameters after them.


class Dense(_stock.Dense):
    """A drop-in `flax.linen.Dense` that runs `jaxrules.linear`.

    It falls back to Flax's code for calls that the op does not support, such as complex input or a
    custom `dot_general`, `dot_general_cls` or `promote_dtype`.

    Examples:
        >>> from jaxrules import linen as nn
        >>> layer, x = nn.Dense(2), jnp.ones((5, 3))
        >>> layer.apply(layer.init(jax.random.key(0), x), x).shape
        (5, 2)
    """

    @_stock.compact
    def __call__(self, inputs: Array) -> Array:
        """Map `[..., in]` to `[..., features]`."""
        if _coverage.is_array(inputs) and not _coverage.unsupported_reason(self, _stock.Dense):
            shapes = {"kernel": (*inputs.shape[-1:], self.features)}
            shapes |= {"bias": (self.features,)} if self.use_bias else {}
            x, found = jnp.asarray(inputs), _calls.existing(self, shapes)
            if found and _coverage.linear_covers(x, found["kernel"], found.get("bias")):
                parameters = _calls.declared(self, shapes).values()
                operands = _dtypes.promote_dtype(x, *parameters, dtype=self.dtype)
                return jaxrules.linear(*operands, precision=self.precision)
        return _calls.call_stock(_stock.Dense, self, inputs)


class LayerNorm(_stock.LayerNorm):
    """A drop-in `flax.linen.LayerNorm` that runs `jaxrules.layer_norm`.

    It falls back to Flax's code for calls that the op does not support, such as a `mask`, an
    `axis_name`, `force_float32_reductions=False`, or `reduction_axes` that differ from the
    `feature_axes`.

    Examples:
        >>> from jaxrules import linen as nn
        >>> layer, x = nn.LayerNorm(), 1e4 + jnp.arange(4.0)
        >>> print(f"{layer.apply(layer.init(jax.random.key(0), x), x)[3]:.5f}")
        1.34164
    """

    @_stock.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        """Normalize `x`, with statistics from the positions where `mask` is true, if given."""
        return _calls.normalized(
            jaxrules.layer_norm, _stock.LayerNorm, self, ("scale", "bias"), x, mask
        )


class RMSNorm(_stock.RMSNorm):
    """A drop-in `flax.linen.RMSNorm` that runs `jaxrules.rms_norm`.

    It falls back to Flax's code in the same cases as `LayerNorm`.

    Examples:
        >>> from jaxrules import linen as nn
        >>> layer, x = nn.RMSNorm(epsilon=0.0), jnp.array([2.0, -2.0])
        >>> print(layer.apply(layer.init(jax.random.key(0), x), x))
        [ 1. -1.]
    """

    @_stock.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        """Normalize `x`, with statistics from the positions where `mask` is true, if given."""
        return _calls.normalized(jaxrules.rms_norm, _stock.RMSNorm, self, ("scale",), x, mask)


@matching_stock
class DenseGeneral(_stock.DenseGeneral, metaclass=ABCMeta):
    """A drop-in `flax.linen.DenseGeneral`. A product over the last axes runs `jaxrules.linear`."""

    @_stock.compact
    def __call__(self, inputs: Array) -> Array:
        """Map the `axis` of the input to `features`."""
        layer = _calls.hooked(self, dot_general=_hooks.dot_general)
        return _calls.call_stock(_stock.DenseGeneral, layer, inputs)


@matching_stock
class Conv(_stock.Conv, metaclass=ABCMeta):
    """A drop-in `flax.linen.Conv` that runs `jaxrules.conv`."""

    @_stock.compact
    def __call__(self, inputs: Array) -> Array:
        """Convolve `[..., *spatial, in]`."""
        layer = _calls.hooked(self, conv_general_dilated=_hooks.conv_general_dilated)
        return _calls.call_stock(_stock.Conv, layer, inputs)


@matching_stock
class MultiHeadDotProductAttention(_stock.MultiHeadDotProductAttention, metaclass=ABCMeta):
    """A drop-in for Flax's layer of this name, which runs the library's attention and `linear`.

    It uses Flax's dropout masks and Flax's decoding cache. A custom `attention_fn` is kept.
    """

    @_stock.compact
    @signed_like(_stock.MultiHeadDotProductAttention.__call__)
    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        """Attend from `inputs_q` to `inputs_k` and `inputs_v`, which default to it."""
        matmuls = dict.fromkeys(("qkv_dot_general", "out_dot_general"), _hooks.dot_general)
        layer = _calls.hooked(self, attention_fn=dot_product_attention, **matmuls)
        return _calls.call_stock(_stock.MultiHeadDotProductAttention, layer, *args, **kwargs)


@matching_stock
class MultiHeadAttention(MultiHeadDotProductAttention, _stock.MultiHeadAttention):
    """`MultiHeadDotProductAttention` under Flax's other name for it."""


@matching_stock
class Embed(_stock.Embed, metaclass=ABCMeta):
    """A drop-in `flax.linen.Embed` that runs `jaxrules.embedding`.

    It sums the table's gradient in at least float32.
    """

    def __call__(self, inputs: Array) -> Array:
        """Look up a row of the table for each id."""
        y = None
        if not (self.is_initializing() or _coverage.unsupported_reason(self, _stock.Embed)):
            y = _hooks.embedded(self.embedding, inputs, self.dtype)
        return _calls.call_stock(_stock.Embed, self, inputs) if y is None else y


@matching_stock
class BatchNorm(_stock.BatchNorm, metaclass=ABCMeta):
    """A drop-in `flax.linen.BatchNorm` that runs `jaxrules.batch_norm` in training mode.

    It updates the running averages as Flax does.
    """

    @_stock.compact
    def __call__(
        self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        """Normalize each channel over the batch, or by its running averages."""
        flags = self.use_running_average, use_running_average
        if (
            not (_stock.merge_param("use_running_average", *flags) or self.is_initializing())
            and mask is None
            and _coverage.has_channels(x)
            and not _coverage.unsupported_reason(self, _stock.BatchNorm)
            and _calls.existing(self, dict.fromkeys(("mean", "var"), x.shape[-1:]), "batch_stats")
            and (operands := _calls.norm_operands(self, x, (-1,)))
        ):
            x, parameters, dtype = operands
            y, *moments = jaxrules.batch_norm(
                x, **parameters, epsilon=self.epsilon, axis_name=self.axis_name
            )
            for name, new in zip(("mean", "var"), moments, strict=True):
                average: Any = self.variable("batch_stats", name)
                average.value = _hooks.updated(average.value, new, self.momentum)
            return y.astype(dtype)
        return _calls.call_stock(_stock.BatchNorm, self, x, use_running_average, mask=mask)


@matching_stock
class GroupNorm(_stock.GroupNorm, metaclass=ABCMeta):
    """A drop-in `flax.linen.GroupNorm` that runs `jaxrules.group_norm`."""

    @_stock.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        """Normalize each example's groups of channels."""
        if (
            mask is None
            and _coverage.has_channels(x)
            and not _coverage.unsupported_reason(self, _stock.GroupNorm)
            and (groups := _calls.group_count(self, x.shape[-1]))
            and (operands := _calls.norm_operands(self, x, (-1,)))
        ):
            x, parameters, dtype = operands
            y = jaxrules.group_norm(x, **parameters, groups=groups, epsilon=self.epsilon)
            return y.astype(dtype)
        return _calls.call_stock(_stock.GroupNorm, self, x, mask=mask)


@matching_stock
class Dropout(_stock.Dropout, metaclass=ABCMeta):
    """A drop-in `flax.linen.Dropout` that runs `jaxrules.dropout`.

    It draws the same masks as Flax, but does not save them for the backward pass.
    """

    @_stock.compact
    def __call__(
        self, inputs: Array, deterministic: bool | None = None, rng: Array | None = None
    ) -> Array:
        """Drop entries of `inputs`, unless `deterministic`."""
        is_off = _stock.merge_param("deterministic", self.deterministic, deterministic)
        if _coverage.drops(self, _stock.Dropout, inputs) and not is_off:
            rng = self.make_rng(self.rng_collection) if rng is None else rng
            shared = tuple(map(int, self.broadcast_dims))
            return jaxrules.dropout(rng, inputs, self.rate, broadcast_dims=shared)
        return _calls.call_stock(_stock.Dropout, self, inputs, deterministic, rng)


class SkipGate(_stock.Module):
    """A skip connection with a learned gate, `s ⊙ branch + (1 − s) ⊙ skip`.

    Here `s = sigmoid(gate)`, and `gate` is the layer's parameter.

    Attributes:
        features: The size of the last axis, for one gate per feature, or None for a single gate.
        dtype: The result's dtype. By default it is the promotion of the inputs and the gate.
        param_dtype: The gate's dtype.
        gate_init: The initializer for `gate`. The default, zero, mixes the two inputs equally.

    Examples:
        >>> from jaxrules import linen as nn
        >>> layer, branch, skip = nn.SkipGate(2), jnp.array([3.0, 5.0]), jnp.ones(2)
        >>> variables = layer.init(jax.random.key(0), branch, skip)
        >>> print(layer.apply(variables, branch, skip))
        [2. 3.]
    """

    features: int | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    gate_init: Callable[..., Any] = jax.nn.initializers.zeros

    @_stock.compact
    def __call__(self, branch: ArrayLike, skip: ArrayLike) -> Array:
        """Mix `branch` with `skip`. A large gate selects `branch`."""
        shape = gate_shape("features", self.features)
        gate = self.param("gate", self.gate_init, shape, self.param_dtype)
        operands = gated_operands(gate, branch, skip)
        return jaxrules.skip_gate(*_dtypes.promote_dtype(*operands, dtype=self.dtype))
