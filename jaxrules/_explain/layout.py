"""Lays an explanation out as text, as LaTeX and as Markdown."""

import html
import re
import textwrap

from jaxrules._explain.sections import Content, Section
from jaxrules._explain.typeset import latex_words

WIDTH = 88


def as_text(content: Content) -> str:
    blocks = ["\n".join(textwrap.wrap(content.signature, WIDTH, subsequent_indent="    "))]
    write = content.text
    for section in content.sections:
        lines = [f"{write(left)} = {write(right)}" for left, right in section.equations]
        lines += section.code.splitlines() + _wrapped(section)
        blocks.append("\n  ".join([section.title, *lines]))
    return "\n\n".join(blocks)


def as_latex(content: Content) -> str:
    rows = ["&" + latex_words(content.name, "texttt")]
    for section in content.sections:
        rows += ["&" + latex_words(section.title, "textbf"), *_equations(content, section)]
        for line in section.code.splitlines():
            indent = r"\quad " * ((len(line) - len(line.lstrip())) // 2)
            rows.append("&" + indent + latex_words(line.lstrip(), "texttt"))
        rows += ["&" + latex_words(line) for line in _wrapped(section)]
    return _aligned(rows)


def as_markdown(content: Content, heading: str = "###") -> str:
    blocks = [f"{heading} {_escaped(content.name)}", _fenced(content.signature)]
    for section in content.sections:
        blocks.append(f"**{section.title}**")
        if section.equations:
            blocks.append(f"$$\n{_aligned(_equations(content, section))}\n$$")
        if section.code:
            blocks.append(_fenced(section.code))
        if section.sentences:
            blocks.append("\n".join(f"- {_prose(each)}" for each in section.sentences))
    return "\n\n".join(blocks) + "\n"


def _wrapped(section: Section) -> list[str]:
    return [
        line
        for sentence in section.sentences
        for line in textwrap.wrap(sentence.replace("`", ""), WIDTH - 2)
    ]


def _equations(content: Content, section: Section) -> list[str]:
    write = content.latex
    return [f"{write(left)} &= {write(right)}" for left, right in section.equations]


def _aligned(rows: list[str]) -> str:
    return "\\begin{aligned}\n" + " \\cr\n".join(rows) + "\n\\end{aligned}"


def _fenced(code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}text\n{code}\n{fence}"


def _prose(sentence: str) -> str:
    """Names in backticks become code, and everything else stays text."""
    pieces = re.split(r'(`[\w ="]+`)', sentence)
    return "".join(piece if i % 2 else _escaped(piece) for i, piece in enumerate(pieces))


def _escaped(text: str) -> str:
    text = html.escape(" ".join(text.splitlines()), quote=False)
    # An underscore inside a word is no markup. `\]` would be maths, so a link gets an entity.
    text = re.sub(r"[\\`*#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return text.replace("](", "&#93;(")
