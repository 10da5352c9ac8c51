"""Follows one array of a graph, and writes what is computed from it as terms."""

import heapq
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxrules._core.dtypes import FLOAT_DTYPES
from jaxrules._rewrite import terms
from jaxrules._rewrite.axes import (
    Layout,
    Unproven,
    flat,
    reshaped,
    size_of,
    unsplit,
    without,
)
from jaxrules._rewrite.gathers import gathered
from jaxrules._rewrite.graph import Node, Step
from jaxrules._rewrite.reader import DEEPEST, LAYOUTS, Placed, Reader
from jaxrules._rewrite.terms import REDUCTIONS, Source, Term

_LONGEST = 300  # So many steps on, nothing is looked for any more.


class Region(Reader):
    """The steps that follow `root`, as far as terms can express them.

    Attributes:
        refused: Why each other step that reads an array of the region was not followed.
    """

    def __init__(self, root: Node, follows: Callable[[Any, Term], bool]) -> None:
        super().__init__()
        self.root, self._follows = root, follows
        self._exact: dict[Term, Term] = {}
        # A term holds the axes that were known when it was made, so a split means starting again.
        before = None
        while before != (now := unsplit(self.axes.values())):
            before = now
            self._walk()

    def start(self) -> Placed:
        layout = tuple(self.new_axes((self.root, i), n) for i, n in enumerate(self.root.shape))
        return Placed(terms.array(Source(self.root, layout), self.root.dtype, True), layout)

    def outside_use(self, node: Node) -> str | None:
        """In words, what reads the array beyond the region, if anything does."""
        for user in node.users:
            if user is None or user in self.refused:
                return self.refused[user] if user else "the function returns an array of its size"
            if user.outputs[0] not in self.found and (why := self.outside_use(user.outputs[0])):
                return why
        return None

    def operands(self, node: Node) -> list[Node]:
        """The region's arrays from which this one is computed."""
        return list(dict.fromkeys(self._operands.get(node, ())))

    def ancestors(self, nodes: Iterable[Node]) -> list[Node]:
        """These arrays, and those of the region that lead to them."""
        seen = dict.fromkeys(nodes)
        for node in reversed(self.found):
            if node in seen:
                seen.update(dict.fromkeys(self.operands(node)))
        return list(seen)

    def leads_only_to(self, last: Node) -> bool:
        """Whether the arrays between the root and this one serve nothing else."""
        path, root = set(self.ancestors([last])), self.found[self.root].term
        between = {node for node in path - {last} if self.exact(node) != root}
        read = {x for node in self.found if node not in path for x in self.operands(node)}
        return between.isdisjoint(read) and not any(map(self.outside_use, between))

    def exact(self, node: Node) -> Term:
        return terms.without_casts(self.found[node].term, self._exact)

    def _walk(self) -> None:
        self.found = {}
        self.refused: dict[Step, str] = {}
        self._operands: dict[Node, list[Node]] = {}
        self.found[self.root] = self.start()
        pending = [(step.position, step) for step in dict.fromkeys(self.root.users) if step]
        heapq.heapify(pending)
        seen = {step for _, step in pending}
        while pending:
            _, step = heapq.heappop(pending)
            self.read = []
            try:
                if len(self.found) > _LONGEST:
                    raise Unproven("too much code follows it")
                placed = self._forward(step)
                if placed and not self._follows(self, placed.term):
                    raise Unproven("it is combined with other arrays of its size")
            except Unproven as why:
                self.refused[step] = str(why)
                continue
            node = step.outputs[0]
            if placed:  # Else it is a broadcast, whose layout only its users can tell.
                self.found[node], self._operands[node] = placed, self.read
            for user in node.users:
                if user and user not in seen:
                    seen.add(user)
                    heapq.heappush(pending, (user.position, user))

    def _forward(self, step: Step) -> Placed | None:
        name, params = step.name, step.params
        reader = "a custom gradient" if name.startswith("custom_") else f"`{name}`"
        unknown = f"its result goes into {reader}"
        known = [self.found[node] for node in step.inputs if node in self.found]
        if len(step.outputs) != 1 or step.equation.effects:
            raise Unproven(unknown)
        (output,) = step.outputs
        if name in LAYOUTS and (not known or output.size > step.inputs[0].size):
            return None
        if not known:
            raise Unproven("a broadcast statistic is used on its own")
        if step.is_elementwise:
            layout = _common_layout(output.shape, [each.layout for each in known])
            if tuple(map(size_of, layout)) == output.shape:
                return Placed(self.elementwise(step, layout, DEEPEST), layout)
            if self.is_made_of_less(output):  # as a row's statistic times a column's scale is
                return None
            raise Unproven("a broadcast statistic is used on its own")
        if name == "dot_general":
            return self.dot(step, "dot")
        if step.inputs[0] not in self.found:
            raise Unproven(unknown)
        term, layout = self.found[step.inputs[0]]
        self.read.append(step.inputs[0])
        if name == "transpose":
            return Placed(term, tuple(layout[i] for i in params["permutation"]))
        if name in LAYOUTS and (name != "reshape" or params["dimensions"] is None):
            is_mixed = any(each.op == "dot" for each in terms.subterms(term))
            return Placed(term, reshaped(layout, output.shape, may_split=not is_mixed))
        if name in REDUCTIONS:
            return self._reduced(step, term, layout)
        if name == "slice":
            return self._sliced(step, term, layout)
        if name == "gather":
            return gathered(self, step, term, layout)
        raise Unproven(unknown)

    def _reduced(self, step: Step, term: Term, layout: Layout) -> Placed:
        dimensions = sorted(step.params["axes"])
        consumed = flat(layout[i] for i in dimensions)
        layout = tuple(axes for i, axes in enumerate(layout) if i not in dimensions)
        if not consumed and step.name != "argmax":
            return Placed(term, layout)
        if not consumed or without(consumed, term.axes):
            raise Unproven(f"its result goes into `{step.name}`")
        term = Term(step.name, (term,), step.outputs[0].dtype, consumed=consumed)
        if step.name == "reduce_max" and any(call.jax_function for call in step.calls):
            term = terms.elementwise("stop_gradient", lax.stop_gradient, term)  # as its rule does
        return Placed(term, layout)

    def _sliced(self, step: Step, term: Term, layout: Layout) -> Placed:
        params, found = step.params, []
        strides = params["strides"] or [1] * len(layout)
        parts = map(range, params["start_indices"], params["limit_indices"], strides)
        for axes, part in zip(layout, parts, strict=True):
            if len(part) != size_of(axes):
                if len(axes) != 1 or not part:
                    raise Unproven("a slice cuts across its axes")
                old, axes = axes[0], self.new_axes((axes, part), len(part))
                term = terms.sliced(term, old, part, axes)
            found.append(axes)
        return Placed(term, tuple(found))

    def dot(self, step: Step, op: str) -> Placed:
        """A matmul of which at most one operand is in the region."""
        contracted, batch = step.params["dimension_numbers"]
        layouts = [
            list(self.found[node].layout)
            if node in self.found
            else [self.new_axes((step, side, i), n) for i, n in enumerate(node.shape)]
            for side, node in enumerate(step.inputs)
        ]
        are_found = [node in self.found for node in step.inputs]
        if all(are_found):
            raise Unproven("its result is multiplied with itself")
        leader = int(are_found[1])
        for pair in (*zip(*contracted, strict=True), *zip(*batch, strict=True)):
            layouts[1 - leader][pair[1 - leader]] = layouts[leader][pair[leader]]
        free = [
            [axes for i, axes in enumerate(layout) if i not in flat(used)]
            for layout, *used in zip(layouts, contracted, batch, strict=True)
        ]
        is_sum = op == "dot" and not flat(free[1 - leader])  # as with a one-hot, or with weights
        args = tuple(
            self.backward(node, tuple(layout), DEEPEST if is_sum else 0)
            for node, layout in zip(step.inputs, layouts, strict=True)
        )
        consumed, dtype = flat(layouts[0][i] for i in contracted[0]), step.outputs[0].dtype
        if any(without(consumed, arg.axes) for arg in args):
            raise Unproven("a matmul sums a broadcast")
        term = Term(op, args, dtype, step.params["precision"], consumed)
        if is_sum and consumed and all(x.dtype in FLOAT_DTYPES for x in args):
            wide = jnp.promote_types(dtype, jnp.float32)
            product = terms.times(*(terms.cast(x, wide) for x in args))
            term = terms.cast(Term("reduce_sum", (product,), wide, consumed=consumed), dtype)
        return Placed(term, (*(layouts[0][i] for i in batch[0]), *free[0], *free[1]))


def _common_layout(shape: tuple[int, ...], layouts: list[Layout]) -> Layout:
    choices = [{unsplit(each[i]) for each in layouts if each} - {()} for i in range(len(shape))]
    merged = tuple(next(iter(each), ()) for each in choices)
    if any(len(each) > 1 for each in choices) or len(set(flat(merged))) != len(flat(merged)):
        raise Unproven("two of its axes are mixed")
    return merged
