"""The notebooks run, and are committed with clean outputs."""

import json
import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
MACHINE_PATH = re.compile(r"/(home|Users|root|tmp|usr|opt|var)/|site-packages")

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def cells_of(path, kind):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == kind]


def test_the_index_lists_every_notebook():
    index = (ROOT / "notebooks" / "README.md").read_text(encoding="utf-8")
    assert re.findall(r"\(([\w-]+\.ipynb)\)", index) == [path.name for path in NOTEBOOKS] != []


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
    prose = "".join(line for cell in cells_of(path, "markdown") for line in cell["source"])
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", prose):
        assert (path.parent / link).is_file(), link


@pytest.mark.notebooks
@each_notebook
def test_it_runs_and_its_assertions_hold(path, tmp_path, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # the notebooks' claims are about the CPU
    monkeypatch.delenv("XLA_FLAGS", raising=False)  # a reader does not have the suite's
    notebook = nbformat.read(path, as_version=4)
    assert any("assert " in cell.source for cell in notebook.cells if cell.cell_type == "code")
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
