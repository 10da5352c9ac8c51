import re
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

import jaxrules
from jaxrules import backprop
from tests.helpers import assert_close, device_mesh

X = np.array([0.5, -1.5, 2.0], np.float32)


def ops_of(walk):
    return [step.op for step in reversed(walk.steps)]


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, dy: (-dy,))
cube = jaxrules.Rule(lambda x: x**3, lambda dy, x: 3 * dy * x**2, name="cube")


def in_a_loop(x):
    for op in (jnp.sin, jnp.sin, jnp.cos, jax.nn.gelu, jaxrules.tanh, jnp.exp):
        x = op(x)
    return x


@pytest.mark.parametrize(
    ("f", "ops"),
    [
        (lambda x: jaxrules.tanh(2 * jaxrules.relu(x)), ["relu", "mul", "tanh"]),
        (jax.jit(lambda x: jnp.sin(jax.jit(jaxrules.relu)(x))), ["relu", "sin"]),
        (jax.checkpoint(lambda x: jnp.sin(jaxrules.relu(x))), ["relu", "sin"]),
        (
            lambda x: jax.nn.softmax(jax.nn.gelu(jax.nn.relu(x))) * X,
            ["relu", "gelu", "softmax", "mul"],
        ),
        (lambda x: lax.scan(lambda c, _: (jaxrules.tanh(c), c), x, length=2)[0], ["scan"]),
        (lambda x: lax.cond(x[0] > 0, jaxrules.tanh, jnp.cos, x), ["cond"]),
        (lambda x: jax.vmap(jaxrules.relu)(x), ["relu"]),
        (lambda x: reversed_gradient(x), ["reversed_gradient"]),
        (lambda x: cube(x), ["cube"]),
        (in_a_loop, ["sin", "sin", "cos", "gelu", "tanh", "exp"]),
        (lambda x: x[1:], ["index"]),
        (lambda x: jnp.abs(jnp.fft.fft(x)), ["fft", "abs"]),
        (jax.grad(lambda x: jaxrules.tanh(x).sum()), ["tanh_backward"]),
        (lambda x: x * jnp.sqrt(lax.stop_gradient(x * 0)), ["mul"]),
        (lambda x: [jnp.sqrt(x), x][1], []),
    ],
)
def test_one_step_per_call_and_the_gradients_of_jax_grad(f, ops):
    def loss(x):
        return jnp.sum(f(x))

    walk = backprop(loss, X)
    assert ops_of(walk) == [*ops, "sum"]
    assert_close((walk.value, *walk.gradients), jax.value_and_grad(loss)(X))
    assert walk.first_nonfinite is None


def test_pytrees_integers_and_static_arguments():
    def loss(params, x, labels, reduction, axis):
        logits = jaxrules.linear(x, params["w"], params["b"])
        return jaxrules.cross_entropy_loss(logits, labels, reduction, axis=axis)

    rng = np.random.default_rng(0)
    params = {"w": jnp.asarray(rng.normal(size=(3, 4)), jnp.bfloat16), "b": jnp.zeros(4)}
    args = params, np.stack([X, -X]), np.array([3, 0], np.int32), "mean", -1
    walk = backprop(loss, *args)
    assert ops_of(walk) == ["linear", "cross_entropy_loss"]
    assert list(walk.steps[0].operands) == ["logits", "labels"]
    assert list(walk.steps[1].shares) == ["x", "weight", "bias"]
    assert_close(walk.gradients[:2], jax.grad(loss, (0, 1))(*args))
    assert walk.gradients[0]["w"].dtype == jnp.bfloat16
    assert (walk.gradients[2].dtype, walk.gradients[3]) == (jax.dtypes.float0, None)
    assert "dparams['w'] = " in str(walk)


@pytest.mark.parametrize("mul", [jaxrules.mul, jnp.multiply])
def test_shares_add_up(mul):
    walk = backprop(lambda x: jnp.sum(mul(x, x) * X), X)
    step = walk.steps[-1]
    assert_close((step.value, step.cotangent), (X * X, X))
    assert_close(step.shares, {"a": X * X, "b": X * X})
    assert str(step).count("dx += dv1 ⊙ x = [0.25, 2.25, 4]") == 2
    assert "dx = the sum of 2 shares = [0.5, 4.5, 8]" in str(walk)


def test_operands_keep_their_order_when_one_is_broadcast():
    step = backprop(lambda x, y: jnp.sum(x - y), np.stack([X, X]), X).steps[-1]
    assert_close(step.shares, {"a": np.ones((2, 3)), "b": np.full(3, -2.0)})


def test_a_step_shows_its_rule_its_numbers_and_its_place():
    step = backprop(lambda x: jnp.sum(cube(x)), X).steps[-1]
    assert "dx = 3·dv1 ⊙ x² = [0.75, 6.75, 12]" in str(step)
    assert step.location.startswith("test_backprop.py:")


def test_large_arrays_are_summarized():
    assert "float32[1000], 0 to 999, rms 577" in str(backprop(jnp.sum, jnp.arange(1000.0)))


def test_several_outputs_of_which_one_is_unused():
    def f(x):
        return jaxrules.add_rms_norm(x, X)[0][0]

    walk = backprop(f, X)
    assert len(walk.steps[-1].value) == 2
    assert walk.steps[-1].cotangent[1] is None
    assert_close(walk.gradients[0], jax.grad(f)(X))


