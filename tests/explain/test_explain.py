import functools
import importlib
import inspect
import math
import re
import sys
import textwrap
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrules
from jaxrules import Rule, explain
from jaxrules._commands.main import main
from jaxrules._core.elementwise import elementwise
from jaxrules._core.rule import op_of
from jaxrules._explain import listing
from jaxrules._explain.catalogue import COMMAND, catalogue
from jaxrules._textbook import FAMILIES, pages

explained, whole_catalogue = functools.cache(explain), functools.cache(catalogue)


def lines_of(op):
    return [line.strip() for line in str(explained(op)).splitlines()]


def formula_of(forward):
    lines = lines_of(Rule(forward, lambda dy: dy, name="f"))
    return lines[lines.index("Forward") + 1]


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("relu", "dx = dy ⊙ [x > 0]"),
        ("gelu", "dx = dy ⊙ (Φ(x) + x ⊙ φ(x))"),
        ("sigmoid", "dx = dy ⊙ y ⊙ (1 − y)"),
        ("pow", "dx = dy ⊙ a ⊙ x^(a − 1)"),
        ("matmul", "dB = Aᵀ @ dy"),
        ("layer_norm", "dx = (dx̂ − mean_row(dx̂) − x̂ ⊙ mean_row(dx̂ ⊙ x̂)) / σ"),
        ("sum", "No array."),
        ("softmax", "The output y."),
        ("cross_entropy_loss", "dz = (dy / N)·(p − onehot(t))"),
        (
            "linear_cross_entropy_loss",
            "For a mean or a sum, dx and dW. The conventions give the exceptions.",
        ),
        ("conv", "dW[t, c, f] = Σ_{i<m}(x[s·i + t, c]·dy[i, f])"),
    ],
)
def test_reads_like_the_textbook(name, line):
    assert line in lines_of(name)


def test_attention_opens_as_in_a_book():
    lines = lines_of("dot_product_attention")
    start = lines.index("Forward") + 1
    assert lines[start : start + 4] == [
        "M = 0 if mask else −∞",
        "S = Q @ Kᵀ / √d_k + M",
        "P = softmax(S)",
        "y = P @ V",
    ]


def test_the_page_comes_first_then_the_reasons_then_the_source():
    page, reasons, source = explain("softmax")._repr_markdown_().split("<details")
    assert [re.findall(r"^\*\*([\w ]+)", x, re.M) for x in (page, reasons, source)] == [
        ["Shapes", "Forward", "Backward", "Derivation"],
        ["Why it differs", "Conventions", "Saves"],
        ["Forward and backward", "Helpers"],
    ]
    assert reasons.endswith("</details>\n\n") and source.endswith("</details>\n")


def test_a_simple_op_is_typeset_from_the_code_that_runs(monkeypatch):
    assert "The op computes the lines above." in lines_of("exp")
    assert "da = Σ→a(dy ⊙ b)" in lines_of("mul")
    monkeypatch.setattr(jaxrules.rules["exp"], "backward", lambda dy, y: 2 * dy * y)
    assert "dx = 2·dy ⊙ y" in str(explain("exp"))


def test_an_op_with_a_trick_is_not_typeset_without_it():
    reasons = explained("cross_entropy_loss")._repr_markdown_().split("<details")[1]
    assert "common denominator" in reasons and "$$" not in reasons


def test_takes_an_op_its_name_or_its_rule():
    ways = (jaxrules.softmax, "softmax", "jaxrules.softmax", jaxrules.rules["softmax"])
    assert {str(explain(way)) for way in ways} == {str(explain("softmax"))}


def test_the_notation_is_explained_in_one_place():
    notation, sentence = explain("notation"), "the entrywise product of two arrays"
    assert re.search(f"a ⊙ b +{sentence}", str(notation))
    assert r"a \odot b &" in notation.latex and notation.latex.isascii()
    assert "".join(whole_catalogue().values()).count(f"| $a \\odot b$ | {sentence}") == 1
    for op in (*jaxrules.rules, Rule(lambda x: x, lambda dy: dy)):
        assert str(explained(op)).count('jaxrules.explain("notation")') == 1


