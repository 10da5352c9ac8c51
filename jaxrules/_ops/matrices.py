"""Powers and logarithms of positive definite matrices, and the polar factor of any matrix."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.sharding import spec_of
from jaxrules._core.validation import Number, as_array, as_scalar, raise_if
from jaxrules._formulas.elementary import keep_nan
from jaxrules._formulas.spectra import (
    frechet_derivative,
    full_rank_svd,
    positive_eigh,
    product,
    solve_lyapunov,
    symmetric_part,
    times_inverse,
)

_SPD_NOTES = """The op reads (a + aᵀ) / 2, so the gradient is symmetric. A matrix that is not
    positive definite, or is singular to within rounding, raises an error. Under `jit` it gives NaN.

    Second derivatives are right at repeated eigenvalues too, and may take memory for n³ numbers. A
    third derivative raises an error."""
_INDEFINITE = (
    "`a` must be positive definite, but has an eigenvalue that is negative, 0 or lost in rounding"
)


def _for_lapack(a: Array) -> Array:
    """The references' decompositions take no half precision."""
    return a.astype(jnp.promote_types(a.dtype, jnp.float32))


def _like_a(a: Array, **_: Any) -> tuple[Any, ...]:
    return spec_of(a)


def _as_matrices(op: str, a: ArrayLike, *, square: bool) -> Array:
    a = as_array(op, "a", a)
    if a.ndim < 2 or (square and a.shape[-2] != a.shape[-1]):
        expected = "[..., n, n]" if square else "[..., rows, columns]"
        raise ValueError(f"{op}: `a` must be {expected}, got {a.shape}")
    return a


def _unless_refused(y: Array, a: Array, message: str) -> Array:
    """`y`, in which a finite matrix gives nothing but NaN only if the op cannot take it."""
    if 0 not in y.shape[-2:]:
        raise_if(lambda: (jnp.isnan(y) & jnp.isfinite(a)).all((-2, -1)), y, message)
    return y


def spd_power_forward(a: Array, *, exponent: Number) -> tuple[Array, dict[str, Array]]:
    values, vectors = positive_eigh(a)
    y = product(vectors * keep_nan(values**exponent, values), vectors.mT)
    return y, {"values": values, "vectors": vectors}


def spd_power_backward(
    dy: Array, a: Array, values: Array, vectors: Array, *, exponent: Number
) -> Array:
    return frechet_derivative(exponent * symmetric_part(dy), a, values, vectors, exponent)


def spd_power_reference(a: Array, exponent: Number) -> Array:
    values, vectors = jnp.linalg.eigh(_for_lapack(a), symmetrize_input=True)
    return jnp.einsum("...ik,...k,...jk->...ij", vectors, values**exponent, vectors)


SPD_POWER = declare(
    spd_power_forward,
    spd_power_backward,
    reference=spd_power_reference,
    layout=_like_a,
    notes=_SPD_NOTES,
)


@register(SPD_POWER)
def spd_power(a: ArrayLike, exponent: Number) -> Array:
    """A power of a symmetric positive definite matrix, `U @ diag(λʳ) @ Uᵀ`.

    Here `λ` and `U` are the eigenvalues and eigenvectors of `a`, and `r` is the exponent. Matrix
    products have full precision unless you set another.

    Backward: `da = U @ (F ⊙ (Uᵀ @ sym(dy) @ U)) @ Uᵀ`, with the divided differences
    `F[i, j] = (λᵢʳ − λⱼʳ) / (λᵢ − λⱼ)`. Unlike autodiff of `eigh`, this is accurate at repeated and
    nearly repeated eigenvalues. A second derivative may take memory for n³ numbers, and a third
    raises an error.

    Args:
        a: Matrices of shape `[..., n, n]`, of which the op uses `(a + aᵀ) / 2`. If that is not
            positive definite, or is singular to within rounding, the op raises a `ValueError`, or
            under `jit` or `vmap` gives NaN. For a dense float32 matrix, that begins at a condition
            number between 10⁶ and 10⁷. Add a multiple of the identity, or use float64.
        exponent: The power, such as 0.5 for the square root or −0.5 for whitening. It may be
            traced, and has no gradient.

    Returns:
        An array with the shape of `a`.

    Examples:
        >>> print(jax.jit(jax.grad(lambda a: jaxrules.spd_power(a, 0.5).sum()))(jnp.eye(2)))
        [[0.5 0.5]
         [0.5 0.5]]
    """
    op = "spd_power"
    a = _as_matrices(op, a, square=True)
    y = SPD_POWER(a, exponent=as_scalar(op, "exponent", exponent))
    return _unless_refused(y, a, f"{op}: {_INDEFINITE}, or whose power overflows")


