import numpy as np

from jaxrules._textbook.page import Family
from jaxrules._textbook.signs import Array, Results, clip, indicator, total

family = Family(
    "Surrogate gradients",
    "The true derivative of these ops is useless or unwanted, so their gradient is chosen and not "
    "derived. Most are the derivative of a formula in which one part counts as a constant.",
)

round = np.round


def stop(x: Array) -> Array:
    return x


_NOT_TRUE = "The gradient is not the true one, on purpose."


@family.page(
    f"""Gives one array's value and another's gradient, so that training can pass through a sign, a
    rounding or a sample. {_NOT_TRUE} It is the estimator of "Estimating or propagating gradients
    through stochastic neurons for conditional computation" (Bengio et al., 2013).""",
    symbols="""
        v  any  `value`
        x  any  `surrogate`
        y  any  the output
        """,
    derivation="""
        The value is that of $v$:
            y == v
        But the term that makes it so counts as a constant, and only $x$ is left to differentiate:
            partial(y, x) == 1
        """,
    why="""As printed, a large $x$ rounds $v$ away: in bfloat16, 600 + (1 − 600) is 0. The op
    returns $v$ itself.""",
)
def straight_through_page(v: Array, x: Array, dy: Array) -> Results:
    y = x + stop(v - x)
    dx = dy
    return y, dx


@family.page(
    f"""Leaves its input as it is, and scales the gradient. {_NOT_TRUE} With the factor −1 it is the
    reversal layer of "Unsupervised domain adaptation by backpropagation" (Ganin and Lempitsky,
    2015), by which the earlier layers work against the later ones.""",
    symbols="""
        x  any     the input
        c  scalar  `factor`
        y  any     the output
        """,
    derivation="""
        The two terms add up to the input:
            y == x
        Only the first counts in a derivative:
            partial(y, x) == c
        """,
    why="The op returns $x$ itself, where the printed sum would round.",
)
def scale_gradient_page(x: Array, c: float, dy: Array) -> Results:
    y = c * x + stop((1 - c) * x)
    dx = c * dy
    return y, dx


@family.page(
    f"""Leaves its input as it is, and limits each entry of the gradient. {_NOT_TRUE} It keeps a
    recurrent network's gradients from exploding in "Generating sequences with recurrent neural
    networks" (Graves, 2013).""",
    symbols="""
        x      any     the input
        delta  scalar  `limit`
        y      any     the output
        """,
    derivation="""
        The true derivative is that of the identity:
            partial(y, x) == 1
        The op acts as if the derivative were smaller wherever $dy$ is too large:
            dx == dy * minimum(1, delta / abs(dy))
        That factor depends on $dy$, which only reverse mode knows. So no function has this
        gradient, and there is no forward mode.
        """,
)
def clip_gradient_page(x: Array, delta: float, dy: Array) -> Results:
    y = x
    dx = clip(dy, -delta, delta)
    return y, dx


@family.page(
    f"""Rounds to a grid as an integer format would, but stays in floating point, so that a model
    can be trained for that format. {_NOT_TRUE} It is that of "Learned step size quantization"
    (Esser et al., 2020).""",
    symbols="""
        x  any     the input
        h  scalar  `step`
        a  scalar  `low`
        b  scalar  `high`
        y  any     the output
        """,
    derivation="""
        Rounding has the derivative 0 almost everywhere, so nothing could be learned through it.
        Count its error $e$ as a constant instead. The output is unchanged:
            y == h * round(v)
        Inside the range the output is then $x + h * e$. Outside it is $h$ times the nearest end:
            partial(y, x) == inside
            partial(y, h) == inside * e + (1 - inside) * round(v)
        All the entries share the step, so its gradient is their sum.
        """,
    conventions="With a step for each channel, the sum is over that channel's entries.",
)
def fake_quantize_page(x: Array, h: float, a: float, b: float, dy: Array) -> Results:
    v = clip(x / h, a, b)
    e = stop(round(v) - v)
    y = h * (v + e)
    inside = indicator(a < v) * indicator(v < b)
    dx = dy * inside
    dh = total(dy * (round(v) - inside * v))
    return y, dx, dh
