import itertools
from xml.etree import ElementTree

import jax.numpy as jnp
import numpy as np
import pytest

from jaxrules import backprop
from jaxrules._backprop.drawing import MOST_STEPS
from jaxrules._backprop.layers import Box, Edge, arrange

SVG = "{http://www.w3.org/2000/svg}"


def texts_of(walk):
    root = ElementTree.fromstring(walk._repr_svg_())
    tags = {each.tag.removeprefix(SVG) for each in root.iter()}
    assert tags <= {"svg", "g", "rect", "path", "text", "title"}
    return [each.text for each in root.iter(SVG + "text")]


def test_shows_values_gradients_and_shares():
    texts = texts_of(backprop(lambda x: x * x, 3.0))
    assert {"1. v1 = mul(x, x)", "value 9", "grad  6", "  the sum of 2 shares"} <= set(texts)
    assert texts.count("↑ x += 3") == 2


def test_users_text_stays_text():
    key = "<script>&"
    assert f"p['{key}']" in texts_of(backprop(lambda p: 2 * p[key], {key: 1.0}))


def test_a_walk_without_steps_is_drawn():
    assert "No gradient passes through any op." in texts_of(backprop(lambda x: x, 1.0))


def test_a_long_walk_is_cut_around_its_fault():
    def f(x):
        for i in range(100):
            x = jnp.log(-x) if i == 40 else jnp.sin(x)
        return x

    texts = texts_of(backprop(f, 1.0))
    assert "a NaN is born in its forward pass" in texts
    assert sum(" = " in text for text in texts) == MOST_STEPS
    assert any("of 101" in text for text in texts)


@pytest.mark.parametrize("seed", range(10))
def test_nothing_overlaps(seed):
    rng = np.random.default_rng(seed)
    boxes = [Box(rng.uniform(40, 300), rng.uniform(30, 100)) for _ in range(15)]
    edges = [Edge(boxes[j], boxes[i]) for i in range(3, 15) for j in rng.integers(0, i, 2)]
    width, height = arrange(boxes, edges)
    placed = [*boxes, *(lane for edge in edges for lane in edge.lanes)]
    for a, b in itertools.combinations(placed, 2):
        is_beside = abs(a.x - b.x) > (a.width + b.width) / 2
        assert is_beside or a.top + a.height < b.top or b.top + b.height < a.top
    assert all(edge.source.top + edge.source.height < edge.target.top for edge in edges)
    for box in placed:
        assert box.width / 2 - 1e-6 <= box.x <= width - box.width / 2 + 1e-6
        assert box.top + box.height <= height + 1e-6
