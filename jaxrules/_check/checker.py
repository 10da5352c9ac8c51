"""Prepares a function for checking, once for any values of its arguments."""

import contextlib
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxrules._check import arguments, intent, passes, stops, tolerances, widening
from jaxrules._check.arguments import Arguments, Function
from jaxrules._check.causes import blame_error
from jaxrules._check.point import Point, random_factors
from jaxrules._check.report import OUTPUT, Failure, Report
from jaxrules._check.trial import Trial
from jaxrules._core.dtypes import is_float
from jaxrules._core.jaxprs import primitive_names
from jaxrules._core.validation import as_integer, as_number, describe


class Checker:
    """Compiles on its first run. Later runs take arguments that differ only in arrays' values.

    Given a `tolerance`, it holds the function as it runs on its device directly to the reference,
    with no float64 run of its own and no allowance for ill-conditioning.
    """

    def __init__(
        self,
        f: Function,
        args: Sequence[Any],
        reference: Function | None = None,
        tolerance: float | None = None,
        rtol: float | None = None,
    ) -> None:
        if not callable(f):
            raise TypeError(f"check: `f` must be a function, got {describe(f)}")
        if reference is not None and not callable(reference):
            raise TypeError(f"check: `reference` must be a function, got {describe(reference)}")
        self._f, self._tolerance = f, tolerance
        self._rtol = None if rtol is None else as_number("check", "rtol", rtol, positive=True)
        self._reference = arguments.declared_reference(f) if reference is None else reference
        self._notes: list[str] = []
        with passes.quiet():
            self._layout = self._lay_out(args)
            self._leaves = list(self._layout.floats.values())
            self._outputs = _output_types(f, self._layout, args)
        if not self._leaves:
            raise ValueError(
                "check: no argument has a floating leaf to differentiate. Write 1.0 for 1, and "
                "pass the arrays after the function, as in check(f, x)"
            )
        if not any(map(is_float, self._outputs.values())):
            raise ValueError(f"check: {arguments.name_of(f)} returns no floating array")
        self._flat = self._layout.flatten(f)
        self._own = passes.OwnPass(self._flat)
        self._formula: passes.WidePass | None = None
        self._bare_pass: passes.WidePass | None = None
        self.truth: passes.WidePass | None = None
        self._sample = args

    def _lay_out(self, args: Sequence[Any]) -> Arguments:
        """Differentiate every float but a rule's constants, and numbers that must stay static."""
        layout, fixed = Arguments(self._f, args), set()
        if layout.python_floats and _refuses(self._f, layout, args, layout.python_floats):
            for i in layout.python_floats:
                alone = Arguments(self._f, args, layout.python_floats - {i})
                if _refuses(self._f, alone, args, {i}):
                    fixed.add(i)
                    self._notes.append(f"`{layout.floats[i]}` is static, and was not checked.")
            layout = Arguments(self._f, args, fixed)
        rule = arguments.rule_of(self._f)
        for i, leaf in layout.floats.items():
            # An op may give a gradient to an argument named like a constant: soft labels.
            if (
                rule
                and leaf.argument in rule.constants
                and _refuses(self._f, layout, args, {i}, True)
            ):
                fixed.add(i)
        return Arguments(self._f, args, fixed)

    def run(self, args: Sequence[Any], seed: int = 0) -> Report:
        rng = np.random.default_rng(as_integer("check", "seed", seed, minimum=0))
        with passes.quiet(), np.errstate(all="ignore"):
            return self._run(args, rng)

    def _run(self, args: Sequence[Any], rng: np.random.Generator) -> Report:
        floats, others = self._layout.split(args)
        if self._mismatches:
            return self._report(self._mismatches)
        dy = [_cotangent(rng, type_) for type_ in self._outputs.values()]
        try:
            y, gradients = self._own(floats, others, dy)
        except Exception as error:  # the forward runs, so this is a fault of the backward
            keys = list(self._layout.floats)
            failures = blame_error(
                error,
                self._leaves,
                floats,
                lambda i: _refuses(self._f, self._layout, args, {keys[i]}, True),
            )
            return self._report(failures)
        if not all(np.isfinite(each).all() for each in y):  # a masked logit has no derivative
            dy = [np.where(np.isfinite(each), d, 0) for each, d in zip(y, dy, strict=True)]
            y, gradients = self._own(floats, others, dy)

        formula, truth = self._widen(floats, others, dy)
        dtype = widening.narrowest(self._forward_dtype, *(x.dtype for x in floats))
        rounding = self._tolerance or tolerances.of_dtype(dtype, self._own.platform)
        trial = Trial(
            Point([np.asarray(x).astype(np.float64) for x in floats], others, dy),
            self._leaves,
            formula,
            truth,
            own_forward=None if self._reference is None else lambda: self._bare(floats, others, dy),
            has_steps=self._has_steps,
            is_stopped=lambda i: self._jaxpr is not None and stops.is_stopped(self._jaxpr, i),
            dtype=dtype,
            tolerance=max(rounding, self._rtol or 0),
            rtol=self._rtol,
            rng=rng,
        )
        found = [trial.judge_output(i, path, y[i]) for i, path in enumerate(self._outputs)]
        found += [trial.judge_gradient(i, gradients[i], x.dtype) for i, x in enumerate(floats)]
        notes = [*self._notes, *self._precision_notes(floats, dtype, truth), *trial.notes]
        return self._report(list(filter(None, found)), notes, trial.worst_error)

    def _report(
        self, failures: Sequence[Failure], notes: Sequence[str] = (), worst_error: float = np.inf
    ) -> Report:
        """The report's heading names what is wrong, or else all that was checked."""
        names = list(dict.fromkeys(each.argument for each in failures or self._leaves))
        parts = []
        if OUTPUT in names and all(leaf.argument != OUTPUT for leaf in self._leaves):
            names.remove(OUTPUT)
            parts.append("in its output")
        if names:
            parts.append(f"with respect to {', '.join(names)}")
        against = "its own forward" if self._reference is None else "the reference"
        subject = f"{arguments.name_of(self._f)} {' and '.join(parts)}, against {against}"
        return Report(tuple(failures), subject, tuple(dict.fromkeys(notes)), worst_error)

    def _widen(
        self, floats: list[Any], others: list[Any], dy: passes.Arrays
    ) -> tuple[passes.WidePass | None, passes.WidePass]:
        """The function's own formulas in float64, and what they are held to."""
        if self.truth is None:
            if self._reference is None:
                self.truth = self._bare(floats, others, dy)
            else:
                source = self._layout.flatten(self._reference)
                self.truth = passes.wide_pass(source, floats, others, dy, custom_rules=True)
        if self._formula is None and self._tolerance is None:
            self._formula = passes.wide_pass(self._flat, floats, others, dy, custom_rules=True)
        return self._formula, self.truth

    def _bare(self, floats: list[Any], others: list[Any], dy: passes.Arrays) -> passes.WidePass:
        """The forward without its custom rules, and JAX's derivative of it."""
        if self._bare_pass is None:
            self._bare_pass = passes.wide_pass(self._flat, floats, others, dy, custom_rules=False)
        return self._bare_pass

    @cached_property
    def _jaxpr(self) -> Any:
        """The forward's jaxpr, or None if it cannot be traced."""
        with contextlib.suppress(*passes.NEEDS_VALUES):
            return jax.make_jaxpr(self._flat)(*self._layout.split(self._sample))
        return None

    @cached_property
    def _has_steps(self) -> bool:
        return self._jaxpr is not None and bool(intent.STEPS & primitive_names(self._jaxpr))

    @cached_property
    def _forward_dtype(self) -> np.dtype:
        """The narrowest float that the forward chooses. The backward may not choose a narrower."""
        dtypes = [type_.dtype for type_ in self._outputs.values() if is_float(type_)]
        if self._jaxpr is not None:
            dtypes.append(widening.narrowest_written(self._jaxpr))
        return widening.narrowest(*dtypes)

    @cached_property
    def _mismatches(self) -> tuple[Failure, ...]:
        """How the output's layout differs from the reference's."""
        if self._reference is None:
            return ()
        try:
            wanted = _output_types(self._reference, self._layout, self._sample)
        except Exception as error:
            error.add_note("check: the reference raised this. It must take what the function does.")
            raise
        shapes = [{path: t.shape for path, t in each.items()} for each in (self._outputs, wanted)]
        if list(shapes[0].values()) == list(shapes[1].values()):
            return ()
        ours, theirs = (", ".join(f"{p} {s}".strip() for p, s in each.items()) for each in shapes)
        return (Failure(OUTPUT, "", f"a wrong shape: {ours}, but the reference gives {theirs}"),)

    def _precision_notes(
        self, floats: list[Any], dtype: np.dtype, truth: passes.WidePass
    ) -> list[str]:
        notes = []
        if dtype != widening.narrowest(*(x.dtype for x in floats)):
            notes.append(f"the forward rounds to {dtype} inside, so that much error is allowed.")
        if truth.evaluated != np.float64:
            notes.append(
                f"part of it could only be judged in {truth.evaluated}, so small errors may pass. "
                "A `reference` in plain JAX avoids that."
            )
        return notes


