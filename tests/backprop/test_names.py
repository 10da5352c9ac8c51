"""A walk's arrays have the names of the user's variables."""

import cProfile
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrules import backprop
from tests.helpers import assert_close

V = np.array([0.5, -1.5], np.float32)


def lines_of(walk):
    """The forward pass, without its numbers."""
    titles = (str(step).partition("   [")[0] for step in reversed(walk.steps))
    return [" = ".join(title.split(" = ")[:2]) for title in titles]


def plain(x):
    hidden = jnp.sin(x)
    loss = jnp.cos(2 * hidden)
    return loss


PLAIN = ["hidden = sin(x)", "v1 = 2·hidden", "loss = cos(v1)"]


def reassigned(x):
    x = jnp.sin(x)
    for _ in range(2):
        h = jnp.cos(x)
        x *= h
    return -x


def layer(x):
    inner = jnp.sin(x)
    out = jnp.cos(inner)
    return out, x


def helpers(x):
    first, same = layer(x)
    second, _ = layer(first)
    return second * same


def unpacked(params, x):
    for w, b in params:
        x = w * x + b
    return x


def penalized(params):
    total = jnp.sin(params["w"])
    for p in params.values():
        total *= p
    return total


def clashing(t):
    L, v1, dt = jnp.sin(t), jnp.cos(t), -t
    return L * v1 + dt


def lambdas(x):
    double, negated = (lambda z: 2 * z), (lambda x: -x)
    return negated(double(jnp.sin(x)))


def listed(x):
    states = [x]
    states.append(jnp.sin(states[-1]))
    return jnp.cos(states[-1])


def constants(x):
    weights = 2 * V
    keep = x * weights > 0
    return jnp.where(keep, x, weights).sum()


@pytest.mark.parametrize(
    ("f", "args", "lines"),
    [
        (plain, [1.0], "; ".join(PLAIN)),
        (
            reassigned,
            [1.0],
            "x₁ = sin(x); h₁ = cos(x₁); x₂ = x₁·h₁; h₂ = cos(x₂); x₃ = x₂·h₂; L = −x₃",
        ),
        (
            helpers,
            [1.0],
            "inner₁ = sin(x); first = cos(inner₁); inner₂ = sin(first); second = cos(inner₂); "
            "L = second·x",
        ),
        (unpacked, [[(1.0, 2.0)] * 2, 3.0], "v1 = w₁·x; x₁ = v1 + b₁; v2 = w₂·x₁; x₂ = v2 + b₂"),
        (penalized, [{"w": 1.0}], "total₁ = sin(params['w']); total₂ = total₁·params['w']"),
        (clashing, [1.0], "L = sin(t); v1 = cos(t); dt′ = −t; u1 = L·v1; L′ = u1 + dt′"),
        (lambdas, [1.0], "z = sin(x); v1 = 2·z; L = −v1"),
        (listed, [1.0], "states[1] = sin(x); L = cos(states[1])"),
        (constants, [1.0], "v1 = where(keep, x, weights); L = sum(v1)"),
    ],
)
def test_names(f, args, lines):
    walk = backprop(f, *args)
    assert lines_of(walk) == lines.split("; ")
    assert_close(walk.gradients[0], jax.grad(f)(*args))


def test_the_gradients_and_the_drawing_have_them_too():
    walk = backprop(plain, 0.0)
    assert str(walk).startswith("loss = 1\n") and "dv1 = −dloss·sin(v1)" in str(walk)
    assert ">dhidden = dv1·2" in walk.svg and "∂loss/∂v" in walk.svg


def test_no_source_is_needed():
    names = {"jnp": jnp}
    exec("def f(x):\n  hidden = jnp.sin(x)\n  return -hidden", names)
    assert lines_of(backprop(names["f"], 1.0)) == ["hidden = sin(x)", "L = −hidden"]


def test_a_jitted_function_has_names_whenever_it_ran_and_keeps_no_notes():
    f = jax.jit(plain)
    before = str(jax.make_jaxpr(f)(1.0))
    assert lines_of(backprop(f, 1.0)) == lines_of(backprop(f, 1.0)) == PLAIN
    assert str(jax.make_jaxpr(f)(1.0)) == before


@pytest.mark.parametrize("transform", [jax.checkpoint, jax.vmap])
def test_names_come_through_a_transformation(transform):
    assert lines_of(backprop(lambda x: transform(plain)(x).sum(), V))[:3] == PLAIN


def test_a_helper_with_notes_can_be_differentiated_and_compiled_within_a_step():
    helper = jax.jit(plain)

    def f(x):
        return lax.scan(lambda c, _: (jax.grad(helper)(c), None), helper(x), length=2)[0]

    assert_close(backprop(f, 1.0).gradients[0], jax.grad(f)(1.0))


def test_an_array_from_a_finished_trace_is_ignored():
    kept = []

    def f(x):
        y = jax.jit(lambda z: kept.append(z) or jnp.sin(z))(x)
        stale = kept[0]  # noqa: F841
        return -y

    assert lines_of(backprop(f, 1.0)) == ["y = sin(x)", "L = −y"]


def test_a_debugger_sees_every_line():
    seen, previous = [], sys.gettrace()

    def debugger(frame, event, _):
        if frame.f_code is plain.__code__:
            seen.append(event)
            return debugger

    sys.settrace(debugger)
    try:
        walk = backprop(plain, 1.0)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(previous)
    assert seen == ["call", "line", "line", "line", "return"] and lines_of(walk) == PLAIN


def test_a_profiler_keeps_its_hook():
    with cProfile.Profile():
        hook = sys.getprofile()
        walk = backprop(plain, 1.0)
        assert sys.getprofile() is hook
    assert_close(walk.gradients[0], jax.grad(plain)(1.0))


def test_the_hook_is_given_back_after_an_error():
    with pytest.raises(ZeroDivisionError):
        backprop(lambda x: x + 1 / 0, 1.0)
    assert sys.getprofile() is None


def test_threads_keep_their_own_names():
    both = threading.Barrier(2, timeout=60)

    def one(x):
        mine = jnp.sin(x)
        both.wait()
        return -mine

    def other(x):
        yours = jnp.cos(x)
        both.wait()
        return -yours

    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda f: lines_of(backprop(f, 1.0))[0], [one, other]))
    assert found == ["mine = sin(x)", "yours = cos(x)"]
