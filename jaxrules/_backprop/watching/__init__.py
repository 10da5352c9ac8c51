"""Watches `f` while it is traced, and leaves notes in its jaxpr.

An array is made only by a call, so it is enough to read a function's variables whenever it calls
or returns. The profile hook tells of both. It belongs to one thread, needs no source, and is not
the hook that debuggers and coverage tools use.
"""

import contextlib
import inspect
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import jax

from jaxrules._backprop.graph.notes import End, Layer, leave
from jaxrules._backprop.graph.sites import JAX, PACKAGE, is_users_file
from jaxrules._backprop.watching.layers import Paths, layer_of, paths_in
from jaxrules._backprop.watching.locals import Locals
from jaxrules._backprop.watching.subscripts import open_subscript

# A call into these is one step, whatever code of the user's it runs.
_CLOSED = (
    *(os.path.join(JAX, "_src", name) for name in ("lax", "custom_", "pallas", "shard_map")),
    *(PACKAGE + name for name in ("_core", "_ops", "_rewrite")),
)
# With this, `jit` neither skips a function that it has traced before, nor keeps notes for others.
_is_watched = jax.make_user_context(False)


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """A profiler that holds the hook keeps it, since one written in C could not be put back."""
    if sys.getprofile() is not None:
        yield
        return
    with _is_watched(True):
        sys.setprofile(_Watcher().notice)
        try:
            yield
        finally:
            sys.setprofile(None)


@dataclass
class _Call:
    """A running function that is the user's, a layer's, or one step."""

    frame: FrameType
    variables: Locals | None
    paths: Paths
    needs_end: bool


class _Watcher:
    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._is_closed = False

    def notice(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and not self._is_closed:
            if self._calls and self._calls[-1].frame is frame.f_back:
                self._read_variables()
            self._enter(frame)
        elif event == "return" and self._calls and self._calls[-1].frame is frame:
            self._read_variables()
            self._is_closed = False
            if self._calls.pop().needs_end:
                leave(End())

    def _enter(self, frame: FrameType) -> None:
        code = frame.f_code
        if code.co_name == "_getitem" and code.co_filename.startswith(JAX):
            array, index, *_ = frame.f_locals.values()
            self._close(frame, needs_end=open_subscript(array, index))
            return
        if code.co_filename.startswith(_CLOSED):
            self._close(frame, needs_end=False)
            return
        is_users = bool(code.co_flags & inspect.CO_OPTIMIZED) and _is_users(frame)
        if not is_users and code.co_name != "__call__":
            return
        outer = [call.variables for call in self._calls if call.variables]
        call = _Call(frame, Locals(frame, outer) if is_users else None, {}, False)
        self._calls.append(call)
        if layer := self._layer(call):
            call.needs_end = True
            leave(layer)

    def _close(self, frame: FrameType, needs_end: bool) -> None:
        """Nothing is watched until this call returns."""
        self._is_closed = True
        self._calls.append(_Call(frame, None, {}, needs_end))

    def _layer(self, call: _Call) -> Layer | None:
        code = call.frame.f_code
        is_method = code.co_argcount > 0 and code.co_varnames[0] == "self"
        is_special = code.co_name.startswith("__") and code.co_name != "__call__"
        if not is_method or is_special:
            return None
        module = call.frame.f_locals.get("self")
        self._find_layers({type(module).__name__: module})
        return layer_of(module, self._paths())

    def _read_variables(self) -> None:
        call = self._calls[-1]
        if call.variables:
            found = dict(call.frame.f_locals)
            call.variables.read(found)
            self._find_layers(found)

    def _find_layers(self, variables: dict[str, Any]) -> None:
        self._calls[-1].paths |= paths_in(variables, self._paths())

    def _paths(self) -> Paths:
        return {key: x for call in self._calls for key, x in call.paths.items()}


def _is_users(frame: FrameType) -> bool:
    """Generated code, such as a dataclass's `__init__`, belongs to its module."""
    path = frame.f_code.co_filename
    return is_users_file((path.startswith("<") and frame.f_globals.get("__file__")) or path)
