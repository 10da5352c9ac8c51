"""Runs the user's own steps on chunks of rows, where an array is wide but no rule fits."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrules._core.dtypes import is_float, is_half
from jaxrules._core.sharding import platform_of
from jaxrules._rewrite import terms
from jaxrules._rewrite.axes import Axis, Labeled, Unproven, among, size_of, without
from jaxrules._rewrite.graph import Node
from jaxrules._rewrite.product import Product
from jaxrules._rewrite.replacement import Replacement, in_region
from jaxrules._rewrite.terms import Term, Values

# Each chunk is computed twice, which pays only for an array that is so many times as large as all
# that it comes from and leads to.
WIDER = 4
FEWEST_ENTRIES = 2**20
_FEWEST_CHUNKS, _FEWEST_ROWS = 8, 64


def find(region: Product) -> Replacement:
    outputs = region.cut(lambda node: any(map(region.is_wide, region.operands(node))))
    results = [region.found[node].term for node in outputs]
    parts = list(terms.subterms(*results))
    product = max((x for x in parts if x.op == "product"), key=lambda x: size_of(x.axes))
    narrow = [x for x in parts if x.op == "array" and is_float(x)] + results
    if size_of(product.axes) < max(FEWEST_ENTRIES, WIDER * sum(size_of(x.axes) for x in narrow)):
        raise Unproven("its inputs are too large for chunks to help")
    # A sum over all rows can be finished afterwards. Any other step must leave the rows apart.
    summed = [x for x in results if x.op == "reduce_sum"]
    mixed = [x.consumed for x in terms.subterms(*(_unsummed(x, summed) for x in results))]
    free = without(product.axes, among(*(x.axes for x in product.args)), *mixed)
    free = tuple(a for a in free if all(a in _unsummed(x, summed).axes for x in results))
    if not free or (axis := max(free, key=lambda axis: axis.size)).size < 2 * _FEWEST_CHUNKS:
        raise Unproven("later code mixes its rows, so it cannot run on chunks")
    how = f"your own code on {_count(product, axis)} chunks"
    return in_region(region, how, outputs, lambda values: in_chunks(values.arrays, results, axis))


def _unsummed(term: Term, summed: Sequence[Term]) -> Term:
    return term.args[0] if term in summed else term


def _count(product: Term, axis: Axis) -> int:
    entries = 2**20 if platform_of() == "cpu" else 2**26
    count = min(size_of(product.axes) // entries, axis.size // _FEWEST_ROWS)
    return min(max(count, _FEWEST_CHUNKS), axis.size)


def in_chunks(
    graph_arrays: Mapping[Node, Array], results: Sequence[Term], axis: Axis
) -> list[Labeled]:
    """The results, for which the backward pass computes each chunk again."""
    parts = list(terms.subterms(*results))
    count = _count(next(x for x in parts if x.op == "product"), axis)
    outside = Values(graph_arrays)
    arrays = {x: outside[x] for x in parts if x.op == "array"}
    split = [x for x in arrays if axis in x.axes]
    # A half-precision gradient would otherwise be rounded after every chunk.
    shared = {
        term: x._replace(array=x.array.astype(jnp.float32)) if is_half(x.array) else x
        for term, x in arrays.items()
        if term not in split
    }
    by_row = [replace(x, consumed=without(x.consumed, [axis])) for x in results]

    @jax.checkpoint
    def one_chunk(chunks: Sequence[Array]) -> list[Array]:
        known = {term: Labeled(x, arrays[term].axes) for term, x in zip(split, chunks, strict=True)}
        for term, x in shared.items():
            known[term] = x._replace(array=x.array.astype(term.dtype)) if is_half(term) else x
        chunk = Values({}, known)
        return [chunk[term].along(term.axes) for term in by_row]

    stacks = lax.map(one_chunk, [_dealt(arrays[term], axis, count) for term in split])
    found = []
    for term, rows, stack in zip(results, by_row, stacks, strict=True):
        at = rows.axes.index(axis)
        whole = lax.collapse(jnp.moveaxis(stack, 0, at + 1), at, at + 2)
        whole = lax.slice_in_dim(whole, 0, axis.size, axis=at)
        is_summed = axis in term.consumed
        axes = without(rows.axes, term.consumed)
        found.append(Labeled(whole.sum(at, whole.dtype) if is_summed else whole, axes))
    return found


def _dealt(x: Labeled, axis: Axis, count: int) -> Array:
    """Rows are dealt out in turn, so that each device has its share of every chunk.

    The last row is repeated as padding, because zeros might give a gradient of NaN.
    """
    array, at = x.array, x.axes.index(axis)
    last = lax.slice_in_dim(array, axis.size - 1, axis.size, axis=at)
    if padding := -axis.size % count:
        array = jnp.concatenate([array, jnp.repeat(last, padding, at)], at)
    return jnp.moveaxis(
        array.reshape(*array.shape[:at], -1, count, *array.shape[at + 1 :]), at + 1, 0
    )
