"""The printed lines: they use the walk's names, and their arithmetic gives the true gradient."""

import re
import unicodedata

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrules
from jaxrules import backprop

RNG = np.random.default_rng(0)
M, W, V = (RNG.normal(size=shape).astype(np.float32) for shape in [(2, 3), (3, 3), 3])
LABELS = np.array([2, 0])

NOTATION = {
    **{name: getattr(np, name) for name in ("exp", "log", "sin", "cos", "tanh", "cosh", "sign")},
    **{name: getattr(np, name) for name in ("sum", "outer", "sqrt", "pi")},
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softmax": lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
    "row_sum": lambda x: x.sum(-1, keepdims=True),
    "mean": lambda x: x.mean(-1, keepdims=True),
    "length": lambda x: np.sqrt(x.sum(-1, keepdims=True)),
    "onehot": lambda labels: np.eye(3)[labels],
    "spread": lambda x: np.asarray(x)[..., None] * np.ones(3),
    "bent": lambda x: x / (1 + abs(x)),
}
SPELLING = {
    "−": "-",
    "·": "*",
    "⊙": "*",
    "^": "**",
    "²": "**2",
    "³": "**3",
    "ᵀ": ".T",
    "√(": "sqrt(",
}
SPELLING |= {
    "√Σ_row": "length",
    "σ(": "sigmoid(",
    "π": "pi",
    "Σ_row": "row_sum",
    "mean_row": "mean",
    "[": "(",
    "]": ")",
}


def evaluated(text, names=()):
    """Reads a formula as a person would, with none of the library's code."""
    for sign, python in SPELLING.items():
        text = text.replace(sign, python)
    return eval(text, NOTATION | dict(names))


def passed_lines(step):
    """Each as its name and its sides."""
    lines = str(step).partition("passes")[2].strip().splitlines()
    return [re.split(r" \+?= ", line.strip()) for line in lines]


def bent(x):
    return x / (1 + jnp.abs(x))


def scaled_forward(x, *, alpha=1.0):
    return alpha * x**2


def scaled_backward(g, x, *, alpha):
    twice = 2 * x
    return g * alpha * twice


scaled = jaxrules.Rule(scaled_forward, scaled_backward)
with_helper = jaxrules.Rule(lambda x: abs(x) - jnp.log1p(abs(x)), lambda dy, x: dy * bent(x))


UNARY = [
    *(jnp.exp, jnp.sin, jnp.cos, jnp.tanh, jnp.abs, jnp.square, jnp.negative),
    *(jax.nn.sigmoid, jax.nn.softplus, jax.nn.silu, jax.nn.gelu, jax.scipy.special.erf),
    *(jaxrules.sigmoid, jaxrules.leaky_relu, with_helper),
    *(lambda a: scaled(a, alpha=0.3), lambda a: a**3, lambda a: 2 / a, lambda a: 1 - a),
]
POSITIVE = [jnp.log, jnp.sqrt, jnp.log1p, jax.lax.rsqrt, jax.nn.relu, lambda a: a**1.5]
BINARY = [
    *(jnp.add, jnp.subtract, jnp.multiply, jnp.divide, jnp.maximum, jnp.dot, jnp.power),
    *(jaxrules.div, jaxrules.mse_loss),
]


@pytest.mark.parametrize(
    ("op", "args"),
    [
        *((op, (-0.7,)) for op in UNARY),
        *((op, (0.7,)) for op in POSITIVE),
        *((op, (1.3, -0.7)) for op in BINARY),
    ],
)
def test_filled_in_arithmetic_is_the_gradient(op, args):
    def f(*args):
        return -1.7 * op(*args)

    lines = passed_lines(backprop(f, *args).steps[-1])
    for (_, *sides), true in zip(lines, jax.grad(f, range(len(args)))(*args), strict=True):
        assert "dv1" in sides[0] and (len(sides) == 3 or sides[0] in ("dv1", "−dv1"))
        assert ("∂" in sides[0]) == (op is jax.scipy.special.erf) and "backward" not in sides[0]
        for side in sides[1:]:
            np.testing.assert_allclose(evaluated(side), true, rtol=1e-3)


