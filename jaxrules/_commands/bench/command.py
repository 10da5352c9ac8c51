"""`jaxrules bench`."""

import argparse
import dataclasses
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from jaxrules._commands.allocator import prepare_for_timing
from jaxrules._commands.bench import plots, report
from jaxrules._commands.bench.estimates.targets import TARGETS, device_of, require_compiler
from jaxrules._commands.shared import CommandError, positive_integer, require
from jaxrules._commands.timing import describe_device
from jaxrules._core.registry import rules
from jaxrules._core.validation import unknown_name
from jaxrules._textbook import pages


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ops", nargs="*", metavar="OP", help="ops to measure, `step` or `rewrite` (default: all)")
    add("--target", choices=TARGETS, help="run nothing: compile for this device, and estimate")
    add("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    add("--plot", type=Path, metavar="FILE", help="also plot the speedups, as .svg, .png or .pdf")
    add("--plot-memory", type=Path, metavar="FILE", help="also plot the temporary memory")
    add("--scale", type=positive_integer, default=1, metavar="N", help="N times the rows or tokens")
    add("--rows", type=positive_integer, metavar="N", help="rows of the elementwise and row ops")
    add("--width", type=positive_integer, metavar="N", help="their width")
    add("--classes", type=positive_integer, metavar="N", help="classes of the cross-entropies")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: suits the device")
    add(
        "--seconds",
        type=positive_integer,
        default=2,
        metavar="N",
        help="time for each row (default: 2)",
    )


def _check(arguments: argparse.Namespace) -> None:
    require("demo", "optax", "tqdm")
    for op in arguments.ops:
        if op not in (known := [*rules, "step", "rewrite"]):
            raise CommandError(unknown_name("op", op, known))
    charts = {"--plot": arguments.plot, "--plot-memory": arguments.plot_memory}
    for path in filter(None, [arguments.json, *charts.values()]):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise CommandError(f"cannot write {path}: it must be a file in a writable folder")
    for flag, path in charts.items():
        if path:
            require("docs", "matplotlib")
            if path.suffix not in (".svg", ".png", ".pdf"):
                raise CommandError(f"{flag} must end in .svg, .png or .pdf, got {path}")


def _resized(sizes: Any, arguments: argparse.Namespace) -> Any:
    changes = {name: getattr(arguments, name) for name in ("rows", "width", "dtype")}
    if arguments.classes:
        changes["logits"] = sizes.logits[0], arguments.classes
        changes["heads"] = tuple((*head[:2], arguments.classes) for head in sizes.heads)
    return dataclasses.replace(sizes, **{name: x for name, x in changes.items() if x})


def _chosen(sizes: Any, arguments: argparse.Namespace) -> list[Any]:
    from jaxrules._commands.bench.workloads import workloads

    order = {op: place for place, op in enumerate(pages)}
    found = sorted(workloads(sizes, arguments.scale), key=lambda w: order.get(w.op, len(order)))
    return [each for each in found if not arguments.ops or each.op in arguments.ops]


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    results = _estimated(arguments) if arguments.target else _measured(arguments)
    print(report.table_of_estimates(results) if arguments.target else report.table(results))
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    if arguments.plot:
        plots.plot_speed(results, arguments.plot)
    if arguments.plot_memory:
        plots.plot_memory(results, arguments.plot_memory)
    return 0


def _estimated(arguments: argparse.Namespace) -> dict[str, Any]:
    target = arguments.target
    require_compiler(target)
    jax.config.update("jax_platforms", "cpu")  # or JAX looks for the compiler's device
    from tqdm import tqdm

    from jaxrules._commands.bench import workloads
    from jaxrules._commands.bench.estimates.compare import compare

    sizes = _resized(workloads.sizes_for(TARGETS[target].platform), arguments)
    chosen = [each for each in _chosen(sizes, arguments) if not each.skips_work]
    progress = tqdm(chosen, unit="op", leave=False, disable=None)
    return {
        "device": f"Estimates for {device_of(target).device_kind}, JAX {jax.__version__}",
        "target": target,
        "estimated": True,
        "dtype": sizes.dtype,
        "rivals": {},
        "rows": [row for workload in progress for row in compare(workload, target)],
    }


def _measured(arguments: argparse.Namespace) -> dict[str, Any]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch goes first
    prepare_for_timing()
    from tqdm import tqdm

    from jaxrules._commands.bench import pytorch, workloads
    from jaxrules._commands.bench.floors import Rates

    platform = jax.default_backend()
    usual = workloads.sizes_for(platform)
    sizes = _resized(usual, arguments)
    chosen = _chosen(sizes, arguments)
    rivals = pytorch.time_rivals(chosen, platform, arguments.seconds)
    compiled = _compiled(chosen)
    rates = Rates.measure(usual.rows, usual.width, sizes.dtype, arguments.seconds)

    rows = []
    progress = tqdm(compiled, "timing", unit="op", leave=False, disable=None)
    for programs, theirs in zip(progress, rivals["seconds"], strict=True):
        extra = {f"{name}_seconds": seconds for name, seconds in theirs.items()}
        rows += [row | extra for row in programs.measure(arguments.seconds)]
    rates = rates.raised_to(rows)

    return {
        "device": describe_device(),
        "dtype": sizes.dtype,
        "rivals": rivals["versions"],
        **dataclasses.asdict(rates),
        "rows": [row | {"floor_seconds": rates.floor(row)} for row in rows],
    }


def _compiled(chosen: list[Any]) -> list[Any]:
    """All of it is compiled before anything is timed."""
    from tqdm import tqdm

    from jaxrules._commands.bench.measure import Programs

    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        tracing = tqdm(chosen, "tracing", unit="op", leave=False, disable=None)
        found = [Programs.start(each, pool) for each in tracing]
        for each in tqdm(found, "compiling", unit="op", leave=False, disable=None):
            each.wait()
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C should not wait for the whole queue
    return found
