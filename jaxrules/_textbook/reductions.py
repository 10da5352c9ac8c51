from jaxrules._textbook.arithmetic import KEEPS_NAN
from jaxrules._textbook.page import Family
from jaxrules._textbook.signs import Array, Results, entries, indicator, largest, smallest, total

family = Family(
    "Reductions and indexing",
    "Many entries become one, so the backward pass distributes one gradient over many entries.",
)

ALONG_AN_AXIS = (
    "The vector has $n$ entries. With more axes, each row along `axis` is such a vector."
)
_VECTOR = """
    x  n       the input
    y  scalar  the output
    """


@family.page(
    "Adds up the entries.",
    sizes=ALONG_AN_AXIS,
    symbols=_VECTOR,
    derivation="""
        Each entry appears in the sum once, with the derivative 1:
            dx[i] == dy * partial(y, x[i]) == dy * 1
        So the backward of a sum is a broadcast, just as that of a broadcast is a sum.
        """,
)
def sum_page(x: Array, n: int, dy: Array) -> Results:
    y = sum(x[i] for i in range(n))
    dx = entries([dy for i in range(n)])
    return y, dx


@family.page(
    "The average of the entries.",
    sizes=ALONG_AN_AXIS,
    symbols=_VECTOR,
    derivation="""
        Each entry appears in the sum once, and the sum is divided by $n$:
            dx[i] == dy * partial(y, x[i]) == dy * (1 / n)
        """,
)
def mean_page(x: Array, n: int, dy: Array) -> Results:
    y = 1 / n * sum(x[i] for i in range(n))
    dx = entries([dy / n for i in range(n)])
    return y, dx


def _extremum_derivation(which: str) -> str:
    return f"""
        If one entry is the {which}, $y$ follows it, and a small change to any other does nothing:
            partial(y, x[i]) == indicator(x[i] == y)
        In a tie there is no derivative. The op then divides $dy$ equally among the tied entries, so
        that the gradients still add up to it:
            total(dx) == dy
        """


@family.page(
    "The largest entry.",
    sizes=ALONG_AN_AXIS,
    symbols=_VECTOR,
    derivation=_extremum_derivation("largest"),
    conventions=KEEPS_NAN,
)
def max_page(x: Array, dy: Array) -> Results:
    y = largest(x)
    dx = dy * (indicator(x == y) / total(indicator(x == y)))
    return y, dx


@family.page(
    "The smallest entry.",
    sizes=ALONG_AN_AXIS,
    symbols=_VECTOR,
    derivation=_extremum_derivation("smallest"),
    conventions=KEEPS_NAN,
)
def min_page(x: Array, dy: Array) -> Results:
    y = smallest(x)
    dx = dy * (indicator(x == y) / total(indicator(x == y)))
    return y, dx


@family.page(
    "The entry at an index.",
    sizes=ALONG_AN_AXIS,
    symbols="""
        x  n       the input
        t  scalar  `index`, an integer
        y  scalar  the output
        """,
    derivation="""
        The output is a copy of one entry, and does not depend on the others:
            partial(y, x[i]) == indicator(i == t)
        So $dy$ goes back to the place that $y$ came from.
        """,
    conventions="One vector may serve many indices, and then gets the sum of their gradients.",
)
def pick_page(x: Array, t: int, n: int, dy: Array) -> Results:
    y = x[t]
    dx = entries([dy * indicator(i == t) for i in range(n)])
    return y, dx
