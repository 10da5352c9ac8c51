"""The recipes in docs/language-model-losses.md, against their twins in plain JAX."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.helpers import assert_close, scratch_bytes
from tests.ops.selections import exhaustive_unless
from tests.test_docs import ROOT, SAMPLE

PAGE = (ROOT / "docs" / "language-model-losses.md").read_text("utf-8")
RECIPES = {}
exec("\n".join(SAMPLE.findall(PAGE)), RECIPES)


def log_probs(head, hidden, labels):
    losses = optax.softmax_cross_entropy_with_integer_labels(hidden @ head, labels.clip(0))
    return jnp.where(labels == -100, 0, -losses)


def fine_tuning(head, hidden, labels):
    count = (labels != -100).sum()

    def add(total, micro_batch):
        hidden, labels = micro_batch
        loss, gradient = jax.value_and_grad(lambda w: -log_probs(w, hidden, labels).sum())(head)
        hits = ((hidden @ head).argmax(-1) == labels).sum()
        return jax.tree.map(lambda a, b: a + b / count, total, (loss, hits, gradient)), None

    return jax.lax.scan(add, (0.0, 0.0, jnp.zeros_like(head)), (hidden, labels))[0]


def dpo(head, hidden, labels, reference):
    rewards = 0.1 * (log_probs(head, hidden, labels).sum(-1) - reference)
    return -jax.nn.log_sigmoid(rewards[0] - rewards[1]).mean()


def grpo(head, hidden, labels, old, rewards):
    advantage = jax.nn.standardize(rewards, epsilon=1e-6, algorithm="stable")[..., None]
    ratio, log_q = jnp.exp(log_probs(head, hidden, labels) - old), jax.nn.log_softmax(hidden @ head)
    gain = jnp.where(advantage > 0, ratio.clip(max=1.2), ratio.clip(min=0.8)) * advantage
    entropy = -(jnp.exp(log_q) * log_q).sum(-1)
    return -(gain + 0.01 * entropy).mean(where=labels != -100)


def distillation(head, hidden, labels, teacher_head, teacher_hidden):
    log_q = jax.nn.log_softmax(hidden @ head / 2)
    log_p = jax.nn.log_softmax(teacher_hidden @ teacher_head / 2)
    return 4 * optax.losses.kl_divergence_with_log_targets(log_q, log_p).mean(where=labels != -100)


def top_k_distillation(head, hidden, labels, top_ids, top_logits):
    log_q = jnp.take_along_axis(jax.nn.log_softmax(hidden @ head), top_ids, -1)
    losses = optax.losses.kl_divergence_with_log_targets(log_q, jax.nn.log_softmax(top_logits))
    return losses.mean(where=labels != -100)


def contrastive(images, texts, scale):
    logits = scale * images @ texts.T
    return -sum(jnp.diag(jax.nn.log_softmax(logits, axis)).mean() for axis in (0, 1)) / 2


TWINS = [fine_tuning, dpo, grpo, distillation, top_k_distillation, contrastive]
every_recipe = pytest.mark.parametrize("twin", TWINS, ids=lambda twin: twin.__name__)


def argument_types(name, length, width, teachers, classes, k):
    tokens = {"dpo": (2, 8, length)}.get(name, (4, 4, length))
    usual = [(width, classes), (*tokens, width), (*tokens, int)]
    shapes = {
        "fine_tuning": usual,
        "dpo": [*usual, tokens[:2]],
        "grpo": [*usual, tokens, tokens[:2]],
        "distillation": [*usual, (teachers, classes), (*tokens, teachers)],
        "top_k_distillation": [*usual, (*tokens, k, int), (*tokens, k)],
        "contrastive": [(16 * length, width), (16 * length, width), ()],
    }[name]
    return [
        jax.ShapeDtypeStruct(*((s[:-1], "int32") if int in s else (s, "float32"))) for s in shapes
    ]


def steps(twin):
    pair = RECIPES[twin.__name__], twin
    return pair if twin is fine_tuning else [jax.value_and_grad(f, (0, 1)) for f in pair]


@pytest.mark.parametrize(
    "twin", [exhaustive_unless(each is dpo, each) for each in TWINS], ids=lambda twin: twin.__name__
)
def test_gives_its_twins_results(twin):
    rng = np.random.default_rng(0)
    args = [
        rng.integers(0, 5, x.shape)
        if x.dtype == np.int32
        else np.float32(rng.normal(0, 1, x.shape))
        for x in argument_types(twin.__name__, 3, 4, 6, 5, 2)
    ]
    if twin is not contrastive:
        args[2] = np.where(rng.random(args[2].shape) < 0.5, -100, args[2])
    if twin is grpo:  # some ratios are clipped, and some are not
        args[3] = log_probs(*args[:3]) + args[3] / 4
    assert_close(*(jax.jit(step)(*args) for step in steps(twin)))


@pytest.mark.exhaustive
@every_recipe
def test_needs_the_memory_that_the_page_says(twin):
    types = argument_types(twin.__name__, 1024, 576, 960, 49_152, 32)
    found = [scratch_bytes(step, *types) / 2**20 for step in steps(twin)]
    row = re.search(rf"^\| `{twin.__name__}` \|.*\| ([\d,]+) \| ([\d,]+) \|$", PAGE, re.M)
    ours, plain = (int(each.replace(",", "")) for each in row.groups())
    assert found[0] <= 1.05 * ours and found[1] >= 0.95 * plain, found