def _cotangent(rng: np.random.Generator, type_: Any) -> np.ndarray:
    """A random cotangent in float64, with values that the output's dtype holds exactly."""
    if not is_float(type_):
        return np.zeros(type_.shape)
    dy = random_factors(rng, type_.shape)
    dy.flat[:1] = -np.abs(dy.flat[:1])  # so that a lone one shows a lost sign too
    return dy.astype(type_.dtype).astype(np.float64)


def _output_types(f: Function, layout: Arguments, args: Sequence[Any]) -> dict[str, Any]:
    """The shape and dtype of each output leaf. If `f` cannot run, its error is the caller's."""

    def run(floats: list[Any], others: list[Any]) -> dict[str, Any]:
        leaves = arguments.output_leaves(f(*layout.join(floats, others)))
        return OrderedDict(leaves)  # JAX would sort a plain dict

    try:
        return jax.eval_shape(run, *layout.split(args))
    except passes.NEEDS_VALUES:
        return run(*layout.split(args))


def _refuses(
    f: Function, layout: Arguments, args: Sequence[Any], keys: set[int], backward: bool = False
) -> bool:
    """Whether `f`, or else its `backward`, raises when only those leaves are differentiated."""
    floats, others = layout.split(args)
    given = dict(zip(layout.floats, floats, strict=True))

    def run(perturbed: dict[int, Any]) -> list[Any]:
        outputs = layout.flatten(f)(list((given | perturbed).values()), others)
        return list(filter(is_float, outputs))

    def differentiate(perturbed: dict[int, Any]) -> Any:
        outputs, vjp = jax.vjp(run, perturbed)
        return vjp(outputs) if backward else outputs

    perturbed = {i: given[i] for i in keys}
    try:
        try:
            jax.eval_shape(differentiate if backward else run, perturbed)
        except passes.NEEDS_VALUES:
            differentiate(perturbed)
    except Exception:
        return True
    return False
