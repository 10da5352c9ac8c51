"""Rules that need only `peak` and `rest` from a pass over the logits, which a kernel can make."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrules._backends.choice import XLA
from jaxrules._backends.dispatch import run_kernel
from jaxrules._backends.row_groups import over_rows
from jaxrules._dtypes import is_half, widen
from jaxrules._maths import Axes, soft_cap
from jaxrules._rule import Arrays, Call, Rule
from jaxrules._softmax_maths import MeshAxes, merged_statistics, softmax_statistics


class StatisticsRule(Rule):
    """A rule whose first input holds logits, which `forward` passes to `row_statistics`.

    For a kernel they reach `forward` as they are stored: it could not fuse a cast, as XLA does.
    """

    def _widened(self, call: Call, values: Arrays) -> Arrays:
        widened, name = super()._widened(call, values), self._inputs[0]
        if call.options["implementation"] != XLA and is_half(values[name]):
            widened[name] = values[name]
        return widened

    def _evaluate_backward(self, call: Call, dy: Any, saved: Arrays) -> Arrays:
        return super()._evaluate_backward(call, dy, super()._widened(call, saved))


def row_statistics(
    logits: Array,
    axis: Axes,
    implementation: str | None,
    softcap: float | None = None,
    across: MeshAxes = (),
) -> tuple[Array, Array]:
    """`softmax_statistics` of the capped logits, by the implementation that `choose` gave."""

    def plain(logits: Array) -> tuple[Array, Array]:
        return softmax_statistics(soft_cap(widen(logits), softcap), axis, across)

    def kernel(logits: Array) -> tuple[Array, Array]:
        from jaxrules._backends.mosaic.statistics import top_and_rest

        (top, rest), _ = over_rows(lambda x, _: (top_and_rest(x, softcap), ()), logits, ())
        # XLA caps the top, as it caps every logit later: the dominant one must cancel exactly.
        top = soft_cap(top, softcap)
        return merged_statistics(jnp.atleast_1d(top), jnp.atleast_1d(rest), across)

    if implementation in (XLA, None):
        return plain(logits)
    return run_kernel(implementation, plain, kernel, logits)
