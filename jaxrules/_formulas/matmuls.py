"""Matmuls that take half precision as it is."""

import math
import string

import jax.numpy as jnp
from jax import Array, lax
from jax.lax import PrecisionLike
from jax.sharding import NamedSharding, PartitionSpec

from jaxrules._core.dispatch import dispatch
from jaxrules._core.dtypes import at_least_float32, is_float, is_half
from jaxrules._core.rounding import upcast
from jaxrules._core.sharding import is_local

OutSharding = NamedSharding | PartitionSpec | None
Shape = tuple[int, ...]


def contract(
    subscripts: str,
    a: Array,
    b: Array,
    precision: PrecisionLike,
    out_sharding: OutSharding = None,
    *,
    wide: bool = True,
) -> Array:
    """A matmul that adds up in at least float32. Unless `wide`, it then rounds as `a @ b` does."""
    dtype = at_least_float32(a, b) if wide and (is_float(a) or is_float(b)) else None
    return jnp.einsum(
        subscripts,
        a,
        b,
        precision=precision,
        preferred_element_type=dtype,
        out_sharding=out_sharding,
    )


def _subscripts(a: Array, b: Array) -> tuple[str, str, str]:
    """Einsum's names for the axes of `a`, `b` and `a @ b`. A vector has no row or column axis."""
    batch = string.ascii_uppercase[: max(a.ndim, b.ndim, 2) - 2]
    rows, columns = "i" * (a.ndim > 1), "j" * (b.ndim > 1)
    of_a = (batch + rows + "k")[-a.ndim :]
    of_b = (batch + "k" + columns)[-b.ndim :]
    return of_a, of_b, batch + rows + columns


def _contract_to(
    name: str, shape: Shape, inputs: str, a: Array, b: Array, precision: PrecisionLike
) -> Array:
    """Contract to an operand's shape, summing within the matmul over the axes it broadcast."""
    kept = "".join(axis for axis, size in zip(name, shape, strict=True) if size != 1)
    return contract(f"{inputs}->{kept}", a, b, precision, wide=False).reshape(shape)


def matrix_product(
    a: Array, b: Array, precision: PrecisionLike, out_sharding: OutSharding = None
) -> Array:
    """`a @ b`."""
    of_a, of_b, of_y = _subscripts(a, b)
    return contract(f"{of_a},{of_b}->{of_y}", a, b, precision, out_sharding, wide=False)


def times_transpose(dy: Array, b: Array, like: Array, precision: PrecisionLike) -> Array:
    """`dy @ bᵀ`, in the shape of the left operand `like`. An outer product if `b` is a vector."""
    of_a, of_b, of_y = _subscripts(like, b)
    return _contract_to(of_a, like.shape, f"{of_y},{of_b}", dy, b, precision)


def transpose_times(a: Array, dy: Array, like: Array, precision: PrecisionLike) -> Array:
    """`aᵀ @ dy`, in the shape of the right operand `like`. An outer product if `a` is a vector."""
    if a.ndim > 2 and like.ndim == 2:
        return outer_sum(a, dy, False, precision)
    of_a, of_b, of_y = _subscripts(a, like)
    return _contract_to(of_b, like.shape, f"{of_a},{of_y}", a, dy, precision)


def times_weight(
    x: Array,
    weight: Array,
    transposed: bool,
    precision: PrecisionLike,
    out_sharding: OutSharding = None,
    *,
    wide: bool = False,
) -> Array:
    """`x @ W`, where `weight` is `W`, or `Wᵀ` if `transposed`."""
    subscripts = "...k,jk->...j" if transposed else "...k,kj->...j"
    return contract(subscripts, x, weight, precision, out_sharding, wide=wide)


def upcast_bias(bias: Array | None) -> Array | None:
    """Only if it is a float32 array of its own does a GPU add it in the matmul's kernel."""
    if bias is None or not is_half(bias):
        return bias
    return dispatch(upcast, cuda=lambda bias: lax.optimization_barrier(upcast(bias)))(bias)


def times_weight_transpose(
    dy: Array, weight: Array, transposed: bool, precision: PrecisionLike, *, wide: bool = False
) -> Array:
    """`dy @ Wᵀ`."""
    return times_weight(dy, weight, not transposed, precision, wide=wide)


def outer_sum(
    x: Array, dy: Array, transposed: bool, precision: PrecisionLike, *, wide: bool = False
) -> Array:
    """`xᵀ @ dy` over all leading axes, in the weight's layout."""
    left, right = (dy, x) if transposed else (x, dy)
    # To sum over several axes, XLA on the CPU would first make a transposed copy of an operand.
    # But flattening would gather an axis that is split over devices.
    if x.ndim > 2 and is_local(x, dy):
        rows = math.prod(x.shape[:-1])
        left, right = (each.reshape(rows, each.shape[-1]) for each in (left, right))
    return contract("...m,...n->mn", left, right, precision, wide=wide)


def plus(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + bias
