"""`rewrite`, which puts the rules into a function that was written without them."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar

import jax

from jaxrules._core.validation import describe
from jaxrules._rewrite.arguments import trace
from jaxrules._rewrite.program import Program
from jaxrules._rewrite.report import RewriteReport, report
from jaxrules._rewrite.verification import Verification, verify

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Rewritten(Generic[Arguments, Result]):
    """The function that `rewrite` returns, which takes the same arguments as the original."""

    def __init__(self, f: Callable[Arguments, Result]) -> None:
        functools.update_wrapper(self, f, updated=())
        self._original = f

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        traced = trace(self._original, args, kwargs)
        return traced.finish(Program(traced.jaxpr)(*traced.arrays))

    def __get__(self, instance: Any, owner: Any = None) -> "Rewritten[..., Result]":
        return self if instance is None else Rewritten(MethodType(self._original, instance))

    def report(self, *args: Any, **kwargs: Any) -> RewriteReport:
        """List what is replaced or left for these arguments, why, and the memory before and after.

        It compiles the gradients of both versions and runs nothing, so the arguments may be
        `jax.ShapeDtypeStruct`s.
        """
        return report(trace(self._original, args, kwargs))

    def verify(self, *args: Any, **kwargs: Any) -> Verification:
        """Run both versions, and compare their results and all floating-point gradients.

        It needs as much memory as the original, so use a small batch. It does not update any
        module.

        Raises:
            AssertionError: If they differ by more than rounding explains.
        """
        with jax.default_matmul_precision("highest"):  # An accelerator's default is not float32.
            return verify(trace(self._original, args, kwargs))


def rewrite(f: Callable[Arguments, Result]) -> Rewritten[Arguments, Result]:
    """Return a version of `f` that uses the library's ops where they save memory or time.

    It recognizes attention, a linear layer followed by its loss, normalization layers, gated
    activations, depthwise convolution and max pooling, in most spellings. Other computations
    with very wide intermediate arrays are run in chunks. Code that it cannot prove equivalent to an
    op is left unchanged.

    It can be used as a decorator. It traces `f` at every call, so use it under `jit`, and apply it
    before `grad`, as in `jax.jit(jax.grad(rewrite(f)))`.

    Args:
        f: Any function that JAX can trace. Arguments and results that are not arrays pass through
            unchanged, and NNX modules are updated as they would be without `rewrite`.

    Returns:
        A function with the same arguments and results as `f`, and two methods that take those
        arguments too. `report` lists what is replaced and the memory before and after, and runs
        nothing. `verify` runs both versions, and raises an `AssertionError` if their results or
        gradients differ by more than rounding explains.

    Examples:
        >>> @jaxrules.rewrite
        ... def loss(weight, x, labels):
        ...     log_probs = jax.nn.log_softmax(x @ weight)
        ...     return -jnp.take_along_axis(log_probs, labels[:, None], -1).mean()
        >>> args = jnp.zeros((16, 2048)), jnp.ones((1024, 16)), jnp.zeros(1024, int)
        >>> print(loss.report(*args).findings[0].detail)
        linear_cross_entropy_loss
    """
    if not callable(f):
        raise TypeError(f"rewrite: `f` must be a function, got {describe(f)}")
    return Rewritten(f)
