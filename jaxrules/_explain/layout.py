"""Lays an explanation out as text, as LaTeX and as Markdown."""

import html
import re
import textwrap
import unicodedata

from jaxrules._explain.content import (
    Block,
    Code,
    Content,
    Equations,
    Maths,
    Paragraph,
    Section,
    Table,
)
from jaxrules._explain.typeset import latex_words

WIDTH = 88
DIFFERENCES, SOURCE = "How jaxrules computes it", "Source"
_LONG_CHAIN = 72  # in characters of text. A longer chain of equations gets a row for each step
_GLUE = "\N{NO-BREAK SPACE}"


def as_text(content: Content) -> str:
    signature = "\n".join(textwrap.wrap(content.signature, WIDTH, subsequent_indent="    "))
    blocks = [signature or content.name, *map(_text_section, content.sections)]
    for title, sections in {DIFFERENCES: content.differences, SOURCE: content.source}.items():
        if sections:
            blocks += [f"{title}\n{'-' * len(title)}", *map(_text_section, sections)]
    return "\n\n".join(blocks)


def as_latex(content: Content) -> str:
    """Without the source, which is no mathematics."""
    rows = ["&" + latex_words(content.name, "texttt"), *_latex_sections(content.sections)]
    if content.differences:
        rows += ["&" + latex_words(DIFFERENCES, "textbf"), *_latex_sections(content.differences)]
    return _aligned(rows)


def as_markdown(content: Content, heading: str = "###", links: str = "", more: str = "") -> str:
    """`links` is Markdown to follow the heading, and `more` to follow the source."""
    signature = _fenced("\n".join(textwrap.wrap(content.signature, 76, subsequent_indent="    ")))
    blocks = _markdown_sections(content.sections)
    if content.differences:
        blocks += _folded(DIFFERENCES, [signature, *_markdown_sections(content.differences)])
        blocks += _folded(SOURCE, [*_markdown_sections(content.source), more])
    elif content.signature:
        blocks.insert(0, signature)
    return (
        "\n\n".join([f"{heading} {_escaped(content.name)}", *filter(None, [links, *blocks])]) + "\n"
    )


def _steps(line: Maths, sides: tuple[str, ...]) -> list[tuple[str, str]]:
    """The left and right of each row of an equation."""
    if len(" = ".join(line.text)) <= _LONG_CHAIN:
        return [(sides[0], " = ".join(sides[1:]))]
    return [(sides[0], sides[1]), *(("", side) for side in sides[2:])]


# Text


def _text_section(section: Section) -> str:
    indent = "  " if section.title else ""
    has_prose = any(isinstance(x, Paragraph) for x in section.blocks)
    lines = [
        (indent + "  " * (has_prose and not isinstance(block, Paragraph)) + line).rstrip()
        for block in section.blocks
        for line in _text_lines(block)
    ]
    return "\n".join([*filter(None, [section.title]), *lines])


def _text_lines(block: Block) -> list[str]:
    match block:
        case Code(text):
            return text.splitlines()
        case Equations(lines):
            return [
                f"{left or ' ' * _width(line.text[0])} = {right}"
                for line in lines
                for left, right in _steps(line, line.text)
            ]
        case Table(rows):
            cells = [(symbol.text[0], _text(shape), _text(what)) for symbol, shape, what in rows]
            first, second = (max(_width(row[i]) for row in cells) for i in (0, 1))
            starts = [f"{_padded(a, first)}  {_padded(b, second)}  " for a, b, _ in cells]
            return [line for x, row in zip(starts, cells, strict=True) for line in _wrap(row[2], x)]
    return _wrap(_text(block))


def _text(paragraph: Paragraph) -> str:
    return "".join(
        x.replace("`", "") if isinstance(x, str) else " = ".join(x.text).replace(" ", _GLUE)
        for x in paragraph.pieces
    )


def _wrap(text: str, start: str = "") -> list[str]:
    margin = " " * _width(start)
    lines = textwrap.wrap(text, WIDTH - 4, initial_indent=start, subsequent_indent=margin)
    return [line.replace(_GLUE, " ") for line in lines]


def _width(text: str) -> int:
    return sum(not unicodedata.combining(character) for character in text)


