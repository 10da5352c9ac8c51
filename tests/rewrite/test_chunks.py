"""What is wide but fits no rule runs on chunks of rows."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen

import jaxrules
from tests.helpers import scratch_bytes
from tests.rewrite.compare import assert_same, verdicts
from tests.rewrite.models import CLASSES, attention, causal, head, heads, normal

LONG = heads(2, length=515)  # No number of chunks divides it.


def focal(operands, labels):
    logits = (operands[0] @ operands[1])[:, :-1].reshape(-1, CLASSES)
    return optax.sigmoid_focal_loss(logits, jax.nn.one_hot(labels[:, 1:].ravel(), CLASSES)).mean()


def with_dropout(qkv, key):
    options = {"dropout_rng": key, "dropout_rate": 0.3, "broadcast_dropout": False}
    return linen.dot_product_attention(*qkv, **options)


def with_a_key_for_each_sequence(qkv, key):
    return jax.vmap(with_dropout)(qkv, jax.random.split(key))


exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("f", "args"),
    [
        pytest.param(focal, head(), id="focal loss"),
        exhaustive(with_dropout, (LONG, jax.random.key(0)), id="dropout"),
        exhaustive(with_dropout, (LONG, jax.random.key(0, impl="rbg")), id="another generator"),
        exhaustive(with_a_key_for_each_sequence, (LONG, jax.random.PRNGKey(0)), id="mapped keys"),
        exhaustive(
            partial(attention, scores=causal, weights=jax.nn.sigmoid), (LONG,), id="sigmoid"
        ),
        exhaustive(partial(attention, weights=jax.nn.relu), (LONG,), id="relu"),
        exhaustive(partial(attention, scores=partial(causal, fill=-3.0)), (LONG,), id="weak mask"),
    ],
)
def test_chunks_give_the_same_in_less_memory(f, args):
    assert verdicts(f, *args) == ["your own code on 8 chunks"]
    assert_same(f, *args)
    before, after = (
        scratch_bytes(jax.grad(lambda *args, g=g: (g(*args) ** 2).sum()), *args)
        for g in (f, jaxrules.rewrite(f))
    )
    assert after < 0.6 * before


@jax.custom_vjp
def rounded(x):
    return jnp.round(x)


rounded.defvjp(lambda x: (jnp.round(x), None), lambda _, dy: (dy,))


@pytest.mark.parametrize(
    ("g", "why"),
    [
        (lambda z: z, "the function returns an array of its size"),
        (lambda z: rounded(z).sum(), "its result goes into a custom gradient"),
        (lambda z: jnp.cumsum(z, 0).sum(), "its result goes into `cumsum`"),
        (
            lambda z: jnp.tanh(z - z.mean(0) - z.mean(1, keepdims=True)).sum(),
            "later code mixes its rows, so it cannot run on chunks",
        ),
    ],
)
def test_says_why_it_leaves_a_wide_matmul(g, why):
    assert verdicts(lambda x, w: g(x @ w), normal(1024, 8), normal(8, 2048)) == [f"left: {why}"]


def test_an_mlp_is_not_wide_enough():
    arrays = normal(8192, 64), normal(64, 256), normal(256, 64)
    found = verdicts(lambda x, up, down: jax.nn.relu(x @ up) @ down, *arrays)
    assert all(each == "left: its inputs are too large for chunks to help" for each in found)
