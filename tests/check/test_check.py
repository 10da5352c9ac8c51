"""`check` on the kinds of functions and arguments that people have."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxrules
from jaxrules import Rule, assert_gradients, check
from jaxrules._check import passes, tolerances
from jaxrules._specs import specs
from tests.check.planted import custom
from tests.helpers import assert_close, device_mesh, enable_float64, every_op
from tests.ops.selections import exhaustive_unless

pytestmark = pytest.mark.usefixtures("on_cpu")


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


@pytest.mark.exhaustive
def test_the_seed_chooses_the_cotangent():
    f, x = sine(2), normal(4)
    assert check(f, x, seed=1) == check(f, x, seed=1) != check(f, x, seed=2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float64", "float16"])
def test_other_dtypes(dtype):
    with enable_float64(dtype == "float64"):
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


@pytest.mark.exhaustive
def test_rounding_may_cross_a_kink_inside_a_bfloat16_network():
    def network(x, w, b):
        return jaxrules.relu(x @ w + b) @ w

    assert_gradients(
        network, *(normal(*s, dtype=jnp.bfloat16) for s in [(256, 32), (32, 32), (32,)])
    )


@pytest.mark.exhaustive
def test_casts_inside_loops_and_branches_do_not_blunt_it():
    def stack(factor, x):
        def layer(h, _):
            return lax.cond(h[0] > 9, jnp.cos, sine(factor), h.astype(jnp.float32)), None

        return lax.scan(jax.checkpoint(layer), x.astype(jnp.float32), length=2)[0].astype(x.dtype)

    x = normal(8, dtype=jnp.bfloat16)
    assert_gradients(partial(stack, 1), x)
    assert "1.002 times" in only_failure(check(partial(stack, 1.001), x)).cause


@pytest.mark.exhaustive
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


@pytest.mark.exhaustive
def test_a_gradient_that_is_zero_on_paper():
    assert_gradients(lambda x, shift: jaxrules.softmax(x + shift), normal(4, 8), 0.3)


@pytest.mark.exhaustive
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


unwritten = Rule(lambda x: jnp.sin(lax.stop_gradient(x)), lambda dy: 0 * dy)


def stopped_in_a_loop(x):
    return lax.scan(lambda total, each: (total + lax.stop_gradient(each), None), 0.0, x)[0]


@pytest.mark.parametrize(
    ("f", "is_blamed"),
    [
        (lambda x: jnp.sin(lax.stop_gradient(x)), True),
        (jax.jit(lambda x: sine()(lax.stop_gradient(x))), True),
        (stopped_in_a_loop, True),
        (sine(0), False),
        (unwritten, False),
        (lambda x: sine(0)(x - lax.stop_gradient(x.max())), False),
    ],
    ids=["plain", "in jit", "in a loop", "none", "in a rule's forward", "on one path of two"],
)
def test_zeros_are_blamed_on_a_stop_gradient_only_if_one_causes_them(f, is_blamed):
    cause = only_failure(check(f, normal(3))).cause
    assert "all zeros" in cause and ("stop_gradient" in cause) == is_blamed


def test_each_argument_has_its_own_cause_of_zeros():
    a, b = check(lambda a, b: sine(0)(a) * lax.stop_gradient(b), 1.0, 2.0).failures
    assert "backward return zeros" in a.cause and "stop_gradient" in b.cause


def test_a_wrong_number_is_described_without_a_count_or_a_negative_zero():
    shifted = custom(lambda x: x**2, lambda dy, x: (dy * (2 * x + 0.246),))
    assert only_failure(check(shifted, 1.0)).cause.endswith("off by 0.12 times the true gradient")
    assert "got 0," in str(check(sine(0), 1.0))


def cube_root(x):
    """By bisection, through which autodiff sees a constant."""

    def halve(_, bounds):
        middle = sum(bounds) / 2
        return jnp.where(
            middle**3 < x, jnp.stack([middle, bounds[1]]), jnp.stack([bounds[0], middle])
        )

    return lax.fori_loop(0, 56, halve, jnp.stack([0 * x, 0 * x + 2]))[0]


@pytest.mark.exhaustive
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


@pytest.mark.exhaustive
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


@pytest.mark.exhaustive
def test_complex_outputs_empty_arrays_and_static_numbers():
    assert_gradients(lambda x, nothing: (jnp.fft.fft(x), 2 * nothing), normal(4), normal(0, 2))
    report = check(lambda x, epsilon: jaxrules.rms_norm(x, epsilon=epsilon), normal(4), 0.1)
    assert report.ok and "`epsilon` is static" in str(report), report


@pytest.mark.exhaustive
def test_sharded_arguments():
    with jax.set_mesh(device_mesh((4,), ("data",))):
        x = jax.device_put(normal(8, 2), P("data"))
        assert_gradients(lambda x, w: sine()(x) * w, x, normal(2))
        mapped = jax.shard_map(sine(2), in_specs=P("data"), out_specs=P("data"))
        assert "2 times" in only_failure(check(mapped, x)).cause
        naive = jax.shard_map(naive_softplus, in_specs=P("data"), out_specs=P("data"))
        assert_gradients(jax.nn.softplus, x + 1000, reference=naive)


def test_a_reference_defines_the_gradient_even_if_it_is_not_the_derivative():
    straight_through = custom(lambda x: jnp.round(x), lambda dy, x: (dy,))
    reference = lambda x: x + lax.stop_gradient(jnp.round(x) - x)  # noqa: E731
    assert_gradients(straight_through, normal(8), reference=reference)
    report = check(straight_through, normal(8))
    assert "true gradient is zero" in only_failure(report).cause
    assert "reference=lambda x:" in str(report)


@pytest.mark.parametrize(
    ("forward", "backward", "advised"),
    [
        (lambda x: 1.0 * (x > 0), lambda dy, x: dy / (1 + x**2), True),
        (lambda x: x * jnp.round(x + 3), lambda dy, x: dy * (jnp.round(x + 3) + x), True),
        (lambda x: x, lambda dy, x: -dy, True),
        (lambda x: jnp.sin(x), lambda dy, x: dy * jnp.sin(x), False),
    ],
    ids=["surrogate", "straight-through inside", "reversal", "a mere mistake"],
)
def test_a_reference_is_suggested_for_a_gradient_that_looks_deliberate(forward, backward, advised):
    report = check(custom(forward, lambda dy, x: (backward(dy, x),)), normal(4))
    assert not report.ok and ("pass a `reference`" in str(report)) == advised


def test_the_heading_of_a_failure_names_only_what_is_wrong():
    def heading(report):
        return str(report).partition(", against")[0]

    f = Rule(lambda x, gain: x * gain, lambda dy, x, gain: (-dy * gain, dy * x), name="f")
    assert heading(check(f, 1.0, 2.0)) == "FAILED: f with respect to x"
    both = check(f, 1.0, 2.0, reference=lambda x, gain: x * gain + 1)
    assert heading(both) == "FAILED: f in its output and with respect to x"
    assert heading(check(jnp.sin, normal(2), reference=jnp.sum)) == "FAILED: sin in its output"


def test_float32_has_more_room_only_where_it_ran_on_a_tpu(monkeypatch):
    def exp(x):  # exact in float64, and 1e-4 off in float32
        return jnp.exp(x) * (1 + 1e-4 * (x + 1e-9 == x))

    f, x = custom(lambda x: jnp.exp(x), lambda dy, x: (dy * exp(x),)), np.float32([1, 2])
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert "rounding" in only_failure(check(f, jax.device_put(x, jax.devices("cpu")[0]))).cause
    monkeypatch.setattr(passes, "platform_of", lambda results: "tpu")
    assert_gradients(f, x)
    assert tolerances.of_dtype(np.float32, "gpu") == tolerances.of_dtype(np.float32) == 2**-15
    assert tolerances.of_dtype(jnp.bfloat16, "tpu") == tolerances.of_dtype(jnp.bfloat16)


def floats(*values):
    return np.float32(values)


ONE_HEAD = floats(1, 1.01).reshape(2, 1, 1)
BROKEN_REFERENCES = {
    "NaN": (jaxrules.softmax, floats(1000, 0)),
    "a fully masked row": (jaxrules.softmax, normal(2, 2), -1, np.array([[True], [False]])),
    "empty": (jaxrules.mse_loss, floats(), floats()),
    "infinite": (jaxrules.logsumexp, np.float32([[1000, 0], [-1000, -1001]]), 1),
    "finite after an overflow": (jaxrules.softmax, floats([709.5] * 2, [708.5] * 2)),
    "finite after an underflow": (
        partial(jaxrules.dot_product_attention, key=ONE_HEAD, value=normal(2, 1, 1)),
        -1000 * ONE_HEAD,
    ),
    "a NaN gradient": (jaxrules.elu, floats(1000, -1)),
    "a finite gradient after an underflow": (jaxrules.softplus, floats(709.5)),
}


@pytest.mark.parametrize(
    "call",
    [exhaustive_unless(i == 0, call) for i, call in enumerate(BROKEN_REFERENCES.values())],
    ids=BROKEN_REFERENCES,
)
def test_a_sound_op_passes_where_its_reference_breaks_down(call):
    report = check(*call)
    assert report.ok and "Note: the reference overflowed" in str(report), report


def test_a_sound_op_passes_where_its_reference_cancels():
    report = check(jaxrules.softplus, floats(-50, -60))
    assert report.ok and "reference lost its digits" in str(report), report


def naive_softplus(x):
    return jnp.log(1 + jnp.exp(x))


@pytest.mark.exhaustive
def test_an_overflow_inside_a_reference_s_loop():
    def reference(x):
        return lax.scan(lambda _, each: (None, naive_softplus(each)), None, x)[1]

    report = check(jax.nn.softplus, floats(1000, 1), reference=reference)
    assert report.ok and "overflowed or gave NaN in 1 of 2 entries of the output" in str(report)


@pytest.mark.exhaustive
@pytest.mark.parametrize("slope", [1.01, 0.0, np.nan])
def test_a_wrong_gradient_fails_where_the_reference_breaks_down(slope):
    """At 709.5 the reference's own gradient underflows to 0, and at 1000 it is NaN."""
    f = custom(jax.nn.softplus, lambda dy, x: (dy * jnp.where(x > 99, slope, jax.nn.sigmoid(x)),))
    x = floats(1, 1000 if slope else 709.5)
    failure = only_failure(check(f, x, reference=naive_softplus))
    assert (failure.argument, failure.index) == ("x", (1,))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("f", "reference", "x"),
    [
        (lambda x: jax.nn.softplus(x) + 1e-3, naive_softplus, floats(1000, 1)),
        (lambda x: jax.nn.softplus(x) + 1e-3, naive_softplus, floats(-1000, -999)),
        (lambda x: jnp.maximum(x, -1e9), lambda x: x + 0.0, floats(1, -np.inf)),
    ],
    ids=["beside an overflow", "after a harmless underflow", "at a true infinity"],
)
def test_a_wrong_value_fails_where_the_reference_is_sound(f, reference, x):
    assert check(f, x, reference=reference).failures[0].argument == "output"


