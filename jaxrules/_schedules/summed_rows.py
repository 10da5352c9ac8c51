"""For a row rule that first adds two arrays, and returns their sum after its result."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxrules._core.call import Arrays, Call
from jaxrules._core.platforms import Forms
from jaxrules._schedules.gpu_fusion import can_fuse, seeded
from jaxrules._schedules.rows import Rows


class SummedRows(Rows):
    """The first two inputs are the terms. A GPU reads back their sum, in place of both again."""

    def forward_forms(self, call: Call, inputs: Arrays) -> Forms:
        rows = call.types[call.declaration.inputs[0]]
        is_fusible = can_fuse(rows, rows.shape[-1]) and rows.sharding.spec[-1] is None
        if not is_fusible or call.compute_dtype != jnp.float32:
            return {}
        return {"cuda": partial(_from_the_stored_sum, call)}


def _from_the_stored_sum(call: Call, inputs: Arrays) -> tuple[Any, Arrays]:
    first, second = call.declaration.inputs[:2]
    (_, total), statistics = call.forward(inputs)
    terms = {first: seeded(lax.optimization_barrier(total)), second: jnp.zeros_like(total)}
    return (seeded(call.forward(inputs | terms)[0][0]), total), statistics
