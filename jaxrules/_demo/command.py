"""`jaxrules demo`."""

import argparse
import textwrap
from pathlib import Path

import jax
import numpy as np

from jaxrules._command import positive_integer, require
from jaxrules._demo import text
from jaxrules._timing import describe_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="what to learn (default: Python's language reference)",
    )
    parser.add_argument(
        "--steps",
        type=positive_integer,
        default=220,
        metavar="N",
        help="training steps (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    require("demo", "optax", "tqdm")
    from jaxrules._demo import training

    name = str(arguments.text or "Python's language reference")
    data = text.read(arguments.text) if arguments.text else text.python_manual()
    train, held_out = text.split(data, name, training.WINDOW)
    print(f"Text:   {name}, {len(train):,} bytes to train on and {len(held_out):,} held out")
    print(f"Device: {describe_device()}")

    trainer = training.Trainer(arguments.steps)
    size = sum(x.size for x in jax.tree.leaves(trainer.params))
    print(
        f"Model:  byte-level transformer, {training.CONFIG.layers} layers, {size:,} parameters, "
        f"{training.BATCH} x {training.LENGTH} bytes a step",
        flush=True,
    )
    before = trainer.loss(held_out, batches=1)
    trainer.train(train)

    print("\nLoss, in nats a byte")
    print(f"  untrained         {before:.3f}")
    print(f"  byte frequencies  {text.byte_entropy(held_out):.3f}")
    print(f"  training          {trainer.loss(train):.3f}")
    print(f"  held-out          {trainer.loss(held_out):.3f}")

    generated = np.asarray(training.sample(trainer.params, held_out[: training.PROMPT]))
    print(f"\nSample, continuing {training.PROMPT} held-out bytes")
    print(textwrap.indent(text.printable(generated), "  | ", lambda _: True), flush=True)

    difference, costs = trainer.compare(train)
    print("\nAgainst the same model in plain JAX (jax.nn, optax), on one batch")
    print(f"  gradients agree to {difference:.1e} (relative, worst parameter)")
    print(f"  {'':10}{'step time':>12}{'scratch memory':>17}")
    for side, cost in costs.items():
        scratch = "unknown" if cost.scratch is None else f"{cost.scratch / 2**20:.1f} MiB"
        print(f"  {side:10}{cost.seconds * 1e3:9.1f} ms{scratch:>17}")
    return 0