def test_an_intended_gradient_is_not_held_to_the_forward_where_the_reference_breaks_down():
    step = custom(lambda x: 1.0 * (x > 0), lambda dy, x: (dy * jax.nn.sigmoid(x),))

    def reference(x):
        return naive_softplus(x) + lax.stop_gradient((x > 0) - naive_softplus(x))

    report = check(step, floats(1, 1000), reference=reference)
    assert report.ok and "could not be checked" in str(report), report


def test_differences_shorten_a_step_that_leaps_over_a_bend():
    def tanh(factor):
        return custom(lambda x: jnp.tanh(x - 1e6), lambda dy, x: (factor * dy,))

    assert_gradients(tanh(1), floats(1e6))
    failure = only_failure(check(tanh(2), floats(1e6)))
    assert failure.actual == pytest.approx(2 * failure.expected, rel=1e-3)


@every_op
def test_a_reference_takes_every_parameter_of_its_op(name):
    rule = jaxrules.rules[name]
    example = specs[name].examples[0].draw(np.float32)
    call = inspect.signature(rule).bind(**example)
    call.apply_defaults()
    got, want = (
        jax.eval_shape(partial(f, *call.args, **call.kwargs)) for f in (rule.reference, rule)
    )
    assert jax.tree.map(np.shape, got) == jax.tree.map(np.shape, want)


