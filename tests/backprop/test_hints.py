"""Code that cannot be traced gets its line and the fix."""

import inspect
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrules import backprop


def with_numpy(x):
    return 2 * np.exp(x)


def with_if(x):
    if np.sum(x) > 0:
        return x
    return -x


def with_while(x):
    while x < 10:
        x *= 2
    return x


def test_the_message_has_the_helpers_line_and_jaxs_error_as_its_cause():
    with pytest.raises(TypeError) as caught:
        backprop(jax.jit(lambda x: -with_numpy(x)), 1.0)
    line = inspect.getsourcelines(with_numpy)[1] + 1
    assert str(caught.value) == (
        f"backprop: `np.exp` cannot take a traced value at test_hints.py:{line}\n"
        "    return 2 * np.exp(x)\n"
        "backprop traces `f` as jit does. Use `jnp.exp`."
    )
    assert isinstance(caught.value.__cause__, jax.errors.TracerArrayConversionError)


@pytest.mark.parametrize(
    ("f", "problem", "fix"),
    [
        (lambda x: math.exp(x), "`math.exp` cannot", "Use `jnp.exp`"),
        (lambda x: float(x), "cannot become a Python float", "Leave out `float()`"),
        (lambda x: x.item(), "cannot become a Python float", "`.item()`"),
        (with_if, "cannot branch", "`jnp.where(condition, a, b)`"),
        (with_while, "`while` cannot", "a fixed number of times"),
        (lambda x: max(x, 0), "`max` cannot", "`jnp.maximum(a, b)`"),
        (lambda x: x[None][x[None] > 0], "a traced mask", "`jnp.where(mask, x, 0)`"),
        (lambda x: (np.ones(2) * 2)[x.astype(int)], "NumPy cannot", "`jnp.asarray(a)[i]`"),
        (lambda x: range(jnp.int32(x)), "a Python number", "as a Python int"),
        (eval("lambda x: np.exp(x)"), "a traced value at <string>:1", "`jnp` in place of `np`"),
        (np.exp, "NumPy cannot take a traced value", "`jnp` in place of `np`"),
    ],
)
def test_the_problem_and_the_fix(f, problem, fix):
    with pytest.raises(TypeError) as caught:
        backprop(f, 1.0)
    first, *_, last = str(caught.value).splitlines()
    assert problem in first and fix in last