def test_refuses_anything_else():
    with pytest.raises(ValueError, match="Did you mean layer_norm"):
        explain("layernorm")
    with pytest.raises(TypeError, match=r"got the function `relu`.*backprop"):
        explain(jax.nn.relu)
    with pytest.raises(TypeError, match="got 3"):
        explain(3)


def assert_balanced(latex):
    assert latex.count("{") == latex.count("}")
    assert latex.count(r"\left") == latex.count(r"\right")
    assert re.findall(r"\\begin(\{\w+\})", latex)[::-1][-1:] == ["{aligned}"]


@pytest.mark.parametrize("name", jaxrules.rules)
def test_latex_is_portable(name):
    explanation = explained(name)
    assert_balanced(explanation.latex)
    assert explanation.latex.isascii()
    pieces = re.sub(r"```.*?```", "", explanation._repr_markdown_(), flags=re.S).split("$$")
    for maths in pieces[1::2]:
        assert_balanced(maths)
    for maths in pieces[1::2] + "".join(pieces[::2]).split("$")[1::2]:
        # A repository page drops a backslash before punctuation, and refuses \operatorname.
        assert not re.search(r"\\[^a-zA-Z]|operatorname|<\S", maths)


def test_latex_of_a_norm():
    latex = explain("rms_norm").latex
    assert r"\sigma &= \sqrt{\mathrm{mean}_{\text{row}}({x}^{2}) + \varepsilon}" in latex
    assert r"d\gamma &= \sum_{\text{batch}} dy \odot \hat{x}" in latex


def test_an_index_does_not_run_into_a_subscript():
    assert r"{({p}_{\text{student}})}_{n, j}" in explained("distillation_loss").latex


def test_catalogue_is_current():
    docs = Path(__file__).parents[2] / "docs"
    files = [docs / "catalogue.md", *docs.glob("catalogue/*.md")]
    found = {file.relative_to(docs).as_posix(): file.read_text("utf-8") for file in files}
    assert found == whole_catalogue(), f"stale: run `{COMMAND}`"


def test_command(capsys):
    assert main(["explain", "relu"]) == 0
    assert capsys.readouterr().out == f"{explain('relu')}\n"
    assert main(["explain", "relu", "--latex"]) == 0
    assert capsys.readouterr().out == explain("relu").latex + "\n"
    assert main(["explain", "sofmax"]) == 2
    assert "Did you mean softmax" in capsys.readouterr().err


def test_the_command_alone_lists_the_ops(capsys):
    assert main(["explain"]) == 0
    listed = re.findall(r"\w+", " ".join(re.findall(r"^  .*", capsys.readouterr().out, re.M)))
    assert sorted(listed) == sorted(jaxrules.rules)
    assert listed.index("add") < listed.index("softmax") < listed.index("dot_product_attention")
    assert main(["explain", "--latex"]) == 2
    assert "needs an op" in capsys.readouterr().err


def test_no_family_takes_an_ops_anchor():
    assert not {family.title.lower() for family in FAMILIES} & set(jaxrules.rules)


def test_a_derivation_names_only_earlier_rules():
    for i, page in enumerate(pages.values()):
        used = re.findall(
            r"(?:rules?|derivatives?|that|those) of `(\w+)`", " ".join(page.derivation.split())
        )
        assert set(used) <= set(list(pages)[:i])


# The source.


def called_during(run):
    """The functions of the formulas that really run, as Python's profiler sees them."""
    codes = set()
    sys.setprofile(lambda frame, event, _: codes.add(frame.f_code) if event == "call" else None)
    try:
        run()
    finally:
        sys.setprofile(None)
    return [x for x in codes if "_formulas" in Path(x.co_filename).parts and x.co_name[0] != "<"]


def assert_shown(function, op):
    """Whatever the indentation."""
    lines = (line.strip() for line in inspect.getsource(function).splitlines())
    assert "\n".join(lines) in "\n".join(lines_of(op)), function


