"""Functions of a matrix through its eigenvalues or singular values, and their derivatives.

Eigenvectors have no derivative where two eigenvalues meet, although the function has one. So no
derivative of any order passes through a decomposition here. Values are rows, `[..., 1, n]`.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxrules._core.constants import refusing_derivatives
from jaxrules._core.dispatch import opaque
from jaxrules._core.linear_map import LinearMap
from jaxrules._core.settings import Settings, precision_or_highest
from jaxrules._core.validation import Number
from jaxrules._formulas.elementary import nan_where

_CLOSE = 0.25  # the most that a term of the series for close eigenvalues is of the one before


def product(*matrices: Array) -> Array:
    """From left to right. An accelerator's default precision would keep only three digits."""
    first, *others = matrices
    for each in others:
        first = jnp.matmul(first, each, precision=precision_or_highest())
    return first


def symmetric_part(a: Array) -> Array:
    return a / 2 + a.mT / 2


def _is_lost_in_rounding(value: Array, left: Array, a: Array, right: Array) -> Array:
    """Whether the smallest value, which should be `leftᵀ @ a @ right`, is not surely positive.

    A singular matrix's comes out as noise of either sign. A bound relative to the largest value
    would catch that too, but would refuse diag(1, 1e-10), whose values are exact.
    """
    if value.shape[-1] == 0:
        return jnp.zeros(value.shape, bool)
    terms = left * a * right.mT
    rounding = 2 * jnp.finfo(a.dtype).eps * jnp.abs(terms)
    total, rounding = (jnp.sum(each, (-2, -1), keepdims=True) for each in (terms, rounding))
    return ~(jnp.abs(total - value) + rounding < value / 2)


def positive_eigh(a: Array) -> tuple[Array, Array]:
    """Of `a`'s symmetric part. The eigenvalues are NaN unless that is positive definite."""
    a = symmetric_part(lax.stop_gradient(a))
    values, vectors = jnp.linalg.eigh(a, symmetrize_input=False)
    values, last = values[..., None, :], vectors[..., :1]
    return nan_where(_is_lost_in_rounding(values[..., :1], last, a, last), values), vectors


def full_rank_svd(a: Array) -> tuple[Array, Array, Array]:
    """`U`, `s` and `V` of a tall matrix. `V` is NaN unless the columns are independent."""
    a = lax.stop_gradient(a)
    # LAPACK may never return from an infinite entry.
    u, s, vt = jnp.linalg.svd(jnp.where(jnp.isfinite(a), a, 0), full_matrices=False)
    s, v = s[..., None, :], vt.mT
    return u, s, nan_where(_is_lost_in_rounding(s[..., -1:], u[..., -1:], a, v[..., -1:]), v)


def _exprel(x: Array) -> Array:
    """`(eˣ − 1) / x`, which is 1 at 0."""
    return jnp.where(x == 0, 1, jnp.expm1(x) / jnp.where(x == 0, 1, x))


def divided_difference(x: Array, y: Array, r: Number) -> Array:
    """`(g(x) − g(y)) / (x − y)` for `g(x) = xʳ / r`, or for `g = log` if `r` is 0.

    With the larger power and the larger argument taken out, both differences have the form
    `eᵗ − 1`. So nothing cancels or overflows, and `x = y` is no special case.
    """
    high = jnp.maximum(x, y)
    t = jnp.log(jnp.minimum(x, y) / high)
    return jnp.maximum(x**r, y**r) / high * (_exprel(jnp.abs(r) * t) / _exprel(t))


