"""Runs every code sample in the README, the manual and the docstrings."""

import doctest
import importlib
import pkgutil
import re
import textwrap
from collections import defaultdict
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrules
from jaxrules._core import registry as _registry

pytestmark = pytest.mark.usefixtures("on_cpu")  # the samples show its digits

ROOT = Path(__file__).parent.parent
SAMPLE = re.compile(r"^ *```python\n(.*?)^ *```", re.M | re.S)
PAGES = [
    p
    for p in [
        ROOT / "README.md",
        *sorted(ROOT.glob("docs/*.md")),
        *sorted(ROOT.glob("docs/contributing/*.md")),
    ]
    if SAMPLE.search(p.read_text("utf-8"))
]
MODULES = [
    module.name
    for module in pkgutil.walk_packages(jaxrules.__path__, "jaxrules.")
    if ">>>" in Path(module.module_finder.find_spec(module.name).origin).read_text("utf-8")
]


@pytest.fixture
def restore_the_registry():
    """The architecture page registers an op."""
    known = set(jaxrules.rules)
    yield
    for name in set(jaxrules.rules) - known:
        del _registry.entries[name], _registry.builtin_rules[name]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, restore_the_registry):
    # From a file, so that `explain` finds the source.
    script = tmp_path / "samples.py"
    script.write_text(
        "\n".join(map(textwrap.dedent, SAMPLE.findall(page.read_text("utf-8")))), "utf-8"
    )
    monkeypatch.chdir(tmp_path)
    exec(compile(script.read_text("utf-8"), script, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    names = {"jax": jax, "jnp": jnp, "np": np, "jaxrules": jaxrules}
    result = doctest.testmod(importlib.import_module(name), globs=names)
    assert result.attempted and not result.failed


def rows_of(page):
    lines = (ROOT / "docs" / page).read_text("utf-8").splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line[:1] == "|"]


@pytest.mark.parametrize(
    ("page", "table"), [("performance.md", "cpu.md"), ("accelerators.md", "h100.md")]
)
def test_a_page_quotes_its_generated_table(page, table):
    cells = defaultdict(list)  # Time and memory may be in two tables.
    for row in rows_of(f"benchmarks/{table}"):
        cells[row[0], row[1]] += row[2:]
    quoted = [row[1:] for row in rows_of(page) if re.fullmatch(r"[\d,]+ / [\d,]+", row[-1])]
    assert quoted
    for ratio, memory in quoted:
        assert any(each[0] == ratio and memory in each for each in cells.values()), ratio
