"""Ops in which one array gates others."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.validation import as_flag, broadcasting
from jaxrules._formulas.elementary import gelu, gelu_grad, sigmoid, sigmoid_grad, silu, silu_grad
from jaxrules._ops.activations import gelu_reference


def skip_gate_forward(gate: Array, branch: Array, skip: Array) -> Array:
    return sigmoid(gate) * branch + sigmoid(-gate) * skip


def skip_gate_backward(dy: Array, gate: Array, branch: Array, skip: Array) -> tuple[Array, ...]:
    dgate = dy * sigmoid_grad(gate) * (branch - skip)
    dbranch = dy * sigmoid(gate)
    dskip = dy * sigmoid(-gate)
    return dgate, dbranch, dskip


def skip_gate_reference(gate: Array, branch: Array, skip: Array) -> Array:
    openness = 1 / (1 + jnp.exp(-1.0 * gate))
    return openness * branch + (1 - openness) * skip


SKIP_GATE = declare(
    skip_gate_forward,
    skip_gate_backward,
    materialized_gradients=("gate",),
    reference=skip_gate_reference,
    is_linear=True,
)


@register(SKIP_GATE)
def skip_gate(gate: ArrayLike, branch: ArrayLike, skip: ArrayLike) -> Array:
    """A gated skip connection, `s ⊙ branch + (1 − s) ⊙ skip`, where `s = sigmoid(gate)`.

    Backward: `dgate = dy ⊙ s ⊙ (1 − s) ⊙ (branch − skip)`, `dbranch = dy ⊙ s` and
    `dskip = dy ⊙ (1 − s)`.

    Args:
        gate: The gate's logit. A large value selects `branch`, and a very negative one `skip`.
        branch: The output of the layer that may be skipped.
        skip: The value that bypasses it. The three arrays broadcast together.

    Returns:
        An array of the broadcast shape.

    Examples:
        >>> print(jax.grad(jaxrules.skip_gate)(0.0, 3.0, 1.0))
        0.5
    """
    return SKIP_GATE(*broadcasting("skip_gate", gate=gate, branch=branch, skip=skip))


def swiglu_forward(gate: Array, up: Array) -> Array:
    return silu(gate) * up


def swiglu_backward(dy: Array, gate: Array, up: Array) -> tuple[Array, Array]:
    dgate = dy * silu_grad(gate) * up
    dup = dy * silu(gate)
    return dgate, dup


SWIGLU = declare(
    swiglu_forward,
    swiglu_backward,
    materialized_gradients=("gate", "up"),
    reference=lambda gate, up: gate / (1 + jnp.exp(-1.0 * gate)) * up,
    is_linear=True,
)


@register(SWIGLU)
def swiglu(gate: ArrayLike, up: ArrayLike) -> Array:
    """The gated unit of Llama's MLP, `silu(gate) ⊙ up`.

    Backward: `dgate = dy ⊙ silu′(gate) ⊙ up` and `dup = dy ⊙ silu(gate)`. The op saves only its
    inputs.

    Args:
        gate: The projection that goes through the activation.
        up: The projection that it multiplies. The two broadcast together.

    Returns:
        An array of the broadcast shape.

    Examples:
        >>> print(jax.grad(jaxrules.swiglu)(0.0, 3.0))
        1.5
    """
    return SWIGLU(*broadcasting("swiglu", gate=gate, up=up))


def geglu_forward(gate: Array, up: Array, *, approximate: bool) -> Array:
    return gelu(gate, approximate) * up


def geglu_backward(dy: Array, gate: Array, up: Array, *, approximate: bool) -> tuple[Array, Array]:
    dgate = dy * gelu_grad(gate, approximate) * up
    dup = dy * gelu(gate, approximate)
    return dgate, dup


GEGLU = declare(
    geglu_forward,
    geglu_backward,
    materialized_gradients=("gate", "up"),
    reference=lambda gate, up, approximate=False: gelu_reference(gate, approximate) * up,
    is_linear=True,
)


@register(GEGLU)
def geglu(gate: ArrayLike, up: ArrayLike, approximate: bool = False) -> Array:
    """The gated unit of Gemma's MLP, `gelu(gate) ⊙ up`.

    Backward: `dgate = dy ⊙ gelu′(gate) ⊙ up` and `dup = dy ⊙ gelu(gate)`. The op saves only its
    inputs.

    Args:
        gate: The projection that goes through the activation.
        up: The projection that it multiplies. The two broadcast together.
        approximate: Whether to use the tanh approximation of the GELU.

    Returns:
        An array of the broadcast shape.

    Examples:
        >>> print(jax.grad(jaxrules.geglu)(0.0, 3.0))
        1.5
    """
    approximate = as_flag("geglu", "approximate", approximate)
    return GEGLU(*broadcasting("geglu", gate=gate, up=up), approximate=approximate)
