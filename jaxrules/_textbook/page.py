"""What a page of the textbook holds."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Row:
    """A line of a page's table of symbols."""

    name: str
    shape: str  # sizes such as "N×D", or "scalar", or "any" for the one shape that all share
    meaning: str

    @property
    def argument(self) -> str:
        """The op's name for it, which starts the meaning if it is another."""
        named = re.match(r"`(\w+)`", self.meaning)
        return named[1] if named else self.name

    @property
    def rank(self) -> int:
        return 0 if self.shape == "scalar" else len(self.shape.split("×"))


@dataclass(frozen=True)
class Page:
    """In its sentences, `$…$` holds an expression in Python's syntax.

    Attributes:
        code: Takes the inputs, the sizes that it needs and the outputs' gradients. It assigns the
            forward's lines, then the backward's from the first that is or reads a gradient, and
            returns the outputs and the inputs' gradients. A recurrence is a `for` loop that fills
            `zeros`.
        summary: What the op is for.
        sizes: A sentence that introduces the letters in the shapes.
        symbols: The inputs and outputs. Their shapes decide whether `*` is printed as ⊙ or as a
            dot. The signs that all pages share are in `_explain/notation.py`.
        derivation: Paragraphs, and indented equations such as `a == b == c`. In these,
            `partial(a, b)` is ∂a/∂b, and `sum_i(…)` sums over the index `i`.
        why: Paragraphs on what goes wrong in the page's form, and what the op does about it. They
            name no helper or variable of the source.
        conventions: Paragraphs on options and edge cases, beside the op's own `notes`.
        saves: What is saved, if that is not what the backward names.
    """

    code: Callable[..., Any]
    summary: str
    sizes: str
    symbols: tuple[Row, ...]
    derivation: str
    why: tuple[str, ...]
    conventions: tuple[str, ...]
    saves: str


@dataclass(frozen=True)
class Family:
    title: str
    introduction: str
    pages: dict[str, Page] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """That of the module which holds its pages."""
        return next(iter(self.pages.values())).code.__module__.rpartition(".")[2]

    def page(
        self,
        summary: str,
        *,
        symbols: str,
        derivation: str,
        sizes: str = "",
        why: str | tuple[str, ...] = (),
        conventions: str | tuple[str, ...] = (),
        saves: str = "",
    ) -> Callable[[Callable[..., Any]], Page]:
        """Decorates the function `<op>_page`. A table has a name, a shape and a meaning a line."""

        def add(code: Callable[..., Any]) -> Page:
            steps = inspect.cleandoc(derivation)
            paragraphs = _paragraphs(why), _paragraphs(conventions)
            page = Page(code, summary, sizes, _rows(symbols), steps, *paragraphs, saves)
            self.pages[code.__name__.removesuffix("_page")] = page
            return page

        return add


def _paragraphs(text: str | tuple[str, ...]) -> tuple[str, ...]:
    return (text,) if isinstance(text, str) else text


def _rows(table: str) -> tuple[Row, ...]:
    return tuple(Row(*line.split(maxsplit=2)) for line in table.splitlines() if line.strip())
