"""Forward-mode derivatives of functions that only define a backward pass."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxrules._dtypes import is_float

Params = ParamSpec("Params")
Result = TypeVar("Result")


def forward_mode(f: Callable[Params, Result]) -> Callable[Params, Result]:
    """Wrap `f` so that `jax.jvp` and `jax.jacfwd` work on it.

    JAX refuses forward mode on a `custom_vjp`. But the backward pass is linear in the cotangent,
    `dy ↦ Jᵀ dy`, so its transpose is the forward derivative `dx ↦ J dx`, and as accurate.

    Args:
        f: Any function built from JAX and these ops, with pytree arguments and results. It is
            traced as by `jax.jit`, so Python cannot branch on its arrays.

    Returns:
        A function with the same values, which can be differentiated in both modes.

    Examples:
        >>> value, slope = jax.jvp(jaxrules.forward_mode(jaxrules.sigmoid), (0.0,), (1.0,))
        >>> print(value, slope)
        0.5 0.25
    """

    @functools.wraps(f, updated=())
    def wrapped(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        # Tracing `f` as a closure turns everything that it differentiates through, arguments
        # and captured values alike, into constants that can be passed explicitly.
        traced, shapes = jax.make_jaxpr(lambda: f(*args, **kwargs), return_shape=True)()
        evaluate = jax.custom_jvp(lambda *consts: jax.core.eval_jaxpr(traced.jaxpr, consts))
        evaluate.defjvp(functools.partial(_jvp_by_transposing, traced.jaxpr), symbolic_zeros=True)
        return jax.tree.unflatten(jax.tree.structure(shapes), evaluate(*traced.consts))

    return wrapped


def _jvp_by_transposing(jaxpr: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    # Leave out what is not perturbed: its gradient may be NaN, or refused.
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

    def run(moved: dict[int, Any]) -> tuple[dict[int, Any], list[Any]]:
        outputs = jax.core.eval_jaxpr(jaxpr, [moved.get(i, x) for i, x in enumerate(primals)])
        outputs = [jnp.asarray(y) for y in outputs]
        return {i: y for i, y in enumerate(outputs) if is_float(y)}, outputs

    floats, backward, outputs = jax.vjp(run, {i: primals[i] for i in moving}, has_aux=True)
    # The vjp of a linear function is its transpose, and unlike `jax.linear_transpose` it also
    # passes through loops and kernels.
    _, transposed = jax.vjp(backward, jax.tree.map(jnp.zeros_like, floats))
    (slopes,) = transposed((moving,))
    return outputs, [
        slopes[i] if i in slopes else np.zeros(y.shape, jax.dtypes.float0)
        for i, y in enumerate(outputs)
    ]
