"""The source of one of the library's ops: its two functions, and the helpers that they use."""

import ast
import functools
import inspect
import sys
import textwrap
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from jaxrules._core.declaration import Declaration
from jaxrules._core.elementwise import elementwise
from jaxrules._explain.content import Code, Section, plain
from jaxrules._explain.source import parsed, unwrapped

# The mathematics lives here. The other packages hold casts, kernels and loops over tiles.
_SHOWN = ("jaxrules._formulas.", "jaxrules._ops.")


@dataclass(frozen=True)
class Definition:
    """A function, a class or an assignment, as it stands in its module."""

    module: str
    name: str
    text: str


def definitions_of(
    declaration: Declaration, known: Collection[Definition] = ()
) -> list[Definition]:
    """Each once, the nearest first. What a `known` helper uses is not followed."""
    found = _declared(declaration)
    for definition in found:  # The list grows as it is walked.
        if definition not in known:
            found += [x for x in dict.fromkeys(_used_by(definition)) if x and x not in found]
    return found


def sections_of(declaration: Declaration, known: Collection[Definition] = ()) -> list[Section]:
    """Without the helpers that are `known` already."""
    declared, summary = _declared(declaration), ""
    if _is_elementwise(declaration):
        function, derivative = (each.__name__ for each in _functions(declaration))
        summary = f"The op is `{function}`, and its backward multiplies `dy` by `{derivative}`."
    helpers = [x for x in definitions_of(declaration, known) if x not in (*declared, *known)]
    return [
        Section.of("Forward and backward", plain(summary), _code(declared)),
        Section.of("Helpers", _code(helpers)),
    ]


def _is_elementwise(declaration: Declaration) -> bool:
    return declaration.forward.__module__ == elementwise.__module__


def _functions(declaration: Declaration) -> list[Any]:
    """The two passes, or else the function and the derivative that each of them closes over."""
    passes = [declaration.forward, declaration.backward]
    if not _is_elementwise(declaration):
        return passes
    return [x for each in passes for x in inspect.getclosurevars(each).nonlocals.values()]


def _declared(declaration: Declaration) -> list[Definition]:
    return [
        Definition(x.__module__, x.__name__, textwrap.dedent(inspect.getsource(x)).rstrip())
        for x in map(unwrapped, _functions(declaration))
        if x.__module__.startswith(_SHOWN)
    ]


def _used_by(definition: Definition) -> Iterator[Definition | None]:
    """In the order of reading. Annotations count, as they name the classes of the arguments."""
    nodes = list(ast.walk(ast.parse(definition.text)))
    names = [x for x in nodes if isinstance(x, ast.Name)]
    local = {x.arg for x in nodes if isinstance(x, ast.arg)}
    local |= {x.id for x in names if isinstance(x.ctx, ast.Store)}
    attributes = {x.value: x.attr for x in nodes if isinstance(x, ast.Attribute)}
    for node in sorted(names, key=lambda x: (x.lineno, x.col_offset)):
        owner = getattr(sys.modules[definition.module], node.id, None)
        if inspect.ismodule(owner) and node in attributes:
            yield _look_up(owner.__name__, attributes[node])
        elif node.id not in local:
            yield _look_up(definition.module, node.id)


@functools.cache
def _look_up(module: str, name: str) -> Definition | None:
    """The statement that binds `name`, if it is imported from a module that is shown."""
    text = inspect.getsource(sys.modules[module]) if module.startswith(_SHOWN) else ""
    for node in parsed(text).body:
        match node:
            case ast.ImportFrom(str(origin), aliases):
                for alias in aliases:
                    if (alias.asname or alias.name) == name:
                        return _look_up(origin, alias.name)
            case ast.FunctionDef() | ast.ClassDef() if node.name == name:
                first = (node.decorator_list[0] if node.decorator_list else node).lineno
                lines = text.splitlines()[first - 1 : node.end_lineno]
                return Definition(module, name, "\n".join(lines))
            case ast.Assign([target]) | ast.AnnAssign(target):
                if name in (bound := ast.unparse(target).strip("()")).split(", "):
                    return Definition(module, bound, ast.get_source_segment(text, node) or "")
    return None


def _code(definitions: list[Definition]) -> Code:
    """Those of one file stand together, under its name."""
    files: dict[str, list[str]] = {}
    for each in definitions:
        files.setdefault(f"# {each.module.replace('.', '/')}.py\n", []).append(each.text)
    return Code("\n\n\n".join(name + "\n\n\n".join(texts) for name, texts in files.items()))
