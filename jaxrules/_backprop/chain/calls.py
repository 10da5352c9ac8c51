"""What a node computes, as formulas over the walk's variables."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrules._backprop.chain import declared, plain
from jaxrules._backprop.chain.evaluation import Evaluator, Known
from jaxrules._backprop.chain.indexing import Lookup, lookup_of
from jaxrules._backprop.chain.lines import known
from jaxrules._backprop.graph.equations import Equation, Value
from jaxrules._backprop.graph.nodes import Node, Use, uses_of
from jaxrules._backprop.numbers import shown
from jaxrules._backprop.recording import Recording
from jaxrules._backprop.variables import Variable
from jaxrules._core.jaxprs import equations, name_of
from jaxrules._explain.book import passes_of
from jaxrules._explain.sections import signature_of
from jaxrules._explain.terms import Constant, FunctionCall, Term
from jaxrules._textbook import pages

_CASTS = ("convert_element_type", "broadcast_in_dim", "copy", "copy_p")
_ALIASES = {
    "integer_pow": "pow",
    "dot_general": "matmul",
    "convert_element_type": "cast",
    "logistic": "sigmoid",
    "max": "maximum",
    "min": "minimum",
    "reduce_sum": "sum",
    "reduce_max": "max",
    "reduce_min": "min",
}
# With these options a page's formulas still hold.
_NEUTRAL_OPTIONS = {"axis", "keepdims", "reduction", "precision"}


@dataclass
class StepCall:
    """One call, with the walk's variables as its operands and results."""

    node: Node
    inputs: dict[str, Variable]
    outputs: list[Variable]
    shares: dict[str, Any]
    uses: dict[str, Use]
    options: dict[str, Any]
    lookup: Lookup | None

    @classmethod
    def of(cls, node: Node, recording: Recording, variables: dict[Value, Variable]) -> "StepCall":
        uses, shares, main = recording.operands[node], recording.shares.get(node, {}), node.main
        arrays = [recording.values[x] for x in main.inputs]
        perturbed = [i for i, x in enumerate(main.inputs) if x in recording.varying]
        options = declared.options_of(node.rule, main, arrays, perturbed) if node.rule else {}
        inputs = {name: variables[value] for name, (value, _) in uses.items()}
        outputs = [variables[y] for y in node.outputs]
        names = {x: variables[x].name for x in (*(x for x, _ in uses.values()), *node.outputs)}
        return cls(node, inputs, outputs, shares, uses, options, lookup_of(node, names))

    def as_function(self) -> Term:
        """Without the arguments that the caller left out, and by keyword after such a gap."""
        operands, has_gap = [], False
        for name, x in self.inputs.items():
            if self._is_default(name, x):
                has_gap = True
            else:
                operands.append(known(f"{name}={x.name}", None) if has_gap else value_of(x))
        options = [known(f"{name}={x!r}", None) for name, x in self._chosen_options().items()]
        return FunctionCall(known(self.node.name, None).name, (*operands, *options))

    def _chosen_options(self) -> dict[str, Any]:
        """Those that reach the rule as the caller wrote them, and are not at their default."""
        rule = self.node.rule
        if rule is None or not self.options:
            return {}
        options, parameters = dict(self.options), signature_of(rule).parameters
        if rule.declaration.is_builtin:
            options.pop("scale", None)  # attention has worked its default out
            if "token_weight" in rule.declaration.inputs and options.get("reduction") == "sum":
                del options["reduction"]  # it stands for a mean too
            if "axis" in options and "axis" in parameters:
                options["axis"] = self._as_written(options["axis"], parameters["axis"].default)
        return {
            name: x
            for name, x in options.items()
            if name in parameters and x != parameters[name].default
            if isinstance(x, int | float | str | tuple)
        }

    def _as_written(self, axes: tuple[int, ...], default: int | None) -> Any:
        rank = max(np.ndim(x.value) for x in self.inputs.values())
        if axes == (default,) or (default is None and len(axes) == rank):
            return default
        return axes[0] + rank if len(axes) == 1 else tuple(axis + rank for axis in axes)

    def as_operator(self) -> Term | None:
        name, operands = self._plain_call()
        return plain.as_operator(name, list(operands.values()))

    def evaluator(self) -> Evaluator:
        shape = next((np.shape(self.inputs[name].value) for name in self.shares), ())
        if self.node.rule:
            axis = self.options.get("axis", -1)
            axes = range(len(shape)) if axis is None else np.atleast_1d(axis).tolist()
            return Evaluator(shape, tuple(axes))
        reductions = (e.params["axes"] for e in self._sources() if "axes" in e.params)
        return Evaluator(shape, tuple(next(reductions, (-1,))))

    def formulas(self) -> dict[str, Term]:
        """For the shares, by operand. They are yet to be checked on the step's numbers."""
        rule, ys, dys = self.node.rule, self._results(value_of), self._results(gradient_of)
        name, operands = self._plain_call()
        arguments = {key: Constant(x) for key, x in self.options.items()} | operands
        if rule and not rule.declaration.is_builtin:
            return declared.from_rule(rule.declaration, arguments, ys, dys)
        name = self._variant(name, list(operands.values()))
        page = pages.get(name)
        if page is None:
            return plain.shares_of(name, operands, ys[0], dys[0])
        outputs = passes_of(page.code).outputs
        on_page = [row.argument for row in page.symbols if row.name not in outputs]
        if rule and name == rule.name:
            given = {key for key, x in self.inputs.items() if not self._is_default(key, x)}
            is_covered = {*given, *self._chosen_options()} <= {*on_page, *_NEUTRAL_OPTIONS}
            return declared.from_page(page, arguments, ys, dys) if is_covered else {}
        # Any other function's operands are taken in the page's order.
        places = dict(zip(on_page, operands, strict=False))
        shares = declared.from_page(page, {n: operands[x] for n, x in places.items()}, ys, dys)
        return {places[n]: x for n, x in shares.items() if n in places}

    def _is_default(self, name: str, x: Variable) -> bool:
        """An op puts in a 1 or a 0 for an absent scale or bias."""
        rule = self.node.rule
        if rule is None or not x.is_number or name not in rule.declaration.inputs:
            return False
        parameter = signature_of(rule).parameters.get(name)
        default = None if parameter is None else parameter.default
        defaults = (0, 1) if default is None else (default,) * isinstance(default, int | float)
        return x.name in map(shown, map(float, defaults))

    def _results(self, of: Callable[[Variable], Term]) -> list[Term]:
        """In the op's own order, with a 0 for one that nothing used."""
        places = dict(zip(self.node.places(), map(of, self.outputs), strict=True))
        return [places.get(i, Constant(0)) for i in range(len(self.node.main.outputs))]

    def _plain_call(self) -> tuple[str, dict[str, Term]]:
        """The name of its page or of its plain rule, and its operands."""
        node = self.node
        working = [e for e in node.equations if e.source.primitive.name not in _CASTS]
        working = working or node.equations[-1:]
        primitive = name_of(working[0].source)
        if node.rule or len(working) > 1 or primitive == "jit" or primitive.startswith("custom_"):
            name, operands = node.name, {key: value_of(x) for key, x in self.inputs.items()}
        else:
            name = _ALIASES.get(primitive, primitive)
            operands = dict(self._operand(use, i) for i, use in enumerate(uses_of(working[0])))
            if primitive == "integer_pow":
                operands["exponent"] = Constant(working[0].source.params["y"])
        return name, operands

    def _variant(self, name: str, operands: list[Term]) -> str:
        """Some calls have another rule than the function's usual one."""
        has_tanh = any(e.primitive.name == "tanh" for e in self._sources())
        if name == "gelu" and self.options.get("approximate", has_tanh):
            return "tanh_gelu"
        if name == "linear" and self.options.get("transpose_weight"):
            return "transposed_weight"
        if name in ("matmul", "linear") and len(operands) > 1:
            return plain.product_of(*operands[:2]) or name
        return "l2_norm" if name == "norm" else name

    def _operand(self, use: Use, place: int) -> tuple[str, Term]:
        """Looks back through the casts that prepared it."""
        for name, each in self.uses.items():
            if each == use:
                return name, value_of(self.inputs[name])
        cast: Equation | None = next((e for e in self.node.equations if use[0] in e.outputs), None)
        if cast is None:
            return f"constant {place}", Constant(np.asarray(use[0].data).item())
        return self._operand((cast.inputs[0], 0), place)

    def _sources(self) -> Iterator[Any]:
        for each in self.node.equations:
            yield each.source
            if each.source.primitive.name == "jit":
                yield from equations(each.source.params["jaxpr"])


def value_of(x: Variable) -> Term:
    return Constant(np.asarray(x.value).item()) if x.is_number else known(x.name, x.value)


def gradient_of(x: Variable) -> Known | Constant:
    return Constant(0) if x.gradient is None else known(f"d{x.name}", x.gradient)
