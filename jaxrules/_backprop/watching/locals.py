"""Notes which arrays the variables of one of the user's functions hold."""

import contextlib
from collections.abc import Iterator
from types import FrameType
from typing import Any

import jax
import numpy as np

from jaxrules._backprop.graph.notes import Captured, Name, leave

MOST_ENTRIES = 64  # A longer list is data, and would be read again at each call.


class Locals:
    """An array keeps the first name that this call or one around it has assigned it to."""

    def __init__(self, frame: FrameType, outer: list["Locals"]) -> None:
        self._scopes = [*outer, self]
        self._given = {id(x): x for x in frame.f_locals.values()}
        self._globals = {name: frame.f_globals.get(name) for name in frame.f_code.co_names}
        # These hold on to the arrays, so that no id is used twice.
        self._settled: dict[int, Any] = {}
        self._listed: dict[int, Any] = {}

    def read(self, variables: dict[str, Any]) -> None:
        variables = {n: x for n, x in variables.items() if n.isidentifier() and n != "_"}
        around = {n: x for n, x in self._globals.items() if not isinstance(x, jax.core.Tracer)}
        for name, x in (*variables.items(), *around.items()):
            if self._is_new(x):
                self._settled[id(x)] = x
                _note(name, x, is_assigned=id(x) not in self._given)
        for name, container in variables.items():
            for place, x in () if id(container) in self._given else _entries(container):
                if self._is_new(x) and id(x) not in self._listed:
                    self._listed[id(x)] = x
                    _note(name + place, x, is_assigned=False)

    def _is_new(self, x: Any) -> bool:
        return isinstance(x, jax.Array | np.ndarray) and not any(
            id(x) in scope._settled for scope in self._scopes
        )


def _note(name: str, x: Any, is_assigned: bool) -> None:
    if not isinstance(x, jax.core.Tracer):
        leave(Captured(name, x))
        return
    with contextlib.suppress(jax.errors.UnexpectedTracerError):  # It is left from an earlier trace.
        leave(Name(name, is_assigned), x)


def _entries(x: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(x, tuple | list | dict) or len(x) > MOST_ENTRIES:
        return
    if isinstance(x, dict):
        yield from ((f"[{key!r}]", each) for key, each in x.items() if isinstance(key, str | int))
    elif fields := getattr(x, "_fields", None):
        yield from ((f".{field}", each) for field, each in zip(fields, x, strict=False))
    else:
        yield from ((f"[{i}]", each) for i, each in enumerate(x))
