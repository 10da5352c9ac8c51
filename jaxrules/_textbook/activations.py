from jaxrules._textbook.arithmetic import BROADCASTS, KEEPS_NAN, ONE_INPUT, SAVES_LESS
from jaxrules._textbook.page import Family
from jaxrules._textbook.signs import (
    Array,
    Results,
    exp,
    indicator,
    log,
    maximum,
    normal_cdf,
    normal_pdf,
    sigmoid,
    tanh,
    where,
)

family = Family(
    "Activations",
    "An activation acts on each entry separately, so its backward pass multiplies by its "
    "derivative. The hard part is to keep that derivative accurate where it is tiny.",
)

SIGMOID_TAIL = """In float32 the sigmoid rounds to 1 above 17, and one minus it to 0. The op uses
    $1 - sigmoid(x) == sigmoid(-x)$, which subtracts nothing."""
SOFTPLUS_OVERFLOWS = """The exponential of a large number overflows, so the softplus is evaluated as
    the larger of its input and 0, plus a term in which the exponent is never positive."""
LOWER_TAIL = """Far below 0, one plus the error function rounds to 0. The op takes Φ from the
    complementary error function, which stays accurate in that tail."""
APPROXIMATE = """With `approximate=True`, Φ(x) is (1 + tanh(√(2/π)·(x + 0.044715·x³))) / 2, and φ is
    that function's own derivative."""
LIMITS = "At ±∞ the value and the gradient are their limits."


@family.page(
    "The rectifier keeps positive entries, and sets the others to 0.",
    symbols=ONE_INPUT,
    derivation="""
        Where $x$ is positive, $y$ is $x$, with the derivative 1. Where it is negative, $y$ is a
        constant:
            partial(y, x) == indicator(x > 0)
        So the gradient passes where the unit was active, and stops where it was not.
        """,
    why="""The output is positive exactly where the input is. The op reads the output, which the
    next layer saves anyway.""",
    conventions=KEEPS_NAN,
)
def relu_page(x: Array, dy: Array) -> Results:
    y = maximum(x, 0)
    dx = dy * indicator(x > 0)
    return y, dx


@family.page(
    "A rectifier with a small slope for negative inputs, so that some gradient always passes.",
    symbols="""
        x      any  the input
        alpha  any  `negative_slope`
        y      any  the output
        """,
    derivation="""
        Each side is a straight line, and only the negative side depends on $alpha$:
            partial(y, x) == where(x > 0, 1, alpha)
            partial(y, alpha) == where(x > 0, 0, x)
        """,
    conventions=(
        BROADCASTS,
        KEEPS_NAN,
        "A slope of 0 gives 0, even at −∞.",
    ),
    saves=SAVES_LESS,
)
def leaky_relu_page(x: Array, alpha: Array, dy: Array) -> Results:
    y = where(x > 0, x, alpha * x)
    dx = where(x > 0, dy, dy * alpha)
    dalpha = where(x > 0, 0, dy * x)
    return y, dx, dalpha


@family.page(
    "The square of the rectifier.",
    symbols=ONE_INPUT,
    derivation="""
        Apply the chain rule to the square and then to the rectifier:
            partial(y, x) == 2 * maximum(x, 0) * indicator(x > 0) == 2 * maximum(x, 0)
        Unlike the rectifier's, this derivative has no jump at 0.
        """,
    conventions=(KEEPS_NAN, LIMITS),
)
def relu_squared_page(x: Array, dy: Array) -> Results:
    y = maximum(x, 0) ** 2
    dx = 2 * dy * maximum(x, 0)
    return y, dx


@family.page(
    "The exponential linear unit is a rectifier whose negative side levels off smoothly.",
    symbols="""
        x      any  the input
        alpha  any  how far below 0 it levels off
        y      any  the output
        """,
    derivation="""
        Take each side alone. The exponential is its own derivative, so on the negative side the
        derivative can be read from the output:
            partial(y, x) == where(x > 0, 1, alpha * exp(x)) == where(x > 0, 1, y + alpha)
        """,
    why="""The op does not use $y + alpha$. Far below 0, $y$ rounds to $-alpha$ and that sum to
    0.""",
    conventions=BROADCASTS,
)
def elu_page(x: Array, alpha: Array, dy: Array) -> Results:
    y = where(x > 0, x, alpha * (exp(x) - 1))
    dx = where(x > 0, dy, dy * alpha * exp(x))
    dalpha = where(x > 0, 0, dy * (exp(x) - 1))
    return y, dx, dalpha


