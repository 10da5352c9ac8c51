"""Dot, matrix and affine products."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.rounding import upcast
from jaxrules._core.validation import as_array, as_flag, as_precision, as_shaped, describe
from jaxrules._formulas.elementary import batch_sum
from jaxrules._formulas.matmuls import (
    OutSharding,
    matrix_product,
    outer_sum,
    plus,
    times_transpose,
    times_weight,
    times_weight_transpose,
    transpose_times,
    upcast_bias,
)


def _promoted(*arrays: Array | None) -> Any:
    return jnp.result_type(*(x for x in arrays if x is not None))


def _matmul_options(op: str, precision: PrecisionLike, out_sharding: Any) -> dict[str, Any]:
    if not isinstance(out_sharding, NamedSharding | PartitionSpec | None):
        raise TypeError(
            f"{op}: `out_sharding` must be a PartitionSpec, a NamedSharding or None, "
            f"got {describe(out_sharding)}"
        )
    return {"precision": as_precision(op, precision), "out_sharding": out_sharding}


def dot_forward(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, dtype=jnp.result_type(a, b))


def dot_backward(dy: Array, a: Array, b: Array) -> tuple[Array, Array]:
    da = dy * b
    db = dy * a
    return da, db


DOT = declare(
    dot_forward,
    dot_backward,
    reference=lambda a, b: jnp.dot(a, b),
    output_dtype=_promoted,
    is_linear=True,
)


@register(DOT)
def dot(a: ArrayLike, b: ArrayLike) -> Array:
    """The inner product of two vectors.

    Backward: `da = dy·b` and `db = dy·a`.

    Args:
        a: A vector.
        b: A vector of the same length.

    Returns:
        A scalar.

    Examples:
        >>> print(jax.grad(jaxrules.dot)(jnp.zeros(2), jnp.array([3.0, 4.0])))
        [3. 4.]
    """
    a = as_array("dot", "a", a)
    if a.ndim != 1:
        raise ValueError(f"dot: `a` must be a vector, got shape {a.shape}; for matrices use matmul")
    return DOT(a, as_shaped("dot", "b", b, a.shape, "that of `a`"))


def matmul_forward(
    a: Array, b: Array, *, precision: PrecisionLike, out_sharding: OutSharding
) -> Array:
    return matrix_product(a, b, precision, out_sharding)


def matmul_backward(
    dy: Array, a: Array, b: Array, *, precision: PrecisionLike
) -> tuple[Array, Array]:
    da = times_transpose(dy, b, a, precision)
    db = transpose_times(a, dy, b, precision)
    return da, db


MATMUL = declare(
    matmul_forward,
    matmul_backward,
    is_matmul=True,
    reference=lambda a, b, **options: linear_reference(a, b, **options),
    output_dtype=_promoted,
    widen=False,
    is_linear=True,
    notes="""Further axes are batch axes. If an operand is broadcast along one, its gradient is
    summed over it, inside the product.

    If one operand is a vector, the other's gradient is an outer product.""",
)


def matmul_operands(op: str, a: ArrayLike, b: ArrayLike) -> tuple[Array, Array]:
    a, b = as_array(op, "a", a), as_array(op, "b", b)
    shapes = f"got `a` {a.shape} and `b` {b.shape}"
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError(
            f"{op}: both operands need at least one axis, {shapes}; for scalars use mul"
        )
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"{op}: `a` must have as many columns as `b` has rows, {shapes}")
    try:
        jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"{op}: the batch axes must broadcast together, {shapes}") from None
    return a, b


@register(MATMUL)
def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: PrecisionLike = None,
    out_sharding: OutSharding = None,
) -> Array:
    """The matrix product `a @ b`, for every pair of ranks that `jnp.matmul` accepts.

    Backward: `da = dy @ bᵀ` and `db = aᵀ @ dy`.

    Args:
        a: An array of shape `[..., rows, inner]`, or a vector.
        b: An array of shape `[..., inner, columns]`, or a vector. The batch axes broadcast.
        precision: The precision of the matrix products in both passes, as in `jnp.matmul`.
        out_sharding: The result's sharding under Explicit mesh axes. It is required when `inner` is
            sharded.

    Returns:
        An array of shape `[..., rows, columns]`. If an operand is a vector, its axis is left out.

    Examples:
        >>> loss = lambda a: jaxrules.matmul(a, jnp.arange(3.0)).sum()
        >>> print(jax.grad(loss)(jnp.eye(3))[0])
        [0. 1. 2.]
    """
    options = _matmul_options("matmul", precision, out_sharding)
    return MATMUL(*matmul_operands("matmul", a, b), **options)


