"""The textbook's code against the ops, and every equation of a page as it is printed."""

import dataclasses
import re

import jax
import numpy as np
import pytest

import jaxrules
from jaxrules._explain.book import passes_of
from jaxrules._explain.content import Equations, Maths, Paragraph, Section, Table
from jaxrules._explain.opening import prose, sections_of, typesetter_of
from jaxrules._explain.typeset import Typesetter
from jaxrules._textbook import pages
from tests.explain import calls
from tests.explain.printed import FUNCTIONS, Sheet, branches, name_of, names_in, parse

pytestmark = pytest.mark.usefixtures("x64", "on_cpu")
each_op = pytest.mark.parametrize("name", jaxrules.rules)
INDICES = "ijkntcf"
NOTATION = str(jaxrules.explain("notation"))


def assert_equal(got, want, what, tolerance=1e-9):
    got, want = np.squeeze(got), np.squeeze(want)
    assert np.size(got) == 1 or np.size(want) == 1 or got.shape == want.shape, what
    np.testing.assert_allclose(
        *np.broadcast_arrays(got, want), tolerance, tolerance, err_msg=str(what)
    )


def printed(symbol):
    """The name under which a symbol of the code is printed."""
    if symbol.startswith("d") and symbol not in ("d_k", "d_v", "delta"):
        return "d" + printed(symbol[1:])
    return Typesetter(False).name(symbol)


def from_the_op(name, values, cotangents, inputs):
    """Its outputs, and the gradients of `inputs`."""

    def both(floats):
        outputs, pullback = jax.vjp(lambda x: calls.call(name, values | x), floats)
        return outputs, pullback(list(map(np.asarray, cotangents)))[0]

    return jax.jit(both)({each: values[each] for each in inputs})


def equations_in(sections, title):
    """Not those in sentences."""
    blocks = [x for section in sections if section.title == title for x in section.blocks]
    lines = [line for block in blocks if isinstance(block, Equations) for line in block.lines]
    return [tuple(map(parse, line.text)) for line in lines]


def sheet_of(name, values):
    sections = sections_of(pages[name])
    shapes = {printed(row.name): calls.shape_of(row, name) for row in pages[name].symbols}
    outputs = {printed(y): "d" + printed(y) for y in passes_of(pages[name].code).outputs}
    known = {printed(symbol): x for symbol, x in (calls.sizes_of(name) | values).items()}
    sizes = set(re.findall(r"\$(\w+)\$", pages[name].sizes))
    known = {n: x for n, x in known.items() if n in sizes or n in map(printed, values)}
    sheet = Sheet(known, {}, outputs, shapes, calls.FUNCTIONS)
    titles = "Shapes", "Forward", "Backward"
    return sheet.with_lines(x for title in titles for x in equations_in(sections, title))


def test_every_op_has_a_page():
    assert set(pages) == set(jaxrules.rules)


@each_op
def test_the_page_gives_what_the_op_does(name):
    values, passes = calls.draw(name), passes_of(pages[name].code)
    outputs, inputs = passes.outputs, list(passes.gradients)
    results = pages[name].code(**values)
    ys, gradients = from_the_op(name, values, [values["d" + y] for y in outputs], inputs)
    wanted = [*ys, *map(gradients.get, inputs)]
    sheet = sheet_of(name, values)
    symbols = [*outputs, *("d" + x for x in inputs)]
    for symbol, of_code, want in zip(symbols, results, wanted, strict=True):
        assert np.shape(of_code) == np.shape(sheet[printed(symbol)]) == want.shape, symbol
        assert_equal(of_code, want, symbol)
        assert_equal(sheet[printed(symbol)], want, f"the printed {symbol}")
    for symbol, shape in sheet.shapes.items():
        assert np.shape(sheet[symbol]) == shape, symbol


@each_op
def test_the_derivation_is_true(name):
    sheet = sheet_of(name, calls.draw(name))
    for symbol in sheet.lines:  # `dx` is ∂L/∂x, wherever there is an `x`.
        if symbol[0] == "d" and name != "clip_gradient":  # No function has its gradient.
            assert_equal(sheet[symbol], sheet.gradient(symbol[1:]), symbol, 1e-6)
    steps = equations_in(sections_of(pages[name]), "Derivation")
    assert steps
    for sides in steps:
        places = sheet.places(sides)
        first, *others = ([sheet.evaluate(side, place) for place in places] for side in sides)
        for other in others:
            assert_equal(first, other, sides, 1e-6)


