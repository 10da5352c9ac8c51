"""Notes in a jaxpr of what tracing forgets: variables' names, indices as written, and layers.

A note is an equation without results, so it follows its arrays through `jit`, `vmap` and `grad`,
and computes nothing.
"""

from dataclasses import dataclass, replace
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


@dataclass(frozen=True)
class Name:
    """The operand is in a variable. A parameter or a list's entry is not `is_assigned`."""

    text: str
    is_assigned: bool


@dataclass(frozen=True, eq=False)
class Captured:
    """A variable holds an array that is not traced."""

    name: str
    array: Any


@dataclass(frozen=True, eq=False)
class Subscript:
    """Until its `End`, the first operand is indexed. An item is text, an array, or an operand."""

    items: tuple[Any, ...]  # with None for the next operand
    is_mapped: bool = False  # by `vmap`, so that the index is one example's


@dataclass(frozen=True)
class Layer:
    """Until its `End`, a Flax module runs."""

    path: str
    kind: str

    def __str__(self) -> str:
        return self.path if self.kind in self.path else f"{self.path} ({self.kind})"


@dataclass(frozen=True)
class End:
    """Closes the latest `Subscript` or `Layer`."""


Note = Name | Captured | Subscript | Layer | End


def leave(note: Note, *arrays: Any) -> None:
    _note_p.bind(*arrays, note=note)


def note_of(equation: Any) -> Note | None:
    return equation.params["note"] if equation.primitive is _note_p else None


def _jvp(arrays: Any, _tangents: Any, *, note: Note) -> tuple[list[Any], list[Any]]:
    leave(note, *arrays)
    return [], []


def _batch(_: Any, arrays: Any, axes: Any, *, note: Note) -> tuple[list[Any], list[Any]]:
    if isinstance(note, Subscript) and any(axis is not None for axis in axes):
        note = replace(note, is_mapped=True)
    leave(note, *arrays)
    return [], []


_note_p: Any = Primitive("jaxrules_note")
_note_p.multiple_results = True
_note_p.def_impl(lambda *_, note: [])
_note_p.def_abstract_eval(lambda *_, note: [])
mlir.register_lowering(_note_p, lambda *_, note: [])
ad.primitive_jvps[_note_p] = _jvp
ad.primitive_transposes[_note_p] = lambda _, *arrays, note: [None] * len(arrays)
batching.fancy_primitive_batchers[_note_p] = _batch
