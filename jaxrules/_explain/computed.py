"""A rule's forward and backward, typeset from the code that runs."""

import ast
import inspect
from collections import Counter
from typing import Any

from jaxrules._core.declaration import Declaration
from jaxrules._core.rule_validation import OUTPUT
from jaxrules._explain import glossary
from jaxrules._explain.book import Body, Equation, UnreadableError, read, sides_of
from jaxrules._explain.content import Block, Code, Section, equations, plain
from jaxrules._explain.ranks import with_lines
from jaxrules._explain.source import source_of
from jaxrules._explain.terms import (
    Constant,
    FunctionCall,
    Symbol,
    Term,
    apply,
    parts,
    terms_in,
    written_out,
)
from jaxrules._explain.typeset import Typesetter, clashing

NO_SOURCE = "Its source is not available. Define it in a file or a notebook cell to see formulas."


def sections_of(declaration: Declaration) -> tuple[Section, ...]:
    """A function that is not straight-line is shown as code."""
    functions = {"Forward": declaration.forward, "Backward": declaration.backward}
    if declaration.textbook:
        functions["Backward, textbook form"] = declaration.textbook
    passes = {title: _equations(declaration, each) for title, each in functions.items()}
    written = terms_in(line for lines in passes.values() for line in lines)
    helpers = _helper_definitions(written)
    written += terms_in(helpers)
    names = {*declaration.inputs, *(x.name for x in written if isinstance(x, Symbol))}
    write = Typesetter(False, frozenset(names), clashing(written), _ranks(declaration, written))
    definitions, meanings = glossary.entries_for(written)
    return (
        Section.of("Definitions", plain(meanings), equations(write, [*definitions, *helpers])),
        *(
            Section.of(title, equations(write, lines) if lines else _as_code(functions[title]))
            for title, lines in passes.items()
        ),
    )


def is_all_formulas(declaration: Declaration) -> bool:
    """Whether both passes are straight-line, and call only functions that have a sign."""
    passes = [_equations(declaration, x) for x in (declaration.forward, declaration.backward)]
    return all(
        lines and not any(isinstance(x, FunctionCall) for x in terms_in(lines)) for lines in passes
    )


def _ranks(declaration: Declaration, written: list[Term]) -> dict[str, int]:
    """Code shows no shapes, so every given name but an option or a shape counts as a matrix."""
    symbols = [x for x in written if isinstance(x, Symbol)]
    given = {x.name for x in symbols if x.definition is None} - set(declaration.options)
    return with_lines({name: 2 for name in given if not name.endswith("_shape")}, symbols)


def _equations(declaration: Declaration, function: Any) -> list[Equation]:
    """None at all if the function cannot be read."""
    try:
        body = read(function)
        lines_of = _forward_lines if function is declaration.forward else _backward_lines
        return list(map(sides_of, lines_of(declaration, body)))
    except UnreadableError:
        return []


def _forward_lines(declaration: Declaration, body: Body) -> list[Symbol]:
    if not body.statistics.keys() >= set(declaration.statistics):
        raise UnreadableError("the statistics are made elsewhere")
    if len(body.results) == 1:
        outputs = {"output" if OUTPUT in declaration.inputs else OUTPUT: body.results[0]}
    else:
        outputs = {
            x.name if isinstance(x, Symbol) and x.definition else f"y[{i}]": x
            for i, x in enumerate(body.results)
        }
    return _lines(body, outputs | {name: body.statistics[name] for name in declaration.statistics})


def _backward_lines(declaration: Declaration, body: Body) -> list[Symbol]:
    if len(body.results) != len(declaration.gradients):
        raise UnreadableError("the gradients are made elsewhere")
    results = zip(declaration.gradients, body.results, strict=True)
    gradients = {"d" + name: x for name, x in results if x != Constant(None)}
    lines = _lines(body, gradients)
    if not _may_broadcast(declaration):
        return lines
    # The rule takes these sums after `backward` has returned, so no other line reads one.
    others = [line for line in lines if line.name not in gradients]
    definitions = [written_out(line.definition or line, others) for line in lines]
    for line, x in zip(lines, definitions, strict=True):
        line.definition = x if line in others else apply("broadcast_sum", x, Symbol(line.name[1:]))
    return lines


def _lines(body: Body, results: dict[str, Term]) -> list[Symbol]:
    """With a line for each result. A variable that is assigned again gets numbered."""
    named = [
        x if isinstance(x, Symbol) and x.definition and x.name == name else Symbol(name, x)
        for name, x in results.items()
    ]
    lines = list(dict.fromkeys([*body.lines, *named]))
    uses, numbers = Counter([*body.parameters, *(x.name for x in lines)]), Counter[str]()
    for line in lines:
        if line not in named and uses[line.name] > 1:
            numbers[line.name] += 1
            # `dy_1` would claim to be the gradient of `y_1`.
            number = numbers[line.name]
            line.name += f"_{chr(ord('a') + number - 1) if line.name[0] == 'd' else number}"
    return lines


def _may_broadcast(declaration: Declaration) -> bool:
    """Against another input, or an array from outside."""
    written = terms_in(_equations(declaration, declaration.forward))
    names = {x.name for x in written if isinstance(x, Symbol) and x.definition is None}
    source = source_of(declaration.forward)
    outside = map(source.namespace.get, names - set(declaration.inputs)) if source else ()
    return len(declaration.inputs) > 1 or any(getattr(x, "ndim", 0) for x in outside)


def _helper_definitions(written: list[Term]) -> list[Equation]:
    """`helper(x) = …` for each of the user's own functions that is a formula, the inmost first."""
    definitions: dict[str, Equation] = {}
    calls = [x for x in written if isinstance(x, FunctionCall)]
    for call in calls:  # The list grows as it is walked.
        package = str(getattr(call.function, "__module__", "")).partition(".")[0]
        if call.name in definitions or package in ("jax", "jaxrules", "numpy"):
            continue
        try:
            results = read(call.function).results
        except UnreadableError:
            continue
        value = written_out(results[0] if len(results) == 1 else FunctionCall("", results))
        parameters = tuple(
            Symbol(name) if x.default is x.empty else apply("equal", Symbol(name), x.default)
            for name, x in inspect.signature(call.function).parameters.items()
        )
        definitions[call.name] = FunctionCall(call.name, parameters), value
        calls += [x for x in parts(value) if isinstance(x, FunctionCall)]
    return list(reversed(definitions.values()))


def _as_code(function: Any) -> Block:
    source = source_of(function)
    return Code(ast.unparse(source.node)) if source else plain(NO_SOURCE)
