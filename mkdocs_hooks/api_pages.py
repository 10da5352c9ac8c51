"""A MkDocs hook that fills the API reference's pages from the families of ops."""

import re
from typing import Any

import jaxrules
from jaxrules._explain.catalogue import path_of
from jaxrules._textbook import FAMILIES, Family


def is_written_out(op: str) -> bool:
    """Whether its backward function has arguments and a docstring of its own."""
    return f"{op}_backward" in vars(jaxrules.backward)


def table_of_ops() -> str:
    rows = [
        f"| [{family.title}]({path_of(family, 'api')}) "
        f"| {', '.join(f'[`{op}`][jaxrules.{op}]' for op in family.pages)} |"
        for family in FAMILIES
    ]
    return "\n".join(["| Family | Ops |", "|---|---|", *rows])


def page_of(family: Family) -> str:
    opening = (
        f"The [catalogue](../{path_of(family)}) derives the formulas on this page, and explains "
        "their [notation](../catalogue.md#notation)."
    )
    entries = (f"::: jaxrules.{op}\n    options: {{heading_level: 2}}" for op in family.pages)
    return "\n\n".join([opening, *entries])


def written_backward_functions() -> str:
    ops = (op for family in FAMILIES for op in family.pages if is_written_out(op))
    return "\n\n".join(f"::: jaxrules.backward.{op}_backward" for op in ops)


def table_of_backward_functions() -> str:
    rows = ["| Function | Returns |", "|---|---|"]
    for op in (op for family in FAMILIES for op in family.pages if not is_written_out(op)):
        name = f"{op}_backward"
        returned = re.findall("`.*?`", getattr(jaxrules.backward, name).__doc__)[1]
        anchor = f'<span id="jaxrules.backward.{name}"></span>'
        rows.append(f"| {anchor}[`{name}`][jaxrules.{op}] | {returned} |")
    return "\n".join(rows)


def on_page_markdown(markdown: str, **_: Any) -> str:
    for family in FAMILIES:
        markdown = markdown.replace(f"<!-- the ops of {family.name} -->", page_of(family))
    return (
        markdown.replace("<!-- table of ops -->", table_of_ops())
        .replace("<!-- table of backward functions -->", table_of_backward_functions())
        .replace("<!-- other backward functions -->", written_backward_functions())
    )
