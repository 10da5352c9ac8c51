"""An op of one array, declared by its function and that function's slope."""

import inspect
from collections.abc import Callable
from typing import Any

from jax import Array

from jaxrules._core.op import Op, declare


def elementwise(function: Callable[..., Array], slope: Callable[..., Array], **settings: Any) -> Op:
    """The op `y = function(x)` with the backward `dx = dy·slope(x)`, which saves `x`.

    Parameters that the two take after `x` are the op's options. It is named after `function`, less
    a leading underscore. `settings` are `declare`'s.
    """

    def forward(x: Array, **options: Any) -> Array:
        y = function(x, **options)
        return y

    def backward(dy: Array, x: Array, **options: Any) -> Array:
        dx = dy * slope(x, **options)
        return dx

    name = settings.get("name") or function.__name__.lstrip("_")
    _, *options = inspect.signature(slope).parameters.values()
    for each in (forward, backward):
        _specialize(each, name, options)
    return declare(forward, backward, after_dense=("x",), **settings)


def _specialize(function: Any, op: str, options: list[inspect.Parameter]) -> None:
    """Give it the name and the signature that it would have if it were written for this op."""
    function.__name__ = function.__qualname__ = f"{op}_{function.__name__}"
    signature = inspect.signature(function)
    *arrays, _ = signature.parameters.values()
    by_keyword = [each.replace(kind=each.KEYWORD_ONLY) for each in options]
    function.__signature__ = signature.replace(parameters=[*arrays, *by_keyword])
