"""A walk's variables. Results without a name become v1, v2, …, and constants c1, c2, …"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from jax import Array

from jaxrules._backprop.graph.equations import Value
from jaxrules._backprop.graph.nodes import Node
from jaxrules._backprop.numbers import is_scalar, shown
from jaxrules._backprop.recording import Recording


@dataclass(eq=False)
class Variable:
    """An argument, a step's result or a constant, with the shares that its gradient sums."""

    name: str
    value: Any
    gradient: Array | None = None
    shares: list[Array] = field(default_factory=list)
    is_number: bool = False  # a constant that is written as its value, as the 2 of `2 * x`


def variables_of(
    walked: list[Node], recording: Recording, names: dict[Value, str]
) -> dict[Value, Variable]:
    """A variable for each value in `names`, and for all that the nodes read and make."""
    names = dict(names)
    taken = set(names.values())
    results, constants = _numbered("vuwtr_", taken), _numbered("ckmq_", taken)
    unnamed = [node for node in walked if any(y not in names for y in node.outputs)]
    for node, name in zip(unnamed, results, strict=False):
        for y, place in zip(node.outputs, node.places(), strict=True):
            names.setdefault(y, f"{name}[{place}]" if len(node.outputs) > 1 else name)

    variables = {
        value: Variable(name, recording.values[value], recording.cotangents.get(value))
        for value, name in names.items()
    }
    taken |= set(names.values())
    for node in walked:
        for parameter, (value, _) in recording.operands[node].items():
            x = recording.values[value]
            if value in variables:
                continue
            if is_scalar(x):
                variables[value] = Variable(shown(x), x, is_number=True)
                continue
            is_telling = node.rule and len(parameter) > 1 and parameter.isidentifier()
            name = parameter if is_telling and parameter not in taken else next(constants)
            variables[value] = Variable(name, x)
            taken.add(name)
    for node in reversed(walked):
        for name, share in recording.shares.get(node, {}).items():
            variables[recording.operands[node][name][0]].shares.append(share)
    return variables


def _numbered(letters: str, taken: set[str]) -> Iterator[str]:
    """v1, v2, …, with the first letter that no other name is numbered by."""
    used = {stem[0] for name in taken if (stem := name.removeprefix("d"))[1:].isdecimal()}
    letter = next((each for each in letters if each not in used), letters[0] * 2)
    return (f"{letter}{i}" for i in itertools.count(1))
