"""The named pieces of the formulas. The tricks that keep them accurate live here.

Everything is differentiable plain JAX, because second derivatives pass through it. So the side
of a `where` that is not taken must stay finite too.
"""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrules._core.validation import Number

Axes = tuple[int, ...]
LAST: Axes = (-1,)

# Beyond this every activation has reached its limit, in float64 too, and cubes are still finite.
_SATURATED = 1e4


def row_sum(x: Array, axis: Axes = LAST) -> Array:
    # A lone row gives a scalar, which a GPU kernel can broadcast.
    return jnp.sum(x, axis, keepdims=x.ndim > 1)


def row_mean(x: Array, axis: Axes = LAST) -> Array:
    return row_sum(x, axis) / count(x.shape, axis)


def row_max(x: Array, axis: Axes = LAST) -> Array:
    if count(x.shape, axis) == 0:
        return row_sum(x, axis) - jnp.inf
    return jnp.max(x, axis, keepdims=x.ndim > 1)


def batch_sum(x: Array, axis: Axes = LAST) -> Array:
    """The sum over every axis but `axis`."""
    others = tuple(each for each in range(-x.ndim, 0) if each not in axis)
    return jnp.sum(x, others, keepdims=True) if others else x


def count(shape: tuple[int, ...], axis: Axes) -> int:
    return math.prod(shape[each] for each in axis)


def mul_zero_inf(weight: ArrayLike, value: Array) -> Array:
    """`weight ⊙ value`, where a weight of 0 also silences an infinite value."""
    return jnp.where((weight == 0) & jnp.isinf(value), 0, value) * weight


def keep_nan(value: Array, x: Array) -> Array:
    """`value`, but NaN where `x` is: a comparison with `x` would hide it."""
    return value * jnp.where(jnp.isnan(x), x, 1)


def zero_where(condition: Array, value: Array) -> Array:
    """`value`, but 0 where `condition` holds, whatever was there."""
    return jnp.where(condition, 0, value)


def nan_where(condition: Array, value: Array) -> Array:
    """`value`, but NaN where `condition` holds. `debug_nans` would object to a NaN constant."""
    return value * jnp.sqrt(jnp.where(condition, -1.0, 1.0))


def saturate(x: Array) -> Array:
    """`x`, held finite where it only multiplies a factor that has decayed to 0."""
    return jnp.clip(x, -_SATURATED, _SATURATED)


def saturate_below(x: Array) -> Array:
    return jnp.maximum(x, -_SATURATED)


def negative_part(x: Array) -> Array:
    """`min(x, 0)`, with the derivative 1 at 0."""
    return jnp.where(x > 0, 0, x)


def _decay(x: Array) -> Array:
    """`exp(−|x|)`. Callers branch on the same test, which keeps second derivatives right at 0."""
    return jnp.exp(jnp.where(x >= 0, -x, x))


def sigmoid(x: Array) -> Array:
    e = _decay(x)
    return jnp.where(x >= 0, 1, e) / (1 + e)


def _odds(x: Array) -> tuple[Array, Array]:
    """`σ(x) : σ(−x)`, as two numbers of which the larger is 1."""
    e = _decay(x)
    return jnp.where(x >= 0, 1, e), jnp.where(x >= 0, e, 1)


def both_sigmoids(x: Array) -> tuple[Array, Array]:
    """From one exponential and one division."""
    a, b = _odds(x)
    inverse = 1 / (a + b)
    return a * inverse, b * inverse


def sigmoid_grad(x: Array) -> Array:
    """`σ(x)σ(−x)`. Unlike `y(1 − y)` it does not round to 0 in the tails."""
    e = _decay(x)
    return e / (1 + e * (2 + e))


def tanh_grad(x: Array) -> Array:
    return 4 * sigmoid_grad(2 * x)


def softplus(x: Array) -> Array:
    return jnp.where(x >= 0, x, 0) + jnp.log1p(_decay(x))


def both_softpluses(x: Array, a: Array, b: Array) -> Array:
    """From one exponential and one logarithm. A factor of 0 also silences an infinite term."""
    tails = (a + b) * jnp.log1p(_decay(x))
    # With the `where` last, XLA on the CPU stores one array ahead of a sum, and not each term.
    return jnp.where(x >= 0, mul_zero_inf(b, x) + tails, mul_zero_inf(a, -x) + tails)


def mish_gate(x: Array) -> tuple[Array, Array]:
    """`tanh(softplus(x))` and its derivative."""
    a, b = _odds(x)
    numerator = a * (a + 2 * b)
    inverse = 1 / (numerator + 2 * b * b)
    return numerator * inverse, 4 * a * (a + b) * (b * inverse) ** 2


def silu(x: Array) -> Array:
    return saturate_below(x) * sigmoid(x)


def silu_grad(x: Array) -> Array:
    return sigmoid(x) + saturate(x) * sigmoid_grad(x)


_TANH_FORM_SCALE = 2 * math.sqrt(2 / math.pi)
_TANH_FORM_CUBIC = 0.044715


def _tanh_form_logit(x: Array) -> Array:
    """`u` such that `σ(u) = (1 + tanh(√(2/π)(x + 0.044715x³))) / 2`."""
    return _TANH_FORM_SCALE * x * (1 + _TANH_FORM_CUBIC * x * x)


def normal_cdf(x: Array, approximate: bool) -> Array:
    """`Φ(x)` or its tanh form, with the lower tail that `1 + erf` and `1 + tanh` lose."""
    x = saturate(x)
    if approximate:
        return sigmoid(_tanh_form_logit(x))
    return 0.5 * lax.erfc(-math.sqrt(0.5) * x)


def normal_pdf(x: Array, approximate: bool) -> Array:
    """The derivative of `normal_cdf`."""
    x = saturate(x)
    if approximate:
        logit_grad = _TANH_FORM_SCALE * (1 + 3 * _TANH_FORM_CUBIC * x * x)
        return sigmoid_grad(_tanh_form_logit(x)) * logit_grad
    return jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def gelu(x: Array, approximate: bool) -> Array:
    return saturate_below(x) * normal_cdf(x, approximate)


def gelu_grad(x: Array, approximate: bool) -> Array:
    return normal_cdf(x, approximate) + saturate(x) * normal_pdf(x, approximate)


def soft_cap(x: Array, cap: Number | None) -> Array:
    if cap is None:
        return x
    return jnp.where(x == -jnp.inf, x, cap * jnp.tanh(x / cap))  # −∞ is a mask, and stays one


def soft_cap_grad(x: Array, cap: Number | None) -> Array | float:
    return 1.0 if cap is None else tanh_grad(x / cap)
