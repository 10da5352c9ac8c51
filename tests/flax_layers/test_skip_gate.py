import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrules import linen, nnx
from tests.flax_layers.compare import assert_rule_matches, data

pytestmark = pytest.mark.parametrize("library", [nnx, linen])


def build(library, features, **options):
    """The layer as a function of its gate and its inputs, and the initial gate."""
    if library is linen:
        layer = linen.SkipGate(features, **options)
        initial = layer.init(jax.random.key(0), data(), data())["params"]["gate"]
        return lambda gate, *inputs: layer.apply({"params": {"gate": gate}}, *inputs), initial
    graph, state = nnx.split(nnx.SkipGate(features, rngs=nnx.Rngs(0), **options))

    def run(gate, *inputs):
        return nnx.merge(graph, jax.tree.map(lambda _: gate, state))(*inputs)

    return run, state["gate"][...]


def plain(gate, branch, skip):
    return jax.nn.sigmoid(gate) * branch + (1 - jax.nn.sigmoid(gate)) * skip


@pytest.mark.parametrize(("features", "gate"), [(None, np.float32(0.5)), (8, data(8))])
def test_values_and_gradients(library, features, gate, x64):
    """In float64: a scalar gate's gradient is a sum that can cancel most of float32's digits."""
    run, initial = build(library, features, param_dtype=jnp.float64)
    gate, *inputs = (np.asarray(x, np.float64) for x in (gate, data(), data(seed=3)))
    np.testing.assert_array_equal(initial, np.zeros_like(gate), strict=True)
    assert_rule_matches(["skip_gate"], run, plain, gate, *inputs)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, "float32"),
        ({"dtype": jnp.float16}, "float16"),
        ({"param_dtype": "bfloat16"}, "bfloat16"),
    ],
)
def test_dtypes_follow_flax_s_rule(library, options, wanted):
    run, gate = build(library, 8, **options)
    assert jax.eval_shape(run, gate, *[data(dtype="bfloat16")] * 2).dtype == wanted


def test_gate_init(library):
    _, gate = build(library, 8, gate_init=jax.nn.initializers.constant(-2.0))
    np.testing.assert_array_equal(gate, np.full(8, -2.0))


def test_bad_calls_name_their_cause(library):
    run, gate = build(library, 8)
    with pytest.raises(ValueError, match=r"SkipGate.*\(8,\).*\(4, 1\)"):
        run(gate, data(4, 1), data(4, 1))
    with pytest.raises(ValueError, match=r"SkipGate.*`skip` \(3, 8\)"):
        run(gate, data(4, 8), data(3, 8))
    with pytest.raises(TypeError, match=r"SkipGate: `branch` must be real"):
        run(gate, data() * 1j, data())
    with pytest.raises(TypeError, match=r"SkipGate: `\w*features` must be a Python integer"):
        build(library, 2.5)