@pytest.mark.parametrize("x", [5.0, 9.0, 20.0])
def test_a_saturated_sigmoid_gets_more_digits_or_no_formula(x):
    (_, formula, numbers, _), *_ = passed_lines(backprop(jaxrules.sigmoid, x).steps[0])
    assert ("∂" in formula) == (x == 20)  # There, 1 − y has rounded to 0.
    np.testing.assert_allclose(evaluated(numbers), np.exp(-x) / (1 + np.exp(-x)) ** 2, rtol=1e-3)


def test_shares_that_nearly_cancel_get_more_digits():
    total = str(backprop(lambda x: 1.00012 * x - x, 1.0)).splitlines()[-1].split(" = ")[1]
    np.testing.assert_allclose(evaluated(total), 0.00012, rtol=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("op", "b"),
    [
        (jnp.dot, V),
        (jnp.multiply, V),
        (jaxrules.linear, W),
        (lambda a, b: jaxrules.linear(a, b, transpose_weight=True), W),
        (lambda a, b: jaxrules.layer_norm(a, b, epsilon=0.5), V),
        (lambda a, b: jaxrules.cross_entropy_loss(a, b, "none"), LABELS),
        (lambda a, b: jaxrules.normalize(a), V),
        (lambda a, b: jax.nn.log_softmax(a), V),
        (lambda a, b: a.mean(-1), V),
        (lambda a, b: jax.vmap(jaxrules.tanh)(a), V),
    ],
)
def test_an_arrays_formula_is_the_gradient(op, b):
    def f(a, b):
        return jnp.sum(jnp.sin(op(a, b)))

    step = backprop(f, M, b).steps[-1]
    names = {"a": M, "b": b, "v1": np.asarray(step.value), "dv1": np.asarray(step.cotangent)}
    for name, formula, *_ in passed_lines(step):
        names[unicodedata.normalize("NFKC", name)] = evaluated(formula, names)
    for name, true in zip(
        ("da", "db"), jax.jit(jax.grad(f, (0, 1), allow_int=True))(M, b), strict=True
    ):
        if name in names or name == "da":
            np.testing.assert_allclose(names[name], true, rtol=1e-4, atol=1e-6)


def test_a_weights_gradient_is_summed_over_the_batch():
    text = str(backprop(lambda x, w: jnp.sum(jnp.sin(x @ w)), np.stack([M, -2 * M]), W))
    assert "dw = sum(xᵀ @ dv1, axis=0) = " in text


def test_the_chain_rule_at_work():
    text = str(backprop(lambda x: jaxrules.log(jaxrules.sigmoid(x)), 0.5))
    assert "dv1 = dL / v1 = 1 / 0.6225 = 1.607" in text
    assert "dx = dv1·v1·(1 − v1) = 1.607·0.6225·(1 − 0.6225) = 0.3775" in text


def test_a_formula_that_does_not_hold_is_not_shown():
    keep = np.array([True, False, True])
    text = str(backprop(lambda z: jaxrules.cross_entropy_loss(z, LABELS, where=keep), M))
    assert "dz = dL·∂L/∂z" in text and 'as in explain("cross_entropy_loss")' in text
    assert "  dz = (dy / N)·(p − onehot(t))\n" in text
    assert "dx = dL·∂L/∂x = 1·0.5 = 0.5" in str(backprop(lambda x: jnp.maximum(x, 0), 0.0))


def test_an_option_that_the_page_lacks_leaves_no_formula_however_small_it_is():
    text = str(backprop(lambda z: jaxrules.cross_entropy_loss(z, LABELS, z_loss=1e-9), M))
    assert "dz = dL·∂L/∂z" in text


def test_a_users_statistics_and_outputs_are_put_in():
    def forward(x):
        e = jnp.exp(x)
        return (e + 1, 2 * x), {"e": e}

    rule = jaxrules.Rule(forward, lambda dy, e: dy[0] * e + 2 * dy[1])
    text = str(backprop(lambda z: jnp.multiply(*rule(z)), 0.0))
    assert "dz = dv1[0]·exp(z) + 2·dv1[1] = 0·exp(0) + 2·2 = 4" in text


def test_a_custom_backward_is_not_called_a_derivative():
    @jax.custom_vjp
    def flipped(x):
        return x

    flipped.defvjp(lambda x: (x, None), lambda _, dy: (-dy,))
    assert "dx = flipped_backward(dL) = −1" in str(backprop(flipped, 1.0))


