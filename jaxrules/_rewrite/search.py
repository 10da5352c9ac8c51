"""Tries each recogniser on the steps that it starts from."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxrules._rewrite import (
    activations,
    attention,
    chunks,
    convolution,
    experts,
    head,
    norms,
    pooling,
    terms,
)
from jaxrules._rewrite.axes import NoGain, Unproven
from jaxrules._rewrite.graph import Node, Step
from jaxrules._rewrite.product import Product
from jaxrules._rewrite.replacement import Replacement
from jaxrules._rewrite.softmax import softmaxes_in

# For each primitive, what it may be part of, and that thing's recogniser.
_RECOGNISERS: dict[str, tuple[str, Callable[[Step], Replacement | None]]] = {
    "reduce_sum": ("norm", norms.find),
    **dict.fromkeys(["logistic", "tanh", "erf", "erfc"], ("activation", activations.find)),
    "conv_general_dilated": ("depthwise convolution", convolution.find),
    "reduce_window_max": ("max pooling", pooling.find),
    "ragged_dot_general": ("experts", experts.find),
}


@dataclass(frozen=True)
class Candidate:
    """What a step is part of, and its replacement. `why` tells why no rule fits."""

    what: str
    step: Step
    replacement: Replacement | None
    why: str = ""
    is_chunked: bool = False

    @property
    def array(self) -> Node:
        """The one whose size decides the gain."""
        return self.step.outputs[0] if self.step.name == "dot_general" else self.step.inputs[0]


def candidate_at(step: Step) -> Candidate | None:
    arrays = *step.inputs, *step.outputs
    if step.name != "dot_general" and step.name not in _RECOGNISERS:
        return None
    if not all(isinstance(size, int) and size > 0 for node in arrays for size in node.shape):
        return None  # It is empty, or its shape is symbolic.
    if step.name == "dot_general":
        return _after_matmul(step)
    what, find = _RECOGNISERS[step.name]
    replacement = find(step)
    return Candidate(what, step, replacement) if replacement else None


def _after_matmul(step: Step) -> Candidate | None:
    try:
        region = Product(step)
    except Unproven:
        return None
    exact = list(map(region.exact, region.found))
    dots = [x for x in terms.subterms(*exact) if x.op == "dot"]
    what, failures = "large matmul", list[Unproven]()
    for softmax in softmaxes_in(exact):
        is_mixed = any(arg.varies_along(softmax.classes) for x in dots for arg in x.args)
        what, module = ("attention", attention) if is_mixed else ("output layer", head)
        try:
            return Candidate(what, step, module.find(region, softmax))
        except Unproven as failure:
            failures.append(failure)
    why = str(failures[-1]) if failures else ""
    if failures and isinstance(failures[-1], NoGain):
        return Candidate(what, step, None, why)
    if what == "attention" and any(x.op == "random_bits" for x in terms.subterms(*exact)):
        why = "it has dropout (for that, call jaxrules.dot_product_attention yourself)"
    try:
        return Candidate(what, step, chunks.find(region), why, is_chunked=True)
    except Unproven as failure:
        reasons = ", and ".join(dict.fromkeys(filter(None, [why, str(failure)])))
        operands = sum(node.size for node in step.inputs)
        is_wide = region.root.size >= max(chunks.FEWEST_ENTRIES, chunks.WIDER * operands)
        return Candidate(what, step, None, reasons) if is_wide or why else None
