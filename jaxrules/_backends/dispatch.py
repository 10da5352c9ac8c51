"""Puts a fast path in the place of plain JAX, with plain JAX's derivatives and shardings."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxrules._backends.choice import MOSAIC_ON_CUDA
from jaxrules._sharding import axis_names, mesh_of, per_shard, spec_of, vary_like


def differentiated_as(plain: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., Any]:
    """`fast`, with the derivatives of `plain`, which computes the same thing."""
    function = jax.custom_jvp(lambda *args: fast(*args))
    function.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return function


def run_kernel(
    chosen: str, plain: Callable[..., Any], kernel: Callable[..., Any], *args: Any
) -> Any:
    """`kernel(*args)`, for a choice other than XLA."""

    def on_cuda_only(*args: Any) -> Any:
        return lax.platform_dependent(*args, cuda=kernel, default=plain)

    return differentiated_as(plain, on_cuda_only if chosen == MOSAIC_ON_CUDA else kernel)(*args)


def over_rows(kernel: Callable[[Any, Any], tuple[Any, Any]], own: Any, shared: Any) -> Any:
    """Call `kernel(own, shared)` on each device's rows.

    `own` is a pytree whose first array is `[..., width]`, and whose others are like it or hold one
    number for each row, shaped as `row_sum` leaves it. `shared` arrays broadcast to `[width]`.
    The kernel returns a pair of pytrees: results like `own`, and sums over its rows.
    """
    first = jax.tree.leaves(own)[0]
    width, rank = first.shape[-1], first.ndim
    row_axes = spec_of(first)[:-1]

    def on_device(own: Any, shared: Any) -> tuple[Any, Any]:
        leading = jax.tree.leaves(own)[0].shape[:-1]
        rows = math.prod(leading)

        def flatten(x: Array) -> Array:
            return x.reshape((rows, width) if x.shape[-1:] == (width,) else rows)

        def restore(y: Array) -> Array:
            return y.reshape(*leading, -1) if y.ndim > 1 or rank > 1 else y[0]

        results = kernel(
            jax.tree.map(flatten, own), jax.tree.map(lambda x: jnp.broadcast_to(x, width), shared)
        )
        results, sums = vary_like(results, own, shared)
        return jax.tree.map(restore, results), lax.psum(sums, axis_names(*row_axes))

    if not mesh_of(own).explicit_axes:
        return on_device(own, shared)
    by_row, whole = PartitionSpec(*row_axes), PartitionSpec()
    specs = jax.tree.map(lambda _: by_row, own), jax.tree.map(lambda _: whole, shared)
    return per_shard(on_device, (own, shared), specs, (by_row, whole))
