"""SmolLM2-135M from the library's ops: its memory, and its gradients on the real weights."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrules._models import with_rules
from jaxrules._models.architecture import SMOLLM2, init
from tests.helpers import scratch_bytes

pytestmark = pytest.mark.optimized

REPOSITORY = "HuggingFaceTB/SmolLM2-135M"
LAYER_NAMES = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}


@pytest.mark.xfail(
    jax.__version_info__ < (0, 11),
    reason="there, XLA on the CPU keeps float32 copies of a scan's stacked bfloat16 arrays",
    strict=True,
)
def test_a_checkpointed_step_compiles_to_little_scratch(one_device):
    config = dataclasses.replace(SMOLLM2, checkpoint=True)
    params = jax.eval_shape(lambda: init(jax.random.key(0), config, jnp.bfloat16))  # as stored
    step = jax.value_and_grad(lambda params, tokens: with_rules.loss(params, tokens, config))
    assert scratch_bytes(step, params, jax.ShapeDtypeStruct((8, 2049), jnp.int32)) <= 1.5 * 2**30


def independent_loss(weights, tokens, hub):
    """Llama as the hub's configuration describes it. It shares nothing with the package."""
    inputs, targets = tokens[:-1], tokens[1:]
    length, heads = len(inputs), hub["num_attention_heads"]
    dim = hub["hidden_size"] // heads
    angles = np.outer(np.arange(length), hub["rope_theta"] ** (-np.arange(0, dim, 2) / dim))
    turns = np.exp(1j * angles).astype(np.complex64)[:, None]

    def norm(x, weight):
        return weight * x / jnp.sqrt((x * x).mean(-1, keepdims=True) + hub["rms_norm_eps"])

    def rotate(x):
        turned = (x[..., : dim // 2] + 1j * x[..., dim // 2 :]) * turns
        return jnp.concatenate([turned.real, turned.imag], -1)

    @jax.jit
    def layer(x, w):
        h = norm(x, w["input_layernorm"])
        q, k, v = ((h @ w[f"self_attn.{n}_proj"].T).reshape(length, -1, dim) for n in "qkv")
        k, v = (jnp.repeat(each, heads // hub["num_key_value_heads"], 1) for each in (k, v))
        scores = jnp.einsum("thd,shd->hts", rotate(q), rotate(k)) / dim**0.5
        p = jax.nn.softmax(jnp.where(np.tri(length, dtype=bool), scores, -jnp.inf))
        x = x + jnp.einsum("hts,shd->thd", p, v).reshape(x.shape) @ w["self_attn.o_proj"].T
        h = norm(x, w["post_attention_layernorm"])
        inner = jax.nn.silu(h @ w["mlp.gate_proj"].T) * (h @ w["mlp.up_proj"].T)
        return x + inner @ w["mlp.down_proj"].T

    x = weights["model.embed_tokens.weight"][inputs]
    for i in range(hub["num_hidden_layers"]):
        x = layer(x, {n: weights[f"model.layers.{i}.{n}.weight"] for n in LAYER_NAMES.values()})
    logits = norm(x, weights["model.norm.weight"]) @ weights["model.embed_tokens.weight"].T
    return -jax.nn.log_softmax(logits)[np.arange(length), targets].mean()


def our_loss(weights, tokens, config):
    layers = {
        ours: jnp.stack(
            [weights[f"model.layers.{i}.{theirs}.weight"] for i in range(config.layers)]
        )
        for ours, theirs in LAYER_NAMES.items()
    }
    params = {
        "embedding": weights["model.embed_tokens.weight"],
        "layers": layers,
        "final_norm": weights["model.norm.weight"],
    }
    return with_rules.loss(params, tokens, config)


@pytest.mark.pretrained
def test_every_gradient_agrees_with_an_independent_model(one_device):
    from pydoc_data.topics import topics

    from huggingface_hub import hf_hub_download
    from safetensors.flax import load_file
    from tokenizers import Tokenizer

    hub = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())
    stored = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    weights = {name: np.asarray(x, np.float32) for name, x in stored.items()}
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    # Long enough for several blocks of queries, chunks of tokens and blocks of rows.
    tokens = np.array(tokenizer.encode(topics["execmodel"]).ids[:1001])
    want_loss, want = jax.value_and_grad(independent_loss)(weights, tokens, hub)
    assert len(want) == 272 and want_loss < 3.5  # it predicts English, so the weights are in place

    def worst_error(config):
        step = jax.jit(jax.value_and_grad(our_loss), static_argnums=2)
        loss, got = step(weights, tokens, config)
        errors = [np.linalg.norm(got[n] - want[n]) / np.linalg.norm(want[n]) for n in want]
        print(
            f"loss {loss:.6f} against {want_loss:.6f}; worst gradient off by {np.max(errors):.1e}"
        )
        return np.max(errors)

    assert worst_error(SMOLLM2) <= 1e-3
    assert worst_error(dataclasses.replace(SMOLLM2, epsilon=1e-6)) > 1e-3
