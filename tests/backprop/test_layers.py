"""A Flax model's steps are grouped by layer."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrules import backprop
from tests.backprop.test_drawing import figures_of, texts_of
from tests.helpers import assert_close

linen = pytest.importorskip("flax.linen")
nnx = pytest.importorskip("flax.nnx")

X = np.array([[0.5, -1.5]], np.float32)
DENSE = {"kernel": np.ones((2, 2), np.float32)}


def layers_of(walk):
    return [layer for layer, _ in itertools.groupby(step.layer for step in reversed(walk.steps))]


class Block(linen.Module):
    @linen.compact
    def __call__(self, x):
        hidden = linen.Dense(2, use_bias=False)(x)
        return jnp.sin(hidden)


class Model(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.remat(Block)(name="block")(x)
        return -linen.Dense(2, use_bias=False, name="<head>")(x)


def test_linen():
    def loss(params):
        return Model().apply({"params": params}, X).sum()

    params = {"block": {"Dense_0": DENSE}, "<head>": DENSE}
    walk = backprop(loss, params)
    assert layers_of(walk) == ["block/Dense_0", "block", "<head>", "Model", ""]
    assert "\n\nLayer block/Dense_0\n  hidden = X @ params['block']" in str(walk)
    assert_close(walk.gradients[0], jax.grad(loss)(params))
    for figure in figures_of(walk):
        assert {"block/Dense_0", "<head> (Dense)", "Model"} <= set(texts_of(figure[0]))


class Stack(nnx.Module):
    def __init__(self):
        settings = {"use_bias": False, "kernel_init": nnx.initializers.ones, "rngs": nnx.Rngs(0)}
        self.body = nnx.Sequential(*(nnx.Linear(2, 2, **settings) for _ in range(2)))

    def __call__(self, x):
        return jnp.sin(self.body(x))


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit])
def test_nnx(transform):
    walk = backprop(transform(lambda net, x: net(x).sum()), Stack(), X)
    assert layers_of(walk) == ["net.body.layers[0]", "net.body.layers[1]", "net", ""]
    assert "\n\nLayer net.body.layers[1] (Linear)\n  v2 = v1 @ net.body.layers[1].ker" in str(walk)


def test_a_model_that_is_made_within_the_function():
    graph, state = nnx.split(Stack())
    walk = backprop(lambda state: nnx.merge(graph, state)(X).sum(), state)
    assert layers_of(walk) == ["Stack.body.layers[0]", "Stack.body.layers[1]", "Stack", ""]
