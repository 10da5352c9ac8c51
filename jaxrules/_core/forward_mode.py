"""Forward mode through any function, also one that calls a plain `jax.custom_vjp`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxrules._core import jaxprs
from jaxrules._core.settings import lenient

Params = ParamSpec("Params")
Result = TypeVar("Result")


def forward_mode(f: Callable[Params, Result]) -> Callable[Params, Result]:
    """Wrap `f` so that `jax.jvp` and `jax.jacfwd` work on it, whatever it calls.

    The library's ops and your own rules need no wrapper. Use it for a plain `jax.custom_vjp`, which
    JAX refuses in forward mode, and for a rule whose backward function is not linear in `dy`. It
    linearizes such a backward function at `dy = 0`, and uses the transpose of that as the JVP.

    Args:
        f: Any JAX function, with pytree arguments and results. If `jax.jit` could not trace it, as
            when it changes an NNX model's state, only rules and ops in it are covered.

    Returns:
        A function with the same values, which can be differentiated in both modes.

    Examples:
        >>> double = jax.custom_vjp(lambda x: 2 * x)
        >>> double.defvjp(lambda x: (2 * x, None), lambda _, dy: (2 * dy,))
        >>> print(*jax.jvp(jaxrules.forward_mode(double), (3.0,), (1.0,)))
        6.0 2.0
    """

    @functools.wraps(f, updated=())
    def wrapped(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        with lenient(True):
            try:  # as a closure, so that arguments stay known, and captured values get tangents too
                traced, shapes = jax.make_jaxpr(lambda: f(*args, **kwargs), return_shape=True)()
            except Exception:  # if the error is not the tracing's, it comes again
                return f(*args, **kwargs)
        return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate(traced))

    return wrapped


def _evaluate(jaxpr: Any, *args: Any) -> list[Any]:
    return jaxprs.evaluate(jaxpr, *args, step=_step)


def _has_custom_vjp(equation: Any) -> bool:
    name = jaxprs.name_of(equation)
    if name == "custom_jvp":  # its own rule decides, as for the library's ops
        return False
    inner = (each for jaxpr in jaxprs.inner_jaxprs(equation) for each in jaxpr.eqns)
    return name == "custom_vjp" or any(map(_has_custom_vjp, inner))


def _step(equation: Any, operands: Sequence[Any]) -> Sequence[Any]:
    if not _has_custom_vjp(equation):
        return jaxprs.bind(equation, operands)
    # A `while` has no reverse mode, so whatever may hold one is opened, and not transposed whole.
    if jaxprs.name_of(equation) in (jaxprs.CALLS - {"custom_vjp"}) | jaxprs.CONTROL_FLOW:
        return jaxprs.bind_retraced(equation, operands, _evaluate)
    run = jax.custom_jvp(lambda *operands: jaxprs.bind(equation, operands))
    run.defjvp(functools.partial(_jvp_by_transposing, equation), symbolic_zeros=True)
    return run(*operands)


def _jvp_by_transposing(equation: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    # Leave out what is not perturbed: its gradient may be NaN, or refused.
    perturbed = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

    def run(some: dict[int, Any]) -> tuple[dict[int, Any], list[Any]]:
        outputs = jaxprs.bind(equation, [some.get(i, x) for i, x in enumerate(primals)])
        outputs = [jnp.asarray(y) for y in outputs]
        floats = {i: y for i, y in enumerate(outputs) if jnp.issubdtype(y.dtype, jnp.inexact)}
        return floats, outputs

    floats, vjp, outputs = jax.vjp(run, {i: primals[i] for i in perturbed}, has_aux=True)
    _, jvp = jax.vjp(vjp, jax.tree.map(jnp.zeros_like, floats))
    (dy,) = jvp((perturbed,))
    return outputs, [
        dy[i] if i in dy else np.zeros(y.shape, jax.dtypes.float0) for i, y in enumerate(outputs)
    ]
