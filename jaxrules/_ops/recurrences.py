"""Recurrences in which each entry of the state decays on its own."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrules._core.dtypes import promoted_float
from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.sharding import spec_of
from jaxrules._core.validation import (
    as_array,
    as_axis,
    as_flag,
    as_shaped,
    broadcastable_to,
    broadcasting,
    with_rank,
)
from jaxrules._formulas.elementary import Axes
from jaxrules._formulas.recurrence import delayed, recur, recur_backward
from jaxrules._tilings.state_chunks import StateChunks


def linear_recurrence_forward(
    a: Array, b: Array, initial: Array, *, axis: Axes, reverse: bool
) -> Array:
    return recur(a, b, initial, axis[0], reverse)


def linear_recurrence_backward(
    dy: Array, a: Array, initial: Array, y: Array, *, axis: Axes, reverse: bool
) -> tuple[Array, Array, Array]:
    db, dinitial = recur_backward(dy, a, jnp.zeros_like(initial), axis[0], reverse)
    da = db * delayed(y, initial, axis[0], reverse)
    return da, db, dinitial


def linear_recurrence_reference(
    a: Array, b: Array, initial: Array | None = None, *, axis: int = -2, reverse: bool = False
) -> Array:
    def step(h: Array, token: tuple[Array, Array]) -> tuple[Array, Array]:
        h = token[0] * h + token[1]
        return h, h

    dtype = jnp.result_type(a, b, 1.0 if initial is None else 1.0 * initial)
    a, b = (jnp.moveaxis(x, axis, 0).astype(dtype) for x in jnp.broadcast_arrays(a, b))
    h = jnp.broadcast_to(jnp.asarray(0 if initial is None else initial, dtype), b.shape[1:])
    return jnp.moveaxis(lax.scan(step, h, (a, b), reverse=reverse)[1], 0, axis)


LINEAR_RECURRENCE = declare(
    linear_recurrence_forward,
    linear_recurrence_backward,
    layout=lambda a, b, **_: tuple(y or x for x, y in zip(spec_of(a), spec_of(b), strict=True)),
    reference=linear_recurrence_reference,
)


def initial_state(op: str, initial: Any, shape: tuple[int, ...], *data: Array | None) -> Array:
    """`initial` with the rank of `shape`, or a 0 that leaves the result's dtype to the `data`."""
    state = jnp.zeros((), promoted_float(*data)) if initial is None else initial
    return broadcastable_to(op, "initial", as_array(op, "initial", state), shape)


@register(LINEAR_RECURRENCE)
def linear_recurrence(
    a: ArrayLike,
    b: ArrayLike,
    initial: ArrayLike | None = None,
    *,
    axis: int = -2,
    reverse: bool = False,
) -> Array:
    """All states of the recurrence `h[t] = a[t] ⊙ h[t − 1] + b[t]`.

    This is the core of the RG-LRU and the minGRU, and also computes discounted returns. The state
    is at least float32 within a call. Shard the batch or the channels: a sharded `axis` is
    gathered.

    Backward: the same recurrence runs in the other direction,
    `db[t] = dy[t] + a[t + 1] ⊙ db[t + 1]`, and `da[t] = db[t] ⊙ h[t − 1]`. The op saves the factors
    and the states.

    Args:
        a: The factors, which broadcast with `b`, so that one factor may serve every step. Nothing
            is divided by them, so they may be tiny, 0 or negative. A factor of 0 resets the state,
            which separates packed sequences.
        b: The input that each step adds.
        initial: The state before the first step, or None for zeros. It broadcasts to the result's
            shape without `axis`.
        axis: The time axis, in the shape that `a` and `b` broadcast to.
        reverse: Whether to start from the end, `h[t] = a[t] ⊙ h[t + 1] + b[t]`.

    Returns:
        The states, in the shape that `a` and `b` broadcast to.

    Examples:
        >>> rewards = jnp.array([0.0, 0.0, 8.0])
        >>> print(jaxrules.linear_recurrence(0.5, rewards, axis=0, reverse=True))
        [2. 4. 8.]
    """
    op = "linear_recurrence"
    a, b = broadcasting(op, a=a, b=b)
    shape = jnp.broadcast_shapes(a.shape, b.shape)
    axis, reverse = as_axis(op, axis, shape), as_flag(op, "reverse", reverse)
    initial = initial_state(op, initial, shape[:axis] + shape[axis + 1 :], a, b)
    arrays = with_rank(a, len(shape)), with_rank(b, len(shape)), jnp.expand_dims(initial, axis)
    return LINEAR_RECURRENCE(*arrays, axis=(axis - len(shape),), reverse=reverse)


# Within the selective scan's rule, arrays are `[..., tokens, N, D]`. The many channels come last,
# where they fill a processor's vectors.
TOKENS, STATE, CHANNELS = -3, -2, -1


def _by_channel(x: Array) -> Array:
    return x[..., None, :]


def _by_state(x: Array) -> Array:
    return x[..., None]


def _as_one_token(state: Array) -> Array:
    return state.mT[..., None, :, :]


def _rates(a: Array, x: Array) -> Array:
    """`a`, held finite: a rate of −∞ would make NaN of a step of 0, and of a gradient of 0."""
    return with_rank(jnp.maximum(a.mT, jnp.finfo(a.dtype).min), x.ndim + 1)


def _states(x: Array, delta: Array, a: Array, b: Array, initial: Array) -> tuple[Array, Array]:
    """The decays, and the state after each token."""
    decay = jnp.exp(_by_channel(delta) * _rates(a, x))
    written = _by_channel(delta * x) * _by_state(b)
    return decay, recur(decay, written, _as_one_token(initial), TOKENS)