@pytest.mark.parametrize(
    ("old", "new"), [("indicator(i == j) - y", "indicator(i == j) + y"), ("dx[j] ==", "dy[j] ==")]
)
def test_a_wrong_derivation_is_noticed(old, new, monkeypatch):
    page = pages["softmax"]
    assert old in page.derivation
    wrong = dataclasses.replace(page, derivation=page.derivation.replace(old, new))
    monkeypatch.setitem(pages, "softmax", wrong)
    with pytest.raises(AssertionError, match="Not equal"):
        test_the_derivation_is_true("softmax")


@each_op
def test_every_symbol_is_defined_before_its_use(name):
    page, known, said = pages[name], {"L"}, NOTATION

    def assert_known(text, local=()):
        tree = parse(text)
        indices = {
            i for x in branches(tree) if isinstance(x, tuple) and x[0] == "at" for i in x[2:]
        }
        for symbol in names_in(tree) - known - set(local) - (indices & set(INDICES)):
            assert symbol[0] == "d" and symbol[1:] in known, f"{symbol} in {text}"
        for x in branches(tree):
            if isinstance(x, tuple) and x[0] == "call" and x[1] not in (*FUNCTIONS, *known):
                assert x[1] in said, x[1]

    remarks = [prose(typesetter_of(page), x) for x in (*page.why, *page.conventions, page.saves)]
    for section in (*sections_of(page), Section("Remarks", tuple(remarks))):
        for block in section.blocks:
            if isinstance(block, Paragraph):
                said += "".join(x for x in block.pieces if isinstance(x, str))
                mentioned = [side for x in block.pieces if isinstance(x, Maths) for side in x.text]
                if section.title == "Shapes":
                    known |= {side for side in mentioned if re.fullmatch(r"\w(_\w)?", side)}
                else:
                    for side in mentioned:
                        assert_known(re.sub(r"^σ\(", "exp(", side.replace(" σ(", " exp(")), "ijtcf")
            elif isinstance(block, Table):
                known |= {symbol.text[0] for symbol, _, _ in block.rows}
                sizes = [x for _, shape, _ in block.rows for x in shape.pieces]
                for size in (x for x in sizes if isinstance(x, Maths)):
                    assert_known(size.text[0].replace("×", "·"))
            else:
                for line in block.lines:
                    left = parse(line.text[0])
                    local = names_in(left) if isinstance(left, tuple) else ()  # It may recur.
                    for side in line.text[section.title != "Derivation" :]:
                        assert_known(side, local)
                    if section.title != "Derivation":
                        known.add(name_of(left))


@each_op
def test_a_letter_has_one_meaning(name):
    sheet = sheet_of(name, calls.draw(name))
    symbols = {*sheet.values, *sheet.lines}
    titles = "Forward", "Backward", "Derivation"
    sides = [x for t in titles for line in equations_in(sections_of(pages[name]), t) for x in line]
    summed = {
        x[2] for side in sides for x in branches(side) if isinstance(x, tuple) and x[0] == "over"
    }
    assert not symbols & {*summed, "d", "L"}
    for symbol in symbols:
        if re.fullmatch(r"[pP](_\w+)?", symbol):  # It holds probabilities, and not just one.
            assert np.all((sheet[symbol] >= 0) & (sheet[symbol] <= 1)), symbol
            assert np.ndim(sheet[symbol]), symbol


@pytest.mark.parametrize("name", ["mul", "mse_loss"])
def test_the_wrong_sign_for_a_product_is_noticed(name):
    sheet = sheet_of(name, calls.draw(name))
    with pytest.raises(AssertionError, match=r"a product .* needs"):
        sheet.evaluate(parse("dy·a" if name == "mul" else "dy ⊙ x"), {})


def test_the_other_options_of_conv_reduce_to_its_page():
    """As its derivation says, for padding, both dilations and groups."""
    rng = np.random.default_rng(0)
    x, W, b, dy = map(rng.standard_normal, [(5, 4), (2, 2, 6), (6,), (5, 6)])
    padded, dilated = np.zeros((12, 4)), np.zeros((4, 2, 6))
    padded[1:10:2], dilated[::3] = x, W
    sizes = {"s": 2, "n": 12, "m": 5, "k": 4, "C": 2, "F": 3}
    parts = zip(*(np.split(each, 2, -1) for each in (padded, dilated, b, dy)), strict=True)
    groups = [pages["conv"].code(*inputs, **sizes, dy=dy) for *inputs, dy in parts]
    y, dx, dW, db = (np.concatenate(each, -1) for each in zip(*groups, strict=True))

    options = {"strides": 2, "padding": [(1, 2)], "dilation": 3, "input_dilation": 2, "groups": 2}
    want, pullback = jax.vjp(lambda *inputs: jaxrules.conv(*inputs, **options), x, W, b)
    for got, each in zip((y, dx[1:10:2], dW[::3], db), (want, *pullback(dy)), strict=True):
        assert_equal(got, each, "conv")
