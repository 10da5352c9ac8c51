"""A fixed point, differentiated by the implicit function theorem."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding

from jaxrules._core.closures import Closed, Leaves, ThroughFunction
from jaxrules._core.dispatch import opaque
from jaxrules._core.dtypes import cast, is_float, is_half, promoted_float
from jaxrules._core.op import declare
from jaxrules._core.pytrees import is_tree, map_with_names
from jaxrules._core.registry import register
from jaxrules._core.rounding import upcast
from jaxrules._core.rule_validation import is_key
from jaxrules._core.settings import precision_or_highest
from jaxrules._core.sharding import vary_like
from jaxrules._core.validation import as_array, as_integer, as_number, describe, raise_if, unwrapped
from jaxrules._formulas.elementary import nan_where
from jaxrules._formulas.iteration import iterate

PyTree = Any


def fixed_point_forward(
    params: Leaves, initial: Leaves, constants: Leaves, *, f: Closed, limits: tuple[float, int]
) -> Leaves:
    return iterate(partial(f, params, constants), initial, *limits)


def fixed_point_backward(
    dy: Leaves,
    params: Leaves,
    y: Leaves,
    constants: Leaves,
    *,
    f: Closed,
    limits: tuple[float, int],
) -> tuple[Leaves, Leaves]:
    _, pullback = jax.vjp(lambda params, z: f(params, constants, z), params, y)
    u = solve_adjoint(pullback, dy, y, limits)
    dparams, _ = pullback(u)
    dinitial = tuple(map(jnp.zeros_like, dy))
    return dparams, dinitial


def solve_adjoint(pullback: Any, dz: Leaves, z: Leaves, limits: tuple[float, int]) -> Leaves:
    """The `u` with `u = dz + (∂f/∂z)ᵀ @ u`. It is NaN if that iteration or the forward's failed.

    It is a fixed point again, so this op itself solves for it. That gives the backward pass its
    own derivatives, and with them forward mode and every higher order.
    """

    def solve(pullback: Any, dz: Leaves) -> Leaves:
        def step(u: Leaves) -> Leaves:
            return tuple(map(jnp.add, dz, pullback(u)[1]))

        return _solve(step, tuple(map(jnp.zeros_like, dz)), limits)[0]

    u = opaque(solve)(pullback, dz)  # As one step, the loop can be transposed.
    message = _no_convergence("backward", *limits)
    raise_if(lambda: _has_nan(u) & ~_has_nan(z) & _is_finite(dz), u, message)
    return tuple(nan_where(jnp.isnan(entry), x) for entry, x in zip(z, u, strict=True))


def fixed_point_reference(
    f: Callable[[PyTree, PyTree], PyTree],
    params: PyTree,
    initial: PyTree,
    *,
    tolerance: float = 1e-6,
    max_steps: int = 200,
) -> PyTree:
    start = lax.stop_gradient(jax.tree.map(lambda x: 1.0 * jnp.asarray(x), initial))
    return lax.scan(lambda z, _: (f(params, z), None), start, length=max_steps)[0]


FIXED_POINT = declare(
    fixed_point_forward,
    fixed_point_backward,
    ThroughFunction(),
    reference=fixed_point_reference,
    constants=("constants",),
    output_dtype=lambda params, initial: tuple(x.dtype for x in initial),
    widen=False,
    takes_function=True,
    notes="""Both passes stop when a step changes no entry by more than `tolerance` times the
    largest entry. One that has not done so after `max_steps` raises an error, and under `jit`
    gives NaN.

    The arrays that `f` closes over count among the parameters. The start gets the gradient 0.""",
)


def _has_nan(tree: PyTree) -> Array:
    floats = (x for x in jax.tree.leaves(tree) if is_float(x) or isinstance(x, float))
    return jnp.any(jnp.array([jnp.isnan(x).any() for x in floats]))


def _is_finite(arrays: Leaves) -> Array:
    return jnp.all(jnp.array([jnp.isfinite(x).all() for x in arrays]))


def _no_convergence(which: str, tolerance: float, max_steps: int) -> str:
    return (
        f"fixed_point: the {which} pass did not converge to `tolerance`={tolerance:g} within "
        f"`max_steps`={max_steps}, or left the finite numbers. `f` must be a contraction near the "
        "solution. If it is one, raise either limit"
    )


def _laid_out_like(x: Array, type_: Any) -> Array:
    if jax.typeof(x).sharding.spec == type_.sharding.spec or not type_.sharding.mesh.explicit_axes:
        return x
    return jax.sharding.reshard(x, NamedSharding(type_.sharding.mesh, type_.sharding.spec))


def _solve(
    step: Callable[[Leaves], Leaves], initial: Leaves, limits: tuple[float, int]
) -> tuple[Leaves, Leaves]:
    """The fixed point, and the floating arrays that `step` closes over."""

    def typed_step(z: Leaves) -> Leaves:
        new = vary_like(step(z), z)
        return tuple(cast(x, old.dtype) for x, old in zip(new, z, strict=True))

    # A loop's state keeps its type, so the start takes on the sharding that the steps give it.
    for _ in range(len(initial) + 2):
        f, params, constants = Closed.of(typed_step, initial)
        laid_out = tuple(map(_laid_out_like, initial, f.jaxpr.out_avals))
        laid_out = vary_like(laid_out, params, constants)
        if all(new is old for new, old in zip(laid_out, initial, strict=True)):
            break
        initial = laid_out
    return FIXED_POINT(params, initial, constants, f=f, limits=limits), params


def _as_start(name: str, x: Any) -> Array:
    x = as_array("fixed_point", name, x)
    return lax.convert_element_type(x, promoted_float(x))  # no longer weakly typed


def _shapes(tree: PyTree) -> Any:
    return jax.tree.structure(tree), [x.shape for x in jax.tree.leaves(tree)]


def _widened(x: Any) -> Any:
    return upcast(jnp.asarray(x)) if isinstance(x, Array | np.ndarray) and is_float(x) else x


@register(FIXED_POINT)
def fixed_point(
    f: Callable[[PyTree, PyTree], PyTree],
    params: PyTree,
    initial: PyTree,
    *,
    tolerance: float = 1e-6,
    max_steps: int = 200,
) -> PyTree:
    """Solve `z = f(params, z)` by iterating `f`, in memory that does not grow with the steps.

    Backward: by the implicit function theorem, iterate `u ← dz + (∂f/∂z)ᵀ @ u` until that converges
    too. Then `dparams = (∂f/∂params)ᵀ @ u`. Any array that `f` closes over gets its gradient in the
    same way.

    Inside `shard_map`, all devices stop at the same step, so `f` may use collectives. Outside
    `jit`, every call compiles its loop again.

    Args:
        f: A function of `(params, z)` whose result has the structure and shapes of `initial`. The
            iteration is not accelerated, so `f` must be a contraction near the solution. Damp it if
            it overshoots. It receives half-precision arrays as float32, and its matrix products
            have full precision unless you set another.
        params: Any pytree, or None.
        initial: The starting value, as an array or a pytree of arrays. Its gradient is 0.
        tolerance: Each pass stops when a step changes no entry by more than `tolerance` times the
            largest entry of the whole state, or when only rounding errors remain. If `f` shrinks
            distances by a factor `ρ`, the error can be `1 / (1 − ρ)` times that change. Use `vmap`
            for independent problems of different scales.
        max_steps: If either pass has not converged after this many steps, the op raises a
            `ValueError`, or under `jit` or `vmap` gives NaN. An odd number is rounded up, as steps
            are taken in pairs.

    Returns:
        The solution, with the structure, shapes and dtypes of `initial`.

    Examples:
        >>> root = lambda a: jaxrules.fixed_point(lambda a, z: (z + a / z) / 2, a, 1.0)
        >>> print(*jax.jit(jax.value_and_grad(root))(4.0))
        2.0 0.25
    """
    op = "fixed_point"
    if not callable(f):
        raise TypeError(f"{op}: `f` must be a function of (params, z), got {describe(f)}")
    limits = (
        as_number(op, "tolerance", tolerance, minimum=0),
        as_integer(op, "max_steps", max_steps, minimum=1),
    )
    params, initial = unwrapped(params), unwrapped(initial)
    for name, x in {"params": params, "initial": initial}.items():
        if not (x is None or is_tree(x) or isinstance(x, tuple) or is_key(x)):
            as_array(op, name, x)
    start, structure = jax.tree.flatten(map_with_names(_as_start, "initial", initial))
    if not start:
        raise TypeError(f"{op}: `initial` must hold an array, got {describe(initial)}")

    is_widened = any(map(is_half, jax.tree.leaves((params, start))))

    def step(leaves: Leaves) -> Leaves:
        z = jax.tree.unflatten(structure, leaves)
        # Strict promotion is not to refuse the float32 that the op itself has brought in.
        promotion = "standard" if is_widened else jax.config.values["jax_numpy_dtype_promotion"]
        with (
            jax.default_matmul_precision(precision_or_highest()),
            jax.numpy_dtype_promotion(promotion),
        ):
            new = f(jax.tree.map(_widened, params), z)
        new = map_with_names(partial(as_array, op), "f(params, z)", new)
        if _shapes(new) != _shapes(z):
            got, want = (jax.tree.map(jnp.shape, each) for each in (new, z))
            raise ValueError(f"{op}: `f` must return `initial`'s shapes, {want}, got {got}")
        return tuple(jax.tree.leaves(new))

    # The solution is rounded only after the op, as the backward needs all its digits.
    z, captured = _solve(step, tuple(map(upcast, start)), limits)
    message = _no_convergence("forward", *limits)
    raise_if(lambda: _has_nan(z) & ~_has_nan((params, captured, start)), z, message)
    return jax.tree.unflatten(
        structure, [cast(x, old.dtype) for x, old in zip(z, start, strict=True)]
    )
