"""`l2_norm`, `normalize` and `cosine_similarity` at zero, and where squares leave the range."""

import jax
import numpy as np
import pytest

import jaxrules as jr
from jaxrules._formulas.vector_norms import length
from tests.helpers import assert_close, in_float64, jit_value_and_vjp, random_like

pytestmark = pytest.mark.optimized
SIZES = np.float32([1e-29, 1e-21, 1e-15, 1e-3, 1e8, 1e18, 1e20, 1e30])[:, None]
X = random_like(np.zeros((8, 256), np.float32), seed=2) * SIZES
OPS = {
    "l2_norm": lambda op, x: op(x),
    "normalize": lambda op, x: op(x, epsilon=1e-30),
    "cosine_similarity": lambda op, x: op(x, abs(x[::-1]) + x[::-1], epsilon=1e-30),
}


@pytest.mark.parametrize("name", OPS)
def test_rows_of_every_size_side_by_side(name):
    y, (dx,) = jit_value_and_vjp(lambda x: OPS[name](jr.rules[name], x), X)
    want_y, (want_dx,) = in_float64(lambda x: OPS[name](jr.rules[name].reference, x), X)
    assert_close(list(dx), list(want_dx))
    assert_close(list(y), list(want_y), floor=float(name == "cosine_similarity"))


@pytest.mark.parametrize("size", [1e-38, 1e-21, 1.0, 6e37])
def test_three_four_five(size):
    x, unit = np.float32([3, 4]) * np.float32(size), np.float32([0.6, 0.8])
    assert_close(jax.value_and_grad(jr.l2_norm)(x), (5 * size, unit))
    assert_close(jr.normalize(x, epsilon=2e-38), unit)
    assert_close(jr.cosine_similarity(x, x, epsilon=2e-38), 1.0)


def test_the_cpus_form_is_the_plain_one(monkeypatch):
    on_cpu = jr.l2_norm(X)
    monkeypatch.setattr("jaxrules._formulas.squares.dispatch", lambda plain, cpu: plain)
    assert_close(list(on_cpu[:, None]), list(jax.jit(lambda x: length(x, (-1,), 0.0))(X)))


def test_a_cosine_stays_within_one_and_keeps_its_gradient():
    x, noise = np.random.default_rng(0).standard_normal((2, 500, 96), np.float32)
    a, b = np.concatenate([x, x]), np.concatenate([x, -x]) + 1e-4 * np.tile(noise, (2, 1))
    y, slopes = jit_value_and_vjp(jr.cosine_similarity, a, b)
    assert y.max() == 1 and y.min() == -1
    want = in_float64(jr.rules["cosine_similarity"].reference, a, b)[1]
    assert_close(slopes, want, 1e-2)  # two unit vectors cancel to four digits


def test_zeros_have_finite_derivatives():
    @jax.jit
    def slopes(x):
        cosine = jax.grad(jr.cosine_similarity)(x, np.float32([0, 2]), epsilon=0.5)
        unit = jax.jacfwd(lambda x: jr.normalize(x, epsilon=0.5))(x)
        return jax.grad(jr.l2_norm)(x), jax.hessian(jr.l2_norm)(x), unit, cosine

    assert not jax.jit(jax.hessian(lambda x: jr.l2_norm(x) ** 2))(np.zeros(2, np.float32)).any()
    got = jax.tree.map(lambda x: x.tolist(), slopes(np.zeros(2, np.float32)))
    assert got == ([0, 0], [[0, 0], [0, 0]], [[2, 0], [0, 2]], [0, 2])
