"""The softmax over a row of attention's scores, which may be split over several tiles."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrules._formulas.attention import per_query
from jaxrules._formulas.elementary import row_max, row_sum
from jaxrules._formulas.softmax import finite_row_max, minus_max, normalized

NO_KEY = -1


class Rows(NamedTuple):
    """What sums up each row of logits `z`, in arrays `[..., heads, queries, 1]`."""

    max: Array
    sum_exp: Array  # This is `Σ exp(z − max)`.
    top_key: Array  # This is the position of a visible key: the dominant one, if there is one.
    mean: Array | None = None  # This is `Σ p ⊙ dp`, for a tile that cannot add it up for itself.

    @property
    def is_empty(self) -> Array:
        return self.sum_exp == 0

    @property
    def log_sum(self) -> Array:
        """`log Σ exp(z − max)`, but 0 in an empty row."""
        return jnp.log(jnp.where(self.is_empty, 1, self.sum_exp))

    @property
    def dominant_key(self) -> Array:
        """The position of the key that has over two thirds of the row's weight, or `NO_KEY`."""
        # The maximum's own term is 1, so no second key then has half of its weight.
        return jnp.where(abs(self.sum_exp - 1) < 0.5, self.top_key, NO_KEY)


def exponentials(z: Array, key_positions: Array) -> tuple[Array, Rows]:
    """`exp(z − max)`, which cannot overflow, and the statistics of its rows."""
    z_max = finite_row_max(z)
    e = jnp.exp(minus_max(z, z_max))
    return e, Rows(z_max, row_sum(e), _top_key(lax.stop_gradient(e), key_positions))


def _top_key(e: Array, key_positions: Array) -> Array:
    """The last key with over half of the largest weight. `argmax` is far slower on a CPU."""
    places = lax.broadcasted_iota(e.dtype, e.shape, e.ndim - 1)
    place = row_max(jnp.round(e) * places)
    return key_positions[..., :1] + place.astype(key_positions.dtype)


def merged(y: Array, rows: Rows, other_y: Array, other: Rows) -> tuple[Array, Rows]:
    """Attention to two sets of keys, from that to each: a mean that their sums weigh."""
    z_max = jnp.maximum(rows.max, other.max)
    weight, other_weight = (each.sum_exp * jnp.exp(each.max - z_max) for each in (rows, other))
    total = weight + other_weight
    y = per_query(normalized(weight, total)) * y
    y += per_query(normalized(other_weight, total)) * other_y
    return y, Rows(z_max, total, jnp.where(weight >= other_weight, rows.top_key, other.top_key))


def row_softmax(z: Array, key_positions: Array, rows: Rows | None) -> tuple[Array, Rows]:
    """`softmax(z)`. If `z` is only a part of each row, the forward's `rows` tell of the rest."""
    if rows is None:
        e, rows = exponentials(z, key_positions)
        return normalized(e, rows.sum_exp), rows
    return jnp.exp(minus_max(z, rows.max) - rows.log_sum), rows


def without_dominant_key(dz: Array, key_positions: Array, rows: Rows) -> Array:
    """In a split row, `dp − mean` cancels to noise at a dominant key, so that key is left out.

    After the last tile it gets minus the sum of the others, as a softmax's gradient sums to 0.
    """
    return dz if rows.mean is None else jnp.where(key_positions == rows.dominant_key, 0, dz)
