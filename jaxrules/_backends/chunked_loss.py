"""Runs a per-token loss over one chunk of tokens at a time, so its logits never exist whole."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrules._backends.token_chunks import TokenChunks
from jaxrules._dtypes import at_least_float32, widen
from jaxrules._labels import IGNORED
from jaxrules._rule import Arrays, Call, Rule, sum_to_shape
from jaxrules._sharding import unseen_shards, vary_like

PER_TOKEN = ("x", "labels", "share")


class ChunkedLossRule(Rule):
    """A rule whose declared functions see one chunk, and return each token's loss.

    A summed loss has a scalar cotangent, which only scales the gradients. So the forward pass
    computes them while each chunk's logits are at hand, and saves them in place of the inputs.
    With `reduction="none"` the backward pass has to compute the logits again.

    If the classes continue `across` mesh axes, the first device there returns the loss and the
    others 0. The caller sums them, which hands every device the same cotangent.
    """

    _backend_options = ("reduction", "chunk_size")

    def _primal(self, call: Call, *arrays: Array | None) -> Array:
        return self._sweep(call, dict(zip(self._inputs, arrays, strict=True)), None)[0]

    def _forward_pass(self, call: Call, inputs: Arrays) -> tuple[Array, Arrays]:
        if call.options["reduction"] == "none":
            return self._sweep(call, inputs, None)[0], inputs
        boost = _float16_boost(inputs)
        y, gradients = self._sweep(call, inputs, jnp.ones_like(inputs["share"]) * boost)
        stored = {n: _store(g, call.types[n].dtype) for n, g in gradients.items()}
        return y, {name: (gradient, unit / boost) for name, (gradient, unit) in stored.items()}

    def _backward_pass(self, call: Call, dy: Array, saved: Arrays) -> Arrays:
        if call.options["reduction"] == "none":
            return self._project(call, self._sweep(call, saved, dy[..., None])[1])
        return self._project(call, {n: dy * unit * widen(g) for n, (g, unit) in saved.items()})

    def _sweep(self, call: Call, inputs: Arrays, dy: Array | None) -> tuple[Array, Arrays]:
        """The loss and, if there is a cotangent for each token, the gradients."""
        tokens = inputs["x"].shape[:-1]
        chunks = TokenChunks.plan(tokens, call.options["chunk_size"], unseen_shards(inputs))
        types = {} if dy is None else self._gradient_types(call)

        def step(sums: Arrays, chunk: tuple[Arrays, Array | None]) -> tuple[Arrays, Any]:
            values, cotangent = inputs | chunk[0], chunk[1]
            y, statistics = self._evaluate_forward(call, values)
            if cotangent is None:
                return sums, (y[..., None], {})
            saved = self._select_saved(values, y, statistics)
            gradients = self._evaluate_backward(call, cotangent[..., 0], saved)
            sums = {n: total + sum_to_shape(gradients[n], total.shape) for n, total in sums.items()}
            own = {n: _round_early(gradients[n], types[n].dtype) for n in types if n in PER_TOKEN}
            return sums, (y[..., None], own)

        zeros = {
            name: jnp.zeros(type_.shape, at_least_float32(inputs[name], inputs["share"]))
            for name, type_ in types.items()
            if name not in PER_TOKEN
        }
        split = {n: chunks.split(inputs[n], IGNORED if n == "labels" else 0) for n in PER_TOKEN}
        # The barrier keeps an enclosing scan from hoisting every chunk's one-hot labels at once.
        stacked = lax.optimization_barrier(split), None if dy is None else chunks.split(dy)
        sums, per_token = lax.scan(step, vary_like(zeros, inputs), stacked)
        losses, own = jax.tree.map(chunks.join, per_token)
        if across := call.options["across"]:
            is_first = lax.axis_index(across) == 0
            losses = jnp.where(is_first, losses, 0)
            own = {n: jnp.where(is_first, g, 0) if n == "share" else g for n, g in own.items()}
        return losses[..., 0] if call.options["reduction"] == "none" else losses.sum(), own | sums


# float16 has too little range for a gradient that has not met the user's loss scale yet.


def _power_of_two_near(x: Array) -> Array:
    """About the largest finite magnitude in `x`, or 1. Scaling by it rounds nothing."""
    size = jnp.abs(widen(lax.stop_gradient(x)))
    largest = jnp.max(size, initial=0, where=jnp.isfinite(size))
    return jnp.ldexp(jnp.ones_like(largest), jnp.frexp(largest)[1])


def _float16_boost(inputs: Arrays) -> Array | float:
    """A cotangent that puts the logits' gradient in the upper part of float16's range."""
    if jnp.result_type(inputs["x"], inputs["weight"]) != jnp.float16:
        return 1.0
    boost = 2.0**10 / _power_of_two_near(inputs["share"])
    if inputs["class_weights"] is not None:
        boost /= jnp.maximum(_power_of_two_near(inputs["class_weights"]), 1)
    return boost


def _round_early(gradient: Array, dtype: jnp.dtype) -> Array:
    return gradient if dtype == jnp.float16 else gradient.astype(dtype)


def _store(gradient: Array, dtype: jnp.dtype) -> tuple[Array, Array | float]:
    """The gradient in `dtype`, and the unit that it is counted in."""
    if dtype != jnp.float16:
        return gradient.astype(dtype), 1.0
    unit = _power_of_two_near(gradient) / 2.0**15
    return (gradient / unit).astype(dtype), unit
