"""The sections that one of the library's ops opens with: its page in the textbook."""

import re

from jaxrules._explain import book, glossary
from jaxrules._explain.content import (
    Block,
    Maths,
    Paragraph,
    Section,
    Table,
    equations,
    maths,
    plain,
)
from jaxrules._explain.ranks import with_lines
from jaxrules._explain.terms import Symbol, terms_in
from jaxrules._explain.typeset import Typesetter
from jaxrules._textbook.page import Page, Row


def typesetter_of(page: Page) -> Typesetter:
    passes, given = book.passes_of(page.code), {row.name: row.rank for row in page.symbols}
    ranks = with_lines(given, (*passes.forward, *passes.backward))
    return Typesetter(False, arrays=passes.names, ranks=ranks)


def sections_of(page: Page) -> tuple[Section, ...]:
    write, passes = typesetter_of(page), book.passes_of(page.code)
    forward, backward = (list(map(book.sides_of, x)) for x in (passes.forward, passes.backward))
    lines = [*forward, *backward]
    steps: list[Block] = []
    # Paragraphs take turns with runs of indented equations.
    for i, run in enumerate(re.split(r"((?:^ +\S.*\n?)+)", page.derivation, flags=re.MULTILINE)):
        if i % 2:
            displayed = list(map(book.equation, run.splitlines()))
            steps.append(equations(write, displayed))
            lines += displayed
        else:
            steps += [prose(write, paragraph) for paragraph in run.split("\n\n")]
    definitions, meanings = glossary.entries_for(terms_in(lines))
    return (
        Section.of("", prose(write, page.summary)),
        Section.of(
            "Shapes",
            prose(write, page.sizes),
            _table(write, page.symbols),
            plain(meanings),
            equations(write, definitions),
        ),
        Section.of("Forward", equations(write, forward)),
        Section.of("Backward", equations(write, backward)),
        Section.of("Derivation", *steps),
    )


def backward_as_text(page: Page) -> list[str]:
    write = typesetter_of(page)
    return [" = ".join(map(write, book.sides_of(x))) for x in book.passes_of(page.code).backward]


def prose(write: Typesetter, text: str) -> Paragraph:
    """In `text`, `$…$` holds an expression or an equation."""
    pieces = " ".join(text.split()).split("$")
    return Paragraph(
        tuple(maths(write, book.equation(x)) if i % 2 else x for i, x in enumerate(pieces) if x)
    )


def _table(write: Typesetter, rows: tuple[Row, ...]) -> Table:
    def shape(row: Row) -> Paragraph:
        if row.shape in ("any", "scalar"):
            return plain(row.shape)
        sizes = maths(write, tuple(book.equation(size)[0] for size in row.shape.split("×")))
        return Paragraph((Maths(("×".join(sizes.text),), (r" \times ".join(sizes.latex),)),))

    return Table(
        tuple(
            (maths(write, (Symbol(row.name),)), shape(row), prose(write, row.meaning))
            for row in rows
        )
    )
