"""`dispatch` chooses when a program is lowered, and takes every derivative from the plain code."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrules
from jaxrules._core.dispatch import dispatch, opaque
from jaxrules._core.jaxprs import primitive_names
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("on_cpu")

PACKAGE = Path(jaxrules.__file__).parent
dots_saveable = jax.checkpoint_policies.dots_saveable
X = np.linspace(0.1, 1.2, 12, dtype=np.float32).reshape(3, 4)
# These disagree on purpose, so that a result tells which one ran.
chosen = dispatch(jnp.sin, cpu=jnp.exp, cuda=jnp.tanh)


@pytest.mark.parametrize(
    ("platform", "step"), [("cpu", "exponential"), ("cuda", "tanh"), ("tpu", "sine")]
)
def test_only_the_platforms_own_function_is_lowered(platform, step):
    text = jax.jit(jax.vmap(chosen)).trace(X).lower(lowering_platforms=(platform,)).as_text()
    assert {each for each in ("exponential", "tanh", "sine") if each in text} == {step}


def test_a_function_for_another_platform_is_never_traced():
    assert_close(jax.jit(dispatch(jnp.sin, tpu=lambda x: 1 / 0))(X), np.sin(X))


def test_a_program_for_several_platforms_holds_each_ones_own():
    exported = jax.export.export(jax.jit(chosen), platforms=("cuda", "cpu"))(X)
    assert "tanh" in exported.mlir_module()
    assert_close(exported.call(X), np.exp(X))


def test_the_plain_function_runs_where_nothing_else_may():
    f = dispatch(jnp.sin, default=jnp.cos, cpu=jnp.exp, only_if=lambda module: False)
    assert_close(jax.jit(f)(X), np.sin(X))


def test_without_a_faster_function_it_is_the_plain_one():
    assert dispatch(jnp.sin, cpu=None) is jnp.sin


@pytest.mark.parametrize("f", [chosen, dispatch(jnp.sin, default=jnp.exp)])
def test_derivatives_are_the_plain_functions(f):
    first = jax.grad(lambda x: jax.vmap(f, 1, 1)(x).sum())
    second = jax.jit(lambda x: jax.jvp(first, (x,), (jnp.ones_like(x),)))(X)
    assert_close(second, (np.cos(X), -np.sin(X)))


def test_settings_are_those_of_the_call_and_not_of_the_lowering():
    def f(x):
        with jax.default_matmul_precision("high"):
            return dispatch(lambda x: x @ x.T, cpu=lambda x: (x @ x.T).T)(x)

    assert "[HIGH, HIGH]" in jax.jit(f).lower(X).as_text()


def test_an_opaque_function_that_is_linear_in_effect_can_be_transposed():
    scaled = opaque(lambda x: jnp.where(jnp.isnan(x), 0, lax.cumsum(x)))
    assert_close(jax.linear_transpose(scaled, X)(X)[0], np.cumsum(X[::-1], 0)[::-1])


def test_a_checkpoints_policy_cannot_save_what_is_opaque():
    def saved(f):
        f = jax.checkpoint(
            lambda x, f=f: jnp.sin(f(lax.stop_gradient(x))) @ x, policy=dots_saveable
        )
        return [each.shape for each in jax.tree.leaves(jax.vjp(f, X)[1])]

    assert (3, 3) in saved(lambda x: x @ x.T)
    assert (3, 3) not in saved(opaque(lambda x: x @ x.T))


def test_the_ops_have_two_primitives():
    f = jax.make_jaxpr(lambda x: jax.jvp(jaxrules.layer_norm, (x,), (x,)))(X)
    ours = {name for name in primitive_names(f) if name.startswith("jaxrules")}
    sources = "".join(each.read_text("utf-8") for each in PACKAGE.rglob("*.py"))
    # The third carries variables' names, and only while `backprop` traces.
    assert ours | {"jaxrules_note"} == set(re.findall(r'Primitive\("(\w+)"', sources))
    assert len(ours) == 2


def test_a_transpose_leaves_out_a_result_that_nothing_used():
    both = opaque(lambda x: (2 * x, jnp.nan * x))
    assert_close(jax.linear_transpose(lambda x: both(x)[0], X)(X), (2 * X,))