@family.page(
    "The logistic function turns any number into a probability.",
    symbols=ONE_INPUT,
    derivation="""
        Apply the power rule to $(1 + exp(-x))**-1$, and split the result into two factors:
            partial(y, x) == exp(-x) / (1 + exp(-x))**2 == y * (exp(-x) / (1 + exp(-x)))
        The second factor is $1 - y$. The derivative is at most ¼, and vanishes at both ends.
        """,
    why=SIGMOID_TAIL,
)
def sigmoid_page(x: Array, dy: Array) -> Results:
    y = 1 / (1 + exp(-x))
    dx = dy * y * (1 - y)
    return y, dx


@family.page(
    "The hyperbolic tangent squeezes any number into the range from −1 to 1.",
    symbols=ONE_INPUT,
    derivation="""
        The numerator and the denominator are each other's derivatives, so the quotient rule gives
            partial(y, x) == ((exp(x) + exp(-x))**2 - (exp(x) - exp(-x))**2) / (exp(x) + exp(-x))**2
        which is $1 - y**2$.
        """,
    why="""In float32 $y$ rounds to 1 above 9, and $1 - y**2$ to 0. So the op takes the derivative
    from the input, as 4·σ(2x)·σ(−2x) with σ the sigmoid, which subtracts nothing.""",
)
def tanh_page(x: Array, dy: Array) -> Results:
    y = (exp(x) - exp(-x)) / (exp(x) + exp(-x))
    dx = dy * (1 - y**2)
    return y, dx


@family.page(
    "A smooth rectifier, which is always positive.",
    symbols=ONE_INPUT,
    derivation="""
        Apply the chain rule to the logarithm, and divide the numerator and the denominator by
        $exp(x)$:
            partial(y, x) == exp(x) / (1 + exp(x)) == 1 / (1 + exp(-x)) == sigmoid(x)
        """,
    why=SOFTPLUS_OVERFLOWS,
)
def softplus_page(x: Array, dy: Array) -> Results:
    y = log(1 + exp(x))
    dx = dy * sigmoid(x)
    return y, dx


@family.page(
    "The sigmoid linear unit, also called swish, lets the input through by its own sigmoid.",
    symbols=ONE_INPUT,
    derivation="""
        Use the product rule, and the sigmoid's derivative:
            partial(y, x) == s + x * partial(s, x) == s + x * s * (1 - s)
        """,
    why=SIGMOID_TAIL,
    conventions=LIMITS,
)
def silu_page(x: Array, dy: Array) -> Results:
    s = sigmoid(x)
    y = x * s
    dx = dy * (s + x * s * (1 - s))
    return y, dx


@family.page(
    "The Gaussian error linear unit lets the input through by the chance that a standard normal "
    "variable is smaller.",
    symbols=ONE_INPUT,
    derivation="""
        The derivative of a distribution function is its density, so the product rule gives
            partial(y, x) == normal_cdf(x) + x * partial(normal_cdf(x), x) == normal_cdf(x) + x * normal_pdf(x)
        """,  # noqa: E501
    why=LOWER_TAIL,
    conventions=(APPROXIMATE, LIMITS),
)
def gelu_page(x: Array, dy: Array) -> Results:
    y = x * normal_cdf(x)
    dx = dy * (normal_cdf(x) + x * normal_pdf(x))
    return y, dx


@family.page(
    "A smooth rectifier that dips below 0, made of softplus and tanh.",
    symbols=ONE_INPUT,
    derivation="""
        Use the product rule, and then follow the chain from $t$ through $s$ to $x$:
            partial(y, x) == t + x * partial(t, s) * partial(s, x)
            partial(t, s) == 1 - t**2
            partial(s, x) == sigmoid(x)
        """,
    why="""For a large input $exp(x)$ overflows, and $t$ rounds to 1. Both $t$ and its derivative
    are ratios of polynomials in $exp(-abs(x))$, and the op evaluates them as those.""",
    conventions=LIMITS,
)
def mish_page(x: Array, dy: Array) -> Results:
    s = log(1 + exp(x))
    t = tanh(s)
    y = x * t
    dx = dy * (t + x * (1 - t**2) * sigmoid(x))
    return y, dx