@pytest.mark.parametrize("name", ["mish", "gelu", "layer_norm", "log_softmax"])
def test_every_formula_that_a_declared_forward_runs_is_shown(name):
    declaration = op_of(jaxrules.rules[name]).declaration
    options = {"approximate": True, "epsilon": 1e-3, "axis": (-1,)}
    x = jnp.ones((2, 3))
    inputs = [x, *(None if each == "where" else x[0] for each in declaration.inputs[1:])]
    forward = functools.partial(declaration.forward, **{n: options[n] for n in declaration.options})
    called = called_during(lambda: jax.eval_shape(forward, *inputs))
    assert called
    for code in called:
        assert_shown(code, name)


def test_the_declared_functions_are_shown_as_they_are_written():
    rule = jaxrules.rules["cross_entropy_loss"]
    assert_shown(rule.forward, rule.name)
    assert_shown(rule.backward, rule.name)
    assert "def " not in explained(rule.name).latex


def test_an_elementwise_op_shows_its_function_and_its_derivative():
    rule = jaxrules.rules["silu"]
    for each in (rule.forward, rule.backward):
        (function,) = inspect.getclosurevars(each).nonlocals.values()
        assert_shown(function, "silu")
    assert "**options" not in str(explained("silu"))


def test_helpers_are_found_once_however_they_are_defined(tmp_path, monkeypatch):
    files = {
        "other": "def imported(x): return x\ndef through_module(x): return x\n",
        "op": """
            import jax
            from jax.numpy import exp
            from shown import other
            from shown.other import imported as renamed

            LIMIT = 3
            def unused(x): return x
            def shadowed(x): return x
            def for_a_method(x): return wrapped(x)
            class Mask:
                def apply(self, x): return for_a_method(x)
            @jax.custom_jvp
            def wrapped(x): return wrapped(x) + LIMIT
            def forward(x, mask: Mask): return exp(wrapped(renamed(x)))
            def backward(dy, shadowed): return shadowed * other.through_module(wrapped(dy))
            """,
    }
    (tmp_path / "shown").mkdir()
    for name, text in files.items():
        (tmp_path / "shown" / f"{name}.py").write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(listing, "_SHOWN", ("shown.",))
    found = listing.definitions_of(importlib.import_module("shown.op"))
    assert [each.name for each in found] == [
        *("forward", "backward", "Mask", "wrapped", "imported", "through_module"),
        *("for_a_method", "LIMIT"),
    ]
    assert found[3].text.startswith("@jax.custom_jvp\ndef wrapped")


def test_the_catalogue_prints_a_helper_once_and_links_to_it():
    text = "".join(whole_catalogue().values())
    declarations = (op_of(rule).declaration for rule in jaxrules.rules.values())
    uses = Counter(x for each in declarations for x in listing.definitions_of(each))
    commonest, count = uses.most_common(1)[0]
    assert count > 1 and text.count(f"\n{commonest.text}\n") == 1
    assert "](../catalogue/softmax.md#" in whole_catalogue()["catalogue/losses.md"]


def test_an_elementwise_op_takes_its_options_from_the_slope():
    def _wave(x, rate):
        return jnp.sin(rate * x)

    def wave_slope(x, rate):
        return rate * jnp.cos(rate * x)

    wave = elementwise(_wave, wave_slope)
    assert (wave.name, wave.declaration.options, wave.declaration.saved) == (
        "wave",
        ("rate",),
        ("x",),
    )
    assert jax.grad(lambda x: wave(x, rate=3.0))(0.0) == 3


# Users' rules.


def bump(t):
    square = t * t
    return jnp.exp(-square)


def scaled_bump_forward(x, scale, *, width=1.0):
    u = x / width
    return scale * bump(u), {"u": u}


def scaled_bump_backward(dy, scale, u, *, width):
    dscale = dy * bump(u)
    dx = -2 * u * scale * dscale / width
    return dx, dscale