def _padded(text: str, width: int) -> str:
    return text + " " * (width - _width(text))


# LaTeX


def _latex_sections(sections: tuple[Section, ...]) -> list[str]:
    rows = []
    for section in sections:
        rows += ["&" + latex_words(section.title, "textbf")] * bool(section.title)
        rows += [row for block in section.blocks for row in _latex_rows(block)]
    return rows


def _latex_rows(block: Block) -> list[str]:
    match block:
        case Code(text):
            return [
                "&"
                + r"\quad " * ((len(line) - len(line.lstrip())) // 2)
                + latex_words(line.lstrip(), "texttt")
                for line in text.splitlines()
            ]
        case Equations(lines):
            return [f"{a} &= {b}" for line in lines for a, b in _steps(line, line.latex)]
        case Table(rows):
            found = []
            for symbol, shape, meaning in rows:
                pieces = (*shape.pieces, *["; "] * bool(shape.pieces), *meaning.pieces)
                first, *others = _latex_rows(Paragraph(pieces))
                found += [rf"{symbol.latex[0]} &\quad {first[1:]}", *others]
            return found
    return _latex_paragraph(block)


def _latex_paragraph(paragraph: Paragraph) -> list[str]:
    """`aligned` does not wrap its rows."""
    lines: list[list[str | Maths]] = [[]]
    length = 0
    for piece in paragraph.pieces:
        for word in re.findall(r"\S+\s*|\s+", piece) if isinstance(piece, str) else [piece]:
            size = len(word if isinstance(word, str) else " = ".join(word.text))
            if length + size > WIDTH:
                lines, length = [*lines, []], 0
            if isinstance(word, str) and lines[-1] and isinstance(lines[-1][-1], str):
                lines[-1][-1] += word
            else:
                lines[-1].append(word)
            length += size
    return ["&" + " ".join(map(_latex_piece, line)) for line in lines]


def _latex_piece(piece: str | Maths) -> str:
    return (
        latex_words(piece.replace("`", "")) if isinstance(piece, str) else " = ".join(piece.latex)
    )


def _aligned(rows: list[str]) -> str:
    return "\\begin{aligned}\n" + " \\cr\n".join(rows) + "\n\\end{aligned}"


# Markdown


def _folded(title: str, blocks: list[str]) -> list[str]:
    return [f'<details markdown="1">\n<summary>{title}</summary>', *blocks, "</details>"]


def _markdown_sections(sections: tuple[Section, ...]) -> list[str]:
    found = []
    for section in sections:
        blocks = list(map(_markdown, section.blocks))
        if section.title and isinstance(section.blocks[0], Paragraph):
            blocks[0] = f"**{section.title}.** {blocks[0]}"
        elif section.title:
            blocks.insert(0, f"**{section.title}**")
        found += blocks
    return found


def _markdown(block: Block) -> str:
    match block:
        case Code(text):
            return _fenced(text, "python")
        case Equations():
            return f"$$\n{_aligned(_latex_rows(block))}\n$$"
        case Table(rows):
            cells = [("Symbol", "Shape", "Meaning"), ("---",) * 3]
            cells += [(_inline(a), _markdown(b), _markdown(c)) for a, b, c in rows]
            columns = (0, 1, 2) if any(shape.pieces for _, shape, _ in rows) else (0, 2)
            return "\n".join(f"| {' | '.join(row[i] for i in columns)} |" for row in cells)
    return markdown_of(block)


def markdown_of(paragraph: Paragraph) -> str:
    return "".join(_prose(x) if isinstance(x, str) else _inline(x) for x in paragraph.pieces)


def _inline(maths: Maths) -> str:
    return f"${' = '.join(maths.latex)}$"


def _fenced(code: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"


def _prose(sentence: str) -> str:
    """Names in backticks become code, and everything else stays text."""
    pieces = re.split(r"(`[^`<>&$|\\\n]+`)", sentence)
    return "".join(piece if i % 2 else _escaped(piece) for i, piece in enumerate(pieces))


def _escaped(text: str) -> str:
    text = html.escape(" ".join(text.splitlines()), quote=False)
    # An underscore inside a word is no markup. `\]` would be maths, so a link gets an entity.
    text = re.sub(r"[\\`*#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return text.replace("](", "&#93;(")
