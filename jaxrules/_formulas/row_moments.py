"""The mean and the spread of each row, for `layer_norm` and `rms_norm`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrules._core.dispatch import dispatch
from jaxrules._core.sharding import is_local
from jaxrules._formulas.elementary import LAST, Axes, count, nan_where, row_mean
from jaxrules._formulas.squares import inverse_root, nan_if_too_large, scaled_squares


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def inverse_rms(x: Array, epsilon: float, axis: Axes) -> Array:
    """`1 / √(mean(x²) + ε)`, also where the squares overflow or underflow."""

    def squares(scale: Any, x: Array) -> Array:
        return row_mean((x * scale) ** 2, axis)

    mean_square, scale = scaled_squares(squares, epsilon, x)
    return nan_if_too_large(inverse_root(mean_square, scale, epsilon), mean_square, scale)


@inverse_rms.defjvp
def _inverse_rms_jvp(epsilon: float, axis: Axes, primals: Any, tangents: Any) -> Any:
    # Autodiff would cube the result, which leaves the range long before the result does.
    (x,), (dx,) = primals, tangents
    rstd = inverse_rms(x, epsilon, axis)
    return rstd, -rstd * row_mean(x * rstd * (dx * rstd), axis)


def subtract_mean(x: Array, mean: Array, *, copy: int) -> Array:
    """`x − mean`. The minimum keeps XLA from fusing a multiply in `x` into an FMA.

    Each `copy` has a slightly different bound, or XLA on a CPU would merge them and store that.
    A row that reaches the bound is one that `nan_if_too_large` rejects by its sum of squares.
    """
    bound = jnp.finfo(x.dtype).max * (1 - (copy - 1) / 1024)
    return jnp.minimum(x, bound) - (mean if copy == 1 else jnp.minimum(mean, bound))


def variance_from(mean_square: Array, mean: Array) -> Array:
    """For a small `mean`. In a constant row the two cancel, and what is left is noise."""
    variance = mean_square - mean**2
    return jnp.where(variance < 32 * jnp.finfo(mean.dtype).eps * mean_square, 0, variance)


def mean_correction(x: Array, mean: Array, axis: Axes) -> Array:
    """What rounding took from each row's mean. That may be more than the row's spread."""
    correction = row_mean(lax.stop_gradient(subtract_mean(x, mean, copy=3)), axis)
    # Without its last digits it is exact in a constant row, however XLA divides by the count.
    info = jnp.finfo(correction.dtype)
    return lax.reduce_precision(correction, info.nexp, info.nmant - 3)


def centred(x: Array, mean: Array, correction: Array) -> Array:
    return subtract_mean(x, mean, copy=1) - correction


@partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def inverse_deviation(
    x: Array, mean: Array, correction: Array, epsilon: float, axis: Axes
) -> Array:
    """`1 / √(variance + ε)`, from centred values: `mean(x²) − mean²` would cancel."""

    def squares(scale: Any, x: Array, mean: Array) -> Array:
        return row_mean((subtract_mean(x, mean, copy=2) * scale) ** 2, axis)

    mean_square, scale = scaled_squares(squares, epsilon, x, mean)
    # The correction is small, so taking off its square cancels nothing. One pass takes both sums.
    rstd = inverse_root(variance_from(mean_square, correction * scale), scale, epsilon)
    rstd = nan_where(jnp.abs(mean) == jnp.inf, rstd)  # the entries' own sum overflowed
    return nan_if_too_large(rstd, mean_square * count(x.shape, axis), scale)


@inverse_deviation.defjvp
def _inverse_deviation_jvp(epsilon: float, axis: Axes, primals: Any, tangents: Any) -> Any:
    (x, mean, correction), (dx, dmean, _) = primals, tangents
    rstd = inverse_deviation(x, mean, correction, epsilon, axis)
    return rstd, -rstd * row_mean(centred(x, mean, correction) * rstd * ((dx - dmean) * rstd), axis)


def scaled_mean(x: Array, scale: Array, axis: Axes) -> Array:
    """Each row's mean of `x ⊙ scale`. On a CPU, a matrix-vector product avoids storing it."""

    def plain(x: Array, scale: Array) -> Array:
        return row_mean(x * scale, axis)

    def by_matvec(x: Array, scale: Array) -> Array:
        column = jnp.broadcast_to(scale, x.shape[-1:]).astype(x.dtype)
        return jnp.matmul(x, column, precision=lax.Precision.HIGHEST)[:, None] / x.shape[-1]

    if scale.ndim == x.ndim and count(scale.shape, axis) == 1:
        return row_mean(x, axis) * scale  # The scale's own gradient takes this sum too.
    is_matvec = x.ndim == 2 and scale.ndim <= 1 and axis == LAST and is_local(x)
    return dispatch(plain, cpu=by_matvec if is_matvec else None)(x, scale)


def parameter_sum(x: Array, shape: tuple[int, ...], axis: Axes) -> Array:
    """The sum over the axes along which a parameter of `shape` is shared, other than `axis`."""
    shared = [i for i in range(-x.ndim, 0) if i not in axis and (-i > len(shape) or shape[i] == 1)]
    return jnp.sum(x, shared, keepdims=True) if shared else x