def linear_forward(
    x: Array,
    weight: Array,
    bias: Array | None,
    *,
    transpose_weight: bool,
    precision: PrecisionLike,
    out_sharding: OutSharding,
) -> Array:
    y = times_weight(x, weight, transpose_weight, precision, out_sharding, wide=bias is not None)
    return plus(y, upcast_bias(bias))


def linear_backward(
    dy: Array, x: Array, weight: Array, *, transpose_weight: bool, precision: PrecisionLike
) -> tuple[Array, Array, Array]:
    dx = times_weight_transpose(dy, weight, transpose_weight, precision)
    dweight = outer_sum(x, dy, transpose_weight, precision)
    dbias = batch_sum(upcast(dy))
    return dx, dweight, dbias


def linear_reference(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    transpose_weight: bool = False,
    precision: PrecisionLike = None,
    **options: Any,
) -> Array:
    precision = tuple(precision) if isinstance(precision, list) else precision
    y = jnp.matmul(x, weight.T if transpose_weight else weight, precision=precision, **options)
    return y if bias is None else y + bias


LINEAR = declare(
    linear_forward,
    linear_backward,
    is_matmul=True,
    reference=linear_reference,
    output_dtype=_promoted,
    widen=False,
    is_linear=True,
    notes="""In half precision the bias is added to the float32 product, so the result is
    rounded only once.""",
)


def linear_operands(
    op: str,
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    transposed: bool,
    whose: str = "",
) -> tuple[Array, Array, Array | None]:
    """`whose` starts the three arguments' names."""
    x, weight = as_array(op, whose + "x", x), as_array(op, whose + "weight", weight)
    layout = "[out, in]" if as_flag(op, "transpose_weight", transposed) else "[in, out]"
    if x.ndim == 0:
        raise ValueError(f"{op}: `{whose}x` must be [..., in], got a scalar")
    if weight.ndim != 2 or weight.shape[int(transposed)] != x.shape[-1]:
        flipped = weight.ndim == 2 and x.shape[-1] in weight.shape
        raise ValueError(
            f"{op}: `{whose}weight` must be {layout} with in = {x.shape[-1]}, the last axis of "
            f"`{whose}x` {x.shape}, got {weight.shape}"
            + (f"; did you mean transpose_weight={not transposed}?" if flipped else "")
        )
    if bias is not None:
        outputs = weight.shape[int(not transposed)]
        bias = as_shaped(op, whose + "bias", bias, (outputs,), "one per output")
    return x, weight, bias


@register(LINEAR)
def linear(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    transpose_weight: bool = False,
    precision: PrecisionLike = None,
    out_sharding: OutSharding = None,
) -> Array:
    """A dense layer, `x @ W + bias`.

    Backward: `dx = dy @ Wᵀ`, `dW = xᵀ @ dy` and `dbias = Σ_batch(dy)`.

    Args:
        x: An array of shape `[..., in]`.
        weight: The weight `W`, of shape `[in, out]` as in Flax.
        bias: An array of shape `[out]`, or None.
        transpose_weight: Whether the weight has the shape `[out, in]`, as in PyTorch and in a tied
            embedding.
        precision: The precision of the matrix products in both passes, as in `jnp.matmul`.
        out_sharding: The result's sharding under Explicit mesh axes. It is required when `in` is
            sharded, as in a row-parallel layer.

    Returns:
        An array of shape `[..., out]`.

    Examples:
        >>> print(jaxrules.linear(jnp.ones(3), jnp.ones((3, 2)), jnp.array([0.0, 1.0])))
        [3. 4.]
    """
    operands = linear_operands("linear", x, weight, bias, transpose_weight)
    options = _matmul_options("linear", precision, out_sharding)
    return LINEAR(*operands, transpose_weight=bool(transpose_weight), **options)
