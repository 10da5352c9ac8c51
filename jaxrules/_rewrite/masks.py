"""Reads attention's masks and biases, and decides how the op can get the same result.

The op leaves a masked key out, where the user's code gives it a low score. The two differ in a row
that sees nothing, and in one whose own scores are about as low.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
import numpy as np

from jaxrules._core.dtypes import is_half
from jaxrules._rewrite import terms
from jaxrules._rewrite.axes import Axes, Unproven, size_of
from jaxrules._rewrite.logits import Logits, as_switch
from jaxrules._rewrite.terms import Source, Term

OUT_OF_REACH = -9e8  # A float32 score that came near this would be rounded to a multiple of 64.
_WEAK = -1e3  # Ordinary scores come near a mask that is any higher.
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


@dataclass(frozen=True)
class Masking:
    """
    Attributes:
        biases: Those that are not taken for masks.
        shown: All the masks together.
        highest_fill: Of the numbers that they put in, or add.
        window: How many keys before and after its own a query sees, if that says the same.
        empty_rows: What a query that sees nothing gets, or None if only the user's steps can tell.
    """

    biases: tuple[Term, ...]
    shown: Term | None = None
    highest_fill: float = -math.inf
    window: tuple[int, int] | None = None
    empty_rows: Literal["mean", "zeros", "NaN"] | None = "NaN"

    @property
    def needs_check(self) -> bool:
        """Whether only the numbers at run time can show that no masked key has weight."""
        is_strong = self.highest_fill < OUT_OF_REACH and not self.biases
        is_settled = self.window or self.empty_rows
        return not (is_settled and (is_strong or self.highest_fill == -math.inf))


def masking_of(
    z: Logits, axes: tuple[Axes, Axes], zeroed: Term | None, avoids_bias: bool, divides: bool
) -> Masking:
    """
    Args:
        z: The scores.
        axes: Of the queries and the keys.
        zeroed: A mask that is applied to the weights too.
        avoids_bias: Whether a flash kernel may run, which takes masks but no bias.
        divides: Whether the weights sum to 1 even for very low scores. `exp(z − logsumexp(z))`
            does not, as the logsumexp rounds the row's sum away.
    """
    added = {bias: mask for bias in z.biases if (mask := _as_mask(bias))}
    is_alone = added and len(added) == len(z.biases) and not z.masks
    if divides and not avoids_bias and not (is_alone and _as_window(_all(added.values()), *axes)):
        # As a bias, it is exact even in a row that sees nothing, if the op rounds the sum alike.
        added = {
            bias: (shown, fill)
            for bias, (shown, fill) in added.items()
            if fill == -math.inf or (is_half(bias) and fill > OUT_OF_REACH)
        }
    biases, masks = tuple(x for x in z.biases if x not in added), [*z.masks, *added.values()]
    shown, fills = _all(masks) if masks else None, {fill for _, fill in masks}
    if biases and not divides:
        raise Unproven("under a low bias, `exp(z − logsumexp(z))` need not sum to 1")
    if zeroed is not None and zeroed != shown:
        raise Unproven("the probabilities have another mask than the scores")
    if shown is None:
        return Masking(biases)
    if max(fills) >= _WEAK:
        raise Unproven(f"a masked score of {max(fills):g} is too high to hide its key")
    is_even = divides and len(fills) == 1 and not (added or z.adds_to_masked)
    masking = functools.partial(Masking, biases, shown, max(fills), _as_window(shown, *axes))
    if zeroed is not None:
        return masking("zeros")
    return masking("NaN" if fills == {-math.inf} else "mean" if is_even else None)


def _all(masks: Iterable[tuple[Term, float]]) -> Term:
    both = functools.partial(terms.elementwise, "and", jnp.logical_and)
    return functools.reduce(both, dict.fromkeys(shown for shown, _ in masks))


def _as_mask(bias: Term) -> tuple[Term, float] | None:
    """A condition and a low number, if the bias is that number where it fails, and else 0."""
    mask = as_switch(bias, 0)
    return mask if mask and mask[1] < _WEAK else None


def _as_window(shown: Term, queries: Axes, keys: Axes) -> tuple[int, int] | None:
    dtypes = {x.dtype for x in terms.subterms(shown) if x.op == "array"}
    rows, columns = (
        {terms.array(Source(None, (axes,)), dtype) for dtype in dtypes if dtype.kind == "i"}
        for axes in (queries, keys)
    )
    if _slope(shown, rows | columns) != 0 or size_of(queries) > size_of(keys):
        return None
    # So the mask is constant along each diagonal, and its first row and column tell all.
    offsets = np.arange(1 - size_of(queries), size_of(keys))
    given = dict.fromkeys(rows, np.maximum(-offsets, 0))
    value = terms.folded(shown, given | dict.fromkeys(columns, np.maximum(offsets, 0)))
    seen = offsets[np.broadcast_to(value, offsets.shape)] if value is not None else offsets[:0]
    if 0 not in seen or len(seen) != seen[-1] - seen[0] + 1:
        return None
    return int(-seen[0]), int(seen[-1])


def _slope(shown: Term, positions: set[Term]) -> int | None:
    """How much the term grows when the query and the key both move on by one, if that is fixed."""

    @functools.cache
    def slope_of(term: Term) -> int | None:
        if term.op in ("number", "array"):
            is_position = term in positions and term.dtype.itemsize >= 4
            return 0 if term.op == "number" else 1 if is_position else None
        slopes: list = list(map(slope_of, term.args))
        if None in slopes:
            return None
        if term.op in ("add", "sub"):
            return slopes[0] + slopes[1] * (1 if term.op == "add" else -1)
        is_constant = slopes[0] == slopes[1] if term.op in _COMPARISONS else not any(slopes)
        return 0 if is_constant else None

    return slope_of(shown)
