"""The recurrence `h_t = a_t ⊙ h_{t−1} + b_t`, and the same one run backwards for its gradient.

A single state has the rank of all of them, with the size 1 along `axis`.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrules._core.dispatch import dispatch

Step = tuple[Array, Array]


def recur(a: Array, b: Array, initial: Array, axis: int, reverse: bool = False) -> Array:
    """Every state. The arrays broadcast."""
    a, b = jnp.broadcast_arrays(a, b)
    initial = _as_state_of(b, initial, axis)
    in_turn = partial(_in_turn, axis=axis, reverse=reverse)
    if jax.export.is_symbolic_dim(b.shape[axis]) or b.shape[axis] < 2:
        return in_turn(a, b, initial)
    return dispatch(partial(_in_parallel, axis=axis, reverse=reverse), cpu=in_turn)(a, b, initial)


def _in_turn(a: Array, b: Array, initial: Array, axis: int, reverse: bool) -> Array:
    def step(h: Array, token: Step) -> Step:
        h = token[0] * h + token[1]
        return h, h

    tokens = jnp.moveaxis(a, axis, 0), jnp.moveaxis(b, axis, 0)
    return jnp.moveaxis(lax.scan(step, initial.squeeze(axis), tokens, reverse=reverse)[1], 0, axis)


def _in_parallel(a: Array, b: Array, initial: Array, axis: int, reverse: bool) -> Array:
    """Two steps in a row are one step of the same kind, so `log(length)` rounds do them all."""

    def compose(first: Step, second: Step) -> Step:
        return second[0] * first[0], second[0] * first[1] + second[1]

    axis %= b.ndim
    is_first = lax.broadcasted_iota(int, b.shape, axis) == (b.shape[axis] - 1 if reverse else 0)
    b = jnp.where(is_first, a * initial + b, b)
    return lax.associative_scan(compose, (a, b), reverse, axis)[1]


def _as_state_of(states: Array, state: Array, axis: int) -> Array:
    shape = list(states.shape)
    shape[axis] = 1
    return jnp.broadcast_to(state, shape)


def delayed(x: Array, first: Array, axis: int, reverse: bool = False) -> Array:
    """For each step, the entry of the step before it. The first step gets `first`."""
    first = _as_state_of(x, first, axis)
    joined = jnp.concatenate([x, first] if reverse else [first, x], axis)
    return lax.slice_in_dim(joined, int(reverse), x.shape[axis] + reverse, axis=axis)


def recur_backward(dh: Array, a: Array, dlast: Array, axis: int, reverse: bool = False) -> Step:
    """`db_t = dh_t + a_{t+1} ⊙ db_{t+1}`, which starts from `dlast`, and the initial state's."""
    a, dlast = jnp.broadcast_to(a, dh.shape), _as_state_of(dh, dlast, axis)
    if dh.shape[axis] == 0:
        return dh, dlast
    db = recur(delayed(a, jnp.ones_like(dlast), axis, not reverse), dh, dlast, axis, not reverse)
    return db, lax.index_in_dim(a * db, -1 if reverse else 0, axis)
