"""`check` on the kinds of functions and arguments that people have."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxrules
from jaxrules import Rule, assert_gradients, check
from tests.check.planted import custom


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def sine(factor=1.0, forward=jnp.sin):
    return custom(lambda x: forward(x), lambda dy, x: (factor * dy * jnp.cos(x),))


def only_failure(report):
    assert len(report.failures) == 1, report
    return report.failures[0]


def test_report_gives_the_argument_the_leaf_the_index_and_both_values():
    spoiled = custom(lambda w: 2 * w, lambda dy, w: ((2 * dy).at[1, 2].multiply(3),))

    def model(x, params, mode, steps, mask):
        assert mode == "train" and steps == 2
        y = jnp.where(mask, spoiled(params["layers"][1]), params["layers"][0])
        return {"y": x * y, "count": mask.sum(), "best": x.argmax(), "tag": None}

    params = {"layers": [normal(2, 3), normal(2, 3, seed=1)], "name": "mlp", "size": np.arange(2)}
    report = check(model, 1.5, params, "train", 2, np.arange(3) > 0)
    failure = only_failure(report)
    assert (failure.argument, failure.path, failure.index) == ("params", "['layers'][1]", (1, 2))
    assert failure.actual == pytest.approx(3 * failure.expected)
    assert not report and not report.ok
    assert f"params['layers'][1] at [1, 2]: got {failure.actual:.8g}, expected" in str(report)


def test_assert_gradients_raises_the_report_and_settings_are_left_alone():
    before = dict(jax.config.values)
    with pytest.raises(AssertionError, match=r"FAILED.*\nx at \[\d\].*\n.*sign is flipped"):
        assert_gradients(sine(-1), normal(4))
    assert jax.config.values == before and jnp.ones(1).dtype == jnp.float32


def test_the_seed_chooses_the_cotangent():
    f, x = sine(2), normal(4)
    assert check(f, x, seed=1) == check(f, x, seed=1) != check(f, x, seed=2)


@pytest.mark.parametrize("dtype", ["float64", "float16"])
def test_other_dtypes(dtype):
    with jax.enable_x64(dtype == "float64"):
        assert_gradients(sine(), normal(8, dtype=dtype))
        assert "1.0001 times" in only_failure(check(sine(1.0001), normal(8, dtype=dtype))).cause


def test_a_sound_rule_at_and_near_its_kink_in_100_000_bfloat16_entries():
    x = normal(100_000, dtype=jnp.bfloat16)
    x[:300] = np.tile([0, 1e-30, -1e-9], 100)
    report = check(lambda x: jaxrules.relu(x), x)
    assert report.ok, report


def test_a_wrong_slope_is_found_when_every_entry_is_at_the_kink():
    relu = custom(lambda x: jnp.maximum(x, 0), lambda dy, x: (2 * dy * (x > 0),))
    assert "2 times" in only_failure(check(relu, np.zeros(8, np.float32))).cause


def test_ties_may_go_to_the_first():
    first = custom(lambda x: x.max(), lambda dy, x: (dy * jax.nn.one_hot(x.argmax(), x.size),))
    report = check(first, np.ones(100, np.float32))
    assert report.ok and "kink" in str(report), report


def test_rounding_may_cross_a_kink_inside_a_bfloat16_network():
    def network(x, w, b):
        return jaxrules.relu(x @ w + b) @ w

    assert_gradients(
        network, *(normal(*s, dtype=jnp.bfloat16) for s in [(256, 32), (32, 32), (32,)])
    )


def test_casts_inside_loops_and_branches_do_not_blunt_it():
    def stack(factor, x):
        def layer(h, _):
            return lax.cond(h[0] > 9, jnp.cos, sine(factor), h.astype(jnp.float32)), None

        return lax.scan(jax.checkpoint(layer), x.astype(jnp.float32), length=2)[0].astype(x.dtype)

    x = normal(8, dtype=jnp.bfloat16)
    assert_gradients(partial(stack, 1), x)
    assert "1.002 times" in only_failure(check(partial(stack, 1.001), x)).cause


def test_the_forward_may_choose_bfloat16_but_the_backward_alone_may_not():
    x = normal(64)
    report = check(lambda x: jnp.sin(x.astype(jnp.bfloat16)).astype(x.dtype), x)
    assert report.ok and "rounds to bfloat16" in str(report), report
    sloppy = custom(lambda x: jnp.sin(x), lambda dy, x: (dy * jnp.cos(x.astype(jnp.bfloat16)),))
    assert "right in float64, but not in float32" in only_failure(check(sloppy, x)).cause


def test_an_overflow_in_the_arguments_own_dtype():
    softplus = custom(
        lambda x: jnp.logaddexp(x, 0), lambda dy, x: (dy * jnp.exp(x) / (1 + jnp.exp(x)),)
    )
    failure = only_failure(check(softplus, np.float32([0, 100, 1])))
    assert failure.index == (1,) and "NaN from rounding" in failure.cause


def test_a_gradient_that_is_zero_on_paper():
    assert_gradients(lambda x, shift: jaxrules.softmax(x + shift), normal(4, 8), 0.3)


def test_outputs_of_minus_infinity():
    x = np.float32([[0, -np.inf, 1], [2, 1, -np.inf]])
    assert_gradients(jaxrules.log_softmax, x)
    assert_gradients(lambda x: jaxrules.log_softmax(x), x)


def test_a_nan_output_is_never_a_pass():
    failure = check(jnp.log, np.float32([1, -1])).failures[0]
    assert (failure.argument, failure.index) == ("output", (1,)) and "domain" in failure.cause


def test_plain_jax_with_a_stray_stop_gradient_or_a_nan_behind_where():
    x = np.float32([-1, 2, 3])
    assert "0.5 times" in only_failure(check(lambda x: x * lax.stop_gradient(x), x)).cause
    assert "NaN in 1 of 3" in only_failure(check(lambda x: jnp.where(x > 0, x**0.5, 0), x)).cause


def cube_root(x):
    """By bisection, through which autodiff sees a constant."""

    def halve(_, bounds):
        middle = sum(bounds) / 2
        return jnp.where(
            middle**3 < x, jnp.stack([middle, bounds[1]]), jnp.stack([bounds[0], middle])
        )

    return lax.fori_loop(0, 56, halve, jnp.stack([0 * x, 0 * x + 2]))[0]


def test_differences_judge_a_forward_that_autodiff_gets_wrong():
    def rule(spoil):
        return custom(cube_root, lambda dy, x: (spoil * dy / (3 * cube_root(x) ** 2),))

    x = np.linspace(1, 7, 1000, dtype=np.float32)
    assert_gradients(rule(1), x)
    assert "all zeros" in only_failure(check(cube_root, x[:4])).cause
    assert only_failure(check(rule(np.where(np.arange(1000) == 617, 1.01, 1)), x)).index == (617,)


def in_a_while_loop(x):
    return lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, jnp.sin(s[1])), (0, x))[1]


def in_a_callback(x):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


@pytest.mark.parametrize("forward", [in_a_while_loop, in_a_callback, np.sin])
def test_forwards_that_jax_cannot_differentiate_or_trace(forward):
    assert_gradients(sine(1, forward), normal(6))
    assert "constant factor" in only_failure(check(sine(1.1, forward), normal(6))).cause


def test_zeros_do_not_pass_where_autodiff_has_nothing_to_say():
    assert "all zeros" in only_failure(check(sine(0, in_a_while_loop), normal(6))).cause
    assert "`x` has no finite slope" in str(check(jnp.sqrt, 0.0))


def test_python_control_flow_on_a_number():
    assert_gradients(lambda x: x * x if x > 0 else x, 2.0)


def test_dropout_draws_the_same_mask_in_float64():
    def dropout(x, key):
        return jnp.where(jax.random.bernoulli(key, 0.5, x.shape), 2 * x, 0)

    assert_gradients(dropout, normal(32), jax.random.key(0))


def test_complex_outputs_empty_arrays_and_static_numbers():
    assert_gradients(lambda x, nothing: (jnp.fft.fft(x), 2 * nothing), normal(4), normal(0, 2))
    report = check(lambda x, epsilon: jaxrules.rms_norm(x, epsilon=epsilon), normal(4), 0.1)
    assert report.ok and "`epsilon` is static" in str(report), report


def test_sharded_arguments():
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        x = jax.device_put(normal(8, 2), P("data"))
        assert_gradients(lambda x, w: sine()(x) * w, x, normal(2))
        mapped = jax.shard_map(sine(2), in_specs=P("data"), out_specs=P("data"))
        assert "2 times" in only_failure(check(mapped, x)).cause


def test_a_reference_defines_the_gradient_even_if_it_is_not_the_derivative():
    straight_through = custom(lambda x: jnp.round(x), lambda dy, x: (dy,))
    reference = lambda x: x + lax.stop_gradient(jnp.round(x) - x)  # noqa: E731
    assert_gradients(straight_through, normal(8), reference=reference)
    assert "true gradient is zero" in only_failure(check(straight_through, normal(8))).cause


def test_a_reference_whose_own_gradient_is_nan():
    reference = lambda x: jnp.where(x > 0, x**0.5, 0)  # noqa: E731
    safe = lambda x: jnp.where(x > 0, jnp.abs(x) ** 0.5, 0)  # noqa: E731
    assert_gradients(safe, np.float32([-1, 4]), reference=reference)


def test_a_wrong_forward():
    x = normal(4)
    failure = only_failure(
        check(lambda x: (x, jnp.sin(x) + 1e-3), x, reference=lambda x: (x, jnp.sin(x)))
    )
    assert (failure.argument, failure.path) == ("output", "[1]")
    assert failure.actual - failure.expected == pytest.approx(1e-3)
    assert "shape" in only_failure(check(jnp.sin, x, reference=jnp.sum)).cause
    integers = check(lambda x: (x, x.argmax()), x, reference=lambda x: (x, x.argmin()))
    assert "differs from the reference" in only_failure(integers).cause


def test_a_forward_that_changes_when_differentiated():
    f = jax.custom_vjp(lambda x: 2 * x)
    f.defvjp(lambda x: (2 * x + 1, None), lambda _, dy: (2 * dy,))
    assert "another value when it is differentiated" in only_failure(check(f, normal(4))).cause


def test_a_rule_brings_its_reference_and_its_constants():
    def declare(reference):
        return Rule(
            lambda x, keep, *, rate=2.0: rate * x * keep,
            lambda dy, keep, *, rate: rate * dy * keep,
            reference=reference,
            constants="keep",
        )

    args = normal(4), normal(4, seed=1)
    assert_gradients(declare(lambda x, keep, *, rate: rate * x * keep), *args)
    report = check(partial(declare(lambda x, keep, rate: 2 * x * keep), rate=3.0), *args)
    assert [failure.argument for failure in report.failures] == ["output", "x"]


def test_an_op_checks_soft_labels_but_not_integer_ones():
    op = partial(jaxrules.cross_entropy_loss, implementation="xla")
    subject = "OK: cross_entropy_loss with respect to {}, against the reference"
    assert str(check(op, normal(2, 4), np.uint8([1, 3]))) == subject.format("logits")
    assert str(check(op, normal(4), np.full(4, 0.25))) == subject.format("logits, labels")


def test_a_backward_that_raises_names_its_argument():
    rule = Rule(lambda x, w: x @ w, lambda dy, x, w: (dy @ w.T, dy.T @ x))
    failure = only_failure(check(rule, normal(2, 3), normal(3, 4)))
    assert failure.argument == "w" and "must have shape (3, 4)" in failure.cause


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: check(1.0, jnp.sin), TypeError, "`f` must be a function"),
        (lambda: check(jnp.sin, 1.0, reference=2), TypeError, "`reference` must be a function"),
        (lambda: check(jnp.sin, 1), ValueError, "no argument has a floating leaf"),
        (lambda: check(jnp.argmax, normal(2)), ValueError, "returns no floating array"),
        (lambda: check(lambda z: z, 1j), TypeError, "`z` is complex"),
        (lambda: check(jnp.sin, 1.0, seed=-1), ValueError, "`seed`"),
        (lambda: jax.jit(lambda x: check(jnp.sin, x))(1.0), TypeError, "outside jit"),
        (lambda: check(jaxrules.dot, normal(2), normal(3)), ValueError, "^dot: "),
        (lambda: check(jnp.sin, 1.0, reference=lambda: 0), TypeError, "positional"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()
