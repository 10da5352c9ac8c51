"""Cheap probes that tell what kind of mistake gave a wrong gradient."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from jaxrules._check.arguments import Leaf
from jaxrules._check.passes import WidePass
from jaxrules._check.point import Point, largest
from jaxrules._check.report import Failure
from jaxrules._check.tolerances import relative_error

# A right solver that stops early may err by this much, and be as far from linear.
EARLY_STOP = 0.01


@dataclass(frozen=True)
class Evidence:
    """A wrong gradient, and the means to run more experiments."""

    leaves: Sequence[Leaf]
    leaf: int
    point: Point
    actual: np.ndarray
    expected: np.ndarray  # NaN where unknown
    wrong: np.ndarray
    tolerance: float
    backward: WidePass | None
    truth: WidePass
    is_stopped: bool  # whether a `stop_gradient` cuts the leaf off from the outputs

    def matches(self, other: np.ndarray) -> bool:
        """Whether `other` is the wrong gradient, wherever it is known."""
        if np.shape(other) != self.actual.shape or not np.isfinite(other).any():
            return False
        return largest(self.actual - other) <= self.tolerance * largest(self.actual)


def likely_cause(evidence: Evidence) -> str:
    probes = (_not_finite, _zeros, _cotangent, _factor, _swap, _transpose)
    return next((cause for probe in probes for cause in probe(evidence)), None) or _extent(evidence)


def _not_finite(e: Evidence) -> Iterator[str]:
    if np.isnan(e.actual).any():
        yield (
            f"NaN in {count_of(np.isnan(e.actual))}. Look for 0/0 or 0 * inf, also on the side of "
            "a `where` that is not taken"
        )
    if np.isinf(e.actual[e.wrong]).any():
        entries = count_of(np.isinf(e.actual))
        yield f"infinity in {entries}. Look for an overflow or a division by 0"


def _zeros(e: Evidence) -> Iterator[str]:
    if e.actual.any():
        return
    if e.is_stopped:
        yield "the gradient is all zeros, because a stop_gradient cuts this argument off"
    yield "the gradient is all zeros. Does a backward return zeros or None for it?"


def _cotangent(e: Evidence) -> Iterator[str]:
    if e.backward is None:
        return
    scaled = replace(e.point, dy=[np.asarray(-2 * dy) for dy in e.point.dy])
    gradient = scaled.gradients(e.backward)[e.leaf]
    if e.matches(gradient):
        yield "the cotangent is ignored. Multiply by `dy`"
    departure = relative_error(gradient / -2, e.actual)
    if not np.isfinite(gradient).all() or departure > max(EARLY_STOP, e.tolerance):
        yield "the backward is not linear in the cotangent. Each term needs `dy` exactly once"


def _factor(e: Evidence) -> Iterator[str]:
    known = np.isfinite(e.expected)
    actual, expected = e.actual[known], e.expected[known]
    if not expected.any():
        yield "the true gradient is zero: the output does not depend on this argument here"
    factor = float(actual @ expected / (expected @ expected))
    if not e.matches(factor * e.expected):
        return
    if math.isclose(factor, -1, rel_tol=e.tolerance):
        yield "the sign is flipped"
    counts = {n for x in (*e.point.x, *e.point.dy) for n in _axis_products(x.shape)}
    text = f"a constant factor: it is {factor:.6g} times the true gradient"
    for n in sorted(counts - {0, 1}):
        if math.isclose(factor, n, rel_tol=e.tolerance):
            yield f"{text}. A sum for a mean over {n} entries?"
        if math.isclose(factor * n, 1, rel_tol=e.tolerance):
            yield f"{text}. A mean for a sum over {n} entries?"
    # Any two lone numbers have a ratio, so it only means something if it is a simple one.
    simple = math.isclose(factor, Fraction(factor).limit_denominator(10), rel_tol=e.tolerance)
    if simple or np.count_nonzero(expected) > 1:
        yield text


def _axis_products(shape: tuple[int, ...]) -> set[int]:
    subsets = (itertools.combinations(shape, k + 1) for k in range(len(shape)))
    return set(map(math.prod, itertools.chain(*subsets)))


def _swap(e: Evidence) -> Iterator[str]:
    for i, gradient in enumerate(e.point.gradients(e.truth)):
        if i != e.leaf and e.matches(gradient):
            yield f"it is the gradient of `{e.leaves[i]}`. Check the order of the gradients"


def _transpose(e: Evidence) -> Iterator[str]:
    for axes in itertools.combinations(range(e.actual.ndim), 2):
        if e.matches(np.swapaxes(e.expected, *axes).reshape(e.actual.shape)):
            yield f"a transpose: it is the true gradient with axes {axes} swapped"
    for i, x in enumerate(e.point.x):
        if _is_square(x) and e.matches(e.point.with_leaf(i, x.mT).gradients(e.truth)[e.leaf]):
            yield f"a transpose of `{e.leaves[i]}` is missing, or is one too many"
    if e.actual.ndim == 2 and e.matches(e.expected.reshape(e.actual.shape[::-1]).T):
        yield "a transpose where a reshape was meant"
    turned = [dy.mT if _is_square(dy) else dy for dy in e.point.dy]
    if any(map(_is_square, turned)) and e.matches(
        replace(e.point, dy=turned).gradients(e.truth)[e.leaf]
    ):
        yield "a transpose of the cotangent is missing, or is one too many"


def _is_square(x: np.ndarray) -> bool:
    return x.ndim > 1 and x.shape[-1] == x.shape[-2]


def _extent(e: Evidence) -> str:
    known = np.isfinite(e.expected)
    extent = count_of(e.wrong[known]) + ("" if known.all() else " measured")
    if not e.actual[e.wrong].any():
        return f"zeros in {extent}. Look for entries left unwritten, or a mask that drops too much"
    error = relative_error(e.actual, e.expected)
    size = f"{extent} differ, by up to {error:.2g} times the largest true entry"
    if e.actual.size == 1:
        size = f"it is off by {error:.2g} times the true gradient"
    if error < EARLY_STOP and e.backward is not None and e.backward.has_loops:
        return f"none was found: {size}"
    if e.wrong.sum() * 10 <= known.sum():
        return f"wrong in only {extent}. Look at a boundary, a branch or a repeated index"
    slip = "a mistyped constant or a small missing term"
    if error < EARLY_STOP:
        return f"none was found: {size}. Look for {slip}"
    return f"{slip if error < 0.05 else 'a wrong or missing term'}: {size}"


def count_of(mask: np.ndarray) -> str:
    return f"{np.count_nonzero(mask):,} of {mask.size:,} entries"


def blame_error(
    error: Exception, leaves: Sequence[Leaf], floats: Sequence[Any], raises: Callable[[int], bool]
) -> list[Failure]:
    """Whose fault it is that the backward raised, as far as the message and `raises` tell."""
    message = str(error).split("\n")[0]
    cause = f"the backward raised {type(error).__name__}: {message}"
    suspects = [i for i in range(len(leaves)) if raises(i)] or list(range(len(leaves)))
    clues: list[Callable[[int], bool]] = []
    if named := re.search(r"`(\w+)([^`]*)`", message):  # an argument, and perhaps a leaf's path
        clues.append(lambda i: leaves[i].argument == named[1])
        clues.append(lambda i: leaves[i].path == named[2])
    # JAX refuses a gradient of the wrong shape, and says which only in words.
    if found := re.search(
        r"output(\[.*) the bwd .* type (\S+) corr.* type (\S+?),? ", message + " "
    ):
        cause = f"a wrong shape or type: the backward returned {found[2]} for {found[3]}"
        shape = found[3][found[3].find("[") :]
        clues.append(lambda i: str(list(jax.typeof(floats[i]).shape)).replace(" ", "") == shape)
        clues.append(lambda i: f"[{leaves[i].position}]{leaves[i].path}" == found[1])
    for clue in clues:
        suspects = list(filter(clue, suspects)) or suspects
    return [Failure(leaves[i].argument, leaves[i].path, cause) for i in suspects]
