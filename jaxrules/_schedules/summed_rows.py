"""For a row rule that first adds two arrays, and returns their sum after its result."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxrules._core.call import Arrays, Call
from jaxrules._core.platforms import Forms
from jaxrules._schedules.fused_rows import has_fusible_rows
from jaxrules._schedules.gpu_fusion import seeded
from jaxrules._schedules.rows import Rows


class SummedRows(Rows):
    """The first two inputs are the terms. A GPU reads back their sum, in place of both again."""

    def forward_forms(self, call: Call, inputs: Arrays) -> Forms:
        may_overflow = call.output_dtype[1] == jnp.float16  # the sum, where its terms do not
        is_fused = has_fusible_rows(call) and not may_overflow
        return {"cuda": partial(_from_the_stored_sum, call)} if is_fused else {}


def _from_the_stored_sum(call: Call, inputs: Arrays) -> tuple[Any, Arrays]:
    first, second = call.declaration.inputs[:2]
    (_, total), statistics = call.forward(inputs)
    terms = {first: seeded(lax.optimization_barrier(total)), second: jnp.zeros_like(total)}
    return (seeded(call.forward(inputs | terms)[0][0]), total), statistics