def selective_scan_forward(
    x: Array, delta: Array, a: Array, b: Array, c: Array, initial: Array
) -> tuple[Array, Array]:
    _, h = _states(x, delta, a, b, initial)
    return jnp.sum(h * _by_state(c), STATE), h[..., -1, :, :].mT


def selective_scan_backward(
    dy: tuple[Array, Array], x: Array, delta: Array, a: Array, b: Array, c: Array, initial: Array
) -> tuple[Array, ...]:
    dread, dlast = _by_channel(dy[0]), _as_one_token(dy[1])
    decay, h = _states(x, delta, a, b, initial)
    dh, dinitial = recur_backward(dread * _by_state(c), decay, dlast, TOKENS)
    dlog_decay = dh * decay * delayed(h, _as_one_token(initial), TOKENS)
    dinput = jnp.sum(dh * _by_state(b), STATE)  # The input is `delta·x`.
    dx = dinput * delta
    ddelta = dinput * x + jnp.sum(dlog_decay * _rates(a, x), STATE)
    da = jnp.sum(dlog_decay * _by_channel(delta), range(h.ndim - 2)).mT
    db = jnp.sum(dh * _by_channel(delta * x), CHANNELS)
    dc = jnp.sum(dread * h, CHANNELS)
    return dx, ddelta, da, db, dc, dinitial[..., 0, :, :].mT


def selective_scan_reference(
    x: Array, delta: Array, a: Array, b: Array, c: Array, initial: Array | None = None
) -> tuple[Array, Array]:
    def step(h: Array, token: list[Array]) -> tuple[Array, Array]:
        x, delta, b, c = token
        decay = jnp.exp(jnp.einsum("...d,dn->...dn", delta, a))
        h = decay * h + (delta * x)[..., None] * b[..., None, :]
        return h, (h * c[..., None, :]).sum(-1)

    dtype = jnp.result_type(x, delta, a, b, c, 1.0 if initial is None else 1.0 * initial)
    h = jnp.asarray(0 if initial is None else initial, dtype)
    tokens = [jnp.moveaxis(each, -2, 0) for each in (x, delta, b, c)]
    h, y = lax.scan(step, jnp.broadcast_to(h, (*x.shape[:-2], *a.shape)), tokens)
    return jnp.moveaxis(y, 0, -2), h


SELECTIVE_SCAN = declare(
    selective_scan_forward,
    selective_scan_backward,
    # A CPU keeps a chunk's states in its cache, and an accelerator needs work for each kernel.
    StateChunks(
        like="x", axis=-2, key="b", sizes={"cpu": 32, "gpu": 128, "tpu": 128}, shared=("a",)
    ),
    reference=selective_scan_reference,
)


@register(SELECTIVE_SCAN)
def selective_scan(
    x: ArrayLike,
    delta: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike,
    initial: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Mamba's selective scan, without its skip connection and its gate.

    Each of the `D` channels has a state of `N` entries. For one channel,
    `h[t] = exp(delta[t]·a) ⊙ h[t − 1] + delta[t]·x[t]·b[t]` and `y[t] = Σ(h[t] ⊙ c[t])`. Shard the
    batch or the channels: a sharded length axis is gathered.

    Backward: `dh[t] = dy[t]·c[t] + exp(delta[t + 1]·a) ⊙ dh[t + 1]`, from the last token to the
    first. The op saves its inputs and one state for each chunk of 32 to 128 tokens, and recomputes
    the other states.

    Args:
        x: The input, of shape `[..., length, D]`, for any length.
        delta: The step sizes, after any softplus, with the shape of `x`. A step of 0 leaves the
            state unchanged, which is how to mask padding. The padding's values must be finite.
        a: The decay rates, of shape `[D, N]`. In Mamba they are negative.
        b: The input projection of each token, of shape `[..., length, N]`.
        c: The output projection of each token, of shape `[..., length, N]`.
        initial: The state before the first token, which broadcasts to `[..., D, N]`, or None for
            zeros. To continue a sequence, pass the last state of the previous call.

    Returns:
        The pair of `y`, with the shape of `x`, and the last state, of shape `[..., D, N]`. The
        state is at least float32 within a call, but is returned in the dtype of `y`. To avoid
        rounding it between half-precision calls, pass a float32 `initial`, which makes both outputs
        float32.

    Examples:
        >>> ones, a = jnp.ones((3, 1)), jnp.log(jnp.array([[0.5]]))
        >>> y, last = jaxrules.selective_scan(ones, ones, a, ones, ones)
        >>> print(y[:, 0])
        [1.   1.5  1.75]
    """
    op = "selective_scan"
    x, a = as_array(op, "x", x), as_array(op, "a", a)
    if x.ndim < 2:
        raise ValueError(f"{op}: `x` must be [..., length, D], got {x.shape}")
    if a.ndim != 2 or a.shape[0] != x.shape[-1]:
        raise ValueError(f"{op}: `a` must be [D, N] with x's D = {x.shape[-1]}, got {a.shape}")
    delta = as_shaped(op, "delta", delta, x.shape, "that of `x`")
    by_state = (*x.shape[:-1], a.shape[1]), "[..., length, N]"
    b, c = as_shaped(op, "b", b, *by_state), as_shaped(op, "c", c, *by_state)
    shape = (*x.shape[:-2], *a.shape)
    initial = initial_state(op, initial, shape, x, delta, a, b, c)
    return SELECTIVE_SCAN(x, delta, a, b, c, jnp.broadcast_to(initial, shape))
