"""A step's lines. A formula is shown only if it gives the share that JAX computed."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrules._backprop.chain.calls import StepCall, gradient_of
from jaxrules._backprop.chain.evaluation import Evaluator, agrees
from jaxrules._backprop.chain.lines import (
    Line,
    filled_in,
    has_only_scalars,
    known,
    lines_worth_a_name,
    written,
)
from jaxrules._backprop.numbers import is_scalar
from jaxrules._backprop.variables import Variable
from jaxrules._check.point import largest
from jaxrules._core.jaxprs import name_of
from jaxrules._explain.opening import backward_as_text
from jaxrules._explain.terms import FunctionCall, Term, apply, operands_of, parts, written_out
from jaxrules._textbook import pages

MOST_SUMMANDS = 6
# An accelerator multiplies float32 matrices to about three digits.
PRECISION, PRODUCTS_PRECISION = 2e-5, 1e-2


@dataclass(frozen=True)
class Working:
    """The lines of a step's backward pass, and the textbook's if some have no formula."""

    lines: tuple[Line, ...]
    remarks: tuple[str, ...]


def forward_lines(call: StepCall) -> list[Line]:
    """`v2 = log(v1)`, and for several results a line with the value of each."""
    formula = call.lookup.forward if call.lookup else call.as_function()
    if len(call.outputs) != 1:
        names = ", ".join(y.name for y in call.outputs)
        return [
            Line(names, (written(formula),)),
            *(Line(y.name, (), y.value) for y in call.outputs),
        ]
    (y,) = call.outputs
    operator = call.as_operator() if _is_real(call) and not call.lookup else None
    if operator is not None and agrees(Evaluator()(operator), y.value, PRODUCTS_PRECISION):
        formula = operator
    return [Line(y.name, (written(formula),), y.value)]


def gradient_line(x: Variable) -> Line:
    """A variable's whole gradient, as the sum of its shares if it has several."""
    sides: tuple[str, ...] = ()
    if len(x.shares) > 1:
        sides = (f"the sum of {len(x.shares)} shares",)
        if is_scalar(x.gradient) and len(x.shares) <= MOST_SUMMANDS:
            total = _sum([known("", share) for share in x.shares])
            sides = (filled_in(total, x.gradient) or sides[0],)
    return Line(f"d{x.name}", sides, x.gradient)


def working_of(call: StepCall, taken: frozenset[str]) -> Working:
    """`taken` are the walk's names, which a line that the rule defines must leave alone."""
    formulas = _true_formulas(call)
    for_arrays = [x for x in formulas.values() if not has_only_scalars(x)]
    named = lines_worth_a_name(for_arrays, taken)
    lines = [Line(written(x), (written(written_out(x.definition or x, named)),)) for x in named]
    for name, share in call.shares.items():
        x = call.inputs[name]
        formula = formulas.get(name) or _by_name(call, x, share)
        sides = [written(written_out(formula, named))]
        if is_scalar(share) and has_only_scalars(formula):
            sides += filter(None, [filled_in(formula, share)])
        lines.append(Line(f"d{x.name}", tuple(sides), share, "+=" if len(x.shares) > 1 else "="))
    rule = call.node.rule
    page = pages.get(rule.name) if rule and rule.declaration.is_builtin else None
    if page is None or len(formulas) == len(call.shares):
        return Working(tuple(lines), ())
    source = f'its plain case, as in explain("{call.node.name}"):'
    return Working(tuple(lines), (source, *("  " + line for line in backward_as_text(page))))


def _true_formulas(call: StepCall) -> dict[str, Term]:
    if call.lookup:
        return dict.fromkeys(call.shares, call.lookup.backward)
    formulas = call.formulas() if call.shares and _is_real(call) else {}
    checked = {name: _checked(x, call, name) for name, x in formulas.items() if name in call.shares}
    return {name: x for name, x in checked.items() if x is not None}


def _checked(formula: Term, call: StepCall, name: str) -> Term | None:
    """The formula, summed over the axes that the operand was broadcast along. None if false."""
    share = call.shares[name]
    (formula,) = operands_of(formula, "batch_sum") or (formula,)
    summed = call.evaluator().summed_to(share.shape, formula)
    if summed is None:
        return None
    total, axes, scale = summed
    scale = max(scale, *(largest(y.gradient) for y in call.outputs if y.gradient is not None))
    has_product = any(operands_of(x, "matmul") for x in parts(written_out(formula)))
    precision = PRODUCTS_PRECISION if has_product else PRECISION
    if not agrees(total, share, precision, scale):
        return None
    if is_scalar(share) and has_only_scalars(formula) and not filled_in(formula, share):
        return None  # as 1 − y is not, where y has been rounded to 1
    if not axes:
        return formula
    over = known(f"axis={axes[0] if len(axes) == 1 else axes}", None)
    return FunctionCall("sum", (formula, over) if share.ndim else (formula,))


def _by_name(call: StepCall, x: Variable, share: Any) -> Term:
    """The chain rule itself, where no formula is known for the slope."""
    node = call.node
    reached = [y for y in call.outputs if y.gradient is not None]
    is_users_rule = node.rule is not None and not node.rule.declaration.is_builtin
    if is_users_rule or name_of(node.main.source) == "custom_vjp":
        # Such a backward need not be a derivative at all.
        which = [known(f"for {x.name}", None)] * (len(call.shares) > 1)
        name = known(f"{node.name}_backward", None).name
        return FunctionCall(name, (*map(gradient_of, reached), *which))
    terms = []
    for y in reached:
        dy = np.asarray(y.gradient)
        is_told = len(reached) == 1 and is_scalar(share) and is_scalar(dy) and 0 < abs(dy) < np.inf
        slope = float(share) / float(dy) if is_told else None
        terms.append(apply("multiply", gradient_of(y), known(f"∂{y.name}/∂{x.name}", slope)))
    return _sum(terms)


def _sum(terms: list[Term]) -> Term:
    return functools.reduce(functools.partial(apply, "add"), terms)


def _is_real(call: StepCall) -> bool:
    variables = (*call.inputs.values(), *call.outputs)
    return not any(np.iscomplexobj(x.value) for x in variables)