def _second_divided_difference(x: Array, y: Array, z: Array, r: Array) -> Array:
    """Of the same `g`. For close arguments it is summed from Taylor's series at the middle one."""
    low, high = jnp.minimum(x, y), jnp.maximum(x, y)
    low, middle, high = jnp.minimum(low, z), jnp.clip(z, low, high), jnp.maximum(high, z)
    are_close = (high - low) * (1 + abs(r)) < _CLOSE * middle
    u, v = (jnp.where(are_close, each - middle, 0) / middle for each in (low, high))
    # The second divided difference of tᵏ⁺² at u, 0 and v is the sum of all uⁱ·vᵏ⁻ⁱ.
    coefficient, monomials = (r - 1) / 2, jnp.ones_like(u)
    series = coefficient * monomials
    for k in range(1, math.ceil(math.log(jnp.finfo(x.dtype).eps, _CLOSE))):
        coefficient, monomials = coefficient * (r - k - 1) / (k + 2), v * monomials + u**k
        series += coefficient * monomials
    difference = divided_difference(middle, high, r) - divided_difference(low, middle, r)
    quotient = difference / jnp.where(are_close, 1, high - low)
    return jnp.where(are_close, series * middle ** (r - 2), quotient)


@jax.custom_jvp
def _daleckii_krein(e: Array, a: Array, values: Array, vectors: Array, r: Array) -> Array:
    differences = divided_difference(values.mT, values, r)
    return product(vectors, differences * product(vectors.mT, e, vectors), vectors.mT)


def _daleckii_krein_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """A second derivative, which takes `n³` second divided differences."""
    (e, a, values, vectors, r), (de, da, *_) = primals, tangents
    terms = [] if isinstance(de, SymbolicZero) else [frechet_derivative(de, *primals[1:])]
    if not isinstance(da, SymbolicZero):
        refusal = "spd_power and spd_log have first and second derivatives, but no third"
        values = opaque(lambda a, values: refusing_derivatives(refusal, (a, values))[1])(a, values)
        # The last three axes are i, k and j, and the sum is over k.
        i, k, j = values.mT[..., None], values[..., None], values[..., None, :]
        first, second = (product(vectors.mT, x, vectors) for x in (e, symmetric_part(da)))
        paths = first[..., None] * second[..., None, :, :]
        paths += second[..., None] * first[..., None, :, :]
        change = jnp.sum(_second_divided_difference(i, k, j, r) * paths, -2)
        terms.append(product(vectors, change, vectors.mT))
    y = frechet_derivative(*primals)
    return y, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(y)


_daleckii_krein.defjvp(_daleckii_krein_jvp, symbolic_zeros=True)


def frechet_derivative(e: Array, a: Array, values: Array, vectors: Array, r: Number) -> Array:
    """How `aʳ / r`, or `log a` if `r` is 0, changes in the direction `e`.

    It is a linear map of `e` that is its own transpose. As a `LinearMap` it keeps its own
    derivative for `a`, which JAX would drop when it transposed a plain `custom_jvp`.
    """
    settings = Settings.current()

    def jvp(saved: Sequence[Array], e: Sequence[Array]) -> list[Array]:
        with settings.restored():
            return [_daleckii_krein(e[0], *saved)]

    def vjp(saved: Sequence[Array], e: Sequence[Array], _: Any) -> list[Array]:
        with settings.restored():
            return [frechet_derivative(e[0], *saved)]

    saved = a, values, vectors, jnp.asarray(r, values.dtype)
    return LinearMap(vjp, jvp, len(saved), [jax.typeof(e)])(saved, [e])[0]


# In these two, `h` is `V @ diag(s) @ Vᵀ`. Its entries are read only by higher derivatives, which
# `custom_linear_solve` takes from the equation.


def solve_lyapunov(h: Array, c: Array, s: Array, v: Array) -> Array:
    """The `x` with `h @ x + x @ h = c`. It divides by sums of singular values, not by gaps."""
    return lax.custom_linear_solve(
        lambda x: product(h, x) + product(x, h),
        c,
        lambda _, c: product(v, product(v.mT, c, v) / (s.mT + s), v.mT),
        symmetric=True,
    )


def times_inverse(c: Array, h: Array, s: Array, v: Array) -> Array:
    """`c @ h⁻¹`."""
    inverse = product(v / s, v.mT)
    return lax.custom_linear_solve(
        lambda x: product(x, h), c, lambda _, c: product(c, inverse), symmetric=True
    )
