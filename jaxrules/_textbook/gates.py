from jaxrules._textbook.activations import APPROXIMATE, LIMITS, LOWER_TAIL
from jaxrules._textbook.arithmetic import BROADCASTS
from jaxrules._textbook.page import Family
from jaxrules._textbook.signs import Array, Results, normal_cdf, normal_pdf, sigmoid

family = Family(
    "Gated units",
    "One array decides how much of another gets through. The backward pass combines the product "
    "rule with the derivative of an activation.",
)

_GATE_AND_UP = """
    g  any  `gate`, which goes through the activation
    u  any  `up`, which is gated
    y  any  the output
    """
_NO_SUBTRACTION = """A wide-open gate rounds to 1, and one minus it to 0. The op uses
    $1 - sigmoid(g) == sigmoid(-g)$, which subtracts nothing."""
_RECOMPUTED = "The activation is computed again in the backward pass, so only the inputs are saved."


@family.page(
    "Mixes a branch with the connection that skips it, in a proportion that can be learned.",
    symbols="""
        g  any  `gate`: the logit whose sigmoid is the branch's weight
        a  any  `branch`
        b  any  `skip`
        y  any  the output
        """,
    derivation="""
        The output is linear in $a$ and in $b$, with the derivatives $s$ and $1 - s$. Opening the
        gate trades $b$ for $a$:
            ds == dy * partial(y, s) == dy * (a - b)
        The sigmoid's rule carries that back to the score:
            dg == ds * s * (1 - s)
        """,
    why=_NO_SUBTRACTION,
    conventions=BROADCASTS,
)
def skip_gate_page(g: Array, a: Array, b: Array, dy: Array) -> Results:
    s = sigmoid(g)
    y = s * a + (1 - s) * b
    dg = dy * (a - b) * s * (1 - s)
    da = dy * s
    db = dy * (1 - s)
    return y, dg, da, db


@family.page(
    "The gated unit in Llama's feed-forward block: `silu` of one projection, times another.",
    symbols=_GATE_AND_UP,
    derivation="""
        Each factor of the product gets $dy$ times the other. The activation's share then goes back
        through the derivative of `silu`:
            dg == da * partial(a, g)
            partial(a, g) == s + g * s * (1 - s)
        """,
    why=(_RECOMPUTED, _NO_SUBTRACTION),
    conventions=(BROADCASTS, LIMITS),
)
def swiglu_page(g: Array, u: Array, dy: Array) -> Results:
    s = sigmoid(g)
    a = g * s
    y = a * u
    du = dy * a
    da = dy * u
    dg = da * (s + g * s * (1 - s))
    return y, dg, du


@family.page(
    "The gated unit in Gemma's feed-forward block: `gelu` of one projection, times another.",
    symbols=_GATE_AND_UP,
    derivation="""
        Each factor of the product gets $dy$ times the other. The activation's share then goes back
        through the derivative of `gelu`:
            dg == da * partial(a, g)
            partial(a, g) == normal_cdf(g) + g * normal_pdf(g)
        """,
    why=(_RECOMPUTED, LOWER_TAIL),
    conventions=(APPROXIMATE, BROADCASTS, LIMITS),
)
def geglu_page(g: Array, u: Array, dy: Array) -> Results:
    a = g * normal_cdf(g)
    y = a * u
    du = dy * a
    da = dy * u
    dg = da * (normal_cdf(g) + g * normal_pdf(g))
    return y, dg, du
