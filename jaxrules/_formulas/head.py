"""The three matmuls of a language model's head: its logits, and their gradient's way back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import PrecisionLike

from jaxrules._core.dispatch import dispatch
from jaxrules._core.dtypes import cast, is_half
from jaxrules._core.fusion import materialize_on_cpu
from jaxrules._core.rounding import upcast
from jaxrules._core.sharding import is_local, sum_across, vary_like
from jaxrules._formulas.blocked_matmuls import (
    over_blocks,
    times_weight_in_blocks,
    times_weight_transpose_in_blocks,
)
from jaxrules._formulas.elementary import row_sum
from jaxrules._formulas.matmuls import outer_sum, plus
from jaxrules._formulas.softmax import MeshAxes
from jaxrules._formulas.strong_zeros import masking_mul
from jaxrules._formulas.targets import local_labels

_SAMPLED_CLASSES = 32
_BLOCK_ENTRIES = 2**18


def head_logits(
    x: Array, weight: Array, bias: Array | None, transposed: bool, precision: PrecisionLike
) -> Array:
    return plus(times_weight_in_blocks(x, weight, transposed, precision), bias)


def as_wide_as(logits: Array, other: Array) -> Array:
    return cast(upcast(logits), other.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LogitsGradient:
    """The logits' gradient in the matmuls' dtype, so that half precision runs at its own speed."""

    values: Array
    excess: Array | None  # what that rounding added to each row's sum
    labels: Array | None  # counted from the first of this device's classes
    dropped: Array  # the tokens whose features may hold anything

    @classmethod
    def of(
        cls, dlogits: Array, labels: Array | None, dropped: Array, across: MeshAxes, dtype: Any
    ) -> "LogitsGradient":
        rounded, classes = materialize_on_cpu(dlogits.astype(dtype), 3), dlogits.shape[-1]
        total = row_sum(upcast(rounded))
        if labels is None:  # each device along the classes takes back its part of the whole sum
            return cls(rounded, sum_across(total, across) / lax.axis_size(across), None, dropped)
        excess = total - row_sum(dlogits) if is_half(rounded) else None
        return cls(rounded, excess, local_labels(labels[..., :1], classes, across), dropped)

    def scaled(self, dy: Array) -> "LogitsGradient":
        excess = None if self.excess is None else masking_mul(dy, self.excess)
        return replace(self, values=masking_mul(dy, self.values), excess=excess)

    def input_gradient(
        self, weight: Array, transposed: bool, precision: PrecisionLike, wide: bool
    ) -> Array:
        """`dlogits @ Wᵀ`.

        On paper a row of `dlogits` sums to 0, which cancels what the likely classes' weights have
        in common. In a trained head that is much, so the label takes back what rounding added,
        or without one a typical class does.
        """
        dx = upcast(
            times_weight_transpose_in_blocks(self.values, weight, transposed, precision, wide)
        )
        if self.excess is None:
            return dx
        by_class, axis = (weight, 0) if transposed else (weight.T, 1)
        if self.labels is None:
            step = -(-len(by_class) // _SAMPLED_CLASSES)
            if is_local(weight):  # to gather columns, XLA would transpose the whole weight
                some = lax.slice_in_dim(weight, 0, None, step, axis)
                return dx - self.excess * upcast(some).mean(axis)
            some = jnp.take(by_class, jnp.arange(0, len(by_class), step), 0, mode="clip")
            return dx - self.excess * upcast(some).mean(0)
        return dx - self.excess * jnp.take(by_class, self.labels[..., 0], 0, mode="clip")

    def weight_gradient(
        self, x: Array, transposed: bool, precision: PrecisionLike, wide: bool
    ) -> Array:
        """`xᵀ @ dlogits`."""

        def whole(operand: LogitsGradient, x: Array) -> Array:
            return outer_sum(operand._features(x), operand.values, transposed, precision, wide=wide)

        in_blocks = partial(_by_blocks_of_tokens, whole) if self._has_few_classes(x) else None
        return dispatch(whole, cpu=in_blocks)(self, x)

    def add_weight_gradient(
        self, total: Array, x: Array, transposed: bool, precision: PrecisionLike, blocks: int
    ) -> Array:
        """`total + xᵀ @ dlogits`, in place and for one block of classes at a time."""
        x, axis = self._features(x), int(not transposed)

        def add(total: Array, dlogits: Array, start: Array, is_new: Array) -> Array:
            place: Any = {"axis": axis, "allow_negative_indices": False}
            part = outer_sum(x, jnp.where(is_new, dlogits, 0), transposed, precision, wide=True)
            part += lax.dynamic_slice_in_dim(total, start, len(is_new), **place)
            return lax.dynamic_update_slice_in_dim(total, part, start, **place)

        return over_blocks(add, total, self.values, -1, blocks)

    def _has_few_classes(self, x: Array) -> bool:
        """Whether a masked copy of `x` would dwarf the logits and the weight."""
        if jax.export.is_symbolic_dim(x.size * self.values.size) or is_half(self.values):
            return False
        weight_size = x.shape[-1] * self.values.shape[-1]
        is_large = x.size >= max(self.values.size, 4 * _BLOCK_ENTRIES, 16 * weight_size)
        return is_large and is_local(x, self.values)

    def _features(self, x: Array) -> Array:
        return jnp.where(self.dropped, 0, x).astype(self.values.dtype)


def _by_blocks_of_tokens(
    matmul: Callable[[LogitsGradient, Array], Array], operand: LogitsGradient, x: Array
) -> Array:
    zeros = vary_like(jnp.zeros_like(jax.eval_shape(matmul, operand, x)), x)
    dlogits, dropped, x = (lax.collapse(a, 0, -1) for a in (operand.values, operand.dropped, x))

    def add(total: Array, block: Array, start: Array, is_new: Array) -> Array:
        own, is_dropped = (
            lax.dynamic_slice_in_dim(a, start, len(block)) for a in (dlogits, dropped)
        )
        is_old = ~is_new[:, None]
        return total + matmul(
            LogitsGradient(jnp.where(is_old, 0, own), None, None, is_dropped | is_old), block
        )

    return over_blocks(add, zeros, x, 0, x.size // _BLOCK_ENTRIES)


def head_gradients(
    dlogits: Array,
    x: Array,
    weight: Array,
    labels: Array | None,
    dropped: Array,
    across: MeshAxes,
    transposed: bool,
    precision: PrecisionLike,
) -> tuple[Array, Array]:
    """`dlogits @ Wᵀ` and `xᵀ @ dlogits`."""
    operand = LogitsGradient.of(dlogits, labels, dropped, across, jnp.result_type(x, weight))
    return (
        operand.input_gradient(weight, transposed, precision, wide=True),
        operand.weight_gradient(x, transposed, precision, wide=True),
    )
