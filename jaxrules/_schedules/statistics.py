"""For rules that need only `peak` and `rest` from a pass over the logits, as a kernel gives."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrules._core.call import Arrays, Call
from jaxrules._core.dtypes import is_float, is_half
from jaxrules._core.platforms import Form, by_platform
from jaxrules._core.schedule import Run, Schedule
from jaxrules._core.sharding import is_local
from jaxrules._formulas.elementary import LAST, Axes, soft_cap
from jaxrules._formulas.softmax import MeshAxes, merged_statistics, statistics_from
from jaxrules._kernels.table import Choice, choose
from jaxrules._kernels.work import StatisticsWork
from jaxrules._schedules.fused_statistics import has_fusible_blocks, in_fused_blocks
from jaxrules._schedules.peak_block import around_the_peak, has_peak_blocks


class Statistics(Schedule):
    """The first input holds logits, which `forward` passes to `row_statistics`.

    For a kernel they reach `forward` as they are stored: it could not fuse a cast, as XLA does.
    """

    options = ("implementation",)

    def launch(self, op: str, run: Run, inputs: Arrays, options: dict[str, Any]) -> Any:
        x, *others = inputs.values()
        given = tuple(name for name, each in inputs.items() if each is not None)
        # The kernel reads no other array, but one of those for each row has the widest dtype.
        floats = tuple(each for each in others if is_float(each) and each.shape[-1:] == (1,))
        work = StatisticsWork(x, floats, given, options.get("axis", LAST))
        chosen = choose(op, options["implementation"], work)
        return run(inputs, options | {"implementation": chosen})

    def forward(self, call: Call, inputs: Arrays) -> tuple[Any, Arrays]:
        name = call.declaration.inputs[0]
        for_kernel = call.options["implementation"] is not None and is_half(inputs[name])
        return forward_with_kernel(call, inputs, [name] if for_kernel else [])


def forward_with_kernel(call: Call, inputs: Arrays, as_stored: Any = ()) -> tuple[Any, Arrays]:
    """`call.forward`, in which `row_statistics` uses the call's kernel, or its platform's form."""
    chosen, axis = call.options["implementation"], call.options.get("axis", LAST)
    with statistics_from(partial(_by_kernel, chosen) if chosen else partial(_by_platform, axis)):
        return call.forward(inputs, as_stored)


def _by_kernel(
    chosen: Choice, plain: Any, logits: Array, softcap: float | None, across: MeshAxes
) -> tuple[Array, Array]:
    def kernel(logits: Array) -> tuple[Array, Array]:
        top, rest = chosen.kernel.run(logits, softcap)
        top = soft_cap(top, softcap)
        return merged_statistics(jnp.atleast_1d(top), jnp.atleast_1d(rest), across)

    return chosen.in_place_of(plain, kernel)(logits)


def _by_platform(
    axis: Axes, plain: Form, logits: Array, softcap: float | None, across: MeshAxes
) -> tuple[Array, Array]:
    forms: dict[str, Form] = {}
    if axis == LAST and is_local(logits) and has_fusible_blocks(logits):
        forms["cuda"] = partial(in_fused_blocks, softcap=softcap, across=across)
    if axis == LAST and is_local(logits) and has_peak_blocks(logits.shape):
        forms["cpu"] = partial(around_the_peak, softcap=softcap, across=across)
    return by_platform(plain, forms)(logits)
