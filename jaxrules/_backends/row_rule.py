"""Rules that treat each row on its own, and so can run on a tile of rows at a time."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import lax

from jaxrules._backends import row_blocks
from jaxrules._maths import LAST
from jaxrules._rule import Arrays, Call, Rule
from jaxrules._sharding import is_local


class RowRule(Rule):
    """A rule with an `axis` option, whose first input holds the rows.

    `parameters` names the inputs that all rows share. Every other array has one row per row.
    """

    _backend_options = ("implementation",)

    def __init__(self, *args: Any, parameters: tuple[str, ...] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._parameters = parameters

    def _backward_pass(self, call: Call, dy: Any, saved: Arrays) -> Arrays:
        whole = partial(super()._backward_pass, call)
        *leading, width = call.types[self._inputs[0]].shape or (0,)
        # Blocks pay through the parameters' gradients: without those, XLA needs no temporaries.
        if (
            self._parameters
            and call.options["axis"] == LAST
            and row_blocks.worth_blocking(math.prod(leading), width)
            and is_local(dy, saved)
        ):
            blocked = differentiated_as(whole, partial(self._backward_in_blocks, call))
            return lax.platform_dependent(dy, saved, cpu=blocked, default=whole)
        return whole(dy, saved)

    def _backward_in_blocks(self, call: Call, dy: Any, saved: Arrays) -> Arrays:
        types = self._gradient_types(call)
        *leading, width = call.types[self._inputs[0]].shape
        rows = math.prod(leading)
        shared = {name: x for name, x in saved.items() if name in self._parameters}
        own = {name: x for name, x in saved.items() if name not in shared}

        def one_block(tile: tuple[Any, Arrays]) -> tuple[Arrays, Arrays]:
            gradients = self._evaluate_backward(call, tile[0], tile[1] | shared)
            sums = {name: gradients.pop(name) for name in self._parameters}
            return {n: x.astype(types[n].dtype) for n, x in gradients.items() if n in types}, sums

        matrices = jax.tree.map(lambda x: x.reshape(rows, -1), (dy, own))
        block = row_blocks.rows_per_block(width)
        per_row, sums = row_blocks.map_row_blocks(one_block, matrices, rows, block)
        per_row = {name: x.reshape(types[name].shape) for name, x in per_row.items()}
        return self._project(call, per_row | sums)


def differentiated_as(plain: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., Any]:
    """`fast`, with the derivatives of `plain`, which computes the same thing."""
    function = jax.custom_jvp(lambda *args: fast(*args))
    function.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return function
