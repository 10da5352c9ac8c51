"""Runs a rule on a language model's head a chunk of tokens at a time, so no logits exist whole."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrules._core.call import Arrays, Call, sum_to_shape
from jaxrules._core.dtypes import at_least_float32
from jaxrules._core.platforms import Forms, by_platform
from jaxrules._core.schedule import Run, Schedule
from jaxrules._core.sharding import platform_of_mesh, sum_across, unseen_shards, vary_like
from jaxrules._core.stand_for import batched_together, differentiated_as, hidden_from_policies
from jaxrules._core.transposable import transposable
from jaxrules._formulas.elementary import LAST
from jaxrules._kernels.table import choose
from jaxrules._kernels.work import StatisticsWork
from jaxrules._schedules.chunk_devices import on_each_device
from jaxrules._schedules.live_tokens import LiveFirst
from jaxrules._schedules.statistics import forward_with_kernel
from jaxrules._schedules.token_chunks import TokenChunks, default_chunk_size, in_thirds

# Up to this many tokens for each feature, the logits' gradient takes less room than the weight's
# gradient and a chunk do.
FEW_TOKENS = 1.5
# On a TPU, where adding up the weight's gradient is dear: until it outgrows that float32 sum.
FEW_BFLOAT16_TOKENS = 2


@dataclass(frozen=True, eq=False)
class Chunks(Schedule):
    """The declared functions see one chunk, and return outputs for each of its tokens.

    The inputs are saved, and the backward pass computes the logits again. With few tokens it takes
    them all at once, as `vmap` would make a sum of the weight's gradient for each example.

    The rule has the options `transpose_weight` and `across`. If the classes continue `across` mesh
    axes, the first device there returns the outputs and the others 0. The caller sums them, which
    hands every device the same cotangent.

    Attributes:
        per_token: The inputs of shape `[*tokens, n]`, each with the value to pad it with.
        heads: The features and the weight of each product. Only the first has gradients.
        counts: For each token, whether it can add to the first output or its gradients. The others
            are skipped, except for further outputs that are used.
        forms: For a chunk, any platform's own way from it and `dy` to the outputs and gradients.
    """

    per_token: Mapping[str, float]
    heads: Mapping[str, str]
    counts: Callable[[Call, Arrays], Array]
    forms: Callable[[Call, Arrays], Forms] = lambda call, chunk: {}

    options: Any = ("chunk_size", "implementation")
    spares_unused_outputs = True

    @property
    def features(self) -> str:
        return next(iter(self.heads))

    @property
    def weight(self) -> str:
        return self.heads[self.features]

    def launch(self, op: str, run: Run, inputs: Arrays, options: dict[str, Any]) -> Any:
        def on_device(class_axes: Any, inputs: Arrays) -> Any:
            x, across = inputs[self.features], options["across"] + class_axes
            classes = inputs[self.weight].shape[int(not options["transpose_weight"])]
            size = options["chunk_size"] or default_chunk_size(classes, "gpu")  # where kernels run
            chunk = jax.core.min_dim(size, math.prod(x.shape[:-1])), classes
            logits = jax.ShapeDtypeStruct(chunk, at_least_float32(*inputs.values()))
            chosen = choose(op, options["implementation"], StatisticsWork(logits, (x,), (), LAST))
            decided = {"across": across, "implementation": chosen}
            return sum_across(run(inputs, options | decided), across)

        layout = self.per_token, self.heads.keys(), self.heads.values()
        transposed = options["transpose_weight"]
        return on_each_device(on_device, inputs, *layout, transposed, self.is_summed(options))

    def is_summed(self, options: Mapping[str, Any]) -> bool:
        """Whether the first output is added up over the tokens."""
        return False

    def value(self, call: Call, inputs: Arrays) -> Any:
        return self.sweep(call.wanting(()), inputs, None)[0]

    def forward(self, call: Call, inputs: Arrays) -> tuple[Any, Arrays]:
        return hidden_from_policies(partial(self.forward_in_chunks, call))(inputs)

    def forward_in_chunks(self, call: Call, inputs: Arrays) -> tuple[Any, Arrays]:
        return self.value(call, inputs), {}

    def save(self, call: Call, inputs: Arrays, y: Any, statistics: Arrays) -> Arrays:
        return inputs

    def backward(self, call: Call, dy: Any, saved: Arrays) -> Arrays:
        if not self.shares_operands(call):
            return self.sweep_again(call, dy, saved)
        again = hidden_from_policies(partial(forward_with_kernel, call))(saved)
        return call.project(call.backward(dy, call.select(saved, *again)))

    def sweep_again(self, call: Call, dy: Any, saved: Arrays) -> Arrays:
        """A backward pass that computes each chunk's logits anew."""
        sweep = transposable(partial(self.sweep, call, with_outputs=False))
        return call.project(sweep(saved, dy)[1])

    def shares_operands(self, call: Call) -> bool:
        if self.weight not in call.wanted or not self.has_few_tokens(call):
            return False
        return math.prod(self._tokens(call)) <= (call.options["chunk_size"] or math.inf)

    def has_few_tokens(self, call: Call) -> bool:
        return self._tokens_per_feature(call) <= self._few_tokens(call)

    def _few_tokens(self, call: Call) -> float:
        dtypes = {call.types[name].dtype for name in (self.features, self.weight)}
        is_narrow = call.platform == "tpu" and dtypes == {jnp.dtype(jnp.bfloat16)}
        return FEW_BFLOAT16_TOKENS if is_narrow else FEW_TOKENS

    def _tokens_per_feature(self, call: Call) -> float:
        """NaN if a size is symbolic."""
        *tokens, features = call.types[self.features].shape
        if any(map(jax.export.is_symbolic_dim, (*tokens, features))):
            return math.nan
        return math.prod(tokens) / max(features, 1)

    def _tokens(self, call: Call) -> tuple[int, ...]:
        return call.types[self.features].shape[:-1]

    def deferred(self, call: Call) -> tuple[str, ...]:
        """The gradients for which a sweep keeps just the logits' gradient."""
        return ()

    def chunk_size(self, call: Call, platform: str) -> int:
        *tokens, features = call.types[self.features].shape
        classes = call.types[self.weight].shape[int(not call.options["transpose_weight"])]
        limit: Any = math.inf
        size = call.options["chunk_size"] or default_chunk_size(classes, platform)
        # With what outlives it, a chunk must take no more room than plain autodiff would.
        if self.weight in call.wanted and self._tokens_per_feature(call) > self._few_tokens(call):
            limit = math.prod(tokens) - features
            size = min(size, limit)
        is_free = platform == "cpu" and not call.options["chunk_size"] and not self.deferred(call)
        return in_thirds(math.prod(tokens), size, limit) if is_free else size

    def chunks(self, call: Call, arrays: Arrays, platform: str) -> TokenChunks:
        size = max(self.chunk_size(call, platform), 1)
        return TokenChunks.plan(self._tokens(call), size, unseen_shards(arrays))

    def sweep(
        self, call: Call, inputs: Arrays, dy: Any, with_outputs: bool = True
    ) -> tuple[Any, Arrays]:
        """The outputs and, if there are cotangents for each token, the wanted gradients."""
        # What is kept lies in chunks, whose shape cannot wait until the program is lowered.
        known = call.platform if self.deferred(call) else platform_of_mesh(inputs)
        plans = [self.chunks(call, inputs, known or each) for each in ("cpu", "gpu")]
        on_cpu, elsewhere = (_Sweep(self, call, each, with_outputs) for each in plans)
        if plans[0] == plans[1]:
            return on_cpu(inputs, dy)
        return lax.platform_dependent(inputs, dy, cpu=on_cpu, default=elsewhere)


