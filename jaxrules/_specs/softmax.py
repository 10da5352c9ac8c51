"""Specs of softmax and its relatives."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrules._ops import softmax as ops
from jaxrules._specs.examples import KERNEL_WIDTH, BadCall, Example, mask, normal
from jaxrules._specs.spec import Spec
from jaxrules._specs.workload import Function, against

ROW_CALLS = (
    Example(x=normal(4, 6, 8), axis=-1).also_at({8: KERNEL_WIDTH}),
    Example(x=normal(4, 6, 8), axis=(0, 2)),
    Example(x=normal(4, 6), axis=1, where=mask(4, 6)).also_at({6: KERNEL_WIDTH}),
    Example(x=normal(8)),
    BadCall(ValueError, "axis", x=normal(4), axis=1),
    BadCall(ValueError, "where", x=normal(4), where=mask(6, 4)),
    BadCall(TypeError, "where", x=normal(4), where=normal(4)),
    BadCall(ValueError, "implementation", x=normal(4), implementation="triton"),
)


def _along_rows(
    op: Function, stock: Function, *calls: Example, baseline: Any = None, **traits: Any
) -> Spec:
    def plain(x: Any, **options: Any) -> Array:
        return stock(jnp.asarray(x), **options)

    benchmark = against(baseline or partial(stock, axis=-1), axis=-1)
    return Spec(op, [*ROW_CALLS, *calls], [benchmark], plain=plain, **traits)


def _softmax_in_float32(x: Array) -> Array:
    """As models write it, and as ours computes."""
    return jax.nn.softmax(x.astype(jnp.float32)).astype(x.dtype)


def plain_entropy(logits: Array, axis: Any = -1, where: Any = None) -> Array:
    log_q = jax.nn.log_softmax(logits.astype(jnp.float32), axis, where)
    log_q = log_q if where is None else jnp.where(where, log_q, 0)
    return -(jnp.exp(log_q) * log_q).sum(axis).astype(logits.dtype)


SPECS = [
    _along_rows(ops.softmax, jax.nn.softmax, baseline=_softmax_in_float32, plain_widens=False),
    _along_rows(ops.log_softmax, jax.nn.log_softmax),
    _along_rows(
        ops.logsumexp,
        jax.nn.logsumexp,
        Example(x=normal(4, 6), keepdims=True).also_at({6: KERNEL_WIDTH}),
    ),
    Spec(
        ops.entropy,
        [
            Example(logits=normal(4, 6, 8)).also_at({8: KERNEL_WIDTH}),
            Example(logits=normal(4, 6, 8), axis=(0, 2), where=mask(4, 6, 8)),
            BadCall(ValueError, "axis", logits=normal(4), axis=1),
            BadCall(TypeError, "where", logits=normal(4), where=normal(4)),
        ],
        [against(plain_entropy)],
        plain=plain_entropy,
    ),
]
