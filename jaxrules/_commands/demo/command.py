"""`jaxrules demo`."""

import argparse
import dataclasses
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxrules._commands.allocator import prepare_for_timing
from jaxrules._commands.demo import text
from jaxrules._commands.shared import positive_integer, require
from jaxrules._commands.timing import describe_device, scratch_bytes
from jaxrules._rewrite import rewrite

if TYPE_CHECKING:  # it needs the `demo` extra
    from jaxrules._commands.demo.training import Trainer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="a text file of at least 2,570 bytes, in UTF-8, UTF-16 or UTF-32, whose last tenth is "
        "held out (default: Python's language reference)",
    )
    parser.add_argument(
        "--steps",
        type=positive_integer,
        default=220,
        metavar="N",
        help="training steps (default: %(default)s)",
    )
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        default="float32",
        help="of activations and products; parameters stay float32. With bfloat16, the same "
        "model in plain JAX is trained too (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    require("demo", "optax", "tqdm")
    prepare_for_timing()
    from jaxrules._commands.demo import training
    from jaxrules._commands.models import plain, with_rules

    name = str(arguments.text or "Python's language reference")
    data = text.read(arguments.text) if arguments.text else text.python_manual()
    train, held_out = text.split(data, name, training.WINDOW)
    print(f"Text:   {name}, {len(train):,} bytes to train on and {len(held_out):,} held out")
    print(f"Device: {describe_device()}")

    steps, mixed = arguments.steps, arguments.dtype != "float32"
    config = dataclasses.replace(training.CONFIG, dtype=arguments.dtype if mixed else None)
    ours = training.Trainer(with_rules.loss, config, steps)
    size = sum(x.size for x in jax.tree.leaves(ours.params))
    print(
        f"Model:  byte-level transformer, {config.layers} layers, {size:,} parameters, "
        f"{training.BATCH} x {training.LENGTH} bytes a step",
        flush=True,
    )
    if mixed:
        print(f"Dtypes: {config.dtype} activations, float32 parameters and optimizer", flush=True)
    theirs = training.Trainer(plain.loss, config, steps)

    rng = np.random.default_rng(0)
    before = ours.loss(training.batches(held_out, 1, rng))
    training.train([ours, theirs] if mixed else [ours], training.batches(train, steps, rng), steps)

    seen, unseen = (list(training.batches(tokens, 8, rng)) for tokens in (train, held_out))
    print("\nLoss, in nats a byte")
    print(f"  untrained         {before:.3f}")
    print(f"  byte frequencies  {text.byte_entropy(held_out):.3f}")
    print(f"  training          {ours.loss(seen):.3f}")
    print(f"  held-out          {ours.loss(unseen):.3f}")
    if mixed:
        print(
            f"  plain JAX's       {theirs.loss(unseen):.3f} held-out, trained on the same batches"
        )

    generated = np.asarray(training.sample(ours.params, held_out[: training.PROMPT], config))
    print(f"\nSample, continuing {training.PROMPT} held-out bytes")
    print(textwrap.indent(text.printable(generated), "  | ", lambda _: True), flush=True)

    rewritten = training.Trainer(rewrite(plain.loss), config, steps)
    sides = {"jaxrules": ours, "rewritten": rewritten, "plain JAX": theirs}
    _print_comparison(sides, next(training.batches(train, 1, rng)))
    return 0


def _print_comparison(sides: dict[str, "Trainer"], batch: np.ndarray) -> None:
    """Every side gets the parameters that ours has learned."""
    from jaxrules._commands.demo import comparison

    ours = sides["jaxrules"]
    gradients = {name: each.gradients(ours.params, batch) for name, each in sides.items()}
    print("\nAgainst the same model in plain JAX (jax.nn, optax), on one batch")
    print("  the rewritten one is jaxrules.rewrite(loss) of that plain model")
    heading, errors = "", dict.fromkeys(sides, "")
    if ours.config.dtype is None:
        truth = gradients["plain JAX"]
        worst = max(comparison.gradient_error(x, truth).worst_parameter for x in gradients.values())
        print(f"  gradients agree to {worst:.1e} (relative, worst parameter)")
    else:
        print("  errors are of the trained model's gradients, relative to float32's")
        heading = f"{'overall error':>16}{'worst parameter':>18}"
        truth = comparison.float32_gradients(ours.params, batch, ours.config)
        for name in sides:
            error = comparison.gradient_error(gradients[name], truth)
            errors[name] = f"{error.overall:16.2e}{error.worst_parameter:18.2e}"
    print(f"  {'':10}{'step time':>12}{'temporary memory':>19}{heading}")
    for name, seconds in comparison.step_seconds(sides, ours.params, batch).items():
        size = scratch_bytes(sides[name].step)
        scratch = "unknown" if size is None else f"{size / 2**20:.1f} MiB"
        print(f"  {name:10}{seconds * 1e3:9.1f} ms{scratch:>19}{errors[name]}")
