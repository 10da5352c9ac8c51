"""What depends on a row's whole total: its logsumexp, and the fraction that a sink leaves the keys.

A sink only scales the keys' own softmax, by `sigmoid(logsumexp(z) − sink)`. Written so, that
softmax still sums to 1, and its backward can still correct its own rounding.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrules._formulas.attention import per_query, scaled_by
from jaxrules._formulas.attention_rows import Rows
from jaxrules._formulas.softmax import zero_where_y_is_zero
from jaxrules._formulas.strong_zeros import masking_mul


def sink_fractions(rows: Rows, sinks: Array | None) -> tuple[Array | None, Array | None]:
    """The part of a row's probability that goes to the keys, and the part that goes to the sink."""
    if sinks is None:
        return None, None
    lead = (rows.max - sinks.astype(rows.max.dtype)) + rows.log_sum
    lead = jnp.where(sinks == -jnp.inf, jnp.inf, jnp.where(rows.is_empty, -jnp.inf, lead))
    return lax.logistic(lead), lax.logistic(-lead)


def with_totals(y: Array, rows: Rows, sinks: Array | None, return_residual: bool) -> Any:
    """The keys' weighted mean `y`, less the sink's part, and with the logsumexp if it is wanted."""
    y = scaled_by(per_query(sink_fractions(rows, sinks)[0]), y)
    if not return_residual:
        return y
    lse = jnp.where(rows.is_empty, -jnp.inf, rows.max + rows.log_sum)
    return y, per_query(lse if sinks is None else jnp.logaddexp(lse, sinks.astype(lse.dtype)))


def totals_backward(
    mean: Array, dlse: Array | None, rows: Rows, sinks: Array | None
) -> tuple[Array | None, Array | None]:
    """The gradients of the keys' own logsumexp and of the sink. `mean` is `Σ p ⊙ dp`."""
    to_keys, to_sink = sink_fractions(rows, sinks)
    dtotal = None if dlse is None else scaled_by(to_keys, dlse)
    if to_sink is None:
        return dtotal, None
    dsinks = zero_where_y_is_zero(-mean if dlse is None else dlse - mean, to_sink)
    dtotal = to_sink * mean if dtotal is None else to_sink * mean + dtotal
    return dtotal, masking_mul(to_sink, dsinks)


def logsumexp_backward(dtotal: Array | None, p: Array) -> Array | None:
    return None if dtotal is None else masking_mul(p, zero_where_y_is_zero(dtotal, p))
