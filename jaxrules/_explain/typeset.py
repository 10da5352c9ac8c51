"""Writes terms as plain text and as LaTeX.

The LaTeX keeps to what survives a repository page's Markdown, which eats a backslash before
punctuation and refuses `\\operatorname`: so rows end in `\\cr`, and thin spaces are spelled out.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxrules._explain.ranks import rank_of
from jaxrules._explain.terms import Applied, Constant, FunctionCall, Symbol, Term, operands_of

# How tightly a piece holds together. It gets brackets where its place needs more.
CASES, LOGIC, RELATION, SUM, SIGNED, BIG_OPERATOR, PRODUCT, POWER, ATOM = range(9)


@dataclass(frozen=True)
class Form:
    """A template, in which `#0` is the first operand, and the tightness of it and its places."""

    template: str
    holds: int = ATOM
    needs: tuple[int, ...] = ()


def _infix(text: str, latex: str, holds: int, *needs: int) -> tuple[Form, Form]:
    needs = needs or (holds + 1, holds + 1)
    return Form(f"#0 {text} #1", holds, needs), Form(f"#0 {latex} #1", holds, needs)


def _function(text: str, latex: str = "", arity: int = 1) -> tuple[Form, Form]:
    places = ", ".join(f"#{i}" for i in range(arity))
    return Form(f"{text}({places})"), Form((latex or rf"\mathrm{{{text}}}") + f"⟨{places}⟩")


def _big(text: str, latex: str, operand: str = "#0") -> tuple[Form, Form]:
    return Form(f"{text}({operand})"), Form(f"{latex} {operand}", BIG_OPERATOR, (BIG_OPERATOR,))


# Each form as text and as LaTeX, where ⟨ ⟩ are brackets that grow with what they hold.
FORMS: dict[str, tuple[Form, Form]] = {
    "add": _infix("+", "+", SUM, SUM, BIG_OPERATOR),
    "subtract": _infix("−", "-", SUM, SUM, BIG_OPERATOR),
    "negate": (Form("−#0", SIGNED, (BIG_OPERATOR,)), Form("-#0", SIGNED, (BIG_OPERATOR,))),
    "divide": (Form("#0 / #1", BIG_OPERATOR, (SIGNED, POWER)), Form(r"\frac{#0}{#1}", POWER)),
    "power": (Form("#0^#1", POWER, (ATOM, ATOM)), Form("{#0}^{#1}", POWER, (ATOM,))),
    "matmul": (
        Form("#0 @ #1", BIG_OPERATOR, (POWER, POWER)),
        Form(r"#0 \thinspace #1", BIG_OPERATOR, (POWER, POWER)),
    ),
    "transpose": (Form("#0ᵀ", POWER, (ATOM,)), Form(r"{#0}^{\top}", POWER, (ATOM,))),
    "cases": (Form("#1 if #0 else #2", CASES, (LOGIC, LOGIC, CASES)),) * 2,  # LaTeX: `_cases`
    "less": _infix("<", "<", RELATION),
    "less_equal": _infix("≤", r"\le", RELATION),
    "greater": _infix(">", ">", RELATION),
    "greater_equal": _infix("≥", r"\ge", RELATION),
    "equal": _infix("=", "=", RELATION),
    "not_equal": _infix("≠", r"\ne", RELATION),
    "and": _infix("and", r"\land", LOGIC),
    "or": _infix("or", r"\lor", LOGIC),
    "not": (Form("not #0", RELATION, (ATOM,)), Form(r"\lnot #0", RELATION, (ATOM,))),
    "indicator": (Form("[#0]"), Form("[#0]")),
    "between": (Form("#0 ≤ #1 < #2", RELATION), Form(r"#0 \le #1 < #2", RELATION)),
    "partial": (
        Form("∂#0/∂#1", BIG_OPERATOR, (ATOM, ATOM)),
        Form(r"\frac{\partial #0}{\partial #1}", POWER, (ATOM, ATOM)),
    ),
    "abs": (Form("|#0|"), Form(r"\left| #0 \right|")),
    "sqrt": (Form("√#0", POWER, (ATOM,)), Form(r"\sqrt{#0}", POWER)),
    "exp": (Form("exp(#0)"), Form("e^{#0}", POWER)),
    "tall_exp": _function("exp", r"\exp"),
    "sum": _big("Σ", r"\sum"),
    "row_sum": _big("Σ_row", r"\sum_{\text{row}}"),
    "batch_sum": _big("Σ_batch", r"\sum_{\text{batch}}"),
    "axis_sum": _big("Σ_#1", r"\sum_{#1}"),
    "sum_below": _big("Σ_{#1<#2}", r"\sum_{#1 < #2}"),
    "argmax_below": _big("argmax_{#1<#2}", r"\mathop{\mathrm{argmax}}_{#1 < #2} \thinspace"),
    "broadcast_sum": _big("Σ→#1", r"\sum_{\to #1}"),
    "row_mean": _function("mean_row", r"\mathrm{mean}_{\text{row}}"),
    "batch_mean": _function("mean_batch", r"\mathrm{mean}_{\text{batch}}"),
    "row_max": _big("max_row", r"\max_{\text{row}}"),
    "axis_mean": _function("mean_#1", r"\mathrm{mean}_{#1}"),
    "axis_max": _big("max_#1", r"\max_{#1}"),
    "axis_min": _big("min_#1", r"\min_{#1}"),
    "largest": _function("max", r"\max"),
    "smallest": _function("min", r"\min"),
    "maximum": _function("max", r"\max", 2),
    "minimum": _function("min", r"\min", 2),
    "outer": _function("outer", arity=2),
    "clip": _function("clip", arity=3),
    "sigmoid": _function("σ", r"\sigma"),
    "normal_cdf": _function("Φ", r"\Phi"),
    "normal_pdf": _function("φ", r"\varphi"),
    **{name: _function(name, "\\" + name) for name in ("log", "tanh", "cosh", "sin", "cos")},
    **{name: _function(name) for name in ("mean", "sign", "erf", "softmax", "onehot")},
    **{name: _function(name) for name in ("spread", "reshape", "stop", "round")},
    **{name: _function(name) for name in ("sym", "diag", "inverse", "eigenvalues", "eigenvectors")},
}

GREEK = dict(
    zip(
        "alpha beta gamma delta varepsilon zeta eta theta kappa lambda mu nu xi pi rho sigma tau "  # noqa: SIM905
        "varphi chi psi omega Phi Sigma Delta".split(),
        "αβγδεζηθκλμνξπρστφχψωΦΣΔ",
        strict=True,
    )
)
_GREEK_NAMES = GREEK | {"epsilon": "ε", "eps": "ε", "phi": "φ", "lam": "λ", "ell": "ℓ"}
_IN_MATHS = (
    {letter: "\\" + name for name, letter in GREEK.items()}
    | {character: "\\" + character for character in "_#$%&"}
    | {"{": r"\lbrace", "}": r"\rbrace", "\\": r"\backslash", "^": r"\wedge", "~": r"\sim"}
    | {"<": "{ < }", ">": "{ > }", "|": r"\vert", "−": "{-}", "·": r"\cdot", "→": r"\to"}
    | {"²": "{}^{2}", "³": "{}^{3}", "ᵀ": r"{}^{\top}", "½": r"\tfrac{1}{2}", "√": r"\surd"}
    | {"∞": r"\infty", "±": r"\pm", "≤": r"\le", "≥": r"\ge", "ℓ": r"\ell", "×": r"\times"}
    | {"¼": r"\tfrac{1}{4}", "é": r"\acute{\text{e}}", "⊙": r"\odot"}
)
_SUPERSCRIPTS = {2: "²", 3: "³"}
_TALL = re.compile(r"\\(frac|sum|begin|max_|min_|mathop|sqrt)")


def latex_words(text: str, font: str = "text") -> str:
    """Any text, for use in maths. Only characters that mean nothing to TeX go inside the font."""
    pieces = re.split(f"([{re.escape(''.join(_IN_MATHS))}])", " ".join(text.splitlines()))
    return "".join(
        _IN_MATHS[piece] + " " if piece in _IN_MATHS else rf"\{font}{{{piece}}}"
        for piece in pieces
        if piece
    ).strip()


@dataclass(frozen=True)
class Typesetter:
    """Writes terms in one of the two styles."""

    latex: bool
    arrays: frozenset[str] = frozenset()  # the names in use, before which `d` means a gradient
    spelled: frozenset[str] = frozenset()  # names that are not to become Greek letters
    ranks: Mapping[str, int] = field(default_factory=dict)  # of the names that are not scalars

    def __call__(self, x: Term) -> str:
        return self._write(x)[0]

    def name(self, name: str) -> str:
        if name.startswith("d") and (
            name[1:] in self.arrays or len(name.removesuffix("_hat")) == 2
        ):
            rest = self.name(name[1:])
            return rf"d\thinspace {rest}" if rest.startswith(r"\text") else "d" + rest
        if indexed := re.fullmatch(r"(\w+)(\[\d+\])", name):
            return self.name(indexed[1]) + indexed[2]
        stem, _, suffix = name.rpartition("_")
        if stem and suffix == "hat":
            inner = self.name(stem)
            if self.latex:
                return rf"\hat{{{inner}}}"
            return inner + "\N{COMBINING CIRCUMFLEX ACCENT}" if len(inner) == 1 else name
        if self.latex and stem and suffix and (len(stem) == 1 or suffix.isdecimal()):
            return f"{{{self.name(stem)}}}_{{{self._word(suffix)}}}"
        return self._word(name)

    def _word(self, word: str) -> str:
        word = word if word in self.spelled else _GREEK_NAMES.get(word, word)
        if not self.latex or word.isdecimal() or (len(word) == 1 and word.isalpha()):
            return _IN_MATHS.get(word, word) if self.latex else word
        return latex_words(word.replace("_", " ").strip() or word)

    def _write(self, x: Term) -> tuple[str, int]:
        if isinstance(x, Symbol):
            return self.name(x.name), ATOM
        if isinstance(x, Constant):
            return self._constant(x.value)
        if isinstance(x, FunctionCall):
            name = self._word(x.name) if x.name else ""
            return name + self._bracket(", ".join(map(self, x.operands))), ATOM
        assert isinstance(x, Applied)
        if x.form == "multiply":
            return self._product(x)
        if x.form == "cases" and self.latex:
            return self._cases(x), SIGNED
        if x.form in ("entry", "subscript"):
            array, *indices = x.operands
            base, place = self._operand(array, ATOM), ", ".join(map(self, indices))
            if not self.latex or x.form == "entry":
                return f"{base}[{place}]", ATOM
            # Two subscripts in a row would run together.
            return f"{{{self._bracket(base) if '}_{' in base else base}}}_{{{place}}}", ATOM
        if x.form == "power" and not self.latex:
            exponent = x.operands[1]
            if isinstance(exponent, Constant) and exponent.value in _SUPERSCRIPTS:
                return self._operand(x.operands[0], ATOM) + _SUPERSCRIPTS[exponent.value], POWER
        if x.form in ("add", "subtract") and self.latex:
            x = Applied(x.form, (_closed(x.operands[0]), x.operands[1]))
        is_tall_exp = x.form == "exp" and ("e" in self.arrays or _TALL.search(self(x.operands[0])))
        form = FORMS["tall_exp" if is_tall_exp else x.form][self.latex]
        needs = form.needs + (CASES,) * len(x.operands)
        written = [self._operand(each, need) for each, need in zip(x.operands, needs, strict=False)]

        def fill(template: str) -> str:
            return re.sub(r"#(\d)", lambda place: written[int(place[1])], template)

        head, _, inside = form.template.removesuffix("⟩").partition("⟨")
        return fill(head) + (self._bracket(fill(inside)) if inside else ""), form.holds

    def _operand(self, x: Term, needs: int) -> str:
        written, holds = self._write(x)
        return written if holds >= needs else self._bracket(written)

    def _bracket(self, inside: str) -> str:
        return rf"\left({inside}\right)" if self.latex and _TALL.search(inside) else f"({inside})"

    def _cases(self, x: Term) -> str:
        rows = []
        while case := operands_of(x, "cases"):
            condition, value, x = case
            rows.append(rf"{self(value)} & \text{{if }} {self(condition)} \cr ")
        return rf"\begin{{cases}} {''.join(rows)}{self(x)} & \text{{otherwise}} \end{{cases}}"

    def _product(self, x: Term) -> tuple[str, int]:
        first, *others = _factors(x)
        signed = operands_of(first, "negate")
        result = ("-" if self.latex else "−") * len(signed)
        previous, holds = (signed or (first,))[0], PRODUCT
        written, tightness = self._write(previous)
        is_negative_number = isinstance(previous, Constant) and tightness == SIGNED
        result += written if is_negative_number else self._operand(previous, PRODUCT)
        has_array = rank_of(first, self.ranks) > 0
        for i, factor in enumerate(others, 1):
            is_array = rank_of(factor, self.ranks) > 0
            # A sum sign reaches to the end of the product, so only there it needs no brackets.
            is_open = i == len(others) and self.latex and self(factor).startswith(r"\sum")
            is_open = is_open and self._write(factor)[1] == BIG_OPERATOR
            written = self._operand(factor, BIG_OPERATOR if is_open else PRODUCT)
            is_coefficient = isinstance(previous, Constant) and not re.match(
                r"\d|\{|\\frac", written
            )
            if has_array and is_array:
                result += (r" \odot " if self.latex else " ⊙ ") + written
            elif self.latex:
                result += (" " if is_coefficient or is_open else r" \cdot ") + written
            else:
                result += "·" + written
            has_array |= is_array
            previous, holds = factor, BIG_OPERATOR if is_open else PRODUCT
        return result, SIGNED if signed or is_negative_number else holds

    def _constant(self, value: Any) -> tuple[str, int]:
        if isinstance(value, bool) or not isinstance(value, int | float):
            text = "..." if value is Ellipsis else repr(value).replace("'", '"')
            return latex_words(text) if self.latex else text, ATOM
        if value < 0:
            return ("-" if self.latex else "−") + self._constant(-value)[0], SIGNED
        if special := {math.pi: "π", math.e: "e", math.inf: "∞"}.get(value):
            return _IN_MATHS.get(special, special) if self.latex else special, ATOM
        digits, _, exponent = repr(value).removesuffix(".0").partition("e")
        if not exponent:
            return digits, ATOM
        if not self.latex:
            return f"{digits}e{int(exponent)}", ATOM
        return ("" if digits == "1" else rf"{digits} \times ") + f"10^{{{int(exponent)}}}", PRODUCT


def clashing(written: list[Term]) -> frozenset[str]:
    """The names whose Greek letter another name has too, or a function."""
    names = {x.name for x in written if isinstance(x, Symbol)}
    letters = [_GREEK_NAMES.get(name, name) for name in names]
    letters += {
        FORMS[x.form][0].template[0] for x in written if isinstance(x, Applied) and x.form in FORMS
    }
    return frozenset(name for name in names if letters.count(_GREEK_NAMES.get(name, "")) > 1)


def _closed(x: Term) -> Term:
    """With brackets around a sum sign at its end, which would seem to reach over what follows."""
    if not isinstance(x, Applied):
        return x
    if x.form in ("add", "subtract", "multiply", "negate"):
        return Applied(x.form, (*x.operands[:-1], _closed(x.operands[-1])))
    is_open = x.form in FORMS and re.match(r"\\(sum|max_|min_)", FORMS[x.form][1].template)
    return FunctionCall("", (x,)) if is_open else x


def _factors(x: Term) -> list[Term]:
    operands = operands_of(x, "multiply")
    return [factor for each in operands for factor in _factors(each)] if operands else [x]
