"""Rules that treat each row on its own, and so can run on a tile of rows at a time."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array, lax

from jaxrules._backends import row_blocks
from jaxrules._backends.choice import XLA
from jaxrules._backends.dispatch import differentiated_as, run_kernel
from jaxrules._backends.row_groups import over_rows
from jaxrules._dtypes import cast, is_half
from jaxrules._maths import LAST
from jaxrules._rule import Arrays, Call, Rule
from jaxrules._sharding import is_local, mesh_of, with_auto_axes


class RowRule(Rule):
    """A rule with an `axis` option, whose first input holds the rows.

    `parameters` names the inputs that all rows share. Every other array has one row per row.
    """

    _backend_options = ("implementation",)

    def __init__(self, *args: Any, parameters: tuple[str, ...] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._parameters = parameters

    def _forward_pass(self, call: Call, inputs: Arrays) -> tuple[Any, Arrays]:
        if (chosen := call.options["implementation"]) == XLA:
            return super()._forward_pass(call, inputs)
        whole = partial(self._evaluate_forward, call)
        y, statistics = run_kernel(chosen, whole, partial(self._forward_in_kernel, call), inputs)
        return y, self._select_saved(inputs, y, statistics)

    def _backward_pass(self, call: Call, dy: Any, saved: Arrays) -> Arrays:
        whole = partial(super()._backward_pass, call)
        if (chosen := call.options["implementation"]) != XLA:
            return run_kernel(chosen, whole, partial(self._backward_in_kernel, call), dy, saved)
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
        own, shared = self._split(saved)
        one_block = partial(self._backward_on_tile, call, shared=shared)
        matrices = jax.tree.map(lambda x: x.reshape(rows, -1), (dy, own))
        block = row_blocks.rows_per_block(width)
        per_row, sums = row_blocks.map_row_blocks(one_block, matrices, rows, block)
        per_row = {name: x.reshape(types[name].shape) for name, x in per_row.items()}
        return self._project(call, per_row | sums)

    def _forward_in_kernel(self, call: Call, inputs: Arrays) -> tuple[Any, Arrays]:
        def one_row(own: Arrays, shared: Arrays) -> tuple[Any, Arrays]:
            return self._evaluate_forward(call, own | shared), {}

        return self._in_kernel(call, "forward", one_row, *self._split(inputs))[0]

    def _backward_in_kernel(self, call: Call, dy: Any, saved: Arrays) -> Arrays:
        own, shared = self._split(saved)
        one_row = partial(self._backward_on_tile, call)
        per_row, sums = self._in_kernel(call, "backward", one_row, (dy, own), shared)
        types = self._gradient_types(call)
        specs = {name: each.to_ct_aval().sharding.spec for name, each in types.items()}
        return with_auto_axes(partial(self._project, call), mesh_of(dy), specs)(per_row | sums)

    def _in_kernel(
        self, call: Call, stage: str, one_row: Callable[..., Any], own: Any, shared: Arrays
    ) -> tuple[Any, Arrays]:
        from jaxrules._backends.mosaic.formulas import map_rows

        def loadable(x: Array) -> Array:
            return x if is_half(x) else cast(x, call.compute_dtype)

        width = call.types[self._inputs[0]].shape[-1]
        kernel = partial(map_rows, f"{self.name}_{stage}", one_row, width)
        return over_rows(kernel, *jax.tree.map(loadable, (own, shared)))

    def _backward_on_tile(
        self, call: Call, own: tuple[Any, Arrays], shared: Arrays
    ) -> tuple[Arrays, Arrays]:
        """From `dy` and what some rows saved: their rounded gradients, and the parameters' sums."""
        types = self._gradient_types(call)
        gradients, sums = self._split(self._evaluate_backward(call, own[0], own[1] | shared))
        # Arguments that share a gradient and a dtype go on sharing it, so a kernel writes it once.
        keys = {name: (id(x), types[name].dtype) for name, x in gradients.items() if name in types}
        rounded = {key: gradients[name].astype(key[1]) for name, key in keys.items()}
        return {name: rounded[key] for name, key in keys.items()}, sums

    def _split(self, arrays: Arrays) -> tuple[Arrays, Arrays]:
        """The rows' own arrays, and the parameters."""
        shared = {name: x for name, x in arrays.items() if name in self._parameters}
        return {name: x for name, x in arrays.items() if name not in shared}, shared
