"""Which implementation runs a call."""

from typing import Literal

from jax import Array

from jaxrules._maths import Axes
from jaxrules._validation import as_choice

Implementation = Literal["xla", "mosaic"] | None


def choose(
    op: str, implementation: Implementation, x: Array, axis: Axes, *, masked: bool = False
) -> str:
    """The implementation for rows of `x` along `axis`. A named one that cannot run raises."""
    as_choice(op, "implementation", implementation, (None, "xla"))
    return "xla"
