"""Formulas as printed lines: in names, then in numbers, then the result."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrules._backprop.chain.evaluation import Evaluator, Known, agrees
from jaxrules._backprop.numbers import DIGITS, is_scalar, number, shown
from jaxrules._explain.ranks import rank_of
from jaxrules._explain.terms import Applied, Constant, Symbol, Term, mapped, parts, written_out
from jaxrules._explain.typeset import Typesetter

MOST_DIGITS, LONGEST_FORMULA = 8, 48
PRINTED_PRECISION = 1e-3  # of arithmetic on the printed digits
_FENCE = "\0"  # around a name, it keeps the typesetter from turning `eps` into ε


@dataclass(frozen=True)
class Line:
    """`name sign sides[0] = sides[1] = value`. A line that only defines a name has no value."""

    name: str
    sides: tuple[str, ...]
    value: Any = None
    sign: str = "="

    def pieces(self, show: Callable[[Any], str] = shown) -> list[str]:
        sides = [*self.sides, *([] if self.value is None else [show(self.value)])]
        first, *others = dict.fromkeys(sides)
        return [self.name, f"{self.sign} {first}", *(f"= {side}" for side in others)]

    def __str__(self) -> str:
        return " ".join(self.pieces())


def known(name: str, value: Any) -> Known:
    return Known(f"{_FENCE}{name}{_FENCE}", value=value)


def written(x: Term) -> str:
    def rounded(leaf: Term) -> Term:
        value = leaf.value if isinstance(leaf, Constant) else None
        is_rounded = isinstance(value, float | np.number) and value != math.pi
        return _number(value, DIGITS + 1) if is_rounded else leaf

    return Typesetter(False, ranks=_ranks(x))(mapped(x, rounded)).replace(_FENCE, "")


def _ranks(x: Term) -> dict[str, int]:
    """The number of axes of each name in `x`, which decides between ⊙ and a dot."""
    given = (each for each in parts(written_out(x)) if isinstance(each, Known))
    ranks = {each.name: np.ndim(each.value) for each in given}
    named = (each for each in parts(x) if isinstance(each, Symbol))
    return {each.name: rank_of(written_out(each), ranks) for each in named}


def filled_in(x: Term, true: Any) -> str | None:
    """With enough digits for the arithmetic to come out right. None if it never does."""
    for digits in range(DIGITS, MOST_DIGITS + 1):

        def as_number(leaf: Term, digits: int = digits) -> Term:
            return _number(leaf.value, digits) if isinstance(leaf, Known) else leaf

        numbers = mapped(written_out(x), as_number)
        if agrees(Evaluator()(numbers), true, PRINTED_PRECISION):
            return written(numbers)
    return None


def has_only_scalars(x: Term) -> bool:
    return all(is_scalar(each.value) for each in parts(written_out(x)) if isinstance(each, Known))


def lines_worth_a_name(formulas: list[Term], taken: Collection[str]) -> list[Symbol]:
    """Those that a long formula reads, each after the lines that it reads itself."""
    lines: list[Symbol] = []

    def visit(x: Term) -> None:
        for line in parts(x):
            if isinstance(line, Symbol) and line.definition is not None and line not in lines:
                visit(line.definition)
                while written(line) in (*taken, *map(written, lines)):
                    line.name = f"{_FENCE}{written(line)}′{_FENCE}"
                lines.append(line)

    for formula in formulas:
        if len(written(written_out(formula))) > LONGEST_FORMULA:
            visit(formula)
    return lines


def _number(value: Any, digits: int) -> Term:
    value = np.asarray(value).item()
    if isinstance(value, bool):
        return known(str(value), value)
    if value < 0:
        return Applied("negate", (_number(-value, digits),))
    text = number(value, digits)
    return Constant(int(text)) if text.isdecimal() else known(text, float(text.replace("−", "-")))
