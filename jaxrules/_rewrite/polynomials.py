"""Terms multiplied out into sums of products, so that algebra's many spellings compare equal."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrules._rewrite import terms
from jaxrules._rewrite.terms import Term

Factors = Mapping[Term, float]  # each with its exponent
_MOST_PRODUCTS = 32


@dataclass(frozen=True)
class Polynomial:
    """A sum of products, each with a coefficient. The order in which they came does not count."""

    products: dict[frozenset[tuple[Term, float]], float]

    def __hash__(self) -> int:
        return hash(frozenset(self.products.items()))

    def __iter__(self) -> Iterator[tuple[float, Factors]]:
        """In an order that is the same in every process, as each must compile the same program."""
        for factors, coefficient in self.products.items():
            yield coefficient, dict(sorted(factors, key=lambda factor: factor[0].serial))

    def __len__(self) -> int:
        return len(self.products)

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return summed([*self, *other])

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + constant(-1) * other

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        return summed(
            (a * b, {x: left.get(x, 0) + right.get(x, 0) for x in (*left, *right)})
            for a, left in self
            for b, right in other
        )

    @property
    def factors(self) -> tuple[Term, ...]:
        return tuple(dict.fromkeys(x for _, factors in self for x in factors))

    def coefficient_of(self, wanted: Factors) -> "Polynomial":
        """What multiplies these derived factors, in the products that have no other such."""
        return summed(
            (c, {x: n for x, n in factors.items() if not x.is_derived})
            for c, factors in self
            if {x: n for x, n in factors.items() if x.is_derived} == wanted
        )

    def substituted(self, value_of: Callable[[Term], "Polynomial | None"]) -> "Polynomial":
        """With each factor replaced by its value, unless that is None."""
        total = constant(0)
        for coefficient, factors in self:
            product = constant(coefficient)
            for x, exponent in factors.items():
                value = value_of(x)
                product *= factor(x, exponent) if value is None else power(value, exponent, x)
            total += product
        return total

    def is_near(self, other: "Polynomial", tolerance: float) -> bool:
        return self.products.keys() == other.products.keys() and all(
            math.isclose(c, other.products[each], rel_tol=tolerance)
            for each, c in self.products.items()
        )


def summed(products: Iterable[tuple[float, Factors]]) -> Polynomial:
    found: dict[Any, float] = {}
    for coefficient, factors in products:
        key = frozenset((x, 1 if x.op == "flag" else n) for x, n in factors.items() if n)
        found[key] = found.get(key, 0) + coefficient
    return Polynomial({key: c for key, c in found.items() if c})


def constant(value: float) -> Polynomial:
    return summed([(value, {})])


def factor(term: Term, exponent: float = 1) -> Polynomial:
    return summed([(1, {term: exponent})])


def flag(condition: Term) -> Polynomial:
    """1 where the condition holds. Elsewhere it makes its product 0, even beside NaN."""
    if condition.op == "number":  # `jnp.var` tests its count, which is known.
        return constant(float(condition.detail))
    return factor(Term("flag", (condition,), np.dtype(np.float32)))


def negated(condition: Term) -> Term:
    is_negation = condition.op == "not"
    return condition.args[0] if is_negation else terms.elementwise("not", jnp.invert, condition)


def power(base: Polynomial, exponent: float, term: Term) -> Polynomial:
    """`base`, which equals `term`, to a power. Where that is no polynomial, `term` stays whole."""
    if exponent in (1, 2, 3) and len(base) ** exponent <= _MOST_PRODUCTS:
        return math.prod([base] * int(exponent), start=constant(1))
    if exponent == -1 and len(base) == 1 and all(x.op != "flag" for x in base.factors):
        return summed((1 / c, {x: -n for x, n in factors.items()}) for c, factors in base)
    return factor(term, exponent)


class Expansion:
    """Multiplies out what is derived from the array under study. All else stays one factor."""

    def __init__(self) -> None:
        self.of = functools.cache(self._expanded)

    def opens(self, term: Term) -> bool:
        return term.is_derived

    def function(self, term: Term) -> Polynomial:
        """The value of a term that is not arithmetic."""
        return factor(term)

    def _expanded(self, term: Term) -> Polynomial:
        if term.op == "number" and term.dtype.kind != "c" and math.isfinite(term.detail):
            return constant(term.detail)
        if not self.opens(term):
            return factor(term)
        of = self.of
        match term.op, term.args:
            case "add", (a, b):
                return of(a) + of(b)
            case "sub", (a, b):
                return of(a) - of(b)
            case "neg", (a,):
                return constant(-1) * of(a)
            case "mul", (a, b) if len(of(a)) * len(of(b)) <= _MOST_PRODUCTS:
                return of(a) * of(b)
            case "div", (a, b) if jnp.issubdtype(term.dtype, jnp.floating):
                return of(a) * power(of(b), -1, b)
            case "square" | "sqrt" | "rsqrt" | "integer_pow" | "pow", (a, *_) if _exponent(term):
                return power(of(a), _exponent(term), a)
            case "select_n", (which, a, b) if which.dtype == bool and not which.is_derived:
                return flag(negated(which)) * of(a) + flag(which) * of(b)
        return self.function(term)


def _exponent(term: Term) -> Any:
    if term.op == "integer_pow":
        return dict(term.detail.params)["y"]
    if term.op == "pow":
        return term.args[1].detail if term.args[1].op == "number" else None
    return {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}[term.op]


def as_term(polynomial: Polynomial, dtype: Any, written: Callable[[Term], Term]) -> Term:
    """A term that computes the polynomial in this dtype, with each factor as it is `written`."""
    parts = []
    for coefficient, factors in polynomial:
        product = terms.number(coefficient, dtype)
        conditions = [x.args[0] for x in factors if x.op == "flag"]
        for x, exponent in factors.items():
            if x.op != "flag":  # A masked NaN must not reach another factor's gradient either.
                safe = _only_where(conditions, terms.cast(written(x), dtype), 1)
                product = terms.times(product, _to_the(safe, exponent))
        product = _only_where(conditions, product, 0)
        parts.append(product)
    return functools.reduce(terms.plus, parts) if parts else terms.number(0, dtype)


def _only_where(conditions: Iterable[Term], x: Term, otherwise: float) -> Term:
    for condition in conditions:
        x = terms.where(condition, x, terms.number(otherwise, x.dtype))
    return x


def _to_the(x: Term, exponent: float) -> Term:
    whole = int(exponent) if exponent == int(exponent) else exponent
    return x if exponent == 1 else terms.elementwise("power", lambda x: x**whole, x)
