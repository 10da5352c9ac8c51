"""Lets `jax.linear_transpose` pass a backward that is linear in effect, but not step by step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxrules._core.sharding import zeros_of
from jaxrules._core.stand_for import jvp_through, of_some


def transposable(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of pytrees of arrays. Its derivative, at zero, stands in for it in a transpose."""

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        traced, types = jax.make_jaxpr(function, return_shape=True)(*args)
        results = _transposable_p.bind(*jax.tree.leaves(args), traced=traced)
        return jax.tree.unflatten(jax.tree.structure(types), results)

    return run


def _inline(*operands: Array, traced: ClosedJaxpr) -> list[Array]:
    return jaxpr_as_fun(traced)(*operands)


def _transpose(cotangents: Sequence[Any], *operands: Any, traced: ClosedJaxpr) -> list[Any]:
    zeros = {i: zeros_of(x.aval) for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    _, pull = jax.vjp(of_some(jaxpr_as_fun(traced), operands), zeros)
    (found,) = pull(list(map(ad.instantiate_zeros, cotangents)))
    return [found.get(i) for i in range(len(operands))]


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, traced: ClosedJaxpr) -> Any:
    if all(dim is None for dim in dims):
        return _transposable_p.bind(*operands, traced=traced), [None] * len(traced.out_avals)
    names = {"axis_name": axis.name, "spmd_axis_name": axis.spmd_name}
    mapped = jax.vmap(jaxpr_as_fun(traced), tuple(dims), **names)
    return transposable(mapped)(*operands), [0] * len(traced.out_avals)


_transposable_p = Primitive("jaxrules_transposable")
_transposable_p.multiple_results = True
_transposable_p.def_impl(_inline)
_transposable_p.def_abstract_eval(lambda *_, traced: traced.out_avals)
mlir.register_lowering(_transposable_p, mlir.lower_fun(_inline, multiple_results=True))
ad.primitive_jvps[_transposable_p] = functools.partial(jvp_through, _inline)
ad.primitive_transposes[_transposable_p] = _transpose
batching.fancy_primitive_batchers[_transposable_p] = _batch
