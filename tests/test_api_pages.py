"""The API reference lists every public name, and its docstrings use the catalogue's notation."""

import re
from pathlib import Path

import pytest

import jaxrules
from jaxrules import linen, nnx
from jaxrules._textbook import FAMILIES
from mkdocs_hooks.api_pages import on_page_markdown

DOCS = Path(__file__).parent.parent / "docs"


def not_shown_with(module):
    """A module is shown with those of its `__all__` that have a docstring of their own."""
    members = {name: getattr(module, name) for name in module.__all__}
    return [name for name, x in members.items() if x.__name__ != name or not x.__doc__]


def listed_on(*pages):
    text = on_page_markdown("\n".join(page.read_text("utf-8") for page in pages))
    return re.findall(r'(?:^::: |id=")jaxrules\.([\w.]+)', text, re.M)


def test_every_public_name_is_listed_once():
    listed = listed_on(*DOCS.glob("api*.md"), *DOCS.glob("api/*.md"))
    public = [*jaxrules.__all__, *(f"backward.{name}" for name in jaxrules.backward.__all__)]
    for prefix, module in {"nnx": nnx, "linen": linen}.items():
        public += [prefix, *(f"{prefix}.{name}" for name in not_shown_with(module))]
    assert sorted(listed) == sorted(public)


def test_each_family_has_a_page_that_its_derivations_link_to():
    for family in FAMILIES:
        page = DOCS / "api" / f"{family.name}.md"
        assert page.read_text("utf-8").startswith(f"# {family.title}\n")
        chapter = (DOCS / "catalogue" / page.name).read_text("utf-8")
        linked = re.findall(rf"\(\.\./api/{page.name}#jaxrules\.(\w+)\)", chapter)
        assert listed_on(page) == linked == list(family.pages)


def test_the_table_says_what_a_backward_function_returns():
    table = on_page_markdown("<!-- table of backward functions -->")
    assert "[`conv_backward`][jaxrules.conv] | `(dx, dkernel, dbias)` |" in table


@pytest.mark.parametrize(
    ("pattern", "instead"),
    [
        (r"[∘⊗]", "⊙ or outer(a, b)"),
        (r"·\w+ᵀ|ᵀ·", "@ for a matrix product"),
        (r"\bd[kv]\b|√d(?!_k)", "d_k and d_v for the sizes of a head"),
        (r"\bq = softmax|\bp [−-] 1\b|ᵖ", "p for probabilities, and for nothing else"),
        (r"scratch", "temporary memory"),
        (r"\.md\b", "no name of a page"),
    ],
)
def test_docstrings_use_the_notation(pattern, instead):
    for module in (jaxrules, jaxrules.backward, nnx, linen):
        for name in module.__all__:
            assert not re.search(pattern, getattr(module, name).__doc__ or ""), f"{name}: {instead}"
