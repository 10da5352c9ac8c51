"""Keeps NaN and ∞ at masked places out of forward mode, at no cost to reverse mode.

A backward pass often masks by multiplying with a derivative of 0. Forward mode is its transpose,
which would multiply the tangent by that 0, and 0·NaN is NaN. A strong zero gives 0 with any factor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxrules._core.linear_map import LinearMap
from jaxrules._core.sharding import vary_like


def _product(a: Array, b: Array) -> Array:
    # Beside a finite factor a zero is an ordinary one, so that it keeps its derivative.
    is_zero = (a == 0) & ~jnp.isfinite(b) | (b == 0) & ~jnp.isfinite(a)
    return jnp.where(is_zero, 0, a) * jnp.where(is_zero, 0, b)


def _linear_mul(x: Array, factor: Array) -> Array:
    """`x ⊙ factor` with strong zeros, as a linear map of `x` that is its own transpose."""
    shape, dtype = jnp.broadcast_shapes(x.shape, factor.shape), jnp.result_type(x, factor)
    x = vary_like(jnp.broadcast_to(x.astype(dtype), shape), factor)

    def vjp(saved: Sequence[Array], dy: Sequence[Array], _: Any) -> list[Array]:
        return [_linear_mul(dy[0], saved[0])]

    linear_map = LinearMap(vjp, lambda saved, dx: [_product(dx[0], saved[0])], 1, [jax.typeof(x)])
    return linear_map([factor], [x])[0]


def _with_strong_derivatives(multiply: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    product = jax.custom_jvp(multiply)

    def jvp(factors: Any, tangents: Any) -> tuple[Array, Array]:
        pairs = zip(tangents, factors[::-1], strict=True)
        terms = [_linear_mul(t, x) for t, x in pairs if not isinstance(t, SymbolicZero)]
        return product(*factors), sum(terms[1:], terms[0])

    product.defjvp(jvp, symbolic_zeros=True)
    return product


_weak, _strong = map(_with_strong_derivatives, (lambda a, b: a * b, _linear_mul))


def masking_mul(a: Array, b: Array | float) -> Array:
    """A plain `a ⊙ b`, in which 0·NaN is NaN. Only in its derivatives is every zero strong."""
    return _weak(a, jnp.asarray(b))


def strong_mul(a: Array, b: Array) -> Array:
    """`a ⊙ b`, in which every zero is strong."""
    return _strong(a, b)


@jax.custom_jvp
def zero_at(gradient: Array, is_masked: Array) -> Array:
    """`gradient`, which a matmul made 0 where it `is_masked`. Those zeros are strong."""
    return gradient


zero_at.defjvps(lambda tangent, _, __, is_masked: jnp.where(is_masked, 0, tangent), None)
