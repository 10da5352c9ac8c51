"""Rotary position embeddings."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrules._core.constants import as_constant
from jaxrules._core.dtypes import at_least_float32, like_first
from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.rounding import upcast
from jaxrules._core.validation import (
    Number,
    as_array,
    as_flag,
    as_integer,
    as_scalar,
    as_shaped,
    broadcastable_to,
)


def _halves(x: Array) -> tuple[Array, Array]:
    """A float32 as two terms of at most 12 significant bits, whose products are exact."""
    high = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=11)
    return high, x - high


def _exact_product(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded product of two float32 arrays, and what the rounding took from it."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    # Rounding explicitly keeps the compiler from fusing this product into the subtraction.
    rounded = lax.reduce_precision(a * b, exponent_bits=8, mantissa_bits=22)
    return rounded, (a_high * b_high - rounded) + a_high * b_low + a_low * b_high + a_low * b_low


def turn(
    positions: Array, frequencies: Array, correction: Array, like: Array
) -> tuple[Array, Array]:
    """The cosine and sine of `position · (frequency + correction)`, to broadcast over heads.

    A float32 angle of a million radians is only good to 0.03. So it is kept as the rounded product
    plus that product's exact error, and the two turns are composed.
    """
    positions = positions[..., None, None]
    dtype = at_least_float32(like)
    t, f = positions.astype(dtype), frequencies.astype(dtype)
    if dtype == jnp.float64:
        angle = t * (f + correction)
        return jnp.cos(angle), jnp.sin(angle)
    angle, error = _exact_product(t, f)
    error += t * correction.astype(t.dtype)
    if jnp.issubdtype(positions.dtype, jnp.integer):  # float32 skips integers above 2²⁴
        error += (positions - t.astype(positions.dtype)).astype(jnp.int32).astype(t.dtype) * f
    cos = jnp.cos(angle) * jnp.cos(error) - jnp.sin(angle) * jnp.sin(error)
    sin = jnp.sin(angle) * jnp.cos(error) + jnp.cos(angle) * jnp.sin(error)
    return lax.optimization_barrier((cos, sin))  # or XLA computes them again for every head


def unpair(x: Array, count: int, interleaved: bool) -> tuple[Array, Array, Array]:
    """The first and the second member of `count` pairs of features, upcast, and those after."""
    # Not before: a TPU would store the wide array, to take two slices of it.
    paired, rest = x[..., : 2 * count], x[..., 2 * count :]
    if not interleaved:
        return upcast(paired[..., :count]), upcast(paired[..., count:]), rest
    pairs = paired.reshape(*x.shape[:-1], count, 2)
    return upcast(pairs[..., 0]), upcast(pairs[..., 1]), rest


def pair(first: Array, second: Array, rest: Array, interleaved: bool) -> Array:
    parts = [first, second]
    if interleaved:
        parts = [jnp.stack(parts, -1).reshape(*first.shape[:-1], 2 * first.shape[-1])]
    return jnp.concatenate([*parts, upcast(rest)] if rest.shape[-1] else parts, -1)


def rope_forward(
    x: Array, positions: Array, inverse_frequencies: Array, correction: Array, *, interleaved: bool
) -> Array:
    cos, sin = turn(positions, inverse_frequencies, correction, x)
    a, b, rest = unpair(x, cos.shape[-1], interleaved)
    return pair(a * cos - b * sin, a * sin + b * cos, rest, interleaved)


def rope_backward(
    dy: Array, positions: Array, inverse_frequencies: Array, correction: Array, *, interleaved: bool
) -> Array:
    cos, sin = turn(positions, inverse_frequencies, correction, dy)
    u, v, rest = unpair(dy, cos.shape[-1], interleaved)
    return pair(u * cos + v * sin, v * cos - u * sin, rest, interleaved)


def rope_reference(
    x: Array,
    positions: Array,
    *,
    theta: Number = 10000.0,
    interleaved: bool = False,
    inverse_frequencies: Array | None = None,
    rotary_dim: int | None = None,
) -> Array:
    whole, positions = 1.0 * jnp.asarray(x), jnp.asarray(positions)
    x = whole[..., :rotary_dim]
    dim = x.shape[-1]
    if inverse_frequencies is None:
        inverse_frequencies = theta ** (-jnp.arange(0, dim, 2, dtype=x.dtype) / dim)
    angles = 1.0 * positions[..., None, None] * inverse_frequencies
    if interleaved:
        angles = jnp.repeat(angles, 2, -1)
        turned = jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    else:
        angles = jnp.concatenate([angles, angles], -1)
        turned = jnp.concatenate([-x[..., dim // 2 :], x[..., : dim // 2]], -1)
    return jnp.concatenate([x * jnp.cos(angles) + turned * jnp.sin(angles), whole[..., dim:]], -1)


ROPE = declare(
    rope_forward,
    rope_backward,
    reference=rope_reference,
    constants=("positions", "inverse_frequencies", "correction"),
    output_dtype=like_first,
    widen=False,
    is_linear=True,
    notes="""The backward needs only the angles, so no activation is saved. A gradient for the
    positions or the frequencies would need x, and asking for one raises an error.""",
)


@partial(jax.jit, static_argnums=1)
def _inverse_roots(theta: Array, n: int) -> tuple[Array, Array]:
    """`theta ** (−i / n)` for each `i < n`, as a float32 and what that drops."""

    def times_root(power: tuple[Array, Array], _: None) -> tuple[Any, Any]:
        high, error = _exact_product(power[0], root)
        return (high, error + power[1] * root), power

    root, one = theta ** (-1 / max(n, 1)), jnp.ones_like(theta)
    (last, last_low), (high, low) = lax.scan(times_root, (one, 0 * one), length=n)
    # The root's own error shows in `rootⁿ·theta`, which should be 1. Each power has a part of it.
    check, error = _exact_product(last, theta)
    drift = jnp.log1p((check - 1) + (error + last_low * theta))
    return high, low + (high + low) * jnp.expm1(-drift * jnp.arange(n, dtype=theta.dtype) / n)


def _frequencies(given: Any, theta: Number, dim: int) -> tuple[Any, Any]:
    """The frequencies, and what float32 drops from those that are known in float64."""
    if given is None and isinstance(theta, Array) and theta.dtype == jnp.float32:
        return _inverse_roots(theta, dim // 2)
    if given is None:
        given = theta ** (-np.arange(0, dim, 2) / dim)
    array = as_shaped("rope", "inverse_frequencies", given, (dim // 2,), "one per pair of features")
    if isinstance(given, np.ndarray) and given.dtype == np.float64:
        return given.astype(np.float32), given - given.astype(np.float32)
    if array.dtype == jnp.float64:
        rounded = lax.reduce_precision(array, exponent_bits=8, mantissa_bits=23)
        return rounded, lax.stop_gradient(array - rounded)
    return array, 0.0


@register(ROPE)
def rope(
    x: ArrayLike,
    positions: ArrayLike,
    *,
    theta: Number = 10000.0,
    interleaved: bool = False,
    inverse_frequencies: ArrayLike | None = None,
    rotary_dim: int | None = None,
) -> Array:
    """Rotary position embedding, which rotates each pair of features by `position·frequency`.

    The angles are computed with twice the precision of float32, so the result is as accurate at
    position 1,000,000 as at position 1.

    Backward: `dx` is `dy`, rotated back by the same angles. The op saves no activation.

    Args:
        x: Queries or keys, of shape `[..., length, heads, d_k]`, with an even head size `d_k`.
        positions: The tokens' positions, of shape `[..., length]`, whose leading axes broadcast.
            They have no gradient.
        theta: The base of the frequencies: pair `i` has the frequency `theta ** (−2i / d_k)`. It
            may be traced.
        interleaved: Whether to pair neighbouring features, as GPT-J does. By default, feature `i`
            is paired with feature `i + d_k / 2`, as in Llama on the Hugging Face hub.
        inverse_frequencies: Frequencies of shape `[d_k / 2]` to use instead of those from `theta`,
            for scaled variants. They have no gradient. A NumPy float64 array is not rounded to
            float32.
        rotary_dim: If given, only this many leading features of each head are rotated, as in
            GPT-NeoX and Phi, and the others pass through. It then replaces `d_k` above.

    Returns:
        An array with the shape and dtype of `x`.

    Examples:
        >>> y = jaxrules.rope(jnp.array([[[1.0, 0.0]]]), jnp.array([1_000_000]))
        >>> print(f"{y[0, 0, 0]:.5f} {y[0, 0, 1]:.5f}")
        0.93675 -0.34999
    """
    x = as_array("rope", "x", x)
    if x.ndim < 3 or (rotary_dim is None and x.shape[-1] % 2):
        raise ValueError(
            f"rope: `x` must be [..., length, heads, dim] with dim even, got {x.shape}"
        )
    dim = x.shape[-1]
    if rotary_dim is not None:
        dim = as_integer("rope", "rotary_dim", rotary_dim, minimum=0)
        if dim % 2 or dim > x.shape[-1]:
            raise ValueError(
                f"rope: `rotary_dim` must be even and at most {x.shape[-1]}, the last axis of `x`, "
                f"got {dim}"
            )
    positions = as_array("rope", "positions", positions)
    if positions.shape[-1:] != x.shape[-3:-2] and (positions.ndim, x.shape[-3]) != (0, 1):
        raise ValueError(
            f"rope: `positions` must be [..., length] with length = {x.shape[-3]}, from `x` "
            f"{x.shape}, got {positions.shape}"
        )
    positions = broadcastable_to("rope", "positions", positions, x.shape[:-2])
    theta = as_scalar("rope", "theta", theta, positive=True)
    if isinstance(theta, Array):
        theta = as_constant("rope", "theta", theta).astype(at_least_float32(x, theta))
    frequencies = _frequencies(inverse_frequencies, theta, dim)
    interleaved = as_flag("rope", "interleaved", interleaved)
    return ROPE(x, positions, *frequencies, interleaved=interleaved)
