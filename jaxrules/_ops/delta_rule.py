"""Linear attention with a decay, and with the delta rule's correction."""

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.sharding import mesh_of, spec_of, with_auto_axes
from jaxrules._core.validation import as_array, as_integers, as_shaped, broadcastable_to
from jaxrules._formulas.decays import decays, decays_backward
from jaxrules._formulas.elementary import row_sum
from jaxrules._ops.recurrences import initial_state
from jaxrules._tilings.state_chunks import StateChunks


def _by_head(*arrays: Array) -> Iterator[Array]:
    """From `[..., tokens, heads, dim]` to a matrix for each head, or back."""
    return (x.swapaxes(-2, -3) for x in arrays)


def _column(x: Array) -> Array:
    """From `[..., tokens, heads]` to a column for each head."""
    return x.mT[..., None]


def _inverse_of_one_plus(A: Array) -> Array:
    """`(I + A)⁻¹` for a strictly lower triangular `A`, from diagonal blocks that double in size.

    Two blocks with the inverses `X` and `Y`, and `C` below and between them, get `−Y @ C @ X`
    there. Unlike the series in powers of `A`, this does not cancel when keys repeat.
    """
    i, j = (lax.broadcasted_iota(int, A.shape, A.ndim + axis) for axis in (-2, -1))
    matmul = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    T = jnp.where(i == j, 1, jnp.where(i ^ j == 1, -A, 0))
    for level in range(1, (A.shape[-1] - 1).bit_length()):
        T -= matmul(matmul(T, jnp.where((i ^ j) >> level == 1, A, 0)), T)
    return T


def _at_last_token(x: Array, like: Array) -> Array:
    """Zeros, with `x` for their last row."""
    row = lax.broadcasted_iota(int, like.shape, like.ndim - 2)
    return jnp.where(row == like.shape[-2] - 1, x, 0)


def gated_delta_rule_forward(
    query: Array, key: Array, value: Array, log_decay: Array, beta: Array | None, initial: Array
) -> tuple[Array, Array]:
    (Q, K, V), S = _by_head(query, key, value), initial
    gamma, D = decays(_column(log_decay))
    U = V  # Row `t` is what token `t` writes under its key.
    if beta is not None:
        beta, G = _column(beta), jnp.tril(D * (K @ K.mT), -1)
        U = _inverse_of_one_plus(beta * G) @ (beta * (V - gamma * (K @ S)))
    (y,) = _by_head(gamma * (Q @ S) + (D * (Q @ K.mT)) @ U)
    return y, gamma[..., -1:, :] * S + (D[..., -1:, :].mT * K).mT @ U


def gated_delta_rule_backward(
    dy: tuple[Array, Array],
    query: Array,
    key: Array,
    value: Array,
    log_decay: Array,
    beta: Array | None,
    initial: Array,
) -> tuple[Array | None, ...]:
    (dY, Q, K, V), S, dlast = _by_head(dy[0], query, key, value), initial, dy[1]
    gamma, D = decays(_column(log_decay))
    gamma_last, D_last, P = gamma[..., -1:, :], D[..., -1:, :].mT, D * (Q @ K.mT)
    U = V
    if beta is not None:
        beta, G, R = _column(beta), jnp.tril(D * (K @ K.mT), -1), V - gamma * (K @ S)
        T = _inverse_of_one_plus(beta * G)
        U = T @ (beta * R)

    # The outputs read the initial state and `U`, as attention without a softmax would.
    dU = P.mT @ dY + (D_last * K) @ dlast
    dP = dY @ U.mT
    dQ_from_state, dK_from_last = gamma * (dY @ S.mT), D_last * (U @ dlast.mT)
    dQ = (D * dP) @ K + dQ_from_state
    dK = (D * dP).mT @ Q + dK_from_last
    dS = (gamma * Q).mT @ dY + gamma_last * dlast
    dlog_gamma = row_sum(Q * dQ_from_state)
    dlog_gamma += _at_last_token(gamma_last * jnp.sum(S * dlast, (-2, -1), keepdims=True), gamma)
    dlog_D = P * dP + _at_last_token(row_sum(K * dK_from_last).mT, D)
    dV, dbeta = dU, None

    if beta is not None:  # Then `U` solves `(I + beta·G) @ U = B`, where `B = beta·R`.
        dB = T.mT @ dU
        dA = -jnp.tril(dB @ U.mT, -1)
        dbeta = (row_sum(dB * R) + row_sum(dA * G))[..., 0].mT
        dV, dG = beta * dB, beta * dA
        dK_from_state = -gamma * (dV @ S.mT)
        dK += (D * dG + (D * dG).mT) @ K + dK_from_state
        dS -= (gamma * K).mT @ dV
        dlog_gamma += row_sum(K * dK_from_state)
        dlog_D += G * dG

    return *_by_head(dQ, dK, dV), decays_backward(dlog_gamma, dlog_D)[..., 0].mT, dbeta, dS


