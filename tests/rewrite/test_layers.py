"""Norms, activations, convolution, pooling and experts."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax

from tests.rewrite.compare import assert_same, verdicts
from tests.rewrite.models import normal

ARRAYS = normal(4, 512, 256) + 0.5, normal(256, seed=1), normal(4, 512, 256, seed=2)


def mean(x):
    return x.mean(-1, keepdims=True)


def variance(x, ddof=0):
    return x.var(-1, keepdims=True, ddof=ddof)


def from_linen(layer):
    return lambda x, w, _: layer.apply({"params": {"scale": w, "bias": -w}}, x)


def in_float32(x, w, _):
    x = x.astype(jnp.bfloat16).astype(jnp.float32)
    return (x * lax.rsqrt(mean(jnp.square(x)) + 1e-6)).astype(jnp.bfloat16) * (1 + w)


def both_used(x, w, _):
    rms = jnp.sqrt(mean(x * x) + 1e-6)
    return x / rms * w, rms


FOUND = {
    "rms": (lambda x, w, _: w * x / jnp.sqrt(mean(x**2) + 1e-6), "rms_norm"),
    "power": (lambda x, w, _: x * (mean(x * x) + 1e-6) ** -0.5, "rms_norm"),
    "casts": (in_float32, "rms_norm"),
    "linen rms": (from_linen(linen.RMSNorm()), "rms_norm"),
    "linen layer": (from_linen(linen.LayerNorm()), "layer_norm"),
    "two passes": (from_linen(linen.LayerNorm(use_fast_variance=False)), "layer_norm"),
    "var": (lambda x, w, _: w * (x - mean(x)) / jnp.sqrt(variance(x) + 1e-5), "layer_norm"),
    "swiglu": (lambda x, _, up: up * jax.nn.silu(x), "swiglu"),
    "written swiglu": (lambda x, _, up: jax.nn.sigmoid(x) * x * up, "swiglu"),
    "geglu": (lambda x, _, up: jax.nn.gelu(x) * up, "geglu"),
    "gelu": (lambda x, *_: jax.nn.gelu(x, approximate=False), "gelu"),
    "erf": (lambda x, *_: x * (1 + lax.erf(x / np.sqrt(2))) / 2, "gelu"),
}
MISSES = {
    "epsilon outside": lambda x, *_: x / (jnp.sqrt(mean(x * x)) + 0.1),
    "sum for mean": lambda x, *_: x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6),
    "other axis": lambda x, *_: x * lax.rsqrt((x * x).mean(1, keepdims=True) + 1e-6),
    "other array": lambda x, _, y: y * lax.rsqrt(mean(x * x) + 1e-6),
    "not centered": lambda x, *_: x * lax.rsqrt(mean((x - mean(x)) ** 2) + 1e-6),
    "unbiased": lambda x, *_: (x - mean(x)) * lax.rsqrt(variance(x, ddof=1) + 1e-5),
    "stopped": lambda x, *_: x * lax.stop_gradient(lax.rsqrt(mean(x * x) + 1e-6)),
    "statistic used twice": both_used,
    "quick gelu": lambda x, _, up: x * jax.nn.sigmoid(1.702 * x) * up,
    "other constant": lambda x, *_: 0.5 * x * (1 + jnp.tanh(0.7978846 * (x + 0.0447 * x**3))),
    "sigmoid gate": lambda x, _, up: jax.nn.sigmoid(x) * up,
}


@pytest.mark.parametrize("name", FOUND)
def test_is_recognised_and_the_same(name):
    f, op = FOUND[name]
    assert verdicts(f, *ARRAYS) == [op]
    assert_same(lambda arrays: f(*arrays), ARRAYS, tolerance=1e-2 if name == "casts" else 1e-5)


@pytest.mark.parametrize("name", MISSES)
def test_a_near_miss_is_left(name):
    assert verdicts(MISSES[name], *ARRAYS) == []


def depthwise(arrays, numbers, groups=4):
    options = {"rhs_dilation": (1, 2), "dimension_numbers": numbers, "feature_group_count": groups}
    return lax.conv_general_dilated(*arrays, (2, 1), ((1, 2), (0, -1)), **options)


def pooled(x, window):
    return lax.reduce_window(x, -jnp.inf, lax.max, window, tuple(min(n, 2) for n in window), "SAME")


@pytest.mark.parametrize(
    ("f", "arrays", "op"),
    [
        (
            partial(depthwise, numbers=("NHWC", "HWIO", "NHWC")),
            (normal(2, 9, 8, 4), normal(3, 2, 1, 8)),
            "conv",
        ),
        (
            partial(depthwise, numbers=("NCHW", "OIHW", "CHNW")),
            (normal(2, 4, 9, 8), normal(4, 1, 3, 2)),
            "conv",
        ),
        (partial(pooled, window=(1, 3, 3, 1)), normal(2, 9, 8, 4).round(), "max_pool"),
        (partial(pooled, window=(1, 1, 3, 2)), normal(2, 4, 9, 8).round(), "max_pool"),
    ],
)
def test_windows_in_any_layout(f, arrays, op, on_cpu):
    assert verdicts(f, arrays) == [op]
    assert_same(f, arrays, tolerance=1e-5)


@pytest.mark.parametrize("sizes", [[5, 0, 9], [5, 30, 9]], ids=["too few rows", "too many"])
def test_ragged_dot(sizes, on_cpu):
    def f(arrays, sizes):
        return lax.ragged_dot(*arrays, sizes)

    arrays = normal(20, 4), normal(3, 4, 6)
    assert verdicts(f, arrays, np.int32(sizes)) == ["grouped_linear"]
    assert_same(f, arrays, np.int32(sizes), tolerance=1e-5)


def test_an_ordinary_convolution_is_left():
    arrays = normal(2, 9, 8, 4), normal(3, 2, 4, 8)
    assert verdicts(depthwise, arrays, ("NHWC", "HWIO", "NHWC"), groups=1) == []
