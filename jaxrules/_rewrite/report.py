"""What `rewrite` replaced or left, and the memory that this saves."""

import html
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax

from jaxrules._backprop.graph.sites import Site
from jaxrules._core.dtypes import is_float
from jaxrules._core.jaxprs import equations, evaluate, is_in_backward_pass
from jaxrules._rewrite.arguments import Trace
from jaxrules._rewrite.gradients import differentiable, results_and_gradients
from jaxrules._rewrite.graph import Step
from jaxrules._rewrite.program import Program
from jaxrules._rewrite.search import Candidate


@dataclass(frozen=True)
class Finding:
    """One part of the function that `rewrite` examined.

    Attributes:
        verdict: "replaced" by a rule, "chunked", or "left" as it was.
        what: The kind of computation, such as "attention" or "output layer".
        shape: The shape of its largest array, such as the attention scores.
        location: The `file:line` in your own code.
        detail: What runs now, or why it was left.
        within: The `file:line` in an installed package, if your line calls one to do the work.
        count: How many identical findings there are. The body of a loop counts once.
    """

    verdict: str
    what: str
    shape: tuple[int, ...]
    location: str
    detail: str
    within: str = ""
    count: int = 1

    def _cells(self) -> tuple[str, ...]:
        what = f"{self.count} × " * (self.count > 1) + f"{self.what} {list(self.shape)}"
        where = " → ".join(filter(None, [self.location, self.within]))
        return self.verdict, what, where, self.detail


@dataclass(frozen=True, repr=False)
class RewriteReport:
    """What `rewrite` does with a function, for some arguments. Print it, or show it in a notebook.

    Attributes:
        findings: The parts that were examined, in the order in which they run.
        scratch_before: The bytes of temporary memory that the original's compiled gradient needs,
            or None if the compiler does not tell.
        scratch_after: The same for the rewritten function.
        is_of_gradient: False if there is no gradient, and the memory is that of the function.
        has_backward_pass: Whether the function itself takes a gradient, which keeps arrays alive.
    """

    findings: tuple[Finding, ...]
    scratch_before: int | None
    scratch_after: int | None
    is_of_gradient: bool = True
    has_backward_pass: bool = False

    def __repr__(self) -> str:
        rows = [each._cells() for each in self.findings]
        width = max((len(what) for _, what, _, _ in rows), default=0)
        lines = [self._counts()]
        for verdict, what, location, detail in rows:
            lines.append(f"  {verdict:8}  {what:{width}}  {location}".rstrip())
            lines += textwrap.wrap(detail, 80, initial_indent=" " * 12, subsequent_indent=" " * 12)
        return "\n".join([*lines, *self._advice(), self._memory()])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            boxes = (f'<{tag} style="text-align: left">{html.escape(x)}</{tag}>' for x in cells)
            return f"<tr>{''.join(boxes)}</tr>"

        rows = [row("td", each._cells()) for each in self.findings]
        heading = row("th", ["", "What", "Where", "How or why"])
        table = f"<table>{heading}{''.join(rows)}</table>" if rows else ""
        notes = "".join(f"<p>{note}</p>" for note in (*self._advice(), self._memory()))
        return f"<p>{self._counts()}</p>{table}{notes}"

    def _advice(self) -> list[str]:
        if self.has_backward_pass and any(x.verdict == "left" for x in self.findings):
            return ["This function takes a gradient. Rewrite the loss that it differentiates."]
        return []

    def _counts(self) -> str:
        counts = Counter[str]()
        for each in self.findings:
            counts[each.verdict] += each.count
        words = ", ".join(f"{counts[name]} {name}" for name in ("replaced", "chunked", "left"))
        return words if counts else "Nothing was found that is worth replacing at these sizes."

    def _memory(self) -> str:
        if self.scratch_before is None or self.scratch_after is None:
            return "The compiler does not report its temporary memory."
        before, after = (f"{n / 2**20:,.1f} MiB" for n in (self.scratch_before, self.scratch_after))
        measured = "gradient" if self.is_of_gradient else "function, which has no gradient"
        return f"Temporary memory of the {measured}: {before} before, {after} after."


def report(trace: Trace) -> RewriteReport:
    program = Program(trace.jaxpr)
    counts = Counter(_finding(*each) for each in program.candidates())
    findings = tuple(replace(each, count=count) for each, count in counts.items())
    places = differentiable(trace, _first_result, trace.parameters)

    def scratch(function: Callable[..., Any]) -> int | None:
        step = partial(results_and_gradients, function, _first_result, places)
        analysis = jax.jit(step).lower(*trace.arrays).compile().memory_analysis()
        return None if analysis is None else analysis.temp_size_in_bytes

    before = scratch(partial(evaluate, trace.jaxpr))
    after = scratch(program) if program.has_changes else before
    has_backward_pass = any(map(is_in_backward_pass, equations(trace.jaxpr)))
    return RewriteReport(findings, before, after, bool(places), has_backward_pass)


def _finding(found: Candidate, calls: Sequence[Step]) -> Finding:
    sites = [Site.of(step.equation.source_info.traceback) for step in (found.step, *calls[::-1])]
    location = next(filter(None, (site.location for site in sites)), "")
    caller = next(filter(None, (site.caller for site in sites)), "")
    new, shape = found.replacement, found.array.shape
    verdict = "left" if new is None else "chunked" if found.is_chunked else "replaced"
    detail = ", because ".join(filter(None, [new.how if new else "", found.why]))
    return Finding(
        verdict, found.what, shape, location, detail, "" if caller == location else caller
    )


def _first_result(results: Sequence[Any]) -> Any:
    return next((x.sum() for x in results if is_float(x)), 0.0)
