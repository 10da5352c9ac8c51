"""Orders the tokens that count ahead of the others, so that a loop over chunks can end early."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrules._core.sharding import vary_like
from jaxrules._core.stand_for import batched_together
from jaxrules._schedules.token_chunks import TokenChunks

ONLY_FOR_SKIPPED = "skipped_tokens"  # the scope of a loop that is empty if every token counts

# From the sums so far and a chunk of each array, to the new sums and the chunk's results.
Step = Callable[[Any, Any], tuple[Any, Any]]


@dataclass(frozen=True)
class LiveFirst:
    """Each group of tokens is ordered on its own, so none moves to another device."""

    chunks: TokenChunks
    order: Array  # `[count, *groups, size]`: places within a group. Padding lies beyond its end
    live_chunks: Array  # how many it takes to hold every live token

    @classmethod
    def of(cls, chunks: TokenChunks, is_live: Array) -> "LiveFirst":
        *groups, size = *chunks.real_groups, chunks.size
        padding = [(0, 0)] * len(groups) + [(0, chunks.count * size - chunks.per_group)]
        is_live = jnp.pad(chunks.grouped(is_live), padding)
        order = jnp.argsort(~is_live, stable=True).reshape(*groups, chunks.count, size)
        most = most_of_any_example(is_live.sum(-1, jnp.int32).max())
        return cls(chunks, jnp.moveaxis(order, -2, 0), (most + size - 1) // size)

    def over_live(self, step: Step, sums: Any, arrays: Any, fills: Any) -> tuple[Any, Any]:
        """The sums, and each token's results. They are 0 for a token that was not reached."""
        step = jax.jit(step)  # so that it is traced once
        types = jax.eval_shape(lambda: step(sums, self._read(0, arrays, fills))[1])
        groups = self.chunks.real_groups

        def zeros(type_: Any) -> Array:
            shape = *groups, self.chunks.per_group, *type_.shape[len(groups) + 1 :]
            return self.chunks.ungrouped(jnp.zeros(shape, type_.dtype))

        results = vary_like(jax.tree.map(zeros, types), arrays, sums)
        return self._loop(jnp.int32(0), self.live_chunks, step, sums, results, arrays, fills)

    def over_others(self, step: Callable[[Any], Any], results: Any, arrays: Any, fills: Any) -> Any:
        """`results`, completed for the tokens that `over_live` did not reach."""
        without_sums = lambda _, chunk: (None, step(chunk))  # noqa: E731
        with jax.named_scope(ONLY_FOR_SKIPPED):
            return self._loop(self.live_chunks, None, without_sums, None, results, arrays, fills)[1]

    def _loop(
        self,
        start: Array,
        stop: Array | None,
        step: Step,
        sums: Any,
        results: Any,
        arrays: Any,
        fills: Any,
    ) -> tuple[Any, Any]:
        def goes_on(state: Any) -> Array:
            # The constant also tells an estimate of the compiled program how long the loop can be.
            is_left = state[0] < self.chunks.count
            return is_left if stop is None else is_left & (state[0] < stop)

        def body(state: Any) -> Any:
            i, sums, results = state
            sums, parts = step(sums, self._read(i, arrays, fills))
            write = partial(self._in_groups(_put), self.order[i])
            return i + 1, sums, jax.tree.map(write, results, parts)

        grouped = jax.tree.map(self.chunks.grouped, batched_together(results, self.order))
        _, sums, grouped = lax.while_loop(goes_on, body, (start, sums, grouped))
        return sums, jax.tree.map(self.chunks.ungrouped, grouped)

    def _read(self, i: Any, arrays: Any, fills: Any) -> Any:
        def read(x: Array, fill: float) -> Array:
            return self._in_groups(partial(_take, fill=fill))(self.order[i], self.chunks.grouped(x))

        # Under `vmap` over an Explicit axis, JAX cannot gather from an array that is not mapped.
        return jax.tree.map(read, batched_together(arrays, self.order), fills)

    def _in_groups(self, function: Callable[..., Array]) -> Callable[..., Array]:
        for _ in self.chunks.real_groups:
            function = jax.vmap(function)
        return function


def _take(places: Array, x: Array, fill: float) -> Array:
    return x.at[places].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def _put(places: Array, x: Array, rows: Array) -> Array:
    return x.at[places].set(rows, mode="drop", unique_indices=True, wrap_negative_indices=False)


@jax.custom_batching.custom_vmap
def most_of_any_example(count: Array) -> Array:
    """Under `vmap`, a loop of each example's own length would copy all its sums in every step."""
    return count


@most_of_any_example.def_vmap
def _most_of_all_examples(_: int, __: Any, counts: Array) -> tuple[Array, bool]:
    return most_of_any_example(counts.max(initial=0)), False
