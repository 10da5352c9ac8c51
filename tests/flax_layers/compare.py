"""Stock Flax against a drop-in, each given as a function of its parameters and its input."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrules._dtypes import widen
from jaxrules._rule import rules_by_scope
from tests.helpers import TOLERANCE, assert_close, primitives, random_like, value_and_vjp

RULES = {"Linear": "linear", "Dense": "linear", "LayerNorm": "layer_norm", "RMSNorm": "rms_norm"}
MASK = np.arange(8) % 3 > 0


def data(*shape, dtype="float32", seed=2):
    return random_like(jax.ShapeDtypeStruct(shape or (4, 6, 8), jnp.dtype(dtype)), seed)


def rules_in(f, *args):
    """The names of the rules that `f` runs."""
    equations = primitives(jax.make_jaxpr(f)(*args).jaxpr)
    scopes = {part for each in equations for part in str(each.source_info.name_stack).split("/")}
    return {rules_by_scope[scope].name for scope in scopes if scope in rules_by_scope}


def types_of(tree):
    return jax.tree.map(jax.typeof, tree)


def assert_identical(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def assert_rule_matches(rules, ours, stock, *args):
    """Exactly `rules` run, and give stock's values and gradients, in its dtypes and shardings."""
    assert rules_in(ours, *args) == set(rules)
    # Stock rounds each path's share of a half-precision gradient before it adds them, which is
    # less accurate than the tolerance. So it is given the same numbers in float32.
    wide = jax.tree.map(widen, args)
    both = jax.jit(lambda args, wide: (value_and_vjp(ours, *args), value_and_vjp(stock, *wide)))
    got, want = both(args, wide)
    assert types_of(got) == types_of(jax.eval_shape(lambda *a: value_and_vjp(stock, *a), *args))
    # A float32 gradient that passed through half precision has only its digits.
    assert_close(got, want, max(TOLERANCE[x.dtype.name] for x in jax.tree.leaves(got)))


def assert_runs_stock(ours, stock, *args):
    """The two are one program, so they have the same values and the same gradients."""
    # Whatever was traced only to decide is dropped on lowering.
    texts = [jax.jit(lambda *a, f=f: f(*a)).lower(*args).as_text() for f in (ours, stock)]
    assert texts[0] == texts[1]
