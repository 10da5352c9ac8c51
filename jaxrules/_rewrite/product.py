"""The region that follows a matmul, and where it can be cut off."""

from collections.abc import Callable
from typing import Any

from jaxrules._rewrite import terms
from jaxrules._rewrite.axes import (
    Unproven,
    size_of,
    without,
)
from jaxrules._rewrite.graph import Node, Step
from jaxrules._rewrite.reader import Placed
from jaxrules._rewrite.region import Region
from jaxrules._rewrite.terms import Term


class Product(Region):
    """The steps that follow a matmul, whose result is wide: it has the axes of both operands."""

    def __init__(self, step: Step) -> None:
        self._step = step
        super().__init__(step.outputs[0], Product._is_followed)

    def start(self) -> Placed:
        return self.dot(self._step, "product")

    def is_wide(self, node: Node) -> bool:
        """Whether it has an entry for each row and each column of the product."""
        term = self.found[node].term
        products = (each for each in terms.subterms(term) if each.op == "product")
        return any(not without(each.axes, term.axes) for each in products)

    def cut(self, is_replaced: Callable[[Node], Any]) -> list[Node]:
        """The arrays to replace, so that nothing needs the product any more."""
        needed, chosen = {node: self.outside_use(node) for node in self.found}, []
        for node in reversed(self.found):
            if not needed[node]:
                continue
            if self.is_wide(node):
                raise Unproven(needed[node])
            if is_replaced(node):
                chosen.append(node)
            else:
                step = f"no rule fits the code up to its `{node.step and node.step.name}`"
                for x in self.operands(node):
                    needed[x] = needed[x] or step
        if not chosen:
            raise Unproven("nothing reads it")
        return chosen[::-1]

    def _is_followed(self, term: Term) -> bool:
        """This stops at the residual stream, which would lead through the rest of the model."""
        parts = list(terms.subterms(term))
        arrays = [each for each in parts if each.op == "array"]
        if any(each.op == "dot" and each is not term for each in parts):
            return term.op != "dot" and all(arg.is_derived for arg in term.args)
        operands = [arg for each in parts if each.op in ("product", "dot") for arg in each.args]
        as_wide = [x for x in arrays if x not in operands and size_of(x.axes) >= self.root.size]
        return sum(x.dtype != bool for x in as_wide) <= 1