def test_a_users_rule_with_a_helper_and_a_broadcast():
    lines = lines_of(Rule(scaled_bump_forward, scaled_bump_backward, notes="Smooth."))
    assert {
        "scaled_bump(x, scale, *, width=1.0)",
        "y = scale ⊙ bump(u)",
        "dscale = Σ→scale(dy ⊙ bump(u))",
        "dx = Σ→x(−2·u ⊙ scale ⊙ dy ⊙ bump(u) / width)",  # from dscale as it was before its sum
        "bump(t) = exp(−t ⊙ t)",
        "The input scale; the statistic u.",
        "Smooth.",
    } <= set(lines)


@pytest.mark.parametrize(
    ("forward", "formula"),
    [
        (lambda x: x - (x - 1), "x − (x − 1)"),
        (lambda x: (-x) ** 2 + -(x**2), "(−x)² + (−x²)"),
        (lambda x: (x**2) ** 3, "(x²)³"),
        (lambda x: x / (2 * x) / x, "x / (2·x) / x"),
        (lambda x: x * (x @ x.T), "x ⊙ (x @ xᵀ)"),
        (lambda x: (x * x) @ x, "(x ⊙ x) @ x"),
        (lambda x: x * x.sum() * x.shape[0], "x·Σ(x)·shape(x)[0]"),
        (lambda x: x * -2.5e-8, "x·(−2.5e-8)"),
        (lambda x: math.sqrt(2 / math.pi) * x, "√(2 / π)·x"),
        (lambda x: x.sum(-1, keepdims=True), "Σ_row(x)"),
        (lambda x: jnp.where((x > 0) & (x < 1), x, 1), "x if x > 0 and x < 1 else 1"),
        (lambda x: jnp.cumsum(x[1:], axis=0), "cumsum(x[1:], axis = 0)"),
        (lambda x: jnp.sum(x, where=x > 0), "sum(x, where = (x > 0))"),
        (lambda x: x.sum(-1)[..., None], "sum(x, −1)[..., None]"),
        (lambda x: x - x.sum(-1), "x − sum(x, −1)"),
        (lambda x: x - jaxrules.mean(x, 1), "x − mean(x, 1)"),
        (lambda x: x[:, None] * x[None, :], "x[:, None] ⊙ x[None, :]"),
        (lambda x: x * jnp.expand_dims(x, 1), "x ⊙ expand_dims(x, 1)"),
        (lambda x: x / jnp.sum(jnp.ones_like(x)), "x / Σ(ones_like(x))"),
        (lambda x: x - x.astype(jnp.int32), "x − astype(x, int32)"),
        (lambda x: x - x.astype(int), "x − astype(x, int)"),
        (lambda x: x - jnp.asarray(x, "bfloat16"), 'x − asarray(x, "bfloat16")'),
        (lambda x: x * (x > 0).astype(x.dtype), "x ⊙ [x > 0]"),
        (lambda x: 2 * x.astype(jnp.float32), "2·x"),
        (lambda x: jnp.where(x > 0, jnp.log(x), 0), "log(x) if x > 0 else 0"),
        (lambda x: np.log1p(x) * jax.lax.rsqrt(abs(x)), "log(1 + x) ⊙ (1 / √|x|)"),
        (lambda x: jax.lax.max(x, 0.0) + jnp.max(x, 0), "max(x, 0) + max_0(x)"),
        (lambda x: math.log(2, 10) * x, "log(2, 10)·x"),
        (lambda x: x if x.ndim else -x, "x if ndim(x) else −x"),
        (lambda x: jax.nn.sigmoid(x) * jaxrules.tanh(x), "σ(x) ⊙ tanh(x)"),
    ],
)
def test_expressions_keep_their_meaning(forward, formula):
    assert formula_of(forward) == f"y = {formula}"


def test_a_broadcast_is_summed_back_whatever_the_gradient_holds():
    def backward(dy, x):
        return dy, dy * (x - x.mean(-1, keepdims=True))

    assert "dscale = Σ→scale(dy ⊙ (x − mean_row(x)))" in lines_of(
        Rule(lambda x, scale: x, backward)
    )
    table = jnp.ones((3, 4))
    assert "dx = Σ→x(dy ⊙ table)" in lines_of(Rule(lambda x: x * table, lambda dy: dy * table))


