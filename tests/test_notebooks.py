"""The notebooks run, are committed with clean outputs, and have exercises that can be solved."""

import ast
import builtins
import json
import os
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from unittest.mock import MagicMock

import pytest

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
MACHINE_PATH = re.compile(r"/(home|Users|root|tmp|usr|opt|var)/|site-packages")
INSTALL = "pip install '.[notebooks]'"
UNSOLVED, SOLVED = "Not solved yet.\n", "Solved.\n"

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def cells_of(path, kind=None):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return [cell for cell in cells if kind in (None, cell["cell_type"])]


def source_of(cell):
    return "".join(cell["source"])


def printed_by(cell):
    return "".join("".join(output.get("text", "")) for output in cell["outputs"])


def has_tag(cell, tag):
    return tag in cell["metadata"].get("tags", [])


def exercises_in(cells):
    """Each exercise's cell, with its solution's."""
    return [pair for pair in pairwise(cells) if has_tag(pair[0], "exercise")]


def with_solution(exercise, solution):
    """The exercise's code, with the solution's functions in place of those of the same names."""
    (block,) = re.findall(r"```python\n(.*?)```", source_of(solution), re.S)
    functions = {node.name: node for node in ast.parse(block).body}
    code = ast.parse(source_of(exercise))
    code.body = [functions.pop(getattr(node, "name", None), node) for node in code.body]
    assert not functions, "the exercise has no functions of these names"
    return ast.unparse(code)


def packages_imported_by(cell):
    nodes = list(ast.walk(ast.parse(source_of(cell))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names


def test_the_index_and_the_site_list_every_notebook_in_the_same_order():
    index = (ROOT / "notebooks" / "README.md").read_text(encoding="utf-8")
    site = (ROOT / "mkdocs.yml").read_text(encoding="utf-8")
    names = re.findall(r"\(([\w-]+)\.ipynb\)", index)
    assert sorted(names) == [path.stem for path in NOTEBOOKS] != []
    assert re.findall(r"course/(\d[\w-]+)\.md", site) == names


@each_notebook
def test_it_is_committed_with_the_outputs_of_one_clean_run(path):
    cells = cells_of(path, "code")
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert not any("execution" in cell["metadata"] for cell in cells), "it holds timestamps"

    outputs = [output for cell in cells for output in cell["outputs"]]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    for output in outputs:
        assert output["output_type"] != "error" and output.get("name") != "stderr", output
        text = output.get("text") or output["data"]["text/plain"]
        assert not MACHINE_PATH.search("".join(text))


@each_notebook
def test_its_links_lead_to_files(path):
    prose = "".join(map(source_of, cells_of(path, "markdown")))
    for link in re.findall(r"\]\((?!https://)([^)#]+)", prose):  # the site's build tests anchors
        assert (path.parent / link).is_file(), link


@each_notebook
def test_it_ends_with_unsolved_exercises_and_folded_solutions(path):
    cells = cells_of(path)
    exercises = exercises_in(cells)
    assert 2 <= len(exercises) <= 4 and exercises[-1][1] is cells[-1]
    for exercise, solution in exercises:
        assert "# your turn" in source_of(exercise) and printed_by(exercise).startswith(UNSOLVED)
        assert has_tag(solution, "solution")
        assert re.fullmatch(r"<details>\n.*</details>", source_of(solution), re.S)
        assert with_solution(exercise, solution) != ast.unparse(ast.parse(source_of(exercise)))


@each_notebook
def test_it_says_how_to_install_in_a_bare_python(path):
    first = source_of(cells_of(path, "code")[0])
    bare = [sys.executable, "-I", "-S", "-c", first]  # it sees only the standard library
    last_line = subprocess.run(bare, capture_output=True, encoding="utf-8").stderr.splitlines()[-1]
    assert last_line.startswith("ModuleNotFoundError") and INSTALL in last_line


@each_notebook
def test_it_names_whichever_package_is_missing(path):
    first, *others = cells_of(path, "code")
    packages = packages_imported_by(first)
    assert "jaxrules" in packages and not any(map(packages_imported_by, others))

    for missing in packages:

        def import_all_but_one(name, *_, missing=missing):
            if name.partition(".")[0] == missing:
                raise ModuleNotFoundError(f"No module named '{missing}'")
            return MagicMock()

        names = {"__builtins__": vars(builtins) | {"__import__": import_all_but_one}}
        with pytest.raises(ModuleNotFoundError, match=f"'{missing}'.*{re.escape(INSTALL)}"):
            exec(source_of(first), names)


def test_the_site_breaks_rows_of_formulas_and_does_not_wrap_tables():
    pytest.importorskip("mkdocs")
    from mkdocs_hooks.course import output_classes, with_breakable_formulas

    assert "$$a = 1,$$\n\n$$b = 2$$" in with_breakable_formulas(r"$$a = 1, \qquad b = 2$$")
    aligned = r"$$\begin{aligned} a \qquad b \end{aligned}$$"
    assert with_breakable_formulas(aligned) == aligned
    assert "table" in output_classes("x    y\n1  2.5\n")
    assert "table" not in output_classes("x: got 0\n  Likely cause: a\ny: got 0\n  Likely cause: b")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a notebook and then some more code. Returns its own cells, and what the code printed."""
    import nbformat
    from nbclient import NotebookClient

    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # the notebooks' claims are about the CPU
    monkeypatch.delenv("XLA_FLAGS", raising=False)  # a reader does not have the suite's

    def run(path, sources):
        notebook = nbformat.read(path, as_version=4)
        own, added = notebook.cells, list(map(nbformat.v4.new_code_cell, sources))
        notebook.cells = own + added
        NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
        return own, list(map(printed_by, added))

    return run


@pytest.mark.notebooks
@each_notebook
def test_it_runs_and_only_the_solutions_pass_its_exercises(path, run):
    assert any("assert " in source_of(cell) for cell in cells_of(path, "code"))
    cells, solved = run(path, [with_solution(*pair) for pair in exercises_in(cells_of(path))])

    for (starter, _), printed in zip(exercises_in(cells), solved, strict=True):
        assert printed_by(starter).startswith(UNSOLVED), printed_by(starter)
        assert printed.startswith(SOLVED), printed


@pytest.mark.notebooks
def test_the_grader_of_the_whole_network_names_each_kind_of_mistake(run):
    messages = {
        "dbeta=true['u']": "✗ dbeta has the shape (32, 24), but needs that of beta, (24,). If a",
        "dW2=true['W2'].T": "Check the axes of your sums and the order of your products.",
        "dr=true['r'] / 0": "✗ dr contains NaN or infinity.",
        "dc=true['a_hat'] * v.r": "contribution from da_hat, but lacks the one from dvar.",
        "dmean=true['c'].sum(0)": "✗ dmean has the wrong sign.",
        "dvar=-true['r'] * v.r**3": "✗ dvar is 2 times the true gradient.",
        "du=true['h'], dh=true['h']": "Derive it again from dh.",
        "da=-true['a'], du=-true['u']": "✗ da depends on du, so get that right first.",
    }
    calls = [f"grade(dict({given}), '{given.partition('=')[0]}');" for given in messages]
    _, reports = run(ROOT / "notebooks" / "14-whole-network.ipynb", calls)

    for report, message in zip(reports, messages.values(), strict=True):
        assert report.startswith(UNSOLVED) and message in report, report