HEADS = (normal(3, 1, 2),) * 3
ARGUMENT_FORMS = [
    ("layer_norm", (normal(2, 3), 2.0, 1), {}),
    ("layer_norm", (normal(2, 3), normal(2, 3)), {"axis": None}),
    ("rms_norm", (normal(2, 3, 4), normal(2, 4)), {"axis": [-1, 0]}),
    ("add_rms_norm", (np.uint8([200, 3]), np.uint8([100, 1]), 2.0), {"implementation": "xla"}),
    ("mse_loss", (1.0, 3), {}),
    ("bce_loss", (floats(0.2, 0.7), np.uint8([0, 1])), {}),
    ("cross_entropy_loss", (normal(2, 200), np.uint8([156, 1])), {}),
    ("cross_entropy_loss", (normal(3), 1), {"ignore_index": None, "weights": 2.0}),
    ("rope", (normal(1, 1, 4), 3), {}),
    ("linear", (normal(2), normal(2, 3)), {"precision": ["highest", "highest"]}),
    ("dot_product_attention", (*HEADS, 0.5, normal(1, 1, 3, 3) > 0), {"local_window_size": [1, 0]}),
]


@pytest.mark.parametrize(("name", "args", "options"), ARGUMENT_FORMS)
def test_a_reference_takes_every_form_of_argument(name, args, options):
    rule = jaxrules.rules[name]
    assert_close(*(jax.jit(partial(f, *args, **options))() for f in (rule.reference, rule)))


def test_the_fused_loss_s_reference_takes_classes_that_are_split():
    rule, args = jaxrules.rules["linear_cross_entropy_loss"], (normal(2, 3), normal(3, 8))

    def split(x, weight):
        return rule.reference(x, weight, np.array([1, 6]), vocab_axis_name="v")

    mesh = device_mesh((2,), ("v",), jax.sharding.AxisType.Auto)
    mapped = jax.shard_map(split, mesh=mesh, in_specs=(P(), P(None, "v")), out_specs=P())
    assert_close(jax.jit(mapped)(*args), jax.jit(rule.reference)(*args, np.array([1, 6])))


@pytest.mark.exhaustive
def test_a_scalar_scale_and_a_numpy_axis_reach_the_reference():
    assert_gradients(jaxrules.layer_norm, normal(2, 3), 2.0)
    assert_gradients(jaxrules.sum, normal(2, 3), np.int64(1))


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


@pytest.mark.exhaustive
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
