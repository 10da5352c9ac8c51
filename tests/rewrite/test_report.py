"""`report` and `verify`."""

import dataclasses
import inspect
import re

import jax
import jax.numpy as jnp
import pytest
from flax import linen

import jaxrules
from jaxrules._rewrite.weighted_loss import WeightedLoss
from tests.rewrite.compare import verdicts
from tests.rewrite.models import attention, head, heads, normal, token_losses

OPERANDS, LABELS = head()


def model(operands, labels, qkv):
    for _ in range(2):
        qkv = (attention(qkv),) * 3
    logits = operands[0] @ operands[1]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean(), qkv


@pytest.fixture(scope="module")
def report():
    shapes = jax.eval_shape(lambda: (*head(2, 1024), heads(2, length=16)))
    return jaxrules.rewrite(model).report(*shapes)


def test_names_each_finding_at_the_users_line(report):
    line = inspect.getsourcelines(model)[1] + 3
    left, replaced = report.findings
    assert (left.verdict, left.what, left.count) == ("left", "attention", 2)
    assert re.fullmatch(r"models\.py:\d+", left.location)
    assert (replaced.location, replaced.shape) == (f"test_report.py:{line}", (2, 1024, 2048))
    assert report.scratch_after < report.scratch_before


def test_reads_well_as_text_and_in_a_notebook(report):
    first, *_, last = lines = str(report).splitlines()
    assert first == "1 replaced, 0 chunked, 2 left"
    assert "the sequences are too short to gain" in lines[2]
    assert re.fullmatch(r"Temporary memory of the gradient: \S+ MiB before, \S+ MiB after.", last)
    assert report._repr_html_().count("<tr>") == 3


def test_a_files_name_stays_text():
    scope = {}
    exec(compile("f = lambda x: softmax(x @ x.T).max()", "<b>", "exec"), vars(jax.nn).copy(), scope)
    page = jaxrules.rewrite(scope["f"]).report(jnp.ones((3, 2)))._repr_html_()
    assert "&lt;b&gt;:1" in page and "<b>" not in page


def test_says_when_it_found_nothing():
    assert str(jaxrules.rewrite(jnp.sin).report(jnp.ones(2))).startswith("Nothing was found")
    assert str(jaxrules.rewrite(jnp.sin).verify(jnp.ones(2))).startswith("Nothing was replaced")


def test_names_dropout_as_the_reason():
    def dropped(z):
        return jax.nn.softmax(z) * jax.random.bernoulli(jax.random.key(0), 0.9, z.shape) / 0.9

    (found,) = verdicts(lambda qkv: attention(qkv, weights=dropped), heads(2))
    assert found.startswith("left: it has dropout (for that, call jaxrules.dot_product_attention")


def test_says_when_the_gradient_is_already_inside(report):
    inside = jax.grad(lambda operands: token_losses(operands, LABELS).mean())
    found = jaxrules.rewrite(inside).report(OPERANDS)
    assert "takes a gradient" in str(found) and "takes a gradient" in found._repr_html_()
    assert "takes a gradient" not in str(report)


@jaxrules.rewrite
def loss(operands, labels):
    return token_losses(operands, labels).mean()


def test_verify_gives_the_errors():
    found = loss.verify(OPERANDS, LABELS)
    assert 0 < found.gradient_error < 1e-5 and found.value_error < 1e-5


@pytest.fixture
def wrong_gradient(monkeypatch):
    compute = WeightedLoss.compute

    def spoiled(*args, **kwargs):
        total, argmax = compute(*args, **kwargs)
        return total + 0.01 * (total - jax.lax.stop_gradient(total)), argmax

    monkeypatch.setattr(WeightedLoss, "compute", spoiled)


def test_verify_names_a_gradient_that_differs(wrong_gradient):
    with pytest.raises(AssertionError, match=r"1e-03: the gradient of args\[0\]\[0\] by 1.0e-02"):
        loss.verify(OPERANDS, LABELS)


@pytest.mark.exhaustive
def test_a_float_mask_does_not_hide_a_wrong_gradient(wrong_gradient):
    def f(arrays):
        x, weight, is_real = arrays
        return token_losses((x + (1 - is_real) * 1e6, weight), LABELS).mean()

    with pytest.raises(AssertionError, match=r"args\[0\]\[1\] by 1.0e-02"):
        jaxrules.rewrite(f).verify((*OPERANDS, jnp.ones(OPERANDS[0].shape)))


def test_verify_allows_for_a_gradient_that_is_only_rounding():
    """A softmax ignores the keys' bias, so its true gradient is 0."""
    layer = linen.MultiHeadDotProductAttention(2, dtype=jnp.bfloat16)
    x = normal(2, 264, 16) + 1
    params = jax.jit(layer.init)(jax.random.key(0), x)
    f = jaxrules.rewrite(lambda params: layer.apply(params, x)[..., ::2].astype(float).std(1))
    assert 0 < f.verify(params).gradient_error < 0.1


def test_verify_needs_arrays():
    with pytest.raises(TypeError, match="needs arrays"):
        loss.verify(*jax.eval_shape(lambda: (OPERANDS, LABELS)))


def test_a_function_without_a_gradient_is_taken_as_it_is():
    f = jaxrules.rewrite(lambda x: jax.lax.while_loop(lambda x: x < 9, lambda x: 2 * x, x))
    assert "of the function, which has no gradient" in str(f.report(jnp.float32(1)))
    found = f.verify(jnp.float32(1))
    assert found.gradient_error is None
    assert "there is no gradient" in str(dataclasses.replace(found, has_changes=True))
