"""A lower bound for each row's time: its bytes or its products, at the device's best rate."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp

from jaxrules._commands.bench.measure import Row
from jaxrules._commands.timing import median_seconds
from jaxrules._specs.operands import Operand


@dataclass(frozen=True)
class Rates:
    """What the device does at best."""

    bytes_per_second: float
    flops_per_second: float

    @classmethod
    def measure(cls, rows: int, width: int, dtype: str, seconds: float) -> "Rates":
        key = jax.random.key(0)
        x, weight = Operand((rows, width), dtype)(key), Operand((width, width), dtype)(key)
        # In place, because a CPU spends longer on fresh pages than on the copy.
        negate, buffer = jax.jit(jnp.negative, donate_argnums=0), [x + 0]

        def copy() -> jax.Array:
            buffer[0] = negate(buffer[0])
            return buffer[0]

        times = median_seconds(
            {"copy": copy, "matmul": partial(jax.jit(jnp.matmul), x, weight)}, seconds
        )
        return cls(2 * x.nbytes / times["copy"], 2 * x.size * width / times["matmul"])

    def raised_to(self, rows: Iterable[Row]) -> "Rates":
        """A machine's speed drifts, so any contender in any row may show a better rate."""
        timed = [(row, time) for row in rows for time in _times(row)]
        return Rates(
            max([self.bytes_per_second, *(row["moved_bytes"] / time for row, time in timed)]),
            max([self.flops_per_second, *(row["flops"] / time for row, time in timed)]),
        )

    def floor(self, row: Row) -> float | None:
        if not _times(row):
            return None
        return max(row["moved_bytes"] / self.bytes_per_second, row["flops"] / self.flops_per_second)


def _times(row: Row) -> list[float]:
    return [time for key, time in row.items() if key.endswith("seconds") and time]
