"""For each textbook page, values for its symbols and the call of the op that it describes."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np

import jaxrules as jr
from jaxrules._textbook import matrix_signs, pages

SIZES = {"N": 3, "D": 4, "K": 5, "C": 2, "F": 6, "n": 7, "m": 3, "k": 3, "d_k": 4, "d_v": 2}
KEY = jax.random.key(0)
NUMBERS = {"T": 0.7, "epsilon": 0.1, "delta": 0.8, "s": 2}
OWN_SIZES = {
    "conv": {"n": 8, "F": 3},
    "selective_scan": {"n": 4},
    "gated_delta_rule": {"n": 3},
    "ctc_loss": {"n": 5, "m": 7},
}


def sizes_of(name):
    return SIZES | OWN_SIZES.get(name, {})


def shape_of(row, name):
    if row.shape in ("scalar", "any"):
        return (3, 2) * (row.shape == "any")
    return tuple(eval(size, sizes_of(name)) for size in row.shape.split("×"))


def parameters_of(name):
    return inspect.signature(pages[name].code).parameters


def draw(name):
    """The arguments of the page's code."""
    rng, sizes = np.random.default_rng(1), sizes_of(name)
    rows = {row.name: row for row in pages[name].symbols}

    def value(symbol):
        if symbol in sizes and symbol not in rows:
            return sizes[symbol]
        row = rows.get(symbol) or rows[symbol[1:]]
        shape = shape_of(row, name)
        if "integer" in row.meaning:
            return rng.integers(0, 2, shape) + 2  # so that some repeat
        if symbol in NUMBERS:
            return NUMBERS[symbol]
        if (name, symbol) in {("log", "x"), ("pow", "x"), ("bce_loss", "p")}:
            return rng.uniform(0.1, 0.9, shape)
        if symbol == "mask":
            return np.tri(*shape, dtype=bool)
        return rng.standard_normal(shape)

    values = {symbol: value(symbol) for symbol in parameters_of(name)}
    if name == "dropout":
        values |= {"r": 0.4, "m": 1.0 * np.asarray(jax.random.bernoulli(KEY, 0.6, (3, 2)))}
    if name == "ctc_loss":
        values["ell"] = np.array([0, 2, 0, 2, 0, 1, 0])
    if name == "grouped_linear":
        values["g"] = np.array([0, 0, 1])
    if name.startswith("spd_"):
        values["A"] = values["A"] + 3 * np.eye(sizes["D"])
    if name == "fixed_point":
        values["J"] /= 8
    if name == "fake_quantize":
        values |= {"h": 0.3, "a": -2, "b": 2}
    return values


def _pool(op):
    return lambda x, s, k, **_: op(x[:, None], (k,), s)[:, 0]


def _rope(a, b, t, omega, **_):
    x = jnp.concatenate([a, b])[None, None]
    return jnp.split(jr.rope(x, np.array([t]), inverse_frequencies=omega)[0, 0], 2)


def _attention(Q, K, V, mask, **_):
    return jr.dot_product_attention(Q[:, None], K[:, None], V[:, None], mask=mask)[:, 0]


def _log_probs(**values):
    return [each[:, None] for each in by_table("linear_log_probs", values)[:3]]


def _selective_scan(x, Delta, a, b, c, h_in, **_):
    y, last = jr.selective_scan(x[:, None], Delta[:, None], a[None], b, c, h_in[None])
    return y[:, 0], last[0]


def _gated_delta_rule(Q, K, V, g, beta, S, **_):
    y, last = jr.gated_delta_rule(*(x[:, None] for x in (Q, K, V, g, beta)), S[None])
    return y[:, 0], last[0]


# Where the page describes a part of a call, such as one head.
PARTS = {
    "avg_pool": _pool(jr.avg_pool),
    "max_pool": _pool(jr.max_pool),
    "rope": _rope,
    "dot_product_attention": _attention,
    "linear_recurrence": lambda a, b, h_in, **_: jr.linear_recurrence(a, b, h_in, axis=0),
    "selective_scan": _selective_scan,
    "gated_delta_rule": _gated_delta_rule,
    "ctc_loss": lambda z, ell, **_: jr.ctc_loss(z, ell[1::2]),
    "batch_norm": lambda **values: by_table("batch_norm", values)[0],
    "linear_log_probs": _log_probs,
    "conv": lambda x, W, b, s, **_: jr.conv(x, W, b, strides=s, padding="VALID"),
    "grouped_linear": lambda x, W, g, **_: jr.grouped_linear(x, W, np.bincount(g)),
    "fixed_point": lambda theta, J, B, b, **_: jr.fixed_point(
        lambda theta, z: J @ z + B @ theta + b, theta, 0 * b, tolerance=0
    ),
    "dropout": lambda x, r, **_: jr.dropout(KEY, x, r),
    "group_norm": lambda x, gamma, beta, epsilon, **_: jr.group_norm(
        x[None], gamma, beta, groups=1, epsilon=epsilon
    )[0],
}


def by_table(name, values):
    """Passes each symbol as the argument that the page's table says it is."""
    page, op = pages[name], getattr(jr, name)
    rows = [row for row in page.symbols if row.name in values]
    arguments = {row.argument: values[row.name] for row in rows}
    accepted = inspect.signature(op).parameters
    return op(**{key: x for key, x in arguments.items() if key in accepted})


def call(name, values):
    """The op's outputs, as a list."""
    return jax.tree.leaves(PARTS[name](**values) if name in PARTS else by_table(name, values))


# The signs whose meaning depends on the pages' sizes.
FUNCTIONS = {"onehot": lambda i: np.eye(SIZES["K"])[i]}
FUNCTIONS |= {
    name: getattr(matrix_signs, name)
    for name in ("sym", "diag", "inverse", "eigenvalues", "eigenvectors")
}
