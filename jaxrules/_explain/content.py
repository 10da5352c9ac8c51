"""What an explanation is made of, with its maths already written in both styles."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

from jaxrules._explain.book import Equation
from jaxrules._explain.typeset import Typesetter


@dataclass(frozen=True)
class Maths:
    """The sides of an equation, or one expression."""

    text: tuple[str, ...]
    latex: tuple[str, ...]


@dataclass(frozen=True)
class Paragraph:
    pieces: tuple[str | Maths, ...]  # a string is plain text, with names in backticks


@dataclass(frozen=True)
class Equations:
    lines: tuple[Maths, ...]


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Table:
    """Each row has a symbol, its shape and its meaning. The shapes may all be empty."""

    rows: tuple[tuple[Maths, Paragraph, Paragraph], ...]


Block = Paragraph | Equations | Code | Table


@dataclass(frozen=True)
class Section:
    title: str
    blocks: tuple[Block, ...]

    @classmethod
    def of(cls, title: str, *blocks: Block) -> "Section":
        """Without the blocks that are empty."""
        return cls(title, tuple(each for each in blocks if any(vars(each).values())))


@dataclass(frozen=True)
class Content:
    name: str
    signature: str
    sections: tuple[Section, ...]
    differences: tuple[Section, ...] = ()  # how the op departs from its page in the textbook
    source: tuple[Section, ...] = ()


def maths(write: Typesetter, sides: Equation) -> Maths:
    latex = dataclasses.replace(write, latex=True)
    return Maths(tuple(map(write, sides)), tuple(map(latex, sides)))


def equations(write: Typesetter, lines: Iterable[Equation]) -> Equations:
    return Equations(tuple(maths(write, line) for line in lines))


def plain(text: str) -> Paragraph:
    return Paragraph((text,) if text else ())