@dataclass(frozen=True)
class _Sweep:
    """One loop over the chunks."""

    schedule: Chunks
    call: Call
    chunks: TokenChunks
    with_outputs: bool

    def __call__(self, inputs: Arrays, dy: Any) -> tuple[Any, Arrays]:
        count, loop = self.chunks.count, self._over_all
        is_long = not jax.export.is_symbolic_dim(count) and count > 1
        if is_long and not self.schedule.deferred(self.call):
            # A skipped token's gradient is 0, but that gradient's own derivative need not be.
            loop = differentiated_as(
                lambda *args: batched_together(self._over_all(*args), args),
                lambda *args: batched_together(self._over_live(*args), args),
            )
        outputs, gradients = loop(inputs, dy)
        if not outputs:
            return None, gradients
        first, *others = (on_first_device(self.call, each) for each in outputs)
        first = first.sum() if self.schedule.is_summed(self.call.options) else first
        return (first, *others) if others else first, gradients

    def _over_all(self, inputs: Arrays, dy: Any) -> tuple[Any, Arrays]:
        chunks, (own, fills) = self.chunks, self._per_token(inputs, dy)
        split, split_dy = jax.tree.map(chunks.split, own, fills)
        # The barrier keeps an enclosing scan from hoisting every chunk's one-hot labels at once.
        stacked = lax.optimization_barrier(split), split_dy
        step, zeros = partial(self._step, inputs), self._zeros(inputs)
        sums, (*per_token, kept) = chunks.scan(step, zeros, stacked)
        outputs, gradients = vary_like(jax.tree.map(chunks.join, per_token), inputs)
        return outputs, gradients | sums | kept

    def _over_live(self, inputs: Arrays, dy: Any) -> tuple[Any, Arrays]:
        is_live = self.schedule.counts(self.call, inputs)
        for cotangent in jax.tree.leaves(dy)[1:]:
            is_live |= cotangent != 0
        order, (own, fills) = LiveFirst.of(self.chunks, is_live), self._per_token(inputs, dy)
        step, zeros = partial(self._step, inputs), self._zeros(inputs)
        sums, (outputs, gradients, _) = order.over_live(step, zeros, own, fills)
        if others := outputs[1:]:  # XLA drops this second loop unless one of them is used

            def further_outputs(chunk: Arrays) -> list[Array]:
                return step({}, (chunk, None))[1][0][1:]

            outputs = [outputs[0], *order.over_others(further_outputs, others, own[0], fills[0])]
        return outputs, gradients | sums

    def _per_token(self, inputs: Arrays, dy: Any) -> tuple[Any, Any]:
        """The arrays that are dealt into chunks, and what each is padded with."""
        fills = dict(self.schedule.per_token)
        return ({n: inputs[n] for n in fills}, dy), (fills, jax.tree.map(lambda _: 0, dy))

    def _zeros(self, inputs: Arrays) -> Arrays:
        dtype, types = at_least_float32(*inputs.values()), self.call.gradient_types
        shared = [n for n in self._computed if n not in self.schedule.per_token]
        return vary_like({name: jnp.zeros(types[name].shape, dtype) for name in shared}, inputs)

    @property
    def _computed(self) -> list[str]:
        return [name for name in self.call.wanted if name not in self.schedule.deferred(self.call)]

    def _step(self, inputs: Arrays, sums: Arrays, chunk: tuple[Arrays, Any]) -> tuple[Arrays, Any]:
        """The sums, and the chunk's outputs, its tokens' gradients and what is kept of it."""
        deferred = self.schedule.deferred(self.call)
        call, values = self.call.with_options(deferred=bool(deferred)), inputs | chunk[0]
        if chunk[1] is None:
            return sums, (jax.tree.leaves(forward_with_kernel(call, values)[0]), {}, {})
        run = by_platform(partial(both_passes, call), self.schedule.forms(call, values))
        y, gradients = run(values, chunk[1])
        outputs = jax.tree.leaves(y) if self.with_outputs else []
        sums = {n: total + sum_to_shape(gradients[n], total.shape) for n, total in sums.items()}
        own = {n: stored(call, n, gradients[n]) for n in self._computed if n not in sums}
        return sums, (outputs, own, {name: gradients[name] for name in deferred[:1]})


def both_passes(call: Call, inputs: Arrays, dy: Any) -> tuple[Any, Arrays]:
    y, statistics = forward_with_kernel(call, inputs)
    gradients = call.backward(dy, call.select(inputs, y, statistics))
    return y, {name: gradients[name] for name in call.wanted}


def on_first_device(call: Call, x: Array) -> Array:
    """For what every device along the classes has, so that their sum counts it once."""
    across = call.options["across"]
    return jnp.where(lax.axis_index(across) == 0, x, jnp.zeros((), x.dtype)) if across else x


def stored(call: Call, name: str, gradient: Array) -> Array:
    """In its input's dtype, unless that lacks the range."""
    dtype = call.types[name].dtype
    return gradient if dtype == jnp.float16 else gradient.astype(dtype)
