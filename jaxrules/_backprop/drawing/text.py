"""Breaks a card's lines to its width. Nothing is left out, and a name stays whole if it can."""

import itertools
import re
import unicodedata
from dataclasses import dataclass

from jaxrules._backprop.chain.lines import Line
from jaxrules._backprop.numbers import brief


@dataclass(frozen=True)
class Span:
    text: str
    role: str  # which gives it its colour


Text = list[Span]  # in pieces, before each of which a line may break

# The places to break a piece that is too long, from best to worst.
_BREAKS = (
    r"(?<=,) (?![^\[]*\])| (?=[+−/@] )(?![^(]*\))|(?<=\])(?=\.add\()",  # outside inner brackets
    r"(?<=,) | (?=[+−/@] )",
    r" (?=⊙ )",
    r" ",
    r"(?<=[·(])",
    r"(?<=\])(?=[\[.])|(?<=\w)(?=[\[.][^\d])",
    r"(?<=.)(?=.)",
)


def text_of(line: Line, role: str, with_size: bool = True) -> Text:
    """The result has the colour of the `role`."""
    name, *sides = line.pieces(lambda x: brief(x, with_size))
    spans = [Span(name, "ink"), *(Span(" " + side, "ink") for side in sides)]
    if line.value is not None:
        sign, _, value = sides[-1].partition(" ")
        is_finite = not re.search("nan|inf", value, re.IGNORECASE)
        spans[-1] = Span(f" {sign} {value}", role if is_finite else "fault")
    return spans


def length(text: str | Text) -> int:
    """The width in cells of a monospace font."""
    characters = text if isinstance(text, str) else "".join(span.text for span in text)
    return sum(
        0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF")
        for c in characters
    )


def wrapped(text: Text, width: int) -> list[Text]:
    """An equation's further lines start under its first sign, if its name is short."""
    is_short = len(text) > 1 and length(text[:1]) <= 6
    indent = " " * (length(text[:1]) + 1 if is_short else 2 * (len(text) > 1))
    lines: list[Text] = [[]]
    for i, span in enumerate(text):
        room = width - len(indent) + span.text.startswith(" ") if i else width - len(indent)
        pieces = [span.text] if length(span.text) <= width and not i else _pieces(span.text, room)
        # The numbers and their result share a line, if they do not fit beside the formula.
        is_numbers = i == 2 and len(text) == 4 and length(text[2:]) <= room
        for piece in pieces:
            needs = length(text[2:] if is_numbers else piece)
            if lines[-1] and length(lines[-1]) + needs > width:
                lines.append([Span(indent + piece.lstrip(), span.role)])
            else:
                lines[-1].append(Span(piece, span.role))
    return lines


def _pieces(text: str, room: int, breaks: tuple[str, ...] = _BREAKS) -> list[str]:
    if length(text) <= room or not breaks:
        return [text]
    cuts = [0, *(match.start() for match in re.finditer(breaks[0], text)), len(text)]
    pieces = [text[start:end] for start, end in itertools.pairwise(cuts) if start < end]
    return [each for piece in pieces for each in _pieces(piece, room, breaks[1:])]
