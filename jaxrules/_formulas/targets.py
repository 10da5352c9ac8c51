"""What cross-entropy compares logits with: a weight on each class, and one on each token."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxrules._core.rounding import upcast
from jaxrules._core.sharding import mesh_of, spec_of, sum_across
from jaxrules._core.validation import Number
from jaxrules._formulas.elementary import mul_zero_inf
from jaxrules._formulas.labels import IGNORED, at_label, one_hot
from jaxrules._formulas.softmax import (
    MeshAxes,
    SoftmaxStatistics,
    masked,
    probabilities,
    shifted_logits,
    softmax_minus,
)


@dataclass(frozen=True)
class Target:
    """Each row's weights on the classes: `q = class_weights · ((1 − ε)·onehot + ε / classes)`.

    It has `labels` of shape `[..., 1]`, or `soft_labels` in place of the one-hot rows. With
    labels, sums over `q` take shortcuts that read one entry in place of a row.
    """

    logits: Array  # Inside `shard_map`, these are the device's own classes.
    labels: Array | None
    soft_labels: Array | None
    class_weights: Array | None
    smoothing: Number
    across: MeshAxes
    where: Array | None = None  # the classes that exist

    @property
    def unsmoothed(self) -> Array:
        if self.soft_labels is not None:
            return masked(self.soft_labels, self.where, 0)
        return one_hot(self._local_labels, self.logits.shape[-1]).astype(self.logits.dtype)

    @property
    def unweighted(self) -> Array:
        if not self._is_smoothed:
            return self.unsmoothed
        return (1 - self.smoothing) * self.unsmoothed + masked(
            self._smoothing_per_class, self.where, 0
        )

    @property
    def dense(self) -> Array:
        return self.times_class_weights(self.unweighted)

    @property
    def mass(self) -> Array:
        """`Σ q`."""
        if self.soft_labels is None and self.class_weights is None:
            return jnp.ones((), self.logits.dtype)
        return self.dot(jnp.ones_like(self.logits))

    def times_class_weights(self, rows: Array) -> Array:
        return rows if self.class_weights is None else mul_zero_inf(self.class_weights, rows)

    def dot(self, rows: Array) -> Array:
        """`Σ q ⊙ rows`, to which a class of weight 0 adds nothing, even if it is infinite."""
        if self.soft_labels is not None:
            return mul_zero_inf(self.dense, rows).sum(-1, keepdims=True)
        weighted = self.times_class_weights(rows)
        total = at_label(weighted, self._local_labels)
        if self._is_smoothed:
            everywhere = masked(weighted, self.where, 0).sum(-1, keepdims=True)
            total = mul_zero_inf(1 - self.smoothing, total) + mul_zero_inf(
                self._smoothing_per_class, everywhere
            )
        return sum_across(total, self.across)

    def dot_shifted(self, z: Array, stats: SoftmaxStatistics) -> Array:
        """`Σ q ⊙ (z − max)`. A lone label is looked up first, so the rows need no further pass."""
        if self.soft_labels is not None or self.class_weights is not None or self._is_smoothed:
            return self.dot(shifted_logits(z, stats))
        return shifted_logits(self.dot(z), stats)

    def logits_grad(self, z: Array, stats: SoftmaxStatistics) -> Array:
        """`mass · softmax(z) − q`. Smoothing has its own term, as `1 − ε` would round a small ε."""
        if not self._is_smoothed:
            return softmax_minus(self.dense, self.mass, z, stats)
        sharp = replace(self, smoothing=0.0).logits_grad(z, stats)
        uniform = self.times_class_weights(
            masked(jnp.ones(z.shape[-1], z.dtype) * self._smoothing_per_class, self.where, 0)
        )
        mass = sum_across(uniform.sum(-1, keepdims=True), self.across)
        return (1 - self.smoothing) * sharp + (mass * probabilities(z, stats) - uniform)

    @property
    def _is_smoothed(self) -> bool:
        return isinstance(self.smoothing, Array) or self.smoothing != 0

    @property
    def _smoothing_per_class(self) -> Any:
        if self.where is None:
            return self.smoothing / (self.logits.shape[-1] * lax.axis_size(self.across))
        classes = sum_across(self.where.sum(-1, self.logits.dtype, keepdims=True), self.across)
        return self.smoothing / jnp.maximum(classes, 1)

    @property
    def _local_labels(self) -> Array:
        assert self.labels is not None
        return local_labels(self.labels, self.logits.shape[-1], self.across)


def local_labels(labels: Array, classes: int, across: MeshAxes) -> Array:
    """Labels counted from the first of this device's classes."""
    return labels - lax.axis_index(across) * classes if across else labels


def token_weights(
    labels: Array,
    weights: Array | None,
    class_weights: Array | None,
    reduction: str,
    dtype: jnp.dtype,
    across: MeshAxes = (),
) -> Array:
    """The factor of each token's loss in the result: its weight, over the total for a mean."""
    weights = jnp.ones((), dtype) if weights is None else upcast(weights).astype(dtype)
    token_weight = jnp.where(labels == IGNORED, 0, weights)
    if reduction != "mean":
        return token_weight
    counted = token_weight
    if class_weights is not None:
        counted *= _look_up(class_weights.astype(dtype), labels, across)
    total = jnp.sum(counted)
    return jnp.where(total == 0, 0, token_weight / jnp.where(total == 0, 1, total))


def _look_up(class_weights: Array, labels: Array, across: MeshAxes) -> Array:
    classes = class_weights.shape[0]
    local = local_labels(labels, classes, across)
    mesh, sharding = mesh_of(class_weights, labels), None
    if mesh.explicit_axes:
        sharding = NamedSharding(mesh, PartitionSpec(*spec_of(labels)))
    found = class_weights.at[local].get(mode="clip", out_sharding=sharding)
    found = sum_across(jnp.where((local >= 0) & (local < classes), found, 0), across)
    # An invalid label counts as 1, so that its NaN is not lost in a total of 0.
    return jnp.where(labels < 0, 1, found)
