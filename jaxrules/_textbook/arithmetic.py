from jaxrules._textbook.page import Family
from jaxrules._textbook.signs import Array, Results, exp, log

family = Family(
    "Arithmetic",
    "Each entry of the output depends on one entry of each input, so the chain rule is a product.",
)

ONE_INPUT = """
    x  any  the input
    y  any  the output
    """
_TWO_INPUTS = """
    a  any  the first input
    b  any  the second input
    y  any  the output
    """
BROADCASTS = """The inputs may differ in shape. An entry that is broadcast is used in several
    places, so it gets the sum of their gradients."""
SAVES_LESS = "The inputs, or a smaller array in the cases listed under Conventions."
KEEPS_NAN = "A NaN input gets a NaN gradient."


@family.page(
    "Adds two arrays, entry by entry.",
    symbols=_TWO_INPUTS,
    derivation="""
        The input $a$ reaches the loss only through $y$. So by the chain rule, its gradient is
        that of $y$ times the derivative of $y$ with respect to $a$, which is 1:
            da == partial(L, y) * partial(y, a) == dy * 1
        The same holds for $b$. A sum hands its gradient to both terms unchanged.
        """,
    conventions=BROADCASTS,
)
def add_page(a: Array, b: Array, dy: Array) -> Results:
    y = a + b
    da = dy
    db = dy
    return y, da, db


@family.page(
    "Subtracts one array from another, entry by entry.",
    symbols=_TWO_INPUTS,
    derivation="""
        The output rises with $a$ and falls with $b$, at the same rate:
            da == dy * partial(y, a) == dy * 1
            db == dy * partial(y, b) == dy * -1
        """,
    conventions=BROADCASTS,
)
def sub_page(a: Array, b: Array, dy: Array) -> Results:
    y = a - b
    da = dy
    db = -dy
    return y, da, db


@family.page(
    "Changes the sign of each entry.",
    symbols=ONE_INPUT,
    derivation="""
        The derivative is −1 everywhere:
            dx == dy * partial(y, x) == dy * -1
        """,
)
def neg_page(x: Array, dy: Array) -> Results:
    y = -x
    dx = -dy
    return y, dx


@family.page(
    "Multiplies two arrays, entry by entry.",
    symbols=_TWO_INPUTS,
    derivation="""
        The derivative of a product with respect to one factor is the other factor:
            da == dy * partial(y, a) == dy * b
            db == dy * partial(y, b) == dy * a
        So the backward pass needs both inputs, and the forward pass has to save them.
        """,
    conventions=BROADCASTS,
)
def mul_page(a: Array, b: Array, dy: Array) -> Results:
    y = a * b
    da = dy * b
    db = dy * a
    return y, da, db


@family.page(
    "Divides one array by another, entry by entry.",
    symbols=_TWO_INPUTS,
    derivation="""
        Read the quotient as the product $a * b**-1$, and use the power rule for $b$:
            partial(y, a) == 1 / b
            partial(y, b) == -a * b**-2
        Each gradient is $dy$ times that derivative.
        """,
    why="""In float32, $b**2$ underflows for $b$ below 1e-19 and overflows above 1e19, even where
    the gradient is an ordinary number. So the op divides by $b$ twice.""",
    conventions=BROADCASTS,
)
def div_page(a: Array, b: Array, dy: Array) -> Results:
    y = a / b
    da = dy / b
    db = -(dy * a / b**2)
    return y, da, db


@family.page(
    "Raises each entry to a power.",
    symbols="""
        x  any  the base
        a  any  `exponent`
        y  any  the output
        """,
    derivation="""
        The derivative with respect to $x$ is the power rule. For that with respect to $a$, write
        the power as an exponential:
            y == exp(a * log(x))
            partial(y, a) == exp(a * log(x)) * log(x) == y * log(x)
        """,
    conventions=BROADCASTS,
)
def pow_page(x: Array, a: Array, dy: Array) -> Results:
    y = x**a
    dx = dy * a * x ** (a - 1)
    da = dy * y * log(x)
    return y, dx, da


@family.page(
    "The exponential of each entry.",
    symbols=ONE_INPUT,
    derivation="""
        The exponential is its own derivative, so the backward pass reuses the output:
            dx == dy * partial(y, x) == dy * exp(x) == dy * y
        """,
)
def exp_page(x: Array, dy: Array) -> Results:
    y = exp(x)
    dx = dy * y
    return y, dx


@family.page(
    "The natural logarithm of each entry.",
    symbols=ONE_INPUT,
    derivation="""
        The logarithm undoes the exponential, $x == exp(y)$, so its derivative is the reciprocal of
        the exponential's:
            partial(y, x) == 1 / exp(y) == 1 / x
        """,
)
def log_page(x: Array, dy: Array) -> Results:
    y = log(x)
    dx = dy / x
    return y, dx
