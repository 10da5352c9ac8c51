"""`rewrite` on other people's models, as they come from PyPI."""

import dataclasses
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxrules

pytestmark = pytest.mark.published

LENGTH, WIDTH, CLASSES = 1024, 128, 8192
TOKENS = np.random.default_rng(0).integers(1, CLASSES, (2, LENGTH), np.int32)
IS_REAL = np.arange(LENGTH) >= np.array([[0], [100]])  # The padded queries see nothing.
MASK = np.tri(LENGTH, dtype=bool) & IS_REAL[:, None]


def assert_lighter_and_the_same(loss, *args, layers, most=0.35):
    loss = jaxrules.rewrite(loss)
    report = loss.report(*args)
    print(report)
    replaced = [x.what for x in report.findings if x.verdict == "replaced" for _ in range(x.count)]
    assert (replaced.count("attention"), replaced.count("output layer")) == (layers, 1)
    assert {x.location.partition(":")[0] for x in report.findings} == {"test_rewrite.py"}
    assert report.scratch_after <= most * report.scratch_before
    assert loss.verify(*args).gradient_error < 1e-4


def tunix_model(family, name, **options):
    module = importlib.import_module(f"tunix.models.{family}.model")
    sizes = {"num_heads": 4, "head_dim": 32, "num_kv_heads": 2, "hidden_dim": 256}
    config = module.ModelConfig(2, CLASSES, WIDTH, **sizes, rope_theta=10_000, norm_eps=1e-6)
    if options.pop("checkpoint", False):
        options["remat_config"] = module.RematConfig.BLOCK
    with jax.set_mesh(jax.make_mesh((1, 1), ("fsdp", "tp"), (jax.sharding.AxisType.Auto,) * 2)):
        return getattr(module, name)(dataclasses.replace(config, **options), rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("family", "name", "options"),
    [
        ("llama3", "Llama3", {}),
        ("qwen3", "Qwen3", {"use_tied_embedding": True, "checkpoint": True}),
    ],
)
def test_tunix_with_its_own_loss(family, name, options):
    from tunix.sft import peft_trainer

    def loss(model, *batch):
        return peft_trainer._default_loss_fn(model, *batch).primary_loss.compute()

    positions = np.broadcast_to(np.arange(LENGTH), TOKENS.shape)
    model = tunix_model(family, name, **options)
    assert_lighter_and_the_same(loss, model, TOKENS, IS_REAL, positions, MASK, layers=2)


def next_token_loss(logits, tokens):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
    return losses.mean(where=IS_REAL[:, 1:])


def test_linen(one_device):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, tokens, mask):
            table = linen.Embed(CLASSES, WIDTH)
            x = table(tokens)
            return table.attend(x + linen.MultiHeadAttention(4)(x, mask=mask[:, None]))

    def loss(params, tokens, mask):
        return next_token_loss(Model().apply(params, tokens, mask), tokens)

    params = jax.jit(Model().init)(jax.random.key(0), TOKENS, MASK)
    assert_lighter_and_the_same(loss, params, TOKENS, MASK, layers=1)


def test_nnx(one_device):
    def loss(layers, tokens, mask):
        table, attention, head = layers
        return next_token_loss(head(attention(table(tokens), mask=mask[:, None])), tokens)

    rngs = nnx.Rngs(0)
    attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
    layers = nnx.Embed(CLASSES, WIDTH, rngs=rngs), attention, nnx.Linear(WIDTH, CLASSES, rngs=rngs)
    assert_lighter_and_the_same(loss, layers, TOKENS, MASK, layers=1)


def test_equinox(one_device):
    import equinox

    def loss(layers, tokens, mask):
        table, attention, head = layers

        def logits(tokens, mask):
            x = jax.vmap(table)(tokens)
            return jax.vmap(head)(x + attention(x, x, x, mask))

        return next_token_loss(jax.vmap(logits)(jnp.asarray(tokens), mask), tokens)

    keys = jax.random.split(jax.random.key(0), 3)
    layers = (
        equinox.nn.Embedding(CLASSES, WIDTH, key=keys[0]),
        equinox.nn.MultiheadAttention(4, WIDTH, key=keys[1]),
        equinox.nn.Linear(WIDTH, CLASSES, key=keys[2]),
    )
    assert_lighter_and_the_same(loss, layers, TOKENS, MASK, layers=1)
