import base64
import itertools
import re
from pathlib import Path
from xml.etree import ElementTree

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrules
from jaxrules import backprop
from jaxrules._backprop.drawing.layout import MOST_STEPS, NARROW, WIDEST
from jaxrules._backprop.drawing.shapes import CHARACTER, FONT_SIZE, INKS
from jaxrules._backprop.drawing.text import length

SVG = "{http://www.w3.org/2000/svg}"
DOCS = Path(__file__).parents[2] / "docs"
X = np.linspace(-1, 1, 16, dtype=np.float32).reshape(4, 4)


def texts_of(svg):
    root = ElementTree.fromstring(svg)
    tags = {each.tag.removeprefix(SVG) for each in root.iter()}
    assert tags <= {"svg", "rect", "path", "text", "tspan"}
    return ["".join(each.itertext()) for each in root.iter(SVG + "text")]


def figures_of(walk):
    """For the narrow drawing and the wide one, the whole picture and then the stepper's layers."""
    return [
        [base64.b64decode(x).decode() for x in re.findall(r'base64,([^"]+)', figure)]
        for figure in walk._repr_html_().split("<div")[1:]
    ]


def test_shows_values_rules_and_shares():
    walk = backprop(lambda x: x * x, 3.0)
    for texts in texts_of(walk._repr_svg_()), texts_of(figures_of(walk)[1][0]):
        assert {"x = 3", "L = x·x = 9", "dL = 1", "dx = 3 + 3 = 6"} <= set(texts)
        assert texts.count("dx += dL·x = 1·3 = 3") == 2


@pytest.mark.parametrize("is_wide", [False, True])
def test_values_flow_down_and_gradients_up(is_wide):
    walk = backprop(lambda x: jnp.sin(jnp.exp(x)), 1.0)
    root = ElementTree.fromstring(figures_of(walk)[is_wide][0])
    descents = {"value": [], "gradient": []}
    for role, path in itertools.product(descents, root.iter(SVG + "path")):
        if path.get("stroke") == INKS[role]:
            _, start, *_, end = map(float, re.findall(r"[\d.]+", path.get("d")))
            descents[role].append(end > start)
    assert descents == {"value": [True] * 2, "gradient": [False] * (2 + is_wide)}


def test_users_text_stays_text():
    key = '<script>&"'
    walk = backprop(lambda p: 2 * p[key], {key: 1.0})
    assert f"p['{key}'] = 1" in texts_of(walk.svg)
    assert "<script" not in walk._repr_html_()


def test_a_walk_without_steps_is_drawn():
    walk = backprop(lambda x: x, 1.0)
    assert "No gradient passes through any op." in texts_of(walk.svg)
    assert "<details" not in walk._repr_html_()


def test_a_long_walk_is_cut_around_its_fault():
    def f(x):
        for i in range(100):
            x = jnp.log(-x) if i == 40 else jnp.sin(x)
        return x

    texts = texts_of(backprop(f, 1.0).svg)
    assert "a NaN is born in its forward pass" in " ".join(texts)
    assert sum(bool(re.match(r"(x[₀-₉]+|v1) = (sin|log|−x)", text)) for text in texts) == MOST_STEPS
    assert any("of 101" in text for text in texts)


def mlp(layers):
    x = X
    for layer in layers:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return x.sum()


def residual(x, w):
    for _ in range(3):
        x = x + jaxrules.linear(jaxrules.rms_norm(x), w)
    return x.sum()


def deep_name(variables):
    return jnp.sum(X @ variables["params"]["TransformerBlock_0"]["前馈网络_0"]["kernel"])


def long_name(x):
    the_mean_of_the_squared_errors_over_the_batch = jnp.sum(x[np.arange(4), 1:])
    return the_mean_of_the_squared_errors_over_the_batch


@pytest.mark.parametrize(
    ("f", "args", "words"),
    [
        (mlp, ([{"w": X, "b": X[0]}] * 3,), ["dlayers[2]['b']"]),
        (long_name, (X,), ["x[arange(4), 1:]"]),
        (residual, (X, X), ["dw += ", "dw = the sum of 3 shares"]),
        (lambda x: jnp.stack([jnp.sin(x) for _ in range(20)]).sum(), (1.0,), ["20 shares"]),
        (
            deep_name,
            ({"params": {"TransformerBlock_0": {"前馈网络_0": {"kernel": X}}}},),
            ["['TransformerBlock_0']", "['前馈网络_0']"],
        ),
    ],
)
def test_everything_fits_and_nothing_overlaps_or_is_cut(f, args, words):
    narrow, wide = (figure[0] for figure in figures_of(backprop(f, *args)))
    assert_fits(narrow, NARROW, words)
    assert_fits(wide, WIDEST, words)


def test_a_phone_shows_the_narrow_drawing_at_full_size():
    assert NARROW <= 390 - 2 * 16 and FONT_SIZE >= 12  # A page has margins.


def assert_fits(svg, width, words):
    root = ElementTree.fromstring(svg)
    assert float(root.get("width")) <= width
    paper, *boxes = (
        [float(rect.get(name)) for name in ("x", "y", "width", "height")]
        for rect in root.iter(SVG + "rect")
    )
    for (x, y, w, h), (u, v, s, t) in itertools.combinations(boxes, 2):
        assert x + w < u or u + s < x or y + h < v or v + t < y
    assert all(x > 0 and x + w < paper[2] and y + h < paper[3] for x, y, w, h in boxes)
    for text in root.iter(SVG + "text"):
        left, base = float(text.get("x")), float(text.get("y"))
        right = left + length("".join(text.itertext())) * CHARACTER
        is_heading = base < min(y for _, y, _, _ in boxes)
        assert right < paper[2]
        assert is_heading or any(
            x < left < right < x + w and y < base < y + h for x, y, w, h in boxes
        )
    assert "…" not in svg
    assert all(any(word in text for text in texts_of(svg)) for word in words)


def test_the_stepper_shows_one_more_step_at_each_level():
    walk = backprop(lambda x: jnp.log(jnp.sin(x)), 0.5)
    html = walk._repr_html_()
    narrow, wide = figures_of(walk)
    assert narrow[0] == walk.svg
    for _, *layers in narrow, wide:
        lines = [[x.split(" = ")[:2] for x in texts_of(svg) if x[0] == "d"] for svg in layers]
        assert lines[:2] == [
            [["dL", "1"], ["dv1", "?  click to see"]],
            [["dv1", "dL / v1"], ["dx", "?  click to see"]],
        ]
        assert lines[2][0] == ["dx", "dv1·cos(x)"]
    # Jupyter keeps these tags in an untrusted notebook, all but the last. It then shows one figure.
    level = ["details", "summary", "img"]
    assert re.findall(r"<(\w+)", html) == [*["div", "img", *level * 3] * 2, "style"]
    assert re.findall(r'<div [^>]*?(hidden style="display:none|style)', html) == [
        "style",
        'hidden style="display:none',
    ]
    assert "</details>" * 3 in html and not re.search(r" (id|name|on\w+)=", html)


@pytest.mark.usefixtures("on_cpu")
def test_the_manuals_picture_is_its_samples():
    section = (DOCS / "debugging.md").read_text("utf-8").partition("## Follow the chain rule")[2]
    names = {"jr": jaxrules}
    exec(re.search(r"```python\n(.*?)```", section, re.S)[1], names)
    assert (DOCS / "backprop.svg").read_text("utf-8") == names["walk"].svg, "write walk.svg to it"
