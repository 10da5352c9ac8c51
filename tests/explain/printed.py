"""Evaluates formulas from the text that `explain` prints, with the usual rules of precedence.

It shares nothing with the typesetter, so a missing bracket gives a wrong number.
"""

import itertools
import math
import operator
import re

import numpy as np

TOKEN = re.compile(r"\d+(?:\.\d+)?(?:e-?\d+)?|(?:Σ|argmax)_\{|[^\W\d²³ᵀ](?:[^\W²³ᵀ]|[\u0302′])*|\S")
# From loose to tight. All are left-associative.
INFIX = [("and",), ("<", "≤", ">", "="), ("+", "−"), ("·", "⊙", "/", "@")]


def _scaled(a, b):
    assert not (np.ndim(a) and np.ndim(b)), "a product of two arrays needs ⊙"
    return a * b


def _entrywise(a, b):
    assert np.ndim(a) and np.ndim(b), "a product with a scalar needs a dot"
    return a * b


OPERATORS = {
    **{"and": operator.and_, "<": operator.lt, "≤": operator.le, ">": operator.gt},
    **{"=": operator.eq, "+": operator.add, "−": operator.sub, "·": _scaled, "⊙": _entrywise},
    **{"/": operator.truediv, "@": operator.matmul, "^": lambda x, p: (1.0 * x) ** p},
}
FUNCTIONS = {
    **{"−": operator.neg, "√": np.sqrt, "|": np.abs, "ᵀ": np.transpose, "[": lambda c: 1.0 * c},
    **{name: getattr(np, name) for name in ("exp", "log", "tanh", "sin", "cos", "sign", "round")},
    "Σ": np.sum,
    "mean": np.mean,
    "clip": np.clip,
    "erf": np.vectorize(math.erf),
    "max": lambda *x: np.maximum(*x) if x[1:] else np.max(*x),
    "min": lambda *x: np.minimum(*x) if x[1:] else np.min(*x),
    "Σ_row": lambda x: x.sum(-1, keepdims=True),
    "mean_row": lambda x: x.mean(-1, keepdims=True),
    "softmax": lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
    "Σ_batch": lambda x: x.sum(0),
    "mean_batch": lambda x: x.mean(0),
}
STEP = 1e-6


def parse(text):
    """A tree of tuples, with a name or a number at each leaf."""
    parser = _Parser(TOKEN.findall(text))
    tree = parser.expression()
    assert not parser.tokens, f"{text}: cannot read from {parser.tokens}"
    return tree


class _Parser:
    def __init__(self, tokens):
        self.tokens = tokens

    def accept(self, *choices):
        return self.tokens.pop(0) if self.tokens and self.tokens[0] in choices else None

    def until(self, closing):
        items = [self.expression()]
        while self.accept(","):
            items.append(self.expression())
        assert self.accept(closing), self.tokens
        return items

    def expression(self):
        value = self.infix(0)
        if not self.accept("if"):
            return value
        condition = self.infix(0)
        assert self.accept("else")
        return "if", condition, value, self.expression()

    def infix(self, level):
        if level == len(INFIX):
            return self.factor()
        tree = self.infix(level + 1)
        while sign := self.accept(*INFIX[level]):
            right = self.infix(level + 1)
            is_chain = sign == "<" and isinstance(tree, tuple) and tree[0] == "≤"
            tree = ("and", tree, (sign, tree[2], right)) if is_chain else (sign, tree, right)
        return tree

    def factor(self):
        if sign := self.accept("−", "√"):
            return "call", sign, self.factor()
        if self.accept("∂"):
            numerator = self.factor()
            assert self.accept("/") and self.accept("∂")
            return "∂", numerator, self.factor()
        tree = self.atom()
        while sign := self.accept("²", "³", "ᵀ", "^", "["):
            if sign == "[":
                tree = "at", tree, *self.until("]")
            elif sign == "ᵀ":
                tree = "call", sign, tree
            else:
                tree = "^", tree, self.atom() if sign == "^" else int("²³".index(sign)) + 2
        return tree

    def atom(self):
        token = self.tokens.pop(0)
        if token == "(":
            return self.until(")")[0]
        if token in "[|":
            return "call", token, *self.until("]" if token == "[" else "|")
        if token.endswith("_{"):
            ((_, index, count),) = self.until("}")
            return "over", token[:-2], index, count, self.atom()
        if re.fullmatch(r"Σ_\w", token):
            return "over", "Σ", token[-1], None, self.atom()
        if self.accept("("):
            return "call", token, *self.until(")")
        if token[0].isdigit():
            return int(token) if token.isdecimal() else float(token)
        return {"∞": math.inf, "π": math.pi}.get(token, token)


def branches(tree):
    yield tree
    if isinstance(tree, tuple):
        for each in tree[{"call": 2, "over": 3}.get(tree[0], 1) :]:
            yield from branches(each)


