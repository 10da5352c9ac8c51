"""Gives a walk's arrays the names that the user's code has for them, each to one array."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrules._backprop.graph.equations import Program, Value
from jaxrules._backprop.graph.nodes import Node
from jaxrules._backprop.graph.notes import Captured
from jaxrules._backprop.numbers import is_numeric
from jaxrules._backprop.recording import Recording

_SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")


def names_of(
    program: Program, nodes: list[Node], walked: list[Node], recording: Recording, paths: list[str]
) -> dict[Value, str]:
    """For the arguments, which have `paths`, for the result, and for whatever else has a name."""
    result = program.outputs[0]
    read = [x for node in walked for x, _ in recording.operands[node].values()]
    makers = {y: node for node in nodes for y in node.outputs}
    shown = {*read, *(y for node in walked for y in node.outputs), result}
    # An argument's entry that is unpacked, as by `w, b = params`, goes by its new name.
    names = {
        x: path
        for x, path in zip(program.inputs, paths, strict=True)
        if path.isidentifier() or not (x.name and x.name.is_assigned)
    }
    unpacked = [x for x in program.inputs if x not in names]
    held = [(x, x.name) for x in (*unpacked, *(y for y in makers if y in shown)) if x.name]

    wishes = defaultdict[str, dict[Any, list[Value]]](dict)
    for x in read:
        if captured := _captured(x, program.captured):
            wishes[captured.name].setdefault(captured, []).append(x)
    for x, name in held:
        if name.is_assigned:
            wishes[name.text][x] = [x]
    # A helper's parameter is a name only where it cannot be taken for another array.
    claimed = {*wishes, *names.values()}
    for x, name in held:
        if not name.is_assigned and name.text not in claimed:
            wishes[name.text][x] = [x]

    taken = set(names.values())
    for text, arrays in wishes.items():
        is_repeated = len(arrays) > 1 or text in taken
        for i, values in enumerate(arrays.values(), 1):
            unique = _free(text + str(i).translate(_SUBSCRIPTS) * is_repeated, taken)
            taken.add(unique)
            names |= dict.fromkeys(values, unique)
    names.setdefault(result, _free("L", taken))
    # An op's other constants are named after its parameters.
    plain = (x for node in walked if not node.rule for x, _ in recording.operands[node].values())
    constants = (x for x in plain if x not in names and x not in recording.varying)
    return names | {x: text for x in constants if (text := _spelled(x, names, makers))}


def _free(name: str, taken: set[str]) -> str:
    """With primes, until neither it nor its gradient reads like another array or gradient."""
    while {name, "d" + name} & taken or (name[0] == "d" and name[1:] in taken):
        name += "′"
    return name


def _captured(value: Value, notes: Iterable[Captured]) -> Captured | None:
    """The first variable that holds this constant, unless different arrays have its numbers."""
    if not is_numeric(value.data) or not np.ndim(value.data):
        return None
    same = [note for note in notes if _is_copy(value.data, note.array)]
    same = [note for note in same if note.array is value.data] or same
    return same[0] if len({id(note.array) for note in same}) == 1 else None


def _is_copy(data: Any, x: Any) -> bool:
    """NumPy's float64 arrives as float32."""
    if data is x or np.shape(data) != x.shape or isinstance(x, jax.Array):
        return data is x
    data = np.asarray(data)
    return x.dtype.kind in "biuf" and data.tobytes() == x.astype(data.dtype).tobytes()


def _spelled(x: Value, names: dict[Value, str], makers: dict[Value, Node]) -> str:
    """A constant's name or its code, such as `arange(4)` or `y[:, None]`. Else the empty string."""
    node = makers.get(x)
    if name := names.get(x):
        return name
    if node and (indexing := node.indexing) and not indexing.is_mapped:
        arrays = [indexing.array, *(each for each in indexing.items if isinstance(each, Value))]
        texts = {each: _spelled(each, names, makers) for each in arrays}
        if all(texts.values()):
            return f"{texts[indexing.array]}[{indexing.written(texts.__getitem__)}]"
    if x.type.ndim != 1 or not jnp.issubdtype(x.type.dtype, jnp.integer):
        return ""
    is_iota = node is not None and [e.source.primitive.name for e in node.equations] == ["iota"]
    is_range = is_iota or np.array_equal(x.data, np.arange(x.type.size))
    return f"arange({x.type.size})" if is_range else ""
