"""Judges what a function gave at one point: first its formula in float64, then its rounding."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrules._check import tolerances
from jaxrules._check.arguments import Leaf
from jaxrules._check.causes import Evidence, likely_cause
from jaxrules._check.differences import Differences
from jaxrules._check.passes import Arrays, WidePass
from jaxrules._check.point import Point, largest, step_sizes
from jaxrules._check.report import OUTPUT, Failure
from jaxrules._check.tolerances import errors
from jaxrules._check.widening import narrowest
from jaxrules._dtypes import is_float

OUTPUTS, GRADIENTS = 0, 1


@dataclass
class Trial:
    point: Point
    leaves: Sequence[Leaf]
    formula: WidePass | None  # the function and its own backward, in float64
    truth: WidePass  # the reference, or the bare forward, and JAX's derivative of it
    has_reference: bool
    dtype: np.dtype  # the narrowest float in the arguments and the forward
    tolerance: float
    rng: np.random.Generator
    notes: list[str] = field(default_factory=list)
    worst_error: float = 0.0

    def __post_init__(self) -> None:
        self._true = self._run(self.truth, self.point)
        self._exact = self._true if self.formula is None else self._run(self.formula, self.point)
        self._written = narrowest(self.truth.written, (self.formula or self.truth).written)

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
        if np.isnan(expected).any() and self.has_reference:
            return failure("the reference gives NaN", actual, np.isnan(expected))
        error = errors(exact, expected)
        wrong = error > tolerances.for_formula(expected, self._written)
        if wrong.any() and not self._vanishes(OUTPUTS, i):
            return failure(differs, exact, error * wrong)
        if self.has_reference and is_float(actual):
            error = self._beyond_rounding(OUTPUTS, i, actual, exact)
            if error.any():
                return failure(differs if self.formula is None else self._rounding, actual, error)
        return None

    def judge_gradient(self, i: int, actual: np.ndarray, dtype: Any) -> Failure | None:
        leaf = self.leaves[i]
        if actual.dtype != dtype:
            cause = f"a wrong dtype: {actual.dtype} for a {dtype} argument. Cast it with astype"
            return Failure(leaf.argument, leaf.path, cause)
        if self.formula is not None and (failure := self._judge_formula(i, self.formula)):
            return failure
        exact = self._exact[GRADIENTS][i]
        error = self._beyond_rounding(GRADIENTS, i, actual, exact)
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

    def _judge_formula(self, i: int, formula: WidePass) -> Failure | None:
        actual = self._exact[GRADIENTS][i]
        expected, doubt = self._true_gradient(i, formula)
        error = errors(actual, expected)
        allowed = tolerances.for_formula(expected, self._written) + doubt
        by_autodiff = expected is self._true[GRADIENTS][i]
        may_be_zero = by_autodiff or not (np.abs(expected) > doubt).any()
        if (error <= allowed).all() or (may_be_zero and self._vanishes(GRADIENTS, i)):
            return None
        if by_autodiff:  # differences allow for kinks already
            allowed = allowed + self._room_at_kinks(i, allowed)
            if (error <= allowed).all():
                return self._judge_beside_kinks(i, formula) or self._judge_ties(i)
        return self._explained(i, self.point, actual, expected, np.where(error > allowed, error, 0))

    def _true_gradient(self, i: int, formula: WidePass) -> tuple[np.ndarray, Any]:
        """It, and how far off it may be. Autodiff is used where it can be trusted."""
        derived = self._true[GRADIENTS][i]
        finite = np.isfinite(derived)
        if self.has_reference and finite.all():
            return derived, 0.0
        # The derivative of a bare forward is wrong if that is a search or a table, for instance.
        differences = Differences(self.truth, self.point, i, self.rng)
        if finite.all() and differences.confirm(self.truth):
            return derived, 0.0
        measured, doubt = differences.measure(formula, errors(self._exact[GRADIENTS][i], derived))
        trusted = finite & self.has_reference
        if np.isnan(measured).all() and not trusted.any():
            self.notes.append(f"`{self.leaves[i]}` has no finite slope here, and was not checked.")
        return np.where(trusted, derived, measured), np.where(trusted, 0, doubt)

    @cached_property
    def _neighbours(self) -> list[tuple[Point, Arrays]]:
        points = [point for _ in range(2) for point in self.point.neighbours(self.rng, 1e-10)]
        return [(point, point.gradients(self.truth)) for point in points]

    def _room_at_kinks(self, i: int, allowed: Any) -> np.ndarray:
        """Where the true gradient jumps, a convention may be as far from JAX's as the jump."""
        around = [self._true[GRADIENTS][i], *(gradients[i] for _, gradients in self._neighbours)]
        jumps = np.asarray(np.fmax.reduce(around) - np.fmin.reduce(around))
        return np.where(jumps > allowed, 2 * largest(jumps), 0)

    def _judge_beside_kinks(self, i: int, formula: WidePass) -> Failure | None:
        for point, gradients in self._neighbours[:2]:
            actual, expected = point.gradients(formula)[i], gradients[i]
            # A neighbour may be outside the domain.
            error = np.where(np.isfinite(expected), errors(actual, expected), 0)
            error = np.where(error > tolerances.for_formula(expected, self._written), error, 0)
            if error.any():
                return self._explained(i, point, actual, expected, error)
        self.notes.append(
            f"`{self.leaves[i]}` is at a kink, where its convention differs from JAX's."
        )
        return None

    def _judge_ties(self, i: int) -> Failure | None:
        """Ties may share a gradient in any way, but moving them together shows its total."""
        x, actual = self.point.x[i], self._exact[GRADIENTS][i]
        shift = 1e-10 * largest(step_sizes(x))
        up, down = (
            self.point.with_leaf(i, x + s).gradients(self.truth)[i] for s in (shift, -shift)
        )
        allowed = tolerances.for_formula(up, self._written)
        if (errors(down, up) > allowed).any() or not abs(np.sum(actual - up)) > allowed.sum():
            return None
        cause = "tied entries' shares do not add up to the gradient. Divide by their count"
        leaf = self.leaves[i]
        return _failure(leaf.argument, leaf.path, cause, actual, up, errors(actual, up))

    def _explained(
        self, i: int, point: Point, actual: np.ndarray, expected: np.ndarray, error: np.ndarray
    ) -> Failure:
        tolerance = self.tolerance if self.formula is None else tolerances.of_dtype(self._written)
        evidence = Evidence(
            self.leaves, i, point, actual, expected, error > 0, tolerance, self.formula, self.truth
        )
        leaf = self.leaves[i]
        return _failure(leaf.argument, leaf.path, likely_cause(evidence), actual, expected, error)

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
            for kind, arrays in enumerate(self._run(self.formula or self.truth, point)):
                for i, moved in enumerate(arrays):
                    move = largest(np.asarray(moved - self._exact[kind][i]))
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
            moves = [largest(np.asarray(self._run(program, p)[kind][i] - value)) for p in points]
            if max(moves) < largest(value) / 10:  # small, but steady
                return 0.0
        return max(scale, max(map(largest, values)) / float(np.finfo(np.float64).eps))

    @staticmethod
    def _run(program: WidePass, point: Point) -> tuple[Arrays, Arrays]:
        return program(point.x, point.others, point.dy)


def _failure(
    argument: str, path: str, cause: str, actual: np.ndarray, expected: np.ndarray, error: Any
) -> Failure:
    index = tuple(map(int, np.unravel_index(np.argmax(error), actual.shape)))
    return Failure(argument, path, cause, index, float(actual[index]), float(expected[index]))
