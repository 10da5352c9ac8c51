import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from jaxrules.nnx import convert
from tests.flax_layers.compare import data, rules_in
from tests.flax_layers.models import SmallCNN, Transformer, training_step
from tests.helpers import scratch_bytes

pytestmark = pytest.mark.optimized


def test_no_layer_of_a_cnn_is_left():
    model = nnx.eval_shape(SmallCNN)
    report = convert(model)
    assert (len(report.changed), report.left) == (7, {})
    line = "uses stock functions: write jaxrules.nnx.max_pool"
    assert report.by_hand == {(): line}
    graph, state = nnx.split(model)
    rules = rules_in(lambda state: nnx.merge(graph, state)(data(2, 8, 8, 3)), state)
    assert rules == {"conv", "batch_norm", "group_norm", "dropout", "linear"}


def test_no_layer_of_a_transformer_is_left():
    report = convert(nnx.eval_shape(lambda: Transformer(100, 128, 8, 2, 2)))
    assert (len(report.changed), report.left) == (24, {})
    assert list(report.by_hand) == [("blocks", 0), ("tokens",)]


@pytest.mark.parametrize(
    "head",
    [
        lambda rngs: nnx.Linear(4, 9, rngs=rngs),
        lambda rngs: nnx.Einsum("td,dv->tv", (4, 9), rngs=rngs),
        lambda rngs: nnx.Sequential(nnx.Linear(4, 9, rngs=rngs), lambda z: 30 * z / (30 + abs(z))),
    ],
)
def test_the_report_points_to_rewrite_for_the_loss(head):
    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Embed(9, 4, rngs=rngs), head(rngs))

    (advice,) = convert(nnx.eval_shape(make)).by_hand.values()
    assert advice.startswith("suggests a language model: use jaxrules.rewrite(loss)")


@pytest.mark.exhaustive
def test_a_long_transformer_needs_a_third_of_the_scratch():
    model = nnx.eval_shape(lambda: Transformer(1000, 2048, 256, 4, 2))
    ids = jax.ShapeDtypeStruct((1, 2048), jnp.int32)
    before = scratch_bytes(*training_step(model), ids, ids)
    convert(model)
    assert scratch_bytes(*training_step(model), ids, ids) <= before / 3
