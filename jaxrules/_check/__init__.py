"""Checks any function's gradients against a reference, or against its own forward."""

from collections.abc import Callable
from typing import Any

from jaxrules._check.checker import Checker
from jaxrules._check.report import Report


def check(
    f: Callable[..., Any],
    *args: Any,
    reference: Callable[..., Any] | None = None,
    seed: int = 0,
    rtol: float | None = None,
) -> Report:
    """Check the gradient of `f(*args)` with respect to every floating-point leaf of `args`.

    The backward pass runs twice on a random cotangent. The first run is in float64, with every cast
    removed, and must match the true derivative. The second is in the arguments' own dtypes, and
    must match the first up to rounding. Errors are relative to the gradient's own size, however
    small that is. At a kink, any convention passes. A NaN in the output always fails.

    It checks only first derivatives in reverse mode, at the given point, and refuses complex
    arguments. A callback, a kernel or a `shard_map` may not run in float64, and the report then
    says that small errors can pass.

    Args:
        f: A JAX function with pytree arguments and results, or a `Rule`. Fix options with
            `functools.partial`.
        *args: Its arguments. Integers, booleans, random keys, values that are not arrays, and a
            rule's `constants` are passed along and not differentiated.
        reference: The same function in plain JAX, whose values and gradients `f` must match. By
            default it is a rule's own `reference`, or else `f`'s forward pass. A gradient that is
            deliberately not the derivative needs one. Where the reference overflows or gives NaN,
            `f` is compared with its own forward pass.
        seed: Chooses the cotangent.
        rtol: The error allowed in each output and gradient, relative to its largest entry, for
            a rule that solves something only approximately. Rounding is allowed in any case.

    Returns:
        A report, which prints what is wrong. `.ok` is the verdict. Each of `.failures` has the
        `.argument`'s name, the `.path` to the leaf within it, the worst `.index`, the `.actual`
        and `.expected` values there, and the likely `.cause`. The argument is "output" if the
        function's value is wrong, and the index is None for a wrong shape or dtype.

    Examples:
        >>> square = jax.custom_vjp(lambda x: x**2)
        >>> square.defvjp(lambda x: (x**2, x), lambda x, dy: (dy * x,))
        >>> report = jaxrules.check(square, jnp.arange(3.0))
        >>> print(report.ok, report.failures[0].argument, report.failures[0].cause)
        False x a constant factor: it is 0.5 times the true gradient
    """
    return Checker(f, args, reference, rtol=rtol).run(args, seed)


def assert_gradients(
    f: Callable[..., Any],
    *args: Any,
    reference: Callable[..., Any] | None = None,
    seed: int = 0,
    rtol: float | None = None,
) -> None:
    """Run `check`, and raise an error if it fails. This is the form to use in tests.

    Args:
        f: As in `check`.
        *args: As in `check`.
        reference: As in `check`.
        seed: As in `check`.
        rtol: As in `check`.

    Returns:
        None, if every gradient is right.

    Raises:
        AssertionError: With the report as its message.

    Examples:
        >>> jaxrules.assert_gradients(jnp.tanh, jnp.linspace(-2, 2, 9, dtype=jnp.bfloat16))
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    report = check(f, *args, reference=reference, seed=seed, rtol=rtol)
    if not report.ok:
        raise AssertionError(str(report))