def test_random_keys_and_empty_arrays():
    def f(x, key, empty):
        return jnp.sum(x * jax.random.bernoulli(key, 0.5, (3,))) + empty.sum()

    args = X, jax.random.key(0), jnp.zeros(0)
    walk = backprop(f, *args)
    assert_close(walk.gradients[0], jax.grad(f)(*args))
    assert "dempty = float32[0]" in str(walk)


def test_sharded_arguments():
    mesh = device_mesh((2,), ("data",))
    x = jax.device_put(np.arange(4, dtype=np.float32), NamedSharding(mesh, PartitionSpec("data")))
    with jax.set_mesh(mesh):
        walk = backprop(lambda x: jaxrules.sum(jaxrules.mul(x, x)), x)
    assert_close(walk.gradients[0], 2 * np.arange(4.0))
    assert "dv1 = spread(dL)" in str(walk)


def test_loss_and_aux():
    def f(x):
        hidden = jnp.tanh(x)
        return jnp.sum(hidden), {"hidden": hidden, "count": (x > 0).sum(), "top": jnp.exp(x).max()}

    walk = backprop(f, X, has_aux=True)
    (value, aux), gradient = jax.value_and_grad(f, has_aux=True)(X)
    assert_close((walk.value, walk.aux, *walk.gradients), (value, aux, gradient))
    assert ops_of(walk) == ["tanh", "sum"]
    assert backprop(lambda x: (x, ("text", 3, x)), 2.0, has_aux=True).aux == ("text", 3, 2)
    assert backprop(jnp.sin, 1.0).aux is None


def test_a_nan_in_aux_alone_is_reported_as_harmless():
    walk = backprop(lambda x: (2 * x, jnp.log(x)), -1.0, has_aux=True)
    assert walk.gradients == (2,)
    assert "reaches neither the result nor a gradient" in str(walk.first_nonfinite)
    assert "no gradient passes through it" in walk.svg


def test_a_notebooks_cell_is_named_by_its_number(monkeypatch):
    cell = "/tmp/ipykernel_7/4041634641.py"
    compiler = SimpleNamespace(format_code_name={cell: ("Cell", "In[3]")}.get)
    ipython = SimpleNamespace(get_ipython=lambda: SimpleNamespace(compile=compiler))
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    f = eval(compile("\nlambda x: x * x", cell, "eval"))
    assert backprop(f, 1.0).steps[0].location == "In[3]:2"


def test_functions_without_steps():
    assert backprop(lambda x: x, 2.0).gradients == (1.0,)
    walk = backprop(lambda x: 3.0, 2.0)
    assert (walk.value, walk.gradients, walk.steps) == (3.0, (0.0,), ())


KEEP = np.array([True, False, True])


def masked(x):
    return jnp.where(KEEP, x, -jnp.inf)


@pytest.mark.parametrize(
    ("f", "op", "cause"),
    [
        (lambda x: jaxrules.tanh(jaxrules.log(x)), "log", "NaN is born in its forward"),
        (lambda x: jnp.exp(100 * x) / jnp.exp(100 * x), "exp", "inf is born in its forward"),
        (lambda x: jnp.sqrt(x * x - X * X), "sqrt", "inf is born in its backward"),
        (lambda x: jnp.where(KEEP, x * jnp.log(X), 0), "log", "NaN is born in its forward"),
        (lambda x: jnp.sqrt(jaxrules.relu(x)), "sqrt", "backward pass.*but it reaches neither"),
        (lambda x: jax.nn.softmax(masked(x) - jnp.inf), "softmax", "NaN is born in its forward"),
        (lambda x: jnp.log(jaxrules.softmax(masked(x))), "log", "inf is born in its forward"),
        (lambda x: jnp.sin(x + np.array([0, np.nan, 0])), "add", "already holds a NaN"),
        (lambda x: 2 * masked(x), "where", "already holds an inf"),
        (lambda x: (x - X) * 3e38 + (x - X) * 3e38, "sub", "shares of dx overflows"),
    ],
)
def test_first_nonfinite_is_the_birth(f, op, cause):
    walk = backprop(lambda x: jnp.sum(f(x)), X)
    assert walk.first_nonfinite.op == op
    assert re.search(cause, str(walk.first_nonfinite))
    assert f", {op}: " in str(walk).splitlines()[1]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jaxrules.softmax(masked(x))[0],
        lambda x: jax.nn.softmax(x + jnp.log(KEEP * 1.0))[0],
        lambda x: jaxrules.log_softmax(x, where=KEEP)[0],
    ],
)
def test_masks_are_harmless(f):
    assert backprop(f, X).first_nonfinite is None


def test_bad_calls():
    with pytest.raises(TypeError, match=r"one floating scalar, got float32\[3\]"):
        backprop(jnp.sin, X)
    with pytest.raises(TypeError, match=r"one floating scalar, got a tuple\. .* has_aux=True"):
        backprop(lambda x: (x, x), 1.0)
    with pytest.raises(TypeError, match=r"must return a pair \(loss, aux\), got float32\[\]"):
        backprop(jnp.sin, 1.0, has_aux=True)
    with pytest.raises(TypeError, match=r"one floating scalar, got float32\[3\]"):
        backprop(lambda x: (x, x.sum()), X, has_aux=True)
    with pytest.raises(TypeError, match="`has_aux` must be True or False"):
        backprop(jnp.sin, 1.0, has_aux="yes")
    with pytest.raises(TypeError, match="no argument is a float"):
        backprop(jnp.sin, 3)
    with pytest.raises(TypeError, match="`f` must be a function"):
        backprop(X, X)
    with pytest.raises(TypeError, match="`z` must be real"):
        backprop(lambda z: abs(z), 1j)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: backprop(jnp.sum, x).value)(X)