@pytest.mark.parametrize(
    ("op", "call", "gradients"),
    [
        (lambda x, p: jaxrules.linear(-M, -W, x), "linear(c1, weight, x)", ["dx"]),
        (lambda x, p: jaxrules.linear(x, p), "linear(x, p)", ["dx", "dp"]),
        (lambda x, p: jaxrules.layer_norm(x), "layer_norm(x)", ["dx"]),
        (lambda x, p: jaxrules.layer_norm(p, bias=x), "layer_norm(p, bias=x)", ["dp", "dx"]),
        (lambda x, p: jaxrules.leaky_relu(x), "leaky_relu(x)", ["dx"]),
        (lambda x, p: jaxrules.leaky_relu(x, 0.2), "leaky_relu(x, 0.2)", ["dx"]),
    ],
)
def test_absent_arguments_are_not_shown(op, call, gradients):
    step = backprop(lambda x, p: op(x, p).sum(), V, W).steps[-1]
    assert str(step).startswith(f"v1 = {call} = ")
    assert [name for name, *_ in passed_lines(step) if name[0] == "d"] == gradients


def test_results_are_numbered_as_they_are_returned():
    def f(x):
        out = jaxrules.linear_log_probs(x, W, LABELS)
        return 3 * out.logsumexp[0] + 2 * out.log_probs[0]

    step = backprop(f, M).steps[-1]
    assert "dout.log_probs = [2, 0]" in str(step) and "dout.logsumexp = [3, 0]" in str(step)
    np.testing.assert_array_equal(step.cotangent[0], [2, 0])
    assert "v2 = v1[2] − v1[1]" in str(
        backprop(lambda x: jnp.subtract(*jnp.split(x, 3)[:0:-1]).sum(), V)
    )


def test_no_two_things_share_a_name():
    def f(L, v1, σ, eps):
        return jnp.sum(jaxrules.rms_norm(L, v1) * σ) * eps

    text = str(backprop(f, M, V, V, 2.0))
    assert "L′ = u3·eps" in text and "du3 = dL′·eps" in text
    assert "σ′ = √(mean_row(L²) + 1e-6)" in text


def test_captured_arrays_keep_their_names():
    assert "v1 = M @ w" in str(backprop(lambda w: jnp.sum(M @ w), W))


@pytest.mark.exhaustive
def test_an_op_that_prepares_its_operands_is_one_step():
    def f(sinks):
        x, lengths = M.reshape(1, 2, 3, 1), np.array([2])
        options = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
        return jaxrules.dot_product_attention(x, x, x, sinks=sinks, **options).sum()

    assert [step.op for step in backprop(f, V).steps] == ["sum", "dot_product_attention"]


@pytest.mark.parametrize(
    ("f", "call"),
    [
        (lambda x: jaxrules.softmax(x, 0), "softmax(x, axis=0)"),
        (lambda x: jaxrules.softmax(x, 1), "softmax(x)"),
        (lambda x: jaxrules.sum(x), "sum(x)"),
        (lambda x: jaxrules.gelu(x, True), "gelu(x, approximate=True)"),
        (lambda x: jaxrules.mse_loss(x, x, "sum"), "mse_loss(x, x, reduction='sum')"),
        (lambda x: jaxrules.cross_entropy_loss(x, x, z_loss=0.5), "(x, x, z_loss=0.5)"),
    ],
)
def test_options_are_shown_unless_at_their_default(f, call):
    assert call in str(jaxrules.backprop(lambda x: (f(x) ** 2).sum(), jnp.eye(2)))


def test_a_fused_loss_is_one_step():
    def loss(x, w):
        return jaxrules.linear_cross_entropy_loss(x, w, jnp.array([0, 1]))

    assert "L = linear_cross_entropy_loss(x, w, labels)" in str(
        backprop(loss, jnp.ones((2, 3)), jnp.ones((3, 4)))
    )


def test_a_traced_option_and_the_arrays_before_it_keep_their_names():
    walk = backprop(lambda z, t: jaxrules.distillation_loss(z, 2 * M, temperature=t), M, 2.0)
    assert list(walk.steps[0].shares) == ["logits", "temperature"]