def names_in(tree):
    """Without the indices that it sums over."""
    bound = {x[2] for x in branches(tree) if isinstance(x, tuple) and x[0] == "over"}
    return {x for x in branches(tree) if isinstance(x, str)} - bound


def name_of(side):
    """Of `x`, of `x[i]` or of `f(x)`."""
    return side if isinstance(side, str) else side[1]


class Sheet:
    """Values, and lines that define others. `L` is the sum of the outputs times their gradients.

    An undefined `dv` is ∂L/∂v by finite differences. An entry out of range is 0.
    """

    def __init__(self, values, lines, outputs, shapes, functions, unmoved=None):
        self.values, self.lines, self.outputs = dict(values), lines, outputs
        self.shapes, self.functions = shapes, functions
        self._given, self._unmoved = values, unmoved or self

    def with_lines(self, equations):
        lines = self.lines | {name_of(left): (left, right) for left, right in equations}
        return Sheet(self._given, lines, self.outputs, self.shapes, self.functions)

    def __getitem__(self, name):
        if name not in self.values:
            self.values[name] = self._compute(name)
        return self.values[name]

    def _compute(self, name):
        if name == "L":
            return sum(np.sum(self[y] * self[dy]) for y, dy in self.outputs.items())
        if name not in self.lines:
            assert name.startswith("d"), f"{name} is not defined"
            return self.gradient(name[1:])
        left, right = self.lines[name]
        if left == name:
            return self.evaluate(right, {})
        indices, shape = left[2:], self.shapes[name.removeprefix("d")]
        places = [dict(zip(indices, x, strict=True)) for x in np.ndindex(shape[: len(indices)])]
        if name in names_in(right):  # A recurrence. One of the two directions is its own.
            array = self.values[name] = np.zeros(shape)
            for each in places + places[::-1]:
                array[tuple(each.values())] = self.evaluate(right, each)
            return array
        return np.reshape([self.evaluate(right, each) for each in places], shape)

    def gradient(self, name):
        shape = np.shape(self[name])
        return np.reshape([self._slope("L", name, x, {}) for x in np.ndindex(shape)], shape)

    def _slope(self, tree, name, place, indices):
        def moved(step):
            value = np.array(self[name], float)
            value[place] += step
            rest = self.lines, self.outputs, self.shapes, self.functions, self._unmoved
            return Sheet(self._given | {name: value}, *rest).evaluate(tree, indices)

        return (moved(STEP) - moved(-STEP)) / (2 * STEP)

    def places(self, sides):
        """Every choice of the free indices of an equation."""
        free = set().union(*map(names_in, sides)) - {*self.values, *self.lines, "L"}
        free = sorted(name for name in free if not name.startswith("d"))
        ranges = (range(self._extent(index, sides)) for index in free)
        return [dict(zip(free, each, strict=True)) for each in itertools.product(*ranges)]

    def _extent(self, index, trees):
        for x in (x for tree in trees for x in branches(tree)):
            if isinstance(x, tuple) and x[0] == "at" and index in x[2:]:
                return np.shape(self[x[1]])[x[2:].index(index)]
        raise AssertionError(f"{index} is not defined")

    def evaluate(self, tree, indices):
        def value(tree, **more):
            return self.evaluate(tree, indices | more)

        match tree:
            case str():
                return indices[tree] if tree in indices else self[tree]
            case int() | float():
                return tree
            case "if", condition, then, otherwise:
                if np.ndim(holds := value(condition)) == 0:
                    return value(then if holds else otherwise)
                return np.where(holds, value(then), value(otherwise))
            case "over", sign, index, count, body:
                count = self._extent(index, [body]) if count is None else value(count)
                terms = [value(body, **{index: i}) for i in range(count)]
                return sum(terms) if sign == "Σ" else np.argmax(terms)
            case "∂", numerator, str(name):  # entry by entry
                if numerator == "L":
                    return self.gradient(name)
                return self._slope(numerator, name, ..., indices)
            case "∂", numerator, ("at", name, *place):
                return self._slope(numerator, name, tuple(map(value, place)), indices)
            case "at", array, *place:
                return _entry(value(array), tuple(map(value, place)))
            case "call", "stop", operand:
                return self._unmoved.evaluate(operand, indices)
            case "call", name, *operands:
                operands = list(map(value, operands))
                if name in self.lines and self.lines[name][0] != name:  # a printed definition
                    (_, _, *parameters), body = self.lines[name]
                    return self.evaluate(body, dict(zip(parameters, operands, strict=True)))
                return (self.functions.get(name) or FUNCTIONS[name])(*operands)
            case sign, left, right:
                return OPERATORS[sign](value(left), value(right))


def _entry(array, place):
    if not all(0 <= i < size for i, size in zip(place, array.shape, strict=False)):
        return np.zeros(array.shape[len(place) :])
    return np.squeeze(array[place])
