"""Opens, walks and evaluates jaxprs. A jaxpr may be closed or not."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

# The value of each of these is that of its one inner jaxpr, on the same operands.
CALLS = {"jit", "closed_call", "checkpoint", "custom_jvp", "custom_vjp", "jaxrules_dispatch"}
CONTROL_FLOW = {"scan", "while", "cond"}

# The capitalized ones are JAX's under `jax_remat3`, `jax_custom_jvp3` and `jax_custom_vjp3`.
_OTHER_NAMES = {
    "eval_jaxpr": "closed_call",
    "remat2": "checkpoint",
    "RematTraced": "checkpoint",
    "custom_jvp_call": "custom_jvp",
    "CustomJVPTraced": "custom_jvp",
    "custom_vjp_call": "custom_vjp",
    "CustomVJPTraced": "custom_vjp",
}


def is_hijax(equation: Any) -> bool:
    """Whether it applies an object from `jax.experimental.hijax`, which has its own parameters."""
    return equation.primitive.name == "call_hi_primitive"


def name_of(equation: Any) -> str:
    """The primitive's name, which is the same for every version and setting of JAX."""
    is_object = is_hijax(equation)
    name = type(equation.params["_prim"]).__name__ if is_object else equation.primitive.name
    return _OTHER_NAMES.get(name, name)


def is_literal(atom: Any) -> bool:
    return isinstance(atom, Literal)


def is_in_backward_pass(equation: Any) -> bool:
    return "transpose(" in str(equation.source_info.name_stack)


def _parameters(equation: Any) -> Mapping[str, Any]:
    return equation.params["_prim"].params if is_hijax(equation) else equation.params


def inner_jaxprs(equation: Any) -> Iterator[Any]:
    """The jaxprs among an equation's parameters, such as a loop's body and condition."""
    for value in _parameters(equation).values():
        for each in value if isinstance(value, tuple) else [value]:
            if isinstance(each, jax.stages.Traced):
                yield each.jaxpr
            elif isinstance(each, Jaxpr | ClosedJaxpr):
                yield each


def called_jaxpr(equation: Any) -> Any:
    """The jaxpr that one of the `CALLS` runs, and None for any other equation."""
    if name_of(equation) not in CALLS:
        return None
    jaxpr = equation.params.get("jaxpr") or next(inner_jaxprs(equation))
    # Under `jax_remat3`, a `custom_vjp` may have further operands that only its rule reads.
    return jaxpr if len(jaxpr.invars) == len(equation.invars) else None


def equations(jaxpr: Any) -> Iterator[Any]:
    """The equations of a jaxpr, and of every jaxpr within it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from equations(inner)


def primitive_names(jaxpr: Any) -> set[str]:
    return set(map(name_of, equations(jaxpr)))


def bind(equation: Any, operands: Sequence[Any], params: Any = None) -> list[Any]:
    """An equation's results, for other operands and perhaps other parameters."""
    primitive, params = equation.primitive, equation.params if params is None else params
    with equation.ctx.manager:
        result = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(result) if primitive.multiple_results else [result]


def bind_retraced(
    equation: Any,
    operands: Sequence[Any],
    run: Callable[..., Any],
    retype: Callable[[Any], Any] = lambda aval: aval,
) -> list[Any]:
    """`bind`, with each inner jaxpr replaced by the trace of `run(jaxpr, *its arguments)`.

    `retype` gives the type of each of those arguments from the type that it had.
    """
    if is_hijax(equation) and name_of(equation) == "checkpoint":
        options = dict(_parameters(equation))
        return jax.checkpoint(partial(run, options.pop("jaxpr")), **options)(*operands)

    def retraced(value: Any) -> Any:
        if isinstance(value, tuple) and value and isinstance(value[0], Jaxpr | ClosedJaxpr):
            return tuple(map(retraced, value))
        if not isinstance(value, Jaxpr | ClosedJaxpr):
            return value
        traced = jax.make_jaxpr(partial(run, value))(*(retype(x.aval) for x in value.invars))
        return traced if isinstance(value, ClosedJaxpr) else traced.jaxpr

    return bind(equation, operands, {name: retraced(x) for name, x in equation.params.items()})


def evaluate(
    jaxpr: Any,
    *args: Any,
    step: Callable[[Any, Sequence[Any]], Sequence[Any]] = bind,
    given: Mapping[Any, Any] | None = None,
    constant: Callable[[Any, Any], Any] = lambda atom, x: x,
) -> list[Any]:
    """A jaxpr's results. With a `step` and a `constant` of its own, the values need not be arrays.

    Args:
        jaxpr: What to evaluate.
        *args: A value for each of its inputs.
        step: Gives an equation's results from the equation and its operands.
        given: Variables that keep these values, whatever their equations give.
        constant: Gives the value of a literal or a captured array from its atom and its data.
    """
    consts = zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=True)
    values = {variable: constant(variable, x) for variable, x in consts}
    values |= dict(zip(jaxpr.invars, args, strict=True)) | dict(given or {})

    def read(atom: Any) -> Any:
        return constant(atom, atom.val) if is_literal(atom) else values[atom]

    for equation in jaxpr.eqns:
        results = step(equation, list(map(read, equation.invars)))
        for variable, value in zip(equation.outvars, results, strict=True):
            values.setdefault(variable, value)
    return list(map(read, jaxpr.outvars))
