"""Judges what a function gave at one point: first its formula in float64, then its rounding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrules._check import doubts, intent, tolerances
from jaxrules._check.arguments import Leaf
from jaxrules._check.causes import EARLY_STOP, Evidence, count_of, likely_cause
from jaxrules._check.differences import Differences
from jaxrules._check.passes import Arrays, WidePass
from jaxrules._check.point import Point, largest, step_sizes
from jaxrules._check.report import OUTPUT, Failure
from jaxrules._check.tolerances import beyond, errors
from jaxrules._check.widening import narrowest
from jaxrules._core.dtypes import is_float

OUTPUTS, GRADIENTS = 0, 1


@dataclass
class Trial:
    point: Point
    leaves: Sequence[Leaf]
    formula: WidePass | None  # the function and its own backward, in float64
    truth: WidePass  # the reference, or the bare forward, and JAX's derivative of it
    own_forward: Callable[[], WidePass] | None  # if `truth` is a reference, builds the bare forward
    has_steps: bool  # whether the forward rounds or takes a sign
    is_stopped: Callable[[int], bool]  # whether a `stop_gradient` cuts that leaf off
    dtype: np.dtype  # the narrowest float in the arguments and the forward
    tolerance: float  # for the run in the arguments' own dtypes
    rtol: float | None  # the caller's, for the formula
    rng: np.random.Generator
    notes: list[str] = field(default_factory=list)
    worst_error: float = 0.0
    advises: bool = True  # whether to suggest a reference

    def __post_init__(self) -> None:
        self.has_reference = self.own_forward is not None
        self._true = self.point.run(self.truth)
        self._exact = self._true if self.formula is None else self.point.run(self.formula)
        # A cast is lifted, so it leaves the formula no room. Only what stays narrow does.
        programs = self.truth, self.formula or self.truth
        self._precision = narrowest(*(d for p in programs for d in (p.constants, p.evaluated)))

    def judge_output(self, i: int, path: str, actual: np.ndarray) -> Failure | None:
        exact, expected = self._exact[OUTPUTS][i], self._true[OUTPUTS][i]

        def failure(cause: str, values: np.ndarray, error: np.ndarray) -> Failure:
            return _failure(OUTPUT, path, cause, values, expected, error)

        if np.isnan(actual).any():
            self.worst_error = np.inf
            cause = "NaN. Are the arguments in the function's domain?"
            if not np.isnan(exact).any():
                cause = f"NaN in {self.dtype} but not in float64. Look for an overflow"
            return failure(cause, actual, np.isnan(actual))
        differs = "the forward differs from the reference"
        if not self.has_reference:
            differs = "the forward gives another value when it is differentiated"
        if self.formula is None and np.isnan(expected).any():  # nothing else could judge it
            return failure("the reference gives NaN", actual, np.isnan(expected))
        judge = self
        if not self._agrees(OUTPUTS, i):
            doubt = self._doubts[OUTPUTS][i].total if self.has_reference else 0.0
            if self._unsound(OUTPUTS, i).any():
                judge = self._without_reference
            error = beyond(exact, expected, self._allowed(expected, doubt))
            if error.any() and not self._vanishes(OUTPUTS, i):
                self._suggest_rtol(exact, expected)
                return failure(differs, exact, error)
        if judge is not self and (found := judge.judge_output(i, path, actual)):
            return found
        if self.has_reference and is_float(actual):
            error = judge._beyond_rounding(OUTPUTS, i, actual, exact)
            if error.any():
                cause = differs if self.formula is None else self._rounding
                return _failure(OUTPUT, path, cause, actual, exact, error)
        return None

    def judge_gradient(self, i: int, actual: np.ndarray, dtype: Any) -> Failure | None:
        leaf = self.leaves[i]
        if actual.dtype != dtype:
            cause = f"a wrong dtype: {actual.dtype} for a {dtype} argument. Cast it with astype"
            return Failure(leaf.argument, leaf.path, cause)
        judge, exact = self, self._exact[GRADIENTS][i]
        if self.formula is not None:
            unsound = self._unsound(GRADIENTS, i)
            if failure := self._judge_formula(i, self.formula):
                return failure
            if unsound.any():
                if failure := self._judge_without_reference(i, self.formula, unsound):
                    return failure
                judge = self._without_reference
        error = judge._beyond_rounding(GRADIENTS, i, actual, exact)
        if not error.any():
            return None
        if self.formula is None:
            return self._explained(i, self.point, actual.astype(np.float64), exact, error)
        kind = "NaN from " if np.isnan(actual).any() else ""
        return _failure(leaf.argument, leaf.path, kind + self._rounding, actual, exact, error)

    @property
    def _rounding(self) -> str:
        return (
            f"rounding: the formula is right in float64, but not in {self.dtype}. Look for an "
            "overflow, a cancellation, or a sum or cast in too narrow a dtype"
        )

    # The formula.

    def _agrees(self, kind: int, i: int) -> bool:
        expected = self._true[kind][i]
        error = beyond(self._exact[kind][i], expected, self._allowed(expected))
        return bool(np.isfinite(expected).all() and not error.any())

    def _allowed(self, expected: np.ndarray, doubt: Any = 0.0) -> np.ndarray:
        known = np.where(doubt > np.abs(expected), 0, expected)
        return np.asarray(tolerances.for_formula(known, self._precision, self.rtol) + doubt)

    def _judge_formula(self, i: int, formula: WidePass, among: Any = True) -> Failure | None:
        actual = self._exact[GRADIENTS][i]
        expected, doubt = self._true_gradient(i, formula)
        by_autodiff = expected is self._true[GRADIENTS][i]
        may_be_zero = by_autodiff or not (np.abs(expected) > doubt).any()
        doubt = np.where(among, doubt, np.inf)
        if not beyond(actual, expected, self._allowed(expected, doubt)).any():
            return None
        if may_be_zero and self._vanishes(GRADIENTS, i):
            return None
        # Differences have confirmed the forward's derivative, unless it is too faint for them.
        is_faint = largest(expected) < tolerances.FORMULA * max(map(largest, self.point.dy))
        if by_autodiff and (self.has_reference or is_faint):
            doubt = doubt + self._doubts[GRADIENTS][i].total
        allowed = self._allowed(expected, doubt)
        if not beyond(actual, expected, allowed).any():
            return None
        if by_autodiff:  # differences allow for kinks already
            allowed = allowed + self._room_at_kinks(i, allowed)
            if not beyond(actual, expected, allowed).any():
                return self._judge_beside_kinks(i, formula, doubt) or self._judge_ties(i, doubt)
        error = beyond(actual, expected, allowed)
        expected = np.where((doubt > np.abs(expected)) & (error == 0), np.nan, expected)
        return self._explained(i, self.point, actual, expected, error)

    def _true_gradient(self, i: int, formula: WidePass) -> tuple[np.ndarray, Any]:
        """The gradient, and how far off it may be. Autodiff is used where it can be trusted."""
        derived = self._true[GRADIENTS][i]
        if self.has_reference:
            return derived, 0.0
        # The derivative of a bare forward is wrong if that is a search or a table, for instance.
        differences = Differences(self.truth, self.point, i, self.rng)
        if np.isfinite(derived).all() and differences.confirm(self.truth):
            return derived, 0.0
        measured, doubt = differences.measure(formula, errors(self._exact[GRADIENTS][i], derived))
        if np.isnan(measured).all():
            self.notes.append(f"`{self.leaves[i]}` has no finite slope here, and was not checked.")
        return measured, doubt

    @cached_property
    def _neighbours(self) -> list[tuple[Point, Arrays]]:
        points = [point for _ in range(2) for point in self.point.neighbours(self.rng, 1e-10)]
        return [(point, point.gradients(self.truth)) for point in points]

    def _room_at_kinks(self, i: int, allowed: Any) -> np.ndarray:
        """Where the true gradient jumps, a convention may be as far from JAX's as the jump."""
        around = [self._true[GRADIENTS][i], *(gradients[i] for _, gradients in self._neighbours)]
        jumps = np.asarray(np.fmax.reduce(around) - np.fmin.reduce(around))
        return np.where(jumps > allowed, 2 * largest(jumps), 0)

    def _judge_beside_kinks(self, i: int, formula: WidePass, doubt: Any) -> Failure | None:
        for point, gradients in self._neighbours[:2]:
            actual, expected = point.gradients(formula)[i], gradients[i]
            error = beyond(actual, expected, self._allowed(expected, doubt))
            error = np.where(np.isfinite(expected), error, 0)  # it may be outside the domain
            if error.any():
                return self._explained(i, point, actual, expected, error)
        self.notes.append(
            f"`{self.leaves[i]}` is at a kink, where its convention differs from JAX's."
        )
        return None

    def _judge_ties(self, i: int, doubt: Any) -> Failure | None:
        """Ties may share a gradient in any way, but moving them together shows its total."""
        x, actual = self.point.x[i], self._exact[GRADIENTS][i]
        shift = 1e-10 * largest(step_sizes(x))
        up, down = (
            self.point.with_leaf(i, x + s).gradients(self.truth)[i] for s in (shift, -shift)
        )
        allowed = self._allowed(up, doubt)
        if (errors(down, up) > allowed).any() or not abs(np.sum(actual - up)) > allowed.sum():
            return None
        cause = "tied entries' gradients do not add up to the total. Divide by their count"
        leaf = self.leaves[i]
        return _failure(leaf.argument, leaf.path, cause, actual, up, errors(actual, up))

    def _explained(
        self, i: int, point: Point, actual: np.ndarray, expected: np.ndarray, error: np.ndarray
    ) -> Failure:
        tolerance = self.tolerance
        if self.formula is not None:
            tolerance = max(tolerances.of_dtype(self._precision), self.rtol or 0)
            self._suggest_rtol(actual, expected)
        evidence = Evidence(
            self.leaves,
            i,
            point,
            actual,
            expected,
            error > 0,
            tolerance,
            self.formula,
            self.truth,
            self.is_stopped(i),
        )
        if (
            self.advises
            and not self.has_reference
            and intent.looks_deliberate(evidence, self.has_steps)
        ):
            self.notes.append(intent.ADVICE)
        leaf = self.leaves[i]
        return _failure(leaf.argument, leaf.path, likely_cause(evidence), actual, expected, error)

    def _suggest_rtol(self, actual: np.ndarray, expected: np.ndarray) -> None:
        is_near = 0 < tolerances.relative_error(actual, expected) < EARLY_STOP
        if is_near and self.rtol is None and np.isfinite(actual).all():
            self.notes.append(
                "if the function solves something only approximately, say how closely with "
                "`rtol`, as in rtol=1e-3."
            )

    # Where the reference breaks down.

    @cached_property
    def _doubts(self) -> list[list[doubts.Doubt]]:
        return doubts.measure(self.truth, self.point, self._true)

    def _unsound(self, kind: int, i: int) -> np.ndarray:
        """The entries that a reference cannot vouch for. If there are any, a note says why."""
        expected, agrees = self._true[kind][i], self._agrees(kind, i)
        # Two formulas may agree on a 0 only because both underflow.
        if not self.has_reference or (agrees and expected.all()):
            return np.zeros(expected.shape, bool)
        doubt = self._doubts[kind][i]
        limit = self._allowed(doubt.known(expected)) + doubts.NEGLIGIBLE
        unsound, fault = doubt.from_range > limit, "overflowed or underflowed"
        if not np.isfinite(expected[unsound]).all():
            fault = "overflowed or gave NaN"
        elif not unsound.any():
            fault = "lost its digits to rounding"
        if not agrees and (unsound.any() or not self._vanishes(kind, i)):
            unsound = doubt.total > limit
        if unsound.any():
            what = "the output" if kind == OUTPUTS else f"the gradient of `{self.leaves[i]}`"
            self.notes.append(
                f"the reference {fault} in {count_of(unsound)} of {what}, so those are judged by "
                "the function's own forward."
            )
        return np.asarray(unsound)

    @cached_property
    def _without_reference(self) -> "Trial":
        assert self.own_forward is not None
        return replace(self, truth=self.own_forward(), own_forward=None, notes=[], advises=False)

    def _matches_autodiff(self, i: int) -> np.ndarray:
        """Entries that need no differences, which are blind beside a saturated output."""
        actual, derived = self._exact[GRADIENTS][i], self._true[GRADIENTS][i]
        doubt = self._doubts[GRADIENTS][i]
        is_sound = doubt.from_range <= self._allowed(doubt.known(derived)) + doubts.NEGLIGIBLE
        is_sound &= np.isfinite(doubt.total)
        return np.asarray(
            is_sound & (errors(actual, derived) <= self._allowed(derived, doubt.total))
        )

    def _judge_without_reference(
        self, i: int, formula: WidePass, unsound: np.ndarray
    ) -> Failure | None:
        judge = self._without_reference
        disputed = unsound & ~judge._matches_autodiff(i)
        failure = judge._judge_formula(i, formula, disputed) if disputed.any() else None
        self.notes += judge.notes
        if not failure or unsound.all() or not np.isfinite(self._exact[GRADIENTS][i]).all():
            return failure
        if judge._judge_formula(i, formula, ~unsound) is None:
            return failure
        self.notes.append(
            f"the reference's gradient of `{self.leaves[i]}` is not the forward's derivative, so "
            "those entries could not be checked after all."
        )
        return None

    # The rounding.

    def _beyond_rounding(
        self, kind: int, i: int, actual: np.ndarray, exact: np.ndarray
    ) -> np.ndarray:
        """The errors that rounding does not explain, and 0 elsewhere."""
        error, size = errors(actual, exact), largest(exact)
        allowed = self.tolerance * size + tolerances.underflow(actual.dtype)
        if (error > allowed).any():
            if cancelled := self._vanishes(kind, i):
                size = cancelled
                allowed = self.tolerance * size
            elif self.formula is not None:
                allowed += 2 * self._sensitivities[kind][i]
            elif kind == GRADIENTS:
                error = np.where(error <= self._room_at_kinks(i, allowed), 0, error)
        if error.any():
            self.worst_error = max(self.worst_error, error.max() / size)
        return np.where(error > allowed, error, 0)

    @cached_property
    def _sensitivities(self) -> list[list[float]]:
        """How far each exact result moves when the inputs are rounded differently.

        No program can be blamed for that much. It is large where rounding can cross a kink.
        """
        epsilon = float(jnp.finfo(self.dtype).eps)
        points = [p for _ in range(8) for p in self.point.rounded_otherwise(self.rng, epsilon)]
        moves = [[0.0] * len(arrays) for arrays in self._exact]
        for point in points:
            for kind, arrays in enumerate(point.run(self.formula or self.truth)):
                for i, moved in enumerate(arrays):
                    move = largest(moved - self._exact[kind][i])
                    moves[kind][i] = max(moves[kind][i], move)
        return moves

    def _vanishes(self, kind: int, i: int) -> float:
        """If a result is 0 on paper, and so only noise, the size of the terms that cancel in it."""
        scale = max(map(largest, [*self._true[kind], *self.point.dy]))
        pairs = [(self.truth, self._true), (self.formula or self.truth, self._exact)]
        values = [result[kind][i] for _, result in pairs]
        if max(map(largest, values)) > 1e-10 * scale or not np.isfinite(values[1]).all():
            return 0.0
        points = [p for _ in range(4) for p in self.point.rounded_otherwise(self.rng, 1e-12)]
        for (program, _), value in zip(pairs, values, strict=True):
            moves = [largest(p.run(program)[kind][i] - value) for p in points]
            if max(moves) < largest(value) / 10:  # small, but steady
                return 0.0
        return max(scale, max(map(largest, values)) / float(np.finfo(np.float64).eps))


def _failure(
    argument: str, path: str, cause: str, actual: np.ndarray, expected: np.ndarray, error: Any
) -> Failure:
    index = tuple(map(int, np.unravel_index(np.argmax(error), actual.shape)))
    return Failure(argument, path, cause, index, float(actual[index]), float(expected[index]))
