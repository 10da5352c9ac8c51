"""Measures one workload: time, temporary memory and saved bytes."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrules._commands.timing import median_seconds, scratch_bytes
from jaxrules._core.tangents import of_some
from jaxrules._specs.operands import Operand
from jaxrules._specs.workload import Workload

Row = dict[str, Any]


def _bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _vjp(f: Callable[..., Any], workload: Workload, *args: Any) -> tuple[Any, Any]:
    operands = enumerate(workload.operands)
    perturbed = {i: args[i] for i, each in operands if getattr(each, "differentiated", True)}
    return jax.vjp(of_some(f, args), perturbed)


def both_passes(f: Callable[..., Any], workload: Workload, dy: Any, *args: Any) -> tuple[Any, Any]:
    y, vjp = _vjp(f, workload, *args)
    # As in a network, the backward pass cannot start before the forward has ended.
    y, dy = lax.optimization_barrier((y, dy))
    return y, vjp(jax.tree.map(lambda dy, y: dy.astype(y.dtype), dy, y))


def cotangent(y: Any) -> jax.Array:
    """It is random, but 1 for a loss, as in training. The compiler never sees its value."""
    return Operand(y.shape, y.dtype.name)(jax.random.key(9)) if y.shape else jnp.ones((), y.dtype)


def draw(workload: Workload) -> list[Any]:
    return [each(jax.random.key(i)) for i, each in enumerate(workload.operands)]


def contenders(workload: Workload, shapes: list[Any]) -> dict[str, Callable[..., Any]]:
    """The baseline, the default implementation, and each named one that takes the call."""
    found = {"baseline": workload.baseline, "default": workload.ours}
    for name in workload.implementations:
        named = partial(workload.ours, implementation=name)
        try:
            jax.eval_shape(named, *shapes)
        except ValueError:  # how an op says that an implementation cannot run
            continue
        found[name] = named
    return found


def labels(workload: Workload, contender: str) -> Row:
    implementation = None if contender == "default" else contender
    return {
        "op": workload.op,
        "variant": workload.variant,
        "implementation": implementation,
        "size": workload.size,
    }


@dataclass(frozen=True)
class Programs:
    """A workload's contenders. Compiling takes most of a run, so it goes on in other threads."""

    workload: Workload
    compiled: dict[str, Future[Any]]
    arguments: Future[Any] | None  # the program that draws them
    saved_bytes: dict[str, int]
    moved_bytes: int

    @classmethod
    def start(cls, workload: Workload, pool: Executor) -> "Programs":
        shapes = jax.eval_shape(partial(draw, workload))
        y = jax.eval_shape(workload.ours, *shapes)
        functions = contenders(workload, shapes)
        traced = {
            n: jax.jit(partial(both_passes, f, workload)).trace(y, *shapes)
            for n, f in functions.items()
        }
        saved = {
            n: _bytes(jax.eval_shape(partial(_vjp, f, workload), *shapes)[1])
            for n, f in functions.items()
        }
        compiled = {name: pool.submit(each.lower().compile) for name, each in traced.items()}
        drawn = jax.jit(lambda: (jax.tree.map(cotangent, y), *draw(workload)))
        arguments = pool.submit(drawn.lower().compile) if workload.timed else None
        # Each pass reads and writes its arrays once.
        moved = _bytes((shapes, y, traced["default"].out_info)) + saved["default"]
        return cls(workload, compiled, arguments, saved, moved - workload.unread_bytes)

    def wait(self) -> None:
        for each in filter(None, [*self.compiled.values(), self.arguments]):
            each.result()

    def measure(self, seconds: float) -> list[Row]:
        """A row for the default implementation, and one for each named one that can run here."""
        programs = {name: each.result() for name, each in self.compiled.items()}
        scratch = {name: scratch_bytes(each) for name, each in programs.items()}
        times: dict[str, float] = {}
        if self.arguments:
            arguments = self.arguments.result()()
            runs = {name: partial(each, *arguments) for name, each in programs.items()}
            times = median_seconds({name: run for name, run in runs.items() if _fits(run)}, seconds)
        return [
            {
                **labels(self.workload, name),
                "seconds": times.get(name),
                "baseline_seconds": times.get("baseline"),
                "moved_bytes": self.moved_bytes,
                "flops": self.workload.flops,
                "scratch_bytes": scratch[name],
                "baseline_scratch_bytes": scratch["baseline"],
                "saved_bytes": self.saved_bytes[name],
                "baseline_saved_bytes": self.saved_bytes["baseline"],
            }
            for name in programs
            if name != "baseline"
        ]


def _fits(run: Callable[[], Any]) -> bool:
    try:
        jax.block_until_ready(run())
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return False
    return True
