"""Formulas as trees. Building one folds constants, so that an option that is off disappears."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


class Term:
    """A formula, or a part of one."""

    def __add__(self, other: Any) -> "Term":
        return add(self, term(other))

    def __radd__(self, other: Any) -> "Term":
        return add(term(other), self)

    def __sub__(self, other: Any) -> "Term":
        return subtract(self, term(other))

    def __rsub__(self, other: Any) -> "Term":
        return subtract(term(other), self)

    def __mul__(self, other: Any) -> "Term":
        return multiply(self, term(other))

    def __rmul__(self, other: Any) -> "Term":
        return multiply(term(other), self)

    def __truediv__(self, other: Any) -> "Term":
        return self if equals(term(other), 1) else apply("divide", self, other)

    def __rtruediv__(self, other: Any) -> "Term":
        return term(other) / self

    def __pow__(self, other: Any) -> "Term":
        return apply("power", self, other)

    def __matmul__(self, other: Any) -> "Term":
        return apply("matmul", self, other)

    def __neg__(self) -> "Term":
        return negate(self)


@dataclass(frozen=True)
class Constant(Term):
    value: Any


@dataclass(eq=False)
class Symbol(Term):
    """A name. One with a definition is a line of the formulas."""

    name: str
    definition: Term | None = None
    order: int = field(default_factory=itertools.count().__next__)


@dataclass(frozen=True)
class Applied(Term):
    """An operator or a function that has a notation of its own, in `typeset.FORMS`."""

    form: str
    operands: tuple[Term, ...]


@dataclass(frozen=True)
class Call(Term):
    """Any other function, shown by its name."""

    name: str
    operands: tuple[Term, ...]


def term(value: Any) -> Term:
    if isinstance(value, Term):
        return value
    if isinstance(value, tuple):
        return Call("", tuple(map(term, value)))
    return Constant(value)


def apply(form: str, *operands: Any) -> Term:
    return Applied(form, tuple(map(term, operands)))


def equals(x: Any, value: Any) -> bool:
    return isinstance(x, Constant) and x.value == value


def operands_of(x: Term, form: str) -> tuple[Term, ...]:
    """The operands of `x` if it has that form, else none."""
    return x.operands if isinstance(x, Applied) and x.form == form else ()


def add(a: Term, b: Term) -> Term:
    if equals(a, 0) or equals(b, 0):
        return b if equals(a, 0) else a
    if negated := operands_of(b, "negate"):
        return apply("subtract", a, *negated)
    return apply("add", a, b)


def subtract(a: Term, b: Term) -> Term:
    if equals(b, 0):
        return a
    return negate(b) if equals(a, 0) else apply("subtract", a, b)


def multiply(a: Term, b: Term) -> Term:
    if equals(a, 0) or equals(b, 0):
        return Constant(0)
    if equals(a, 1) or equals(b, 1):
        return b if equals(a, 1) else a
    quotient = operands_of(b, "divide")
    return a / quotient[1] if quotient and equals(quotient[0], 1) else apply("multiply", a, b)


def negate(x: Term) -> Term:
    if isinstance(x, Constant) and isinstance(x.value, int | float):
        return Constant(-x.value)
    if difference := operands_of(x, "subtract"):
        return apply("subtract", *reversed(difference))
    return (operands_of(x, "negate") or (apply("negate", x),))[0]


def choose(condition: Term, then: Any, otherwise: Any) -> Term:
    then, otherwise = term(then), term(otherwise)
    if isinstance(condition, Constant):
        return then if condition.value else otherwise
    return then if then == otherwise else apply("cases", condition, then, otherwise)


def parts(x: Term) -> Iterator[Term]:
    """`x` and everything written in it."""
    yield x
    if isinstance(x, Applied | Call):
        for operand in x.operands:
            yield from parts(operand)


def substitute(x: Term, symbol: Symbol, value: Term) -> Term:
    if isinstance(x, Applied):
        return Applied(x.form, tuple(substitute(each, symbol, value) for each in x.operands))
    if isinstance(x, Call):
        return Call(x.name, tuple(substitute(each, symbol, value) for each in x.operands))
    return value if x is symbol else x


def symbols_behind(results: list[Symbol]) -> list[Symbol]:
    """The results and all symbols that they depend on, in the order in which they were made."""
    found: set[Symbol] = set()
    waiting = list(results)
    while waiting:
        symbol = waiting.pop()
        if symbol not in found and symbol.definition is not None:
            waiting += [x for x in parts(symbol.definition) if isinstance(x, Symbol)]
        found.add(symbol)
    return sorted(found, key=lambda symbol: symbol.order)
