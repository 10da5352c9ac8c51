"""Puts the notebooks on the site, under `course/`, with the outputs that were committed."""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from nbconvert import MarkdownExporter
from nbconvert.preprocessors import CoalesceStreamsPreprocessor

HERE = Path(__file__).parent
NOTEBOOKS = HERE.parent / "notebooks"
STYLES = "course/course.css"

# Links are written for the repository. These turn them into links to the same pages on the site.
FROM_THE_COURSE = {r"\]\(\.\./docs/": "](../", r"\]\(([\w-]+)\.ipynb": r"](\1.md"}
FROM_THE_MANUAL = {
    r"\]\(\.\./notebooks/([\w-]+)\.ipynb": r"](course/\1.md",
    r"\]\(\.\./notebooks/README\.md": "](course/README.md",
}

# A displayed line of formulas that are set apart by `\qquad`, which can break between them.
ROW_OF_FORMULAS = re.compile(r"^\$\$(?!.*\\begin)(.*\\qquad.*)\$\$$", re.M)


def on_config(config: MkDocsConfig) -> None:
    config.extra_css.append(STYLES)
    config.watch.append(str(NOTEBOOKS))


def on_files(files: Files, config: MkDocsConfig) -> None:
    exporter = MarkdownExporter(template_file=str(HERE / "course.md.j2"))
    # A slow cell's output is stored in pieces, which would cut a printed table apart.
    exporter.register_preprocessor(CoalesceStreamsPreprocessor, enabled=True)
    exporter.register_filter("with_breakable_formulas", with_breakable_formulas)
    exporter.register_filter("output_classes", output_classes)
    contents: dict[str, str | bytes] = {
        STYLES: (HERE / "course.css").read_bytes(),
        "course/README.md": (NOTEBOOKS / "README.md").read_text("utf-8"),
    }
    for path in sorted(NOTEBOOKS.glob("*.ipynb")):
        # A page is the folder of its name, so its figures go there too.
        page, resources = exporter.from_filename(str(path), {"output_files_dir": path.stem})
        contents[f"course/{path.name}"] = path.read_bytes()
        contents[f"course/{path.stem}.md"] = page
        contents |= {f"course/{name}": data for name, data in resources["outputs"].items()}
    for uri, content in contents.items():
        files.append(File.generated(config, uri, content=content))


def with_breakable_formulas(markdown: str) -> str:
    """MathJax cannot break a line, so on a phone the later formulas of a row would be hidden."""

    def split(row: re.Match[str]) -> str:
        formulas = "".join(f"$${each.strip()}$$\n\n" for each in row[1].split(r"\qquad"))
        return f'<div class="notebook-formulas" markdown="1">\n\n{formulas}</div>'

    return ROW_OF_FORMULAS.sub(split, markdown)


def output_classes(text: str) -> str:
    """Columns that are aligned with spaces must scroll, and sentences should wrap."""
    is_table = len(re.findall(r"^.*\S  +\S", text, re.M)) > 1
    return "notebook-output notebook-table" if is_table else "notebook-output"


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    in_the_course = page.file.src_uri.startswith("course/")
    for pattern, target in (FROM_THE_COURSE if in_the_course else FROM_THE_MANUAL).items():
        markdown = re.sub(pattern, target, markdown)
    return markdown
