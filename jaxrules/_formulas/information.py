"""Entropy of a row of logits, and the divergence between two rows."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from jaxrules._core.rounding import upcast
from jaxrules._core.validation import Number
from jaxrules._formulas.elementary import Axes, row_max
from jaxrules._formulas.softmax import (
    MeshAxes,
    SoftmaxStatistics,
    class_sum,
    for_each_row,
    log_probabilities,
    normalized,
    probabilities,
    shifted_logits,
)

# Log-probabilities that differ by less are compared through a series, which cancels nothing.
_NEAR = 0.5


def tempered(logits: Array, temperature: Number) -> Array:
    is_one = not isinstance(temperature, Array) and temperature == 1
    return logits if is_one else upcast(logits) / temperature


def finite_part(log: Array, z_max: Array) -> Array:
    """For a factor of the probability. XLA on the CPU fuses a maximum, but not a `where`."""
    # Far enough for `exp` to give 0, and near enough for squares in a second derivative.
    return jnp.maximum(log, for_each_row(-1e4, z_max))


def expected_gap(z: Array, stats: SoftmaxStatistics, axis: Axes, across: MeshAxes) -> Array:
    gap = finite_part(shifted_logits(z, stats), stats.max)
    return normalized(0 - class_sum(jnp.exp(gap) * gap, across, axis), stats.sum_exp)


def entropy_grad(z: Array, stats: SoftmaxStatistics, gap: Array) -> Array:
    """`−p ⊙ (log p + H)`, in which the logarithm of the total cancels."""
    return -probabilities(z, stats) * (finite_part(shifted_logits(z, stats), stats.max) + gap)


def best_class(logits: Array, across: MeshAxes) -> Array:
    """The first of the largest, `[..., 1]`. `jnp.argmax` would gather a sharded row."""
    logits, classes = lax.stop_gradient(logits), logits.shape[-1]
    top, index = row_max(logits), jnp.arange(classes, dtype=jnp.int32)
    if across:
        top, index = lax.pmax(top, across), index + lax.axis_index(across) * classes
    last = classes * lax.axis_size(across) - 1
    best = jnp.min(jnp.where(logits < top, last, index), -1, keepdims=True)
    return lax.pmin(best, across) if across else best


@dataclass(frozen=True)
class Distribution:
    """Rows of probabilities, and their logarithms."""

    values: Array
    log: Array

    def log_over(self, other: "Distribution") -> Array:
        return self.log - other.log


def softmax_of(z: Array, stats: SoftmaxStatistics) -> Distribution:
    log = log_probabilities(upcast(z), stats)
    return Distribution(jnp.exp(log), log)


@dataclass(frozen=True)
class Mixture:
    """`weight·a + (1 − weight)·b`."""

    a: Distribution
    b: Distribution
    weight: float

    @property
    def values(self) -> Array:
        return self.weight * self.a.values + (1 - self.weight) * self.b.values

    def log_over(self, part: Distribution) -> Array:
        """`log(mixture / part)`. Near 0, a difference of two logarithms would lose its digits."""
        other, weight = (self.a, self.weight) if part is self.b else (self.b, 1 - self.weight)
        u, tiny = other.log_over(part), jnp.finfo(part.log.dtype).tiny
        # Here the ratio is `1 + weight·(exp(u) − 1)`, which lies between ½ and 2.
        is_near = u < min(math.log1p(1 / weight), 80)
        is_near &= u > math.log1p(-0.5 / weight) if weight > 0.5 else True
        near = jnp.log1p(weight * jnp.expm1(jnp.where(is_near, u, 0)))
        far = jnp.log(jnp.where(self.values < tiny, tiny, self.values)) - part.log
        return jnp.where(is_near, near, far)


def _vanishes(log: Array) -> Array:
    """Whether `exp(log)` underflows. XLA on a GPU would store the result of testing that itself."""
    return log < math.log(jnp.finfo(log.dtype).tiny)


def _compared(first: Distribution, second: Distribution | Mixture) -> tuple[Array, Array]:
    """`b − a`, and `b − a − a ⊙ log(b / a)`, which is never negative."""
    a, b = first.values, second.values
    u = jnp.where(_vanishes(first.log), -1, second.log_over(first))
    is_near = jnp.abs(u) < _NEAR
    small, series = jnp.where(is_near, u, 0), jnp.zeros((), u.dtype)
    for power in range(15 if u.dtype == jnp.float64 else 8, 1, -1):
        series = series * small + 1 / math.factorial(power)
    beyond_linear = series * small * small  # exp(u) − 1 − u
    return (
        jnp.where(is_near, a * (small + beyond_linear), b - a),
        jnp.where(is_near, a * beyond_linear, b - a - a * u),
    )


def difference(a: Distribution, b: Distribution) -> Array:
    return _compared(b, a)[0]


def divergence(a: Distribution, b: Distribution | Mixture, across: MeshAxes) -> Array:
    """`KL(a‖b)`."""
    return class_sum(_compared(a, b)[1], across)


def divergence_grad(
    a: Distribution, b: Distribution | Mixture, across: MeshAxes, factor: float = 1
) -> Array:
    """The gradient of `factor·KL(a‖b)` for the logits of `a`."""
    total = divergence(a, b, across)
    h = jnp.where(_vanishes(a.log) | (total == jnp.inf), 0, -factor * (b.log_over(a) + total))
    return a.values * (h - class_sum(a.values * h, across))
