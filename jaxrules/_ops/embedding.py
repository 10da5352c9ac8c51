"""Looking rows up in a table."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxrules._core.dtypes import FLOAT_DTYPES, cast, promoted_float
from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.sharding import spec_of
from jaxrules._core.validation import as_array, describe
from jaxrules._formulas.labels import checked_labels
from jaxrules._formulas.scatter import sums_by_id


def embedding_forward(table: Array, ids: Array) -> Array:
    return table.at[ids].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)


def embedding_backward(dy: Array, ids: Array, table_shape: tuple[int, ...]) -> Array:
    return sums_by_id(dy, ids, table_shape[0])


def embedding_reference(table: Array, ids: Array, *, dtype: Any = None) -> Array:
    rows = (1.0 * jnp.asarray(table))[ids]
    return rows if dtype is None else rows.astype(dtype)


EMBEDDING = declare(
    embedding_forward,
    embedding_backward,
    layout=lambda table, ids: (*spec_of(ids), spec_of(table)[1]),
    has_large_weight=lambda options: True,
    reference=embedding_reference,
    constants=("ids",),
    widen=False,
    is_linear=True,
    notes="""An id out of range raises an error. Under `jit`, its output becomes NaN, and so does
    the first row of the table's gradient, unless that output's dy is 0.""",
)


@register(EMBEDDING)
def embedding(table: ArrayLike, ids: ArrayLike, *, dtype: DTypeLike | None = None) -> Array:
    """Look up a row of `table` for each id.

    Backward: each row of `dtable` is the sum of `dy` over the positions at which its id occurs. The
    op saves only the ids. The sum is taken in at least float32, because in bfloat16 it would stop
    growing after a few hundred terms. For a half-precision table, that takes temporary memory for
    one float32 row for each token.

    Args:
        table: An array of shape `[vocabulary, features]`.
        ids: Integers of any shape. An id that is too large or negative raises an error, or under
            `jit` gives NaN. Flax would count a negative id from the end.
        dtype: The dtype of the result, by default that of the table. A narrower dtype converts only
            the selected rows.

    Returns:
        An array of shape `[*ids.shape, features]`.

    Examples:
        >>> ids, table = jnp.zeros(4096, int), jnp.ones((2, 1), jnp.bfloat16)
        >>> loss = lambda table: jaxrules.embedding(table, ids).sum()
        >>> print(jax.grad(loss)(table)[:, 0])
        [4096 0]
    """
    op = "embedding"
    table = as_array(op, "table", table)
    if table.ndim != 2 or table.shape[0] == 0 < jnp.size(as_array(op, "ids", ids)):
        raise ValueError(f"{op}: `table` must be [ids, features] with some rows, got {table.shape}")
    ids = checked_labels(op, "ids", ids, table.shape[0])
    if dtype is None:
        return EMBEDDING(table, ids)
    if not any(each == dtype for each in FLOAT_DTYPES):
        raise TypeError(f"{op}: `dtype` must be a floating dtype or None, got {describe(dtype)}")
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    # Widening comes first and narrowing last, so that `dy` is not rounded before it is summed.
    is_wider = dtype.itemsize > promoted_float(table).itemsize
    return cast(EMBEDDING(cast(table, dtype) if is_wider else table, ids), dtype)
