"""The functions that a formula writes with a Greek letter, which its page has to define."""

from jaxrules._explain.book import Equation, equation
from jaxrules._explain.terms import Applied, Term

_DEFINITIONS = {
    "sigmoid": "sigmoid(x) == 1 / (1 + exp(-x))",
    "normal_cdf": "normal_cdf(x) == (1 + erf(x / sqrt(2))) / 2",
    "normal_pdf": "normal_pdf(x) == exp(-(x**2) / 2) / sqrt(2 * math.pi)",
}
_MEANINGS = {
    "sigmoid": "σ is the logistic sigmoid.",
    "normal_cdf": "Φ is the standard normal distribution function, and `erf` the error function.",
    "normal_pdf": "φ is the standard normal density.",
}


def entries_for(written: list[Term]) -> tuple[list[Equation], str]:
    """The definitions and the sentences that `written` needs."""
    forms = {x.form for x in written if isinstance(x, Applied)}
    used = [form for form in _DEFINITIONS if form in forms]
    return [equation(_DEFINITIONS[x]) for x in used], " ".join(_MEANINGS[x] for x in used)