def gated_delta_rule_reference(
    query: Array,
    key: Array,
    value: Array,
    log_decay: Array,
    beta: Array | None = None,
    initial: Array | None = None,
    *,
    segment_ids: Array | None = None,
) -> tuple[Array, Array]:
    def step(S: Array, token: list[Array]) -> tuple[Array, Array]:
        q, k, v, decay, *rate = token
        S = decay[..., None] * S
        if rate:
            v = rate[0] * (v - (S * k[..., None]).sum(-2))
        S = S + k[..., None] * v[..., None, :]
        return S, (S * q[..., None]).sum(-2)

    decay = jnp.exp(log_decay)
    if segment_ids is not None:
        goes_on = jnp.diff(segment_ids, prepend=segment_ids[..., :1]) == 0
        decay = decay * jnp.broadcast_to(goes_on[..., None], decay.shape)
    arrays = [query, key, value, decay[..., None], *([] if beta is None else [beta[..., None]])]
    dtype = jnp.result_type(*arrays, 0 if initial is None else initial)
    shape = (*key.shape[:-3], *key.shape[-2:], value.shape[-1])
    S = jnp.broadcast_to(jnp.asarray(0 if initial is None else initial, dtype), shape)
    S, y = lax.scan(step, S, [jnp.moveaxis(each, -3, 0) for each in arrays])
    return jnp.moveaxis(y, 0, -3), S


GATED_DELTA_RULE = declare(
    gated_delta_rule_forward,
    gated_delta_rule_backward,
    StateChunks(like="value", axis=-3, key="key", sizes={"cpu": 32, "gpu": 64, "tpu": 128}),
    reference=gated_delta_rule_reference,
    notes="""A NaN or an infinity reaches every token of its chunk and all later ones, whatever
    their segment.""",
)


def _forgetting_between_segments(log_decay: Array, ids: Array) -> Array:
    """`log_decay`, but with a decay of 0 at each token whose id is not that of the one before."""
    goes_on = ids == jnp.concatenate([ids[..., :1], ids[..., :-1]], -1)
    return jnp.where(goes_on[..., None], log_decay, -1e4)  # `debug_infs` would object to −∞.


@register(GATED_DELTA_RULE)
def gated_delta_rule(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    log_decay: ArrayLike,
    beta: ArrayLike | None = None,
    initial: ArrayLike | None = None,
    *,
    segment_ids: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """The recurrence of Gated DeltaNet, or without `beta` that of Mamba-2 and linear attention.

    Each head has a state matrix `S`. A token with the query `q`, the key `k` and the value `v`
    first decays it, `S ← exp(log_decay)·S`, then updates it, `S ← S + beta·outer(k, v − Sᵀ @ k)`,
    and outputs `y = Sᵀ @ q`. The op does not scale, normalize or gate anything else.

    Backward: each chunk of 32 to 128 tokens is a few matrix products and one triangular system,
    whose transposes give the gradients. The op saves its inputs and one state for each chunk, and
    passes `dS` from the last chunk to the first.

    A padding token leaves the state unchanged if its `log_decay` and its key are 0. Padding must be
    finite, because a NaN reaches its whole chunk and all later tokens, even in other segments.
    Shard the batch or the heads: a sharded length axis is gathered.

    Args:
        query: The queries, of shape `[..., length, heads, d_k]`, for any length.
        key: The keys, with the shape of `query`. With `beta`, normalize them: the state stays
            bounded only if `beta·‖k‖² ≤ 2`.
        value: The values, of shape `[..., length, heads, d_v]`.
        log_decay: The logarithm of each token's decay, of shape `[..., length, heads]`. It is
            usually at most 0, and may be very negative. `-inf` resets the state.
        beta: The step size of each update, of shape `[..., length, heads]`. With None, a token only
            adds to the state: `S ← S + outer(k, v)`.
        initial: The state before the first token, which broadcasts to `[..., heads, d_k, d_v]`, or
            None for zeros. To continue a sequence, pass the last state of the previous call.
        segment_ids: For packed sequences, integers that broadcast to `[..., length]`. Where the id
            changes, the state is reset to zeros. The first segment starts from `initial`.

    Returns:
        The pair of `y`, with the shape of `value`, and the last state, of shape
        `[..., heads, d_k, d_v]`. The state is at least float32 within a call, but is returned in
        the dtype of `y`. To avoid rounding it between half-precision calls, pass a float32
        `initial`, which makes both outputs float32.

    Examples:
        >>> key, value = jnp.ones((2, 1, 1)), jnp.array([3.0, 5.0]).reshape(2, 1, 1)
        >>> no_decay, beta = jnp.zeros((2, 1)), jnp.ones((2, 1))
        >>> print(jaxrules.gated_delta_rule(key, key, value, no_decay, beta)[0].ravel())
        [3. 5.]
        >>> print(jaxrules.gated_delta_rule(key, key, value, no_decay)[0].ravel())
        [3. 8.]
    """
    op = "gated_delta_rule"
    query, value = as_array(op, "query", query), as_array(op, "value", value)
    if query.ndim < 3:
        raise ValueError(f"{op}: `query` must be [..., length, heads, d_k], got {query.shape}")
    key, per_head = as_shaped(op, "key", key, query.shape, "that of `query`"), query.shape[:-1]
    if value.shape[:-1] != per_head:
        raise ValueError(
            f"{op}: `value` must have query's axes {per_head} before its last, got {value.shape}"
        )
    log_decay = as_shaped(op, "log_decay", log_decay, per_head, "[..., length, heads]")
    beta = None if beta is None else as_shaped(op, "beta", beta, per_head, "[..., length, heads]")
    shape = (*query.shape[:-3], *query.shape[-2:], value.shape[-1])
    initial = initial_state(op, initial, shape, query, key, value, log_decay, beta)
    if segment_ids is not None:
        ids = as_integers(op, "segment_ids", segment_ids)
        ids = broadcastable_to(op, "segment_ids", ids, per_head[:-1])
        layout = mesh_of(log_decay, ids), PartitionSpec(*spec_of(log_decay))
        log_decay = with_auto_axes(_forgetting_between_segments, *layout)(log_decay, ids)
    return GATED_DELTA_RULE(query, key, value, log_decay, beta, jnp.broadcast_to(initial, shape))
