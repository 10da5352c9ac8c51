"""Training, sampling, and the comparison with plain JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from tqdm import tqdm

import jaxrules as jr
from jaxrules._demo import text
from jaxrules._models import plain, with_rules
from jaxrules._models.architecture import Config, Params, init
from jaxrules._timing import median_seconds, scratch_bytes

CONFIG = Config(256, width=128, layers=2, heads=2, key_heads=1, mlp_width=256, chunk_size=1024)
BATCH, LENGTH = 16, 256
WINDOW = LENGTH + 1
PROMPT = 32


@dataclass(frozen=True)
class Cost:
    seconds: float
    scratch: int | None


class Trainer:
    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.params = jax.jit(init, static_argnums=1)(jax.random.key(0), CONFIG)
        schedule = optax.warmup_cosine_decay_schedule(5e-4, 5e-3, steps // 10, steps, 5e-4)
        self._optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, b2=0.95))
        self._state = jax.jit(self._optimizer.init)(self.params)
        self._rng = np.random.default_rng(0)
        self._step = self._compile_step(with_rules.loss)

    def _compile_step(self, loss: Callable[..., Array]) -> jax.stages.Compiled:
        def step(params: Params, state: Any, batch: Array) -> tuple[Any, ...]:
            value, gradients = jax.value_and_grad(loss)(params, batch, CONFIG)
            updates, state = self._optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state, value, gradients

        batch = jax.ShapeDtypeStruct((BATCH, WINDOW), jnp.int32)
        return jax.jit(step).lower(self.params, self._state, batch).compile()

    def _batch(self, tokens: np.ndarray) -> np.ndarray:
        return text.windows(tokens, BATCH, WINDOW, self._rng)

    def train(self, tokens: np.ndarray) -> None:
        with tqdm(range(self.steps), "training", unit="step", mininterval=0.5) as progress:
            for _ in progress:
                self.params, self._state, loss, _ = self._step(
                    self.params, self._state, self._batch(tokens)
                )
                progress.set_postfix_str(f"loss {loss:.3f}", refresh=False)

    def loss(self, tokens: np.ndarray, batches: int = 8) -> float:
        losses = [
            self._step(self.params, self._state, self._batch(tokens))[2] for _ in range(batches)
        ]
        return float(np.mean(losses))

    def compare(self, tokens: np.ndarray) -> tuple[float, dict[str, Cost]]:
        """The worst relative difference of any parameter's gradient, and each side's cost."""
        steps = {"jaxrules": self._step, "plain JAX": self._compile_step(plain.loss)}
        arguments = self.params, self._state, self._batch(tokens)
        ours, theirs = (jax.tree.leaves(step(*arguments)[3]) for step in steps.values())
        difference = max(
            np.linalg.norm(np.subtract(a, b)) / max(float(np.linalg.norm(b)), 1e-30)
            for a, b in zip(ours, theirs, strict=True)
        )
        seconds = median_seconds(
            {name: partial(step, *arguments) for name, step in steps.items()}, 2
        )
        return float(difference), {n: Cost(seconds[n], scratch_bytes(steps[n])) for n in steps}


@jax.jit
def sample(params: Params, prompt: Array) -> Array:
    """Continue `prompt` to the length that the model was trained on."""

    def next_byte(position: Array, tokens: Array) -> Array:
        state = with_rules.hidden_states(params, tokens, CONFIG)[position - 1]
        logits = jr.linear(state, params["embedding"], transpose_weight=True)
        byte = jax.random.categorical(jax.random.key(position), logits / 0.7)
        return tokens.at[position].set(byte)

    tokens = jnp.pad(prompt.astype(jnp.int32), (0, LENGTH - len(prompt)))
    return lax.fori_loop(len(prompt), LENGTH, next_byte, tokens)
