"""Which attention is recognised, and that it keeps the user's conventions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxrules
from tests.helpers import jit_value_and_vjp, scratch_bytes, value_and_vjp
from tests.kernels.flash_helpers import FOUR_ROUNDINGS, is_in, simulated
from tests.rewrite.compare import assert_near, assert_same, verdicts
from tests.rewrite.models import LENGTH, attention, causal, heads, normal

SHOWN = normal(2, 1, LENGTH, LENGTH) > 0
SHOWN[0, 0, 5:9] = False  # These queries see nothing.
CHECKED = ", and a run-time check that the mask is strong enough"


def ahead(z):
    return jnp.arange(z.shape[-1]) - jnp.arange(z.shape[-2])[:, None]


@pytest.mark.parametrize(
    ("scores", "options"),
    [
        (lambda z: z, ""),
        (causal, " with is_causal"),
        (lambda z: z + jnp.triu(jnp.full(z.shape[-2:], -jnp.inf), 1), " with is_causal"),
        (lambda z: z - 1e9 * (1 - jnp.tril(jnp.ones(z.shape[-2:]))), " with is_causal"),
        (lambda z: z * (b := jnp.tri(LENGTH)) - 1e10 * (1 - b), " with is_causal"),
        (lambda z: jnp.where(abs(ahead(z)) < 9, z, -1e30), " with local_window_size"),
        (lambda z: jnp.where(ahead(z) < 0, z, -1e30), " with mask"),
        (lambda z: jnp.where(ahead(z) % 2 == 0, z, -1e30), " with mask"),
        (lambda z: jnp.where(ahead(z) + jnp.arange(LENGTH) < 9, z, -1e30), " with mask"),
        (lambda z: causal(jnp.where(SHOWN, z, -1e30)), " with mask"),
        (lambda z: causal(jnp.where(SHOWN, z, -1e20)), " with mask" + CHECKED),
        (lambda z: causal(z, -1e4), " with is_causal" + CHECKED),
        (lambda z: z + jnp.where(SHOWN, 0, -1e9), " with bias"),
        (lambda z: causal(30 * jnp.tanh(z / 30)), " with is_causal, softcap"),
    ],
)
def test_finds_the_options(scores, options):
    assert verdicts(attention, heads(2), scores) == ["dot_product_attention" + options]


@pytest.mark.parametrize(
    "attend", [jax.nn.dot_product_attention, linen.dot_product_attention, nnx.dot_product_attention]
)
def test_finds_the_attention_of_jax_and_flax(attend):
    assert verdicts(attend, *heads(2), mask=SHOWN) == ["dot_product_attention with mask"]


def test_does_not_repeat_shared_keys():
    def repeated(q, k, v):
        return attention((q, jnp.repeat(k[:, :, :1], 2, 2), jnp.repeat(v[:, :, :1], 2, 2)))

    assert verdicts(repeated, *heads(2)) == ["dot_product_attention with grouped heads"]


def late_normalizer(qkv):
    q, k, v = qkv
    z = causal(jnp.einsum("bthd,bshd->bhts", q, k))
    e = jnp.exp(z - z.max(-1, keepdims=True))
    return jnp.einsum("bhts,bshd->bhtd", e, v) / e.sum(-1, keepdims=True)


def over_pixels(qkv):
    q, k, v = (jnp.tile(x.reshape(2, 12, 22, 16), (2, 1, 1, 1)) for x in qkv)
    weights = jax.nn.softmax(jnp.einsum("hwc,bxyc->bhwxy", q[0], k), (-2, -1))
    return jnp.einsum("bhwxy,abxyc->abhwc", weights, jnp.stack([v, k]))


def selected(fill):
    return lambda z: jnp.where(SHOWN, z, fill)


exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)
CONVENTIONS = [
    pytest.param(partial(attention, scores=selected(-1e30)), id="an empty row takes the mean"),
    pytest.param(
        partial(attention, scores=lambda z: selected(-2e3)(z * 300 - 2e3)),
        id="scores fall below the mask",
    ),
    pytest.param(
        partial(attention, scores=lambda z: z + jnp.where(SHOWN, 0, -1e9)),
        id="an added mask leaves an empty row its gradient",
    ),
    exhaustive(partial(attention, weights=partial(jax.nn.softmax, where=SHOWN)), id="where="),
    exhaustive(
        partial(attention, scores=selected(-1e30), weights=lambda z: jax.nn.softmax(z) * SHOWN),
        id="weights masked again",
    ),
    exhaustive(
        partial(
            attention,
            scores=selected(-1e30),
            weights=lambda z: jnp.exp(z - jax.nn.logsumexp(z, -1, keepdims=True)),
        ),
        id="an empty row takes the sum",
    ),
    exhaustive(late_normalizer, id="normalized last"),
    exhaustive(over_pixels, id="shared queries over pixels"),
    exhaustive(
        partial(attention, scores=lambda z: z * (b := jnp.asarray(SHOWN)) - 1e9 * ~b),
        id="multiplied",
    ),
]


@pytest.mark.parametrize("f", CONVENTIONS)
def test_the_users_convention_decides(f):
    assert verdicts(f, heads(2))[0].startswith("dot_product_attention")
    assert_same(f, heads(2), tolerance=1e-3)


def test_an_empty_row_under_minus_infinity_stays_nan():
    f = partial(attention, scores=selected(-jnp.inf))
    got, want = (jax.jit(g)(heads(2)) for g in (jaxrules.rewrite(f), f))
    assert np.isnan(want).any()
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_as_accurate(dtype):
    def f(qkv):
        return attention(
            qkv, lambda z: z + jnp.where(SHOWN, 0, jnp.finfo(z.dtype).min).astype(z.dtype)
        )

    qkv = heads(2, dtype=dtype)
    truth = jit_value_and_vjp(f, jax.tree.map(np.float32, qkv))
    got = jit_value_and_vjp(jaxrules.rewrite(f), qkv)
    assert {x.dtype for x in jax.tree.leaves(got)} == {np.dtype(dtype)}
    assert_near(jax.tree.map(np.float32, got), truth, 4 * float(jnp.finfo(dtype).eps))


@pytest.mark.exhaustive
def test_scratch_grows_with_the_length_alone():
    def gradient(qkv):
        return jax.grad(lambda qkv: (jaxrules.rewrite(attention)(qkv, causal) ** 2).sum())(qkv)

    short, long = (scratch_bytes(gradient, heads(2, length=n)) for n in (1024, 10_240))
    assert long < 10 * short


@pytest.mark.parametrize(("length", "dim"), [(128, 8), (264, 128)])
def test_is_left_where_tiles_would_take_more_memory(length, dim, on_cpu):
    x = jax.ShapeDtypeStruct((8, length, 8, dim), jnp.float32)
    assert verdicts(attention, (x, x, x)) == ["left: the sequences are too short to gain"]


@pytest.mark.kernels
@pytest.mark.parametrize(
    "scores",
    [
        pytest.param(causal, id="causal"),
        exhaustive(selected(-1e9), id="selected"),
        exhaustive(lambda z: z + jnp.where(SHOWN, 0, -1e9).astype(z.dtype), id="added"),
    ],
)
def test_reaches_cudnn_in_bfloat16(scores, monkeypatch):
    monkeypatch.setattr("jaxrules._rewrite.attention.platform_of", lambda: "gpu")
    f, qkv = partial(attention, scores=scores), heads(2, dtype=jnp.bfloat16)
    with simulated("cudnn") as kernel:
        compiled = jax.jit(partial(value_and_vjp, jaxrules.rewrite(f))).lower(qkv).compile()
        assert is_in(compiled, kernel)
        got = jax.tree.map(np.float32, compiled(qkv))
    assert_near(got, jit_value_and_vjp(f, jax.tree.map(np.float32, qkv)), 2 * FOUR_ROUNDINGS)


def test_a_check_at_run_time_is_not_made_beside_a_large_bias():
    bias = normal(2, LENGTH, LENGTH)
    few, many = (verdicts(attention, heads(n), lambda z: causal(z + bias))[0] for n in (2, 4))
    assert few.startswith("left: checking its mask") and many.endswith(CHECKED)
