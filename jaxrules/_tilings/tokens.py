"""Runs a rule on a language model's head a chunk of tokens at a time, so no logits exist whole."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrules._core.call import Arrays, Call
from jaxrules._core.dispatch import dispatch, for_each_platform, opaque
from jaxrules._core.dtypes import at_least_float32
from jaxrules._core.sharding import is_local, sum_across, unseen_shards
from jaxrules._core.tiling import Run, Tiling
from jaxrules._formulas.elementary import LAST
from jaxrules._kernels.table import choose
from jaxrules._kernels.work import StatisticsWork
from jaxrules._tilings.token_chunks import TokenChunks, default_chunk_size, in_thirds
from jaxrules._tilings.token_devices import on_each_device
from jaxrules._tilings.token_sweep import Sweep, on_first_device

# With fewer tokens than features, the logits' gradient takes less room than the weight's. In half
# precision that holds for this many times as many, as the weight's is added up in float32.
FEW_HALF_TOKENS = 1.5
FEWEST_IN_A_CHUNK = 128  # With fewer tokens, reading the weight would take most of the time.


@dataclass(frozen=True, eq=False)
class Tokens(Tiling):
    """The declared functions see one chunk, and return outputs for each of its tokens.

    The rule's logits are `x @ weight + bias`, and its backward gives their gradient as the bias's.
    The inputs are saved, and the backward pass computes the logits again. With few tokens it takes
    them all at once, as `vmap` would make a sum of the weight's gradient for each example.

    The rule has the options `transpose_weight` and `across`. If the classes continue `across` mesh
    axes, the first device there returns the outputs and the others 0. The caller sums them, which
    hands every device the same cotangent.

    Attributes:
        per_token: The inputs of shape `[*tokens, n]`, each with the value to pad it with.
        counts: For each token, whether it can add to the first output or its gradients. The others
            are skipped, except for further outputs that are used.
        labels: The input that holds each token's class, if one does.
        heads: The features and the weight of each matmul. Only the first has gradients.
    """

    per_token: Mapping[str, float]
    counts: Callable[[Call, Arrays], Array]
    labels: str | None = None
    heads: tuple[tuple[str, str], ...] = (("x", "weight"),)

    options: Any = ("chunk_size",)
    skips_unused_outputs = True

    def launch(self, op: str, run: Run, inputs: Arrays, options: dict[str, Any]) -> Any:
        transposed = options["transpose_weight"]

        def on_device(class_axes: Any, inputs: Arrays) -> Any:
            decided = {"across": options["across"] + class_axes}
            if "implementation" in options:
                x, classes = inputs["x"], inputs["weight"].shape[int(not transposed)]
                size = options["chunk_size"] or default_chunk_size(classes, "gpu")
                chunk = jax.core.min_dim(size, math.prod(x.shape[:-1])), classes
                logits = jax.ShapeDtypeStruct(chunk, at_least_float32(*inputs.values()))
                work = StatisticsWork(logits, (x,), (), LAST)
                decided["implementation"] = choose(op, options["implementation"], work)
            return sum_across(run(inputs, options | decided), decided["across"])

        layout = self.per_token, dict(self.heads).keys(), dict(self.heads).values()
        return on_each_device(on_device, inputs, *layout, transposed, self.is_summed(options))

    def value(self, call: Call, inputs: Arrays) -> Any:
        return self.sweep(call.wanting(()), inputs, None)[0]

    def forward(self, call: Call, inputs: Arrays) -> tuple[Any, Arrays]:
        return self.value(call, inputs), {}

    def save(self, call: Call, inputs: Arrays, y: Any, statistics: Arrays) -> Arrays:
        return inputs

    def backward(self, call: Call, dy: Any, saved: Arrays) -> Arrays:
        if self.when_shared(call) is None:
            return call.project(self.sweep(call, saved, dy, with_outputs=False)[1])
        return call.project(call.backward(dy, call.select(saved, *opaque(call.forward)(saved))))

    def when_shared(self, call: Call) -> Call | None:
        if "weight" not in call.wanted or not self.has_small_logits(call):
            return None
        return call if _sizes(call)[0] <= (call.options["chunk_size"] or math.inf) else None

    def sweep(
        self, call: Call, inputs: Arrays, dy: Any, with_outputs: bool = True
    ) -> tuple[Any, Arrays]:
        """The outputs and, if there are cotangents for each token, the wanted gradients."""
        deferred = self.deferred(call)

        def on(platform: str) -> Sweep:
            # What is kept lies in chunks, whose shape cannot wait until the program is lowered.
            plan = self._plan(call, inputs, call.platform if deferred else platform)
            counts = None if deferred else partial(self.counts, call)
            return Sweep(call, *plan, self.per_token, self.labels, counts, deferred, with_outputs)

        # A skipped token's gradient is 0, but that gradient's own derivative need not be.
        run = dispatch(on(call.platform).over_all, **for_each_platform(on, call.platform))
        outputs, gradients = run(inputs, dy)
        if not outputs:
            return None, gradients
        first, *others = (on_first_device(call, each) for each in outputs)
        first = first.sum() if self.is_summed(call.options) else first
        return (first, *others) if others else first, gradients

    def is_summed(self, options: Mapping[str, Any]) -> bool:
        """Whether the first output is added up over the tokens."""
        return False

    def deferred(self, call: Call) -> tuple[str, ...]:
        """The gradients for which a sweep keeps just the logits' gradient."""
        return ()

    def has_small_logits(self, call: Call) -> bool:
        """Whether the backward pass may hold all the logits' gradient."""
        return _has_few_tokens(call) or has_few_classes(call)

    def chunks(self, call: Call, arrays: Arrays, platform: str) -> TokenChunks:
        size = max(self._chunk_size(call, platform), 1)
        return TokenChunks.plan(call.types["x"].shape[:-1], size, unseen_shards(arrays))

    def _chunk_size(self, call: Call, platform: str) -> int:
        """With what outlives it, a chunk must take no more room than plain autodiff would."""
        tokens, features, classes = _sizes(call)
        if has_few_classes(call):
            return tokens
        # A CPU stores the capped logits beside the others.
        is_capped = call.options.get("softcap") is not None or "softcap" in call.traced_options
        copies = 2 if is_capped and platform == "cpu" else 1
        size = call.options["chunk_size"] or default_chunk_size(classes, platform) // copies
        if jax.export.is_symbolic_dim(tokens * features):
            return size
        parts = 2 * copies * len(self.heads) if platform == "cpu" else 2
        if self.deferred(call):
            # A lone chunk can work in the room of the weight's gradient, which comes later.
            limit = tokens if tokens * parts <= features else features // (parts * len(self.heads))
            limit = max(limit, FEWEST_IN_A_CHUNK // 2)
            if platform == "cpu" and call.types["weight"].dtype == jnp.bfloat16:
                limit = min(limit, -(-tokens // 2))  # There it is stored before rounding too.
            return min(size, limit)
        limit = tokens
        if platform == "cpu":
            limit = -(-tokens // (parts if call.wanted else 2))
        elif "weight" in call.wanted:
            limit = max(tokens - features, tokens // 3)
        limit = max(limit, FEWEST_IN_A_CHUNK)
        if platform == "cpu" and not call.options["chunk_size"]:
            return max(in_thirds(tokens, min(size, limit), limit), FEWEST_IN_A_CHUNK)
        return min(size, limit)

    def _plan(self, call: Call, inputs: Arrays, platform: str) -> tuple[TokenChunks, int]:
        """The chunks, and in how many blocks of classes each adds to the weight's gradient.

        XLA on the CPU stores a matmul before it adds it. A block's is half of a chunk's logits.
        """
        chunks, (tokens, features, classes) = self.chunks(call, inputs, platform), _sizes(call)
        is_summed = "weight" in call.wanted and not self.deferred(call)
        if not (is_summed and platform == "cpu" and is_local(inputs)):
            return chunks, 1
        is_known = not jax.export.is_symbolic_dim(tokens * features * classes)
        is_wide = is_known and chunks.count > 1 and features > chunks.size
        return chunks, -(-2 * features // chunks.size) if is_wide else 1


def has_few_classes(call: Call) -> bool:
    """Whether the logits are no larger than the features, so that chunks would save nothing."""
    _, features, classes = sizes = _sizes(call)
    is_known = not jax.export.is_symbolic_dim(math.prod(sizes))
    return is_known and classes <= features and not call.options["chunk_size"]


def _has_few_tokens(call: Call) -> bool:
    tokens, features, _ = _sizes(call)
    if jax.export.is_symbolic_dim(tokens * features):
        return False
    is_half = jnp.result_type(call.types["x"].dtype, call.types["weight"].dtype).itemsize <= 2
    return tokens <= features * FEW_HALF_TOKENS if is_half else tokens < features


def _sizes(call: Call) -> tuple[int, int, int]:
    """The numbers of tokens, features and classes."""
    *tokens, features = call.types["x"].shape
    classes = call.types["weight"].shape[int(not call.options["transpose_weight"])]
    return math.prod(tokens), features, classes