def test_one_input_and_no_other_array_is_not_summed():
    assert "dx = dy" in lines_of(Rule(lambda x: jnp.clip(x[1:], min=0), lambda dy: dy))


def test_what_could_be_misread_is_not_printed():
    def forward(x, sigma, *, eps, epsilon):
        return jax.nn.sigmoid(x / sigma) + eps * epsilon, softer(x)

    def backward(dy):
        dy = 2 * dy[0]
        dy = dy + 1
        return dy, dy

    assert {
        "y[0] = σ(x / sigma) + eps·epsilon",
        "y[1] = softer(x)",
        "softer(t, k = 2) = t / k",
        "dy_a = 2·dy[0]",
    } <= set(lines_of(Rule(forward, backward)))
    assert r"\left(\sum x\right) + 1" in explain(Rule(lambda x: x.sum() + 1, lambda dy: dy)).latex
    assert "lambda x: x.at[0].add(1)" in lines_of(Rule(lambda x: x.at[0].add(1), lambda dy: dy))


def softer(t, k=2):
    return t / k


def test_lambdas_on_one_line_are_told_apart():
    first, second = lambda x: x + 1, lambda x: x + 2
    assert (formula_of(first), formula_of(second)) == ("y = x + 1", "y = x + 2")


def test_the_librarys_ops_are_called_by_name():
    assert formula_of(lambda x: jaxrules.relu(jaxrules.silu(x))) == "y = relu(silu(x))"


def test_wrapped_functions_are_read():
    assert formula_of(jax.jit(lambda x: x + 1)) == "y = x + 1"
    assert formula_of(functools.partial(lambda x, *, k: k * x, k=2)) == "y = k·x"


def test_a_variable_that_is_assigned_again_is_numbered():
    def forward(x):
        x = 2 * x
        x += 1
        y = x**2
        return y / 2

    assert lines_of(Rule(forward, lambda dy: dy))[3:7] == [
        "x_1 = 2·x",
        "x_2 = x_1 + 1",
        "y_1 = x_2²",
        "y = y_1 / 2",
    ]


def test_a_textbook_backward_is_typeset_too():
    rule = Rule(lambda x: x**2, lambda dy, x: dy * (x + x), textbook=lambda dy, x: 2 * x * dy)
    assert "Backward\n  dx = dy ⊙ (x + x)\n\nBackward, textbook form\n  dx = 2·x ⊙ dy" in str(
        explain(rule)
    )


def test_a_branch_is_shown_as_code():
    def forward(x, *, shifted):
        if shifted:
            x += 1
        return x

    assert {"if shifted:", "dx = dy"} <= set(lines_of(Rule(forward, lambda dy: dy)))


def test_a_loop_is_shown_as_code():
    def forward(x):
        for _ in range(3):
            x = x * 2
        return x

    rule = Rule(forward, lambda dy: 8 * dy)
    assert {"for _ in range(3):", "dx = 8·dy"} <= set(lines_of(rule))
    assert_balanced(explain(rule).latex)


def test_without_source_the_rest_is_still_shown():
    rule = Rule(eval("lambda x: x * x"), eval("lambda dy, x: 2 * x * dy"), name="sq", notes="Even.")
    for shown in (str(explain(rule)), explain(rule).latex, explain(rule)._repr_markdown_()):
        assert shown.count("source is not available") == 2
        assert "The input" in shown
        assert "Even." in shown


def test_users_text_stays_text():
    text = r"<b>100%</b> $x$ \input{a} [link](b) *c*"
    explanation = explain(Rule(lambda x: x, lambda dy: dy, name=text, notes=text))
    assert text in str(explanation)
    prose = re.sub(r"```.*?```|\$\$\n.*?\n\$\$", "", explanation._repr_markdown_(), flags=re.S)
    assert not re.search(r"<b>|(?<!\\)\$|\]\(|(?<!\\)\*c", prose)
    assert not re.search(r"\\input|(?<!\\)[%$]", explanation.latex)
    assert_balanced(explanation.latex)
