"""Recognises attention: a softmax between two matmuls."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrules._core.batching import max_over_examples
from jaxrules._core.dtypes import FLOAT_DTYPES, is_half
from jaxrules._core.rounding import upcast
from jaxrules._core.sharding import platform_of, vary_like
from jaxrules._ops.attention import dot_product_attention
from jaxrules._rewrite import chunks, terms
from jaxrules._rewrite.axes import (
    Axes,
    Labeled,
    Layout,
    NoGain,
    Unproven,
    among,
    flat,
    size_of,
    without,
)
from jaxrules._rewrite.graph import Node
from jaxrules._rewrite.logits import Logits, logits_of, shared_precision
from jaxrules._rewrite.masks import OUT_OF_REACH, Masking, masking_of
from jaxrules._rewrite.polynomials import as_term
from jaxrules._rewrite.product import Product
from jaxrules._rewrite.replacement import Replacement, in_region
from jaxrules._rewrite.softmax import Softmax
from jaxrules._rewrite.terms import Term, Values
from jaxrules._tilings.score_grid import FEW_KEYS, FEW_QUERIES, limits_of, needs_tiles

_FEWEST_SCORES = 2**18
_NEGLIGIBLE = 110.0  # A score so far below another has no weight, in any dtype.


@dataclass(frozen=True)
class _Roles:
    batch: Axes
    key_heads: Axes
    group: Axes
    queries: Axes
    keys: Axes

    def rows(self, features: Axes) -> Layout:
        return *self._batch, self.queries, self.key_heads + self.group, features

    def columns(self, features: Axes) -> Layout:
        return *self._batch, self.keys, self.key_heads, features

    @property
    def scores(self) -> Layout:
        return *self._batch, self.key_heads + self.group, self.queries, self.keys

    @property
    def _batch(self) -> Layout:
        return tuple((axis,) for axis in self.batch)


@dataclass(frozen=True)
class _Attention:
    z: Logits
    roles: _Roles
    query: Term
    key: Term
    value: Term
    precision: Any
    masking: Masking


def find(region: Product, softmax: Softmax) -> Replacement:
    def is_result(node: Node) -> bool:
        factors = softmax.of(region.exact(node)).factors
        return [x.op for x in factors if x.is_derived] == ["mix"]

    z = logits_of(softmax.z)
    outputs = region.cut(lambda x: is_result(x) and not any(map(is_result, region.operands(x))))
    if len(outputs) != 1:
        raise Unproven("the probabilities are used more than once")
    term, value = region.found[outputs[0]].term, softmax.of(region.exact(outputs[0]))
    mix = next(x for x in value.factors if x.is_derived)
    attention = _described(z, term, mix)

    def compute(values: Values) -> list[Labeled]:
        values.known[mix], is_doubtful = _attend(attention, values)
        y = values[as_term(value, term.dtype, lambda x: x)]
        if is_doubtful is None:
            return [y]
        axis = max(attention.roles.queries, key=lambda axis: axis.size)
        return [_unless(is_doubtful, y, lambda: chunks.in_chunks(values.arrays, [term], axis))]

    return in_region(region, _in_words(attention), outputs, compute)


def _described(z: Logits, result: Term, mix: Term) -> _Attention:
    keys, (_, value, *zeroed) = mix.consumed, mix.args
    query, key = sorted(z.operands, key=lambda x: x.varies_along(keys))
    if z.inner:
        raise Unproven("a bias comes before the softcap")
    if query.varies_along(keys) or without(keys, key.axes):
        raise Unproven("the softmax is not over the keys")
    if value.dtype not in FLOAT_DTYPES:
        raise Unproven("the values are not real floats")
    second = next(x for x in terms.subterms(result) if x.op == "dot")
    if is_half(second):  # The op's matmuls accumulate in float32 anyway.
        query, key = (terms.uncast(x) if is_half(terms.uncast(x)) else x for x in (query, key))
    roles = _roles(query, key, value, keys, z.product.consumed)
    is_flash = platform_of() != "cpu" and all(map(is_half, (query, key, value)))
    if not _gains(roles, features := size_of(z.product.consumed), is_flash):
        raise NoGain("the sequences are too short to gain")
    if any(without(x.axes, flat(roles.scores)) for x in (*z.biases, *(m for m, _ in z.masks))):
        raise Unproven("a mask or a bias has an axis that the scores lack")
    divides = not any(
        x.op in ("add", "sub") and all(a.is_derived for a in x.args) and not x.varies_along(keys)
        for x in terms.subterms(second)
    )
    masking = masking_of(z, (roles.queries, keys), next(iter(zeroed), None), is_flash, divides)
    biases = sum(size_of(x.axes) for x in masking.biases)
    is_light = 4 * biases <= size_of(flat(roles.scores)) and size_of(keys) >= 6 * features
    if masking.needs_check and not is_light:  # The user's steps need room even if they never run.
        raise Unproven("checking its mask at run time would take too much memory")
    precision = shared_precision(replace(z.product, args=(query, key)), second)
    return _Attention(z, roles, query, key, value, precision, masking)


def _gains(roles: _Roles, features: int, is_flash: bool) -> bool:
    """In XLA, the tiles and the copies around them must be small beside the scores."""
    queries, keys = size_of(roles.queries), size_of(roles.keys)
    heads = size_of(roles.batch + roles.key_heads + roles.group)
    shapes = (queries, heads, 1), (keys, heads, 1)
    tiles_pay = (
        needs_tiles(*shapes, is_local=False, limits=limits_of(platform_of()))
        and heads * queries * keys >= _FEWEST_SCORES
        and keys >= 3 * features
        and queries >= features
    )
    return queries > FEW_QUERIES and keys > FEW_KEYS and (is_flash or tiles_pay)


def _roles(query: Term, key: Term, value: Term, keys: Axes, features: Axes) -> _Roles:
    own = without(query.axes, key.axes, value.axes)
    if not own:
        raise Unproven("each query has keys or values of its own")
    # An image has as many axes of queries as of keys. Any smaller axes are heads that share keys.
    queries = among(own, tuple(sorted(own, key=lambda axis: axis.size)[-len(keys) :]))
    shared = without(dict.fromkeys(key.axes + query.axes), own, keys, features)
    # Any of them could be the heads. This choice spares a transpose in the usual layouts.
    key_heads = among(shared, key.axes[1:])[-1:]
    return _Roles(without(shared, key_heads), key_heads, without(own, queries), queries, keys)


def _attend(attention: _Attention, values: Values) -> tuple[Labeled, Array | None]:
    """The op's result, and if that might differ from the user's, whether it may this time."""
    z, roles, masking = attention.z, attention.roles, attention.masking
    features, outputs = z.product.consumed, without(attention.value.axes, flat(roles.scores))
    q = values[attention.query].laid_out(roles.rows(features))
    k = values[attention.key].laid_out(roles.columns(features))
    v = values[attention.value].laid_out(roles.columns(outputs))

    def like_scores(term: Term) -> Array:
        return values[term].laid_out(roles.scores, broadcast=False)

    bias = like_scores(functools.reduce(terms.plus, masking.biases)) if masking.biases else None
    mask = like_scores(masking.shown) if masking.shown else None
    if mask is None and bias is not None:  # This lets the op skip what the bias hides.
        mask = bias - bias.max(-1, keepdims=True) > OUT_OF_REACH
    options = _as_options(masking.window, roles) if masking.window else {"mask": mask}
    y = dot_product_attention(
        q, k, v, bias, scale=z.scale, softcap=z.softcap, precision=attention.precision, **options
    )
    if mask is not None and not masking.window and masking.empty_rows in ("mean", "NaN"):
        mean = jnp.repeat(v.mean(-3, keepdims=True), size_of(roles.group), -2).astype(y.dtype)
        is_empty = jnp.swapaxes(~mask.any(-1, keepdims=True), -2, -3)
        y = jnp.where(is_empty, mean if masking.empty_rows == "mean" else jnp.nan, y)
    result = Labeled.of(y, roles.rows(outputs))
    if not masking.needs_check:
        return result, None
    biases = list(map(like_scores, masking.biases))
    return result, _is_doubtful(attention, *lax.stop_gradient((q, k, biases)), mask)


def _as_options(window: tuple[int, int], roles: _Roles) -> dict[str, Any]:
    before, after = window
    if before == size_of(roles.queries) - 1 and after in (0, size_of(roles.keys) - 1):
        return {"is_causal": after == 0}
    return {"local_window_size": window}


def _is_doubtful(attention: _Attention, q: Array, k: Array, biases: list, mask: Any) -> Array:
    """Whether a masked key might have weight. No score exceeds the product of the largest norms."""
    z, masking = attention.z, attention.masking
    largest_q, largest_k = (jnp.linalg.norm(upcast(x), axis=-1).max() for x in (q, k))
    reach = z.softcap or z.scale * largest_q * largest_k
    highest_masked = masking.highest_fill + reach + sum(upcast(x).max(initial=0) for x in biases)
    best_bias = jnp.where(mask, sum(map(upcast, biases), 0.0), -jnp.inf).max(-1)
    is_clear = best_bias - reach > highest_masked + _NEGLIGIBLE
    return ~(is_clear | (~mask.any(-1) & bool(masking.empty_rows))).all()


def _unless(is_doubtful: Array, y: Labeled, as_written: Callable[[], list[Labeled]]) -> Labeled:
    def other(array: Array) -> Array:
        return vary_like(as_written()[0].along(y.axes), array)

    @jax.checkpoint  # so that a call which skips the user's steps stores nothing for them
    def chosen(array: Array) -> Array:
        return lax.cond(max_over_examples(is_doubtful), other, lambda array: array, array)

    return Labeled(chosen(y.array), y.axes)


def _in_words(attention: _Attention) -> str:
    z, roles, masking = attention.z, attention.roles, attention.masking
    options = _as_options(masking.window, roles) if masking.window else {"mask": masking.shown}
    options |= {"bias": masking.biases, "softcap": z.softcap, "grouped heads": roles.group}
    named = ", ".join(name for name, x in options.items() if x)
    checked = ", and a run-time check that the mask is strong enough" * masking.needs_check
    return "dot_product_attention" + (named and f" with {named}") + checked
