from jaxrules._textbook.page import Family
from jaxrules._textbook.reductions import ALONG_AN_AXIS
from jaxrules._textbook.signs import Array, Results, sqrt, total

family = Family(
    "Vector norms",
    "Dividing a vector by its Euclidean norm removes one direction from the gradient. The "
    "normalization layers build on this.",
)

RESCALED = """If the squares overflow or underflow, they are summed again after scaling by a power
    of two."""
_WITHIN_ONE = "Rounding never takes the result outside [−1, 1]."
_AT_LEAST_EPSILON = """The op divides by at least `epsilon`. For a shorter vector the divisor is
    that constant, so nothing is subtracted from the gradient."""


@family.page(
    "The Euclidean norm, or length, of a vector.",
    sizes=ALONG_AN_AXIS,
    symbols="""
        x  n       the vector
        y  scalar  its length
        """,
    derivation="""
        Apply the chain rule to the root, and then to the one square that contains $x[i]$:
            partial(y, x[i]) == 1 / (2 * y) * 2 * x[i] == x[i] / y
        That is the unit vector along $x$: a length grows fastest in its own direction.
        """,
    why=RESCALED,
    conventions="The gradient at a row of zeros is 0.",
)
def l2_norm_page(x: Array, dy: Array) -> Results:
    y = sqrt(total(x**2))
    dx = dy * (x / y)
    return y, dx


@family.page(
    "Scales a vector to length 1.",
    sizes=ALONG_AN_AXIS,
    symbols="""
        x  n  the vector
        y  n  the unit vector
        """,
    derivation="""
        The input $x[j]$ is in its own numerator, and in the length that divides every entry. That
        length has the derivative $y[j]$, so by the quotient rule
            partial(y[i], x[j]) == (indicator(i == j) - y[i] * y[j]) / r
        The chain rule adds up the paths through all the outputs:
            dx[j] == sum_i(dy[i] * partial(y[i], x[j])) == (dy[j] - y[j] * sum_i(dy[i] * y[i])) / r
        This takes away the part of $dy$ that points along $x$. Stretching $x$ does not change $y$:
            total(dx * x) == 0
        """,
    why=(_AT_LEAST_EPSILON, RESCALED),
    conventions=_WITHIN_ONE,
)
def normalize_page(x: Array, dy: Array) -> Results:
    r = sqrt(total(x**2))
    y = x / r
    dx = (dy - y * total(dy * y)) / r
    return y, dx


@family.page(
    "The cosine of the angle between two vectors.",
    sizes="The vectors have $n$ entries. With more axes, they are the rows along `axis`.",
    symbols="""
        a  n       the first vector
        b  n       the second vector
        y  scalar  the cosine
        """,
    derivation="""
        The last step is `dot`, which gives each unit vector $dy$ times the other:
            da_hat == dy * b_hat
        The rule of `normalize` then takes away the part along $a_hat$, whose size is
            total(da_hat * a_hat) == dy * y
        The same holds with the two exchanged.
        """,
    why=(_AT_LEAST_EPSILON, RESCALED),
    conventions=_WITHIN_ONE,
)
def cosine_similarity_page(a: Array, b: Array, dy: Array) -> Results:
    r_a = sqrt(total(a**2))
    r_b = sqrt(total(b**2))
    a_hat = a / r_a
    b_hat = b / r_b
    y = total(a_hat * b_hat)
    da = dy / r_a * (b_hat - y * a_hat)
    db = dy / r_b * (a_hat - y * b_hat)
    return y, da, db