def spd_log_forward(a: Array) -> tuple[Array, dict[str, Array]]:
    values, vectors = positive_eigh(a)
    y = product(vectors * jnp.log(values), vectors.mT)
    return y, {"values": values, "vectors": vectors}


def spd_log_backward(dy: Array, a: Array, values: Array, vectors: Array) -> Array:
    return frechet_derivative(symmetric_part(dy), a, values, vectors, 0)


def spd_log_reference(a: Array) -> Array:
    values, vectors = jnp.linalg.eigh(_for_lapack(a), symmetrize_input=True)
    return jnp.einsum("...ik,...k,...jk->...ij", vectors, jnp.log(values), vectors)


SPD_LOG = declare(
    spd_log_forward,
    spd_log_backward,
    reference=spd_log_reference,
    layout=_like_a,
    notes=_SPD_NOTES,
)


@register(SPD_LOG)
def spd_log(a: ArrayLike) -> Array:
    """The logarithm of a symmetric positive definite matrix, `U @ diag(log λ) @ Uᵀ`.

    Here `λ` and `U` are the eigenvalues and eigenvectors of `a`. Matrix products have full
    precision unless you set another.

    Backward: `da = U @ (F ⊙ (Uᵀ @ sym(dy) @ U)) @ Uᵀ`, with the divided differences
    `F[i, j] = (log λᵢ − log λⱼ) / (λᵢ − λⱼ)`. Unlike autodiff of `eigh`, this is accurate at
    repeated and nearly repeated eigenvalues. A second derivative may take memory for n³ numbers,
    and a third raises an error.

    Args:
        a: Matrices of shape `[..., n, n]`, of which the op uses `(a + aᵀ) / 2`. If that is not
            positive definite, or is singular to within rounding as described for `spd_power`, the
            op raises a `ValueError`, or under `jit` or `vmap` gives NaN.

    Returns:
        An array with the shape of `a`.

    Examples:
        >>> print(jax.jit(jax.grad(lambda a: jaxrules.spd_log(a).trace()))(4 * jnp.eye(2)))
        [[0.25 0.  ]
         [0.   0.25]]
    """
    a = _as_matrices("spd_log", a, square=True)
    return _unless_refused(SPD_LOG(a), a, f"spd_log: {_INDEFINITE}")


def polar_forward(a: Array) -> tuple[Array, dict[str, Array]]:
    u, s, v = full_rank_svd(a)
    return product(u, v.mT), {"s": s, "v": v}


def polar_backward(dy: Array, a: Array, y: Array, s: Array, v: Array) -> Array:
    """For `a = y @ h`, which is square or tall."""
    h = symmetric_part(product(y.mT, a))
    within = product(y.mT, dy)
    da = product(y, solve_lyapunov(h, within - within.mT, s, v))
    if a.shape[-2] > a.shape[-1]:  # Only then has dy a part outside the span of y's columns.
        da += times_inverse(dy - product(y, within), h, s, v)
    return da


def polar_reference(a: Array) -> Array:
    u, _, vt = jnp.linalg.svd(_for_lapack(a), full_matrices=False)
    return u @ vt


POLAR = declare(
    polar_forward,
    polar_backward,
    reference=polar_reference,
    layout=_like_a,
    notes="""A wide matrix is transposed first. One that is rank-deficient to within rounding has
    no unique polar factor, and raises an error. Under `jit` it gives NaN.""",
)


@register(POLAR)
def polar(a: ArrayLike) -> Array:
    """The polar factor of `a`, which is the nearest matrix with orthonormal rows or columns.

    It is `U @ Vᵀ`, for the singular value decomposition `a = U @ diag(s) @ Vᵀ`. Matrix products
    have full precision unless you set another.

    Backward: for a square matrix, `da = U @ (F ⊙ (G − Gᵀ)) @ Vᵀ`, with `G = Uᵀ @ dy @ V` and
    `F[i, j] = 1 / (sᵢ + sⱼ)`. Unlike autodiff of `svd`, this is accurate at repeated singular
    values, such as those of an orthogonal matrix. Derivatives of every order are available.

    Args:
        a: Matrices of shape `[..., rows, columns]`. If one is rank-deficient to within rounding, as
            described for `spd_power`, the op raises a `ValueError`, or under `jit` or `vmap` gives
            NaN.

    Returns:
        An array with the shape of `a`. For a square matrix, its determinant has the same sign as
        that of `a`.

    Examples:
        >>> print(jax.jit(jax.grad(lambda a: jaxrules.polar(a)[0, 1]))(jnp.eye(2)))
        [[ 0.   0.5]
         [-0.5  0. ]]
    """
    a = _as_matrices("polar", a, square=False)
    y = POLAR(a) if a.shape[-2] >= a.shape[-1] else POLAR(a.mT).mT
    message = "`a` must have full rank, but has a singular value that is 0 or lost in rounding"
    return _unless_refused(y, a, f"polar: {message}")
