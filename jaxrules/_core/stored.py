"""Has XLA on the CPU compute a large array once, and store it.

A dense layer reads its cotangent twice, and with several leading axes once transposed. XLA would
compute the cotangent for each, the second time entry by entry down the columns, and would store
every exponential and quotient on the way for the two to share.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxrules._core.sharding import platform_of

FEWEST_ENTRIES = 2**16  # a smaller array stays in cache


def stored(x: Array, least_rank: int) -> Array:
    """`x`. Its rank and size count as they are when it is lowered, and so after any `vmap`."""
    return _stored_p.bind(x, least_rank=least_rank) if platform_of(x) == "cpu" else x


def _behind_a_loop(x: Array, *, least_rank: int) -> Array:
    if x.ndim < least_rank or jax.export.is_symbolic_dim(x.size) or x.size < FEWEST_ENTRIES:
        return x
    # The loop never runs. A barrier alone would do, but JAX 0.10 and 0.11 fuse through one.
    never = lax.optimization_barrier(False)
    return lax.while_loop(lambda state: state[0], lambda state: (False, -state[1]), (never, x))[1]


def _with_its_partner(arrays: Sequence[Array], partners: Sequence[Any], *, least_rank: int) -> Any:
    """The rule for a tangent and for a batch axis: either stays as it is."""
    return stored(arrays[0], least_rank), partners[0]


_stored_p = Primitive("jaxrules_stored")
_stored_p.def_impl(lambda x, **_: x)
_stored_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_stored_p, lambda context, x, **_: [x])
mlir.register_lowering(_stored_p, mlir.lower_fun(_behind_a_loop, multiple_results=False), "cpu")
ad.primitive_transposes[_stored_p] = lambda cotangent, x, **_: [cotangent]
ad.primitive_jvps[_stored_p] = batching.primitive_batchers[_stored_p] = _with_its_partner
