"""Indexing as it is written, and its rule: each gradient is added where its entry was read."""

from collections.abc import Mapping
from dataclasses import dataclass

from jax import lax

from jaxrules._backprop.chain.lines import known
from jaxrules._backprop.graph.equations import Value
from jaxrules._backprop.graph.nodes import Node
from jaxrules._core.jaxprs import equations, inner_jaxprs
from jaxrules._explain.terms import Term


@dataclass(frozen=True)
class Lookup:
    """The two passes of a step that only picks entries. They hold by definition."""

    forward: Term
    backward: Term


def lookup_of(node: Node, names: Mapping[Value, str]) -> Lookup | None:
    """`names` has the node's operands and results."""
    if len(node.outputs) != 1:
        return None
    dy = f"d{names[node.outputs[0]]}"
    if indexing := node.indexing:
        index = indexing.written(names.__getitem__)
        passes = f"{names[indexing.array]}[{index}]", f"zeros.at[{index}].add({dy})"
        return _lookup(*(f"vmap({text})" if indexing.is_mapped else text for text in passes))
    axis = _axis(node) if node.name in ("take", "take_along_axis") else None
    operands = [names[x] for x, _ in node.operands().values()]
    if axis is None or len(operands) != 2:
        return None
    array, index = operands
    forward = f"{node.name}({array}, {index}, axis={axis})"
    if node.name == "take":
        return _lookup(forward, f"zeros.at[{':, ' * axis}{index}].add({dy})")
    return _lookup(forward, f"scatter_add({dy}, {index}, axis={axis})")


def _axis(node: Node) -> int | None:
    """The axis that the call's gather indexes, if it takes the array and the index as they are."""
    inner = (each for jaxpr in inner_jaxprs(node.main.source) for each in equations(jaxpr))
    gather = next((each for each in inner if each.primitive.name == "gather"), None)
    if gather is None or gather.invars[0].aval.shape != node.main.inputs[0].type.shape:
        return None
    numbers = gather.params["dimension_numbers"]
    is_mapped = node.name == "take" and numbers.operand_batching_dims
    if is_mapped or gather.params["mode"] == lax.GatherScatterMode.CLIP:
        return None
    return int(numbers.start_index_map[0]) if len(numbers.start_index_map) == 1 else None


def _lookup(forward: str, backward: str) -> Lookup:
    return Lookup(known(forward, None), known(backward, None))
