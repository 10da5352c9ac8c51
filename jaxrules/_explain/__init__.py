"""`explain`: an op's page in the textbook, and its own source, typeset."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxrules._core.registry import entries
from jaxrules._core.rule import Rule, op_of
from jaxrules._core.validation import describe, unknown_name
from jaxrules._explain import layout, notation
from jaxrules._explain.content import Content
from jaxrules._explain.sections import content_of


class Explanation:
    """A rule's formulas, what it saves and its conventions. Print it, or show it in a notebook."""

    def __init__(self, content: Content) -> None:
        self._content = content

    @property
    def latex(self) -> str:
        """One `aligned` environment, to put in display maths. It leaves out an op's source."""
        return layout.as_latex(self._content)

    def __repr__(self) -> str:
        return layout.as_text(self._content)

    def _repr_markdown_(self) -> str:
        return layout.as_markdown(self._content)


def explain(op_or_name: str | Rule | Callable[..., Any]) -> Explanation:
    """Show an op's forward and backward formulas, what it saves, and its conventions.

    For one of the library's ops, the explanation has three parts. The first gives the shapes, the
    formulas and their derivation, as a textbook would. The second says why the code differs from
    those formulas. The third is the source of both passes and of their numerical helpers, without
    the casts, the kernels and the loops over tiles. A notebook shows the last two parts folded.

    A `Rule` of your own is typeset from the source of its `forward`, `backward` and `textbook`
    functions. Arithmetic, comparisons and the common functions of JAX and NumPy become mathematics,
    and any other call is shown as code within the formula. Options count as scalars, and all other
    parameters as arrays. A function with a loop or an `if` statement is shown as code. If there is
    no source, as with `exec`, only the signature, the saved arrays and the notes are shown.

    Args:
        op_or_name: One of the library's ops, its name, or any `Rule`. The name "notation" gives the
            list of signs that all formulas share.

    Returns:
        An explanation, which a notebook renders. `str()` gives it as text, and `.latex` gives all
        but the source as one LaTeX `aligned` environment.

    Examples:
        >>> print(jaxrules.explain(jaxrules.mul))  # doctest: +ELLIPSIS
        mul(a, b)
        ...
        Forward
          y = a ⊙ b
        ...
          da = dy ⊙ b
          db = dy ⊙ a
        ...
    """
    if isinstance(op_or_name, str) and op_or_name == notation.NAME:
        return Explanation(notation.content())
    content = content_of(op_of(_rule_of(op_or_name)))
    return Explanation(replace(content, sections=(*content.sections, notation.POINTER)))


def _rule_of(op_or_name: Any) -> Rule:
    if isinstance(op_or_name, Rule):
        return op_or_name
    if isinstance(op_or_name, str):
        name = op_or_name.removeprefix("jaxrules.")
        if name not in entries:
            raise ValueError(f"explain: {unknown_name('op', name, entries)}")
        return entries[name].rule
    for entry in entries.values():
        if entry.op is op_or_name:
            return entry.rule
    given = getattr(op_or_name, "__name__", None)
    raise TypeError(
        "explain: `op_or_name` must be a jaxrules op, its name or a Rule, got "
        f"{f'the function `{given}`' if given else describe(op_or_name)}. "
        "To follow any function's backward pass, use jaxrules.backprop"
    )
