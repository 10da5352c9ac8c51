"""A row of the benchmark: an op at a realistic size, beside what people use today."""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from jaxrules._specs.operands import Operand, matrix

Function = Callable[..., Any]


@dataclass(frozen=True)
class Workload:
    op: str
    size: str
    operands: tuple[Any, ...]  # `Operand`s, or functions from a random key to a pytree
    ours: Function
    baseline: Function
    variant: str = ""
    flops: float = 0  # of the matrix products that both passes need
    timed: bool = True  # else it is only compiled, for its memory
    implementations: tuple[str, ...] = ()  # named ones to try beside the default
    unread_bytes: int = 0  # of the operands, which the floor leaves out
    is_elementwise: bool = False
    skips_work: bool = False  # by its data, which an estimate cannot see


@dataclass(frozen=True)
class Sizes:
    dtype: str
    rows: int
    width: int
    logits: tuple[int, int]
    heads: tuple[tuple[int, int, int], ...]  # the fused loss's tokens, width and classes
    attention: tuple[int, int, int, int]
    images: tuple[int, int, int, int] = field(kw_only=True)


# From the op, the sizes and a factor for the rows, tokens or batch, to the op's workloads.
Benchmark = Callable[[Function, Sizes, int], Iterator[Workload]]


def size_label(*numbers: int) -> str:
    return "×".join(map(str, numbers))


def by_row(
    baseline: Function,
    *operands: Callable[..., Operand],
    variant: str = "",
    is_elementwise: bool = False,
    **options: Any,
) -> Benchmark:
    """On rows × width. The operands are by default one `matrix`. Only the op gets `options`."""

    def benchmark(op: Function, sizes: Sizes, scale: int) -> Iterator[Workload]:
        shape = sizes.rows * scale, sizes.width
        yield Workload(
            op.__name__,
            size_label(*shape),
            tuple(each(shape, sizes.dtype) for each in operands or [matrix]),
            partial(op, **options),
            baseline,
            variant,
            is_elementwise=is_elementwise,
        )

    return benchmark


by_entry = partial(by_row, is_elementwise=True)


def between_layers(baseline: Function) -> Benchmark:
    """In an MLP of plain products, on four sequences. XLA may compile an op otherwise there."""

    def benchmark(op: Function, sizes: Sizes, scale: int) -> Iterator[Workload]:
        length, wide, narrow = -(-sizes.rows * scale // 4), sizes.width, -(-sizes.width // 4)
        yield Workload(
            op.__name__,
            size_label(4, length, narrow, wide),
            (
                Operand((4, length, narrow), sizes.dtype),
                Operand((narrow, wide), sizes.dtype, "weight"),
                Operand((wide, narrow), sizes.dtype, "weight"),
            ),
            lambda x, first, second: op(x @ first) @ second,
            lambda x, first, second: baseline(x @ first) @ second,
            "in an MLP",
            flops=12 * 4 * length * narrow * wide,
        )

    return benchmark


def from_optax(name: str) -> Function:
    """Imported when it is called, as only the benchmark needs optax."""
    return lambda *args: getattr(importlib.import_module("optax"), name)(*args)
