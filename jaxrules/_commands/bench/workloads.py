"""What the benchmark runs: each op's workloads, and a whole model's training step."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax import Array

from jaxrules._commands.models import plain, with_rules
from jaxrules._commands.models.architecture import SMOLLM2, Config, init
from jaxrules._rewrite import rewrite
from jaxrules._specs import operands, specs
from jaxrules._specs.attention import strongest_attention
from jaxrules._specs.operands import Operand
from jaxrules._specs.workload import Workload


@dataclass(frozen=True)
class Sizes(operands.Sizes):
    model: Config
    batch: tuple[int, int]
    small_lengths: tuple[int, ...] = ()  # for `SMALL`, in two sequences


_LONGEST_TIMED = 4096
SMALL = Config(8192, 128, layers=2, heads=4, key_heads=4, mlp_width=512)
CPU = Sizes(
    "float32",
    rows=4096,
    width=1024,
    logits=(512, 32_000),
    heads=((2048, 256, 32_000),),
    attention=(1, 2048, 8, 64),
    images=(32, 32, 32, 64),
    model=dataclasses.replace(SMOLLM2, layers=4),
    batch=(1, 1024),
    small_lengths=(1024, 4096, 10_240),
)
ACCELERATOR = Sizes(
    "bfloat16",
    rows=32_768,
    width=4096,
    logits=(8192, 128_256),
    heads=((16_384, 4096, 128_256), (32_768, 1024, 128_256)),
    attention=(4, 4096, 32, 64),
    images=(256, 56, 56, 128),
    model=Config(128_256, 2048, layers=8, heads=32, key_heads=8, mlp_width=8192),
    batch=(8, 2048),
)
# For 16 GiB of memory.
TPU = dataclasses.replace(
    ACCELERATOR,
    heads=((8192, 4096, 128_256), (8192, 1024, 128_256)),
    attention=(1, 4096, 32, 128),
    batch=(4, 2048),
)


def sizes_for(platform: str) -> Sizes:
    return {"cpu": CPU, "tpu": TPU}.get(platform, ACCELERATOR)


def workloads(sizes: Sizes, scale: int) -> list[Workload]:
    """`scale` multiplies the rows, tokens or batch."""
    return [*_ops(dataclasses.replace(sizes, scale=scale)), *_training_steps(sizes, scale)]


def _ops(sizes: Sizes) -> Iterator[Workload]:
    for spec in specs.values():
        kernels = tuple(name for name in spec.implementations if name != "xla")
        for benchmark in spec.benchmarks:
            for each in benchmark(spec.op, sizes):
                yield dataclasses.replace(each, implementations=kernels if each.timed else ())


def _training_steps(sizes: Sizes, scale: int) -> Iterator[Workload]:
    """Loss and gradients of a whole model. Both sides get the strongest attention at hand.

    In a `step` ours is the model as ported by hand, and in a `rewrite` the baseline as rewritten.
    """

    def step(
        config: Config, batch: int, length: int, variant: str, dtype: str, timed: bool
    ) -> Workload:
        config = dataclasses.replace(config, attention=strongest_attention(sizes))
        params = partial(init, config=config, dtype=dtype)
        shapes = jax.tree.leaves(jax.eval_shape(lambda: params(jax.random.key(0))))
        per_token = sum(x.size for x in shapes) + config.layers * config.width * length

        def ours(params: Any, tokens: Array, implementation: str | None = None) -> Array:
            return with_rules.loss(
                params, tokens, dataclasses.replace(config, kernels=implementation)
            )

        return Workload(
            "step",
            f"{config.layers} layers, {batch * scale}×{length} tokens",
            (params, Operand.labels((batch * scale, length + 1), config.vocabulary)),
            ours,
            partial(plain.loss, config=config),
            variant,
            flops=6 * batch * scale * length * per_token,
            timed=timed,
            implementations=("mosaic",) if timed else (),
        )

    def rewritten(ported: Workload) -> Workload:
        ours = rewrite(ported.baseline)
        return dataclasses.replace(ported, op="rewrite", ours=ours, implementations=())

    for checkpoint in (False, True):
        config = dataclasses.replace(sizes.model, checkpoint=checkpoint)
        yield (ported := step(config, *sizes.batch, "checkpointed" * checkpoint, sizes.dtype, True))
        if not checkpoint:
            yield rewritten(ported)
    if strongest_attention(sizes):
        # Most models leave attention to XLA. Its scores fit in memory only with checkpointing.
        as_written = partial(plain.loss, config=config)
        variant = "checkpointed, no cuDNN in the baseline"
        yield rewritten(dataclasses.replace(ported, baseline=as_written, variant=variant))
    for length in sizes.small_lengths:
        yield (ported := step(SMALL, 2, length, "small", sizes.dtype, length <= _LONGEST_TIMED))
        yield rewritten(ported)
    for checkpoint, dtype in dict.fromkeys(
        [(False, "bfloat16"), (True, "bfloat16"), (True, sizes.dtype)]
    ):
        variant = f"SmolLM2, {dtype}" + ", checkpointed" * checkpoint
        yield step(
            dataclasses.replace(SMOLLM2, checkpoint=checkpoint),
            8,
            2048,
            variant,
            dtype,
            timed=False,
        )
