"""Indexing is shown as it was written, and its rule, run as code, gives the gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrules import backprop
from tests.helpers import assert_close

A = np.arange(6, dtype=np.float32).reshape(2, 3)
Y = np.array([2, 2], np.int32)


def scatter_add(dy, index, axis):
    assert axis == 1
    return jnp.zeros_like(A).at[np.arange(2)[:, None], index].add(dy)


@pytest.mark.parametrize(
    ("pick", "code"),
    [
        (lambda a, y: a[jnp.arange(2), y], "a[arange(2), y]"),
        (lambda a, y: a[::-1, 1:], "a[::-1, 1:]"),
        (lambda a, y: jnp.take(a, y, axis=1), "take(a, y, axis=1)"),
        (
            lambda a, y: jnp.take_along_axis(a, y[:, None], -1),
            "take_along_axis(a, y[:, None], axis=1)",
        ),
        *(
            pytest.param(*each, marks=pytest.mark.exhaustive)
            for each in [
                (lambda a, y: a[np.arange(2), Y], "a[arange(2), Y]"),
                (lambda a, y: a[..., None, -1], "a[..., None, -1]"),
                (lambda a, y: a[[0, 0], [1, 1]], "a[[0, 0], [1, 1]]"),
                (lambda a, y: a[1, y[0]], "a[1, y[0]]"),
                (lambda a, y: a[Y - 1, y], "a[c1, y]"),
            ]
        ),
    ],
)
def test_an_index_and_its_rule(pick, code):
    def f(a, y):
        return jnp.sum(pick(a, y) ** 2)

    (*_, step) = steps = backprop(f, A, Y).steps
    assert len(steps) == 3 and str(step).startswith(f"v1 = {code} = ")
    rule = str(step).partition("passes   da = ")[2].partition(" = ")[0]
    names = {"zeros": jnp.zeros_like(A), "arange": np.arange, "scatter_add": scatter_add}
    names |= {"y": Y, "Y": Y, "c1": Y - 1, "dv1": step.cotangent}
    assert_close(eval(rule, names), jax.grad(f)(A, Y))


def test_each_index_in_a_loop_is_a_step():
    text = str(backprop(lambda a: sum(a[0, i] for i in (0, -1)), A))
    assert "v1 = a[0, 0] = 0" in text and "v3 = a[0, -1] = 2" in text
    assert "da += zeros.at[0, -1].add(dv3) = [[0, 0, 1], [0, 0, 0]]" in text


def test_one_examples_index_is_marked():
    text = str(backprop(lambda a, y: jax.vmap(lambda row, i: row[i])(a, y).sum(), A, Y))
    assert "v1 = vmap(a[y]) = [2, 5]" in text
    assert "da = vmap(zeros.at[y].add(dv1)) = [[0, 0, 1], [0, 0, 1]]" in text


@pytest.mark.parametrize("options", [{}, {"axis": 0, "mode": "clip"}])
def test_a_take_that_changes_the_array_or_the_index_claims_no_rule(options):
    assert "da = dv1·∂v1/∂a" in str(backprop(lambda a: jnp.take(a, Y, **options).sum(), A))
