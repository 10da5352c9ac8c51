"""For row rules whose passes XLA on a GPU would otherwise split into several kernels."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp

from jaxrules._core.call import Arrays, Call
from jaxrules._core.dtypes import widen
from jaxrules._core.platforms import Forms
from jaxrules._core.sharding import is_local
from jaxrules._formulas.elementary import LAST
from jaxrules._formulas.softmax import statistics_from
from jaxrules._schedules.fused_statistics import with_one_sum
from jaxrules._schedules.gpu_fusion import can_fuse, seeded, stored_together
from jaxrules._schedules.peak_block import around_the_peak, has_peak_blocks
from jaxrules._schedules.rows import Rows


@dataclass(frozen=True, eq=False)
class FusedRows(Rows):
    """`Rows`, where on a GPU the output takes one kernel and the statistics at most one more.

    Without `parameters` the backward is one kernel too. It has its row at hand, and so computes
    any statistics anew, which spares their kernel. It must then name all the inputs.
    """

    def forward_forms(self, call: Call, inputs: Arrays) -> Forms:
        forms = dict(super().forward_forms(call, inputs))
        if has_fusible_rows(call):
            forms["cuda"] = partial(self._fused_forward, call)
        rows, takes_rest = inputs[call.declaration.inputs[0]], "rest" in call.declaration.statistics
        if takes_rest and call.options["axis"] == LAST and is_local(rows):
            forms |= {"cpu": partial(_cpu_forward, call)} if has_peak_blocks(rows.shape) else {}
        return forms

    def backward_forms(self, call: Call, dy: Any, saved: Arrays) -> Forms:
        is_fused = not self.parameters and has_fusible_rows(call)
        fused = {"cuda": partial(self._fused_backward, call)} if is_fused else {}
        return {**super().backward_forms(call, dy, saved), **fused}

    def _fused_forward(self, call: Call, inputs: Arrays) -> tuple[Any, Arrays]:
        if not call.declaration.statistics:
            return seeded(call.forward(inputs)[0]), {}
        y, statistics = _forward_in_a_kernel(call, _with_seeded_rows(call, inputs, jnp.max))
        if self.parameters:  # the statistics get a kernel, and what two share would need a third
            y = call.forward(inputs)[0]
        return seeded(y), stored_together(statistics)

    def _fused_backward(self, call: Call, dy: Any, saved: Arrays) -> Arrays:
        if call.declaration.statistics:
            saved = _with_seeded_rows(call, saved, jnp.min)
            inputs = {name: saved[name] for name in call.declaration.inputs}
            saved = saved | _forward_in_a_kernel(call, inputs)[1]
        return {name: seeded(x) for name, x in self.whole_backward(call, dy, saved).items()}


def has_fusible_rows(call: Call) -> bool:
    """Whether the work on each row of the first input can be led into one kernel."""
    rows = call.types[call.declaration.inputs[0]]
    if call.options["axis"] != LAST or call.compute_dtype != jnp.float32:
        return False
    return can_fuse(rows, rows.shape[-1]) and rows.sharding.spec[-1] is None


def _cpu_forward(call: Call, inputs: Arrays) -> tuple[Any, Arrays]:
    with statistics_from(lambda _, *args: around_the_peak(*args)):
        return call.forward(inputs)


def _with_seeded_rows(call: Call, arrays: Arrays, reduction: Any) -> Arrays:
    rows = call.declaration.inputs[0]
    return arrays | {rows: seeded(widen(arrays[rows]), reduction)}


def _forward_in_a_kernel(call: Call, inputs: Arrays) -> tuple[Any, Arrays]:
    with statistics_from(lambda _, z, *__: with_one_sum(z)):
        return call.forward(inputs)
