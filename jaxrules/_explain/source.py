"""Finds a function's syntax tree, and what the names in it refer to."""

import ast
import builtins
import contextlib
import functools
import inspect
from dataclasses import dataclass
from types import CodeType
from typing import Any


@dataclass(frozen=True)
class Source:
    node: ast.FunctionDef | ast.Lambda
    namespace: dict[str, Any]

    @property
    def body(self) -> list[ast.stmt]:
        return [ast.Return(self.node.body)] if isinstance(self.node, ast.Lambda) else self.node.body


def source_of(function: Any) -> Source | None:
    """None for a function from `exec` or a bare interpreter, a builtin or a callable object."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial) and not function.args:
        return source_of(function.func)
    if not inspect.isfunction(function):
        return None
    try:
        definitions = _definitions("".join(inspect.findsource(function)[0]))
    except (OSError, SyntaxError):
        return None
    code = function.__code__
    found = [node for node in definitions if _compiles_to(node, code)]
    if not found:
        return None
    namespace = vars(builtins) | function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a cell that is still empty
            namespace[name] = cell.cell_contents
    return Source(found[-1], namespace)


@functools.lru_cache(32)
def _definitions(text: str) -> list[ast.FunctionDef | ast.Lambda]:
    return [n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.FunctionDef | ast.Lambda)]


def _compiles_to(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> bool:
    names = [each.arg for each in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)]
    if tuple(names) != code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        return False
    if isinstance(node, ast.FunctionDef):
        first_line = (node.decorator_list[0] if node.decorator_list else node).lineno
        return (node.name, first_line) == (code.co_name, code.co_firstlineno)
    # Several lambdas may share a line, but only one has an instruction that spans this body.
    body = node.body
    span = (body.lineno, body.end_lineno, body.col_offset, body.end_col_offset)
    return code.co_name == "<lambda>" and span in code.co_positions()
