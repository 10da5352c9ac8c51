from jaxrules._textbook.page import Family
from jaxrules._textbook.signs import Array, Results, exp, log, softmax, total

family = Family(
    "Softmax and entropy",
    "Every output of a row depends on every input of that row. The Jacobian is a full matrix, but "
    "it has so much structure that no backward pass builds it.",
)

_ROW = "The vector has $K$ classes. With more axes, each row along `axis` is such a vector."
ROW_STATISTICS = """In float32 an exponential overflows above 88, so the op first subtracts the
    row's maximum. That entry's term is then exactly 1. The other terms are added up apart from it,
    because 1 plus a tiny sum would round to 1."""
COMMON_DENOMINATOR = """For a class of probability near 1, the formula above is the difference of
    two nearly equal numbers. The op takes it over a common denominator, where the large terms
    cancel exactly."""
POSITIVE_TERMS = """The op writes the entropy in terms of the expected gap between a logit and the
    row's maximum. It is then a sum of positive terms, so the tiny entropy of a confident row
    stays accurate."""
MASKED = "An entry that `where` masks counts as −∞ before the exponential, and gets gradient 0."
IMPOSSIBLE_CLASS = "A class of probability 0 adds 0 to the entropy, though its logarithm is −∞."


@family.page(
    "A smooth maximum: the logarithm of the sum of exponentials.",
    sizes=_ROW,
    symbols="""
        x  K       the input
        y  scalar  the output
        """,
    derivation="""
        Apply the chain rule to the logarithm. Only one term of the sum contains $x[j]$:
            partial(y, x[j]) == exp(x[j]) / sum_k(exp(x[k]))
        That is the softmax. Where `max` gives all of $dy$ to the largest entry, this distributes
        it over all of them.
        """,
    why=ROW_STATISTICS,
    conventions=MASKED,
)
def logsumexp_page(x: Array, dy: Array) -> Results:
    y = log(total(exp(x)))
    dx = dy * softmax(x)
    return y, dx


@family.page(
    "Turns scores into probabilities, which are positive and add up to 1.",
    sizes=_ROW,
    symbols="""
        x  K  the scores, or logits
        y  K  the probabilities
        """,
    derivation="""
        The input $x[j]$ is in the denominator of every output, and in the numerator of its own. By
        the quotient rule,
            partial(y[i], x[j]) == y[i] * indicator(i == j) - y[i] * y[j]
        The chain rule adds up the paths through all the outputs:
            dx[j] == sum_i(dy[i] * partial(y[i], x[j])) == dy[j] * y[j] - y[j] * sum_i(dy[i] * y[i])
        The sum is the same for every $j$, so the whole row costs one pass and no matrix.
        """,
    why=(
        """An exponential overflows in float32 above 88, so the op first subtracts the row's
        maximum, which changes no probability.""",
        """The backward subtracts the weighted mean twice. On paper the second is 0. In floating
        point it is the first one's rounding error, and so restores the gradient of a class whose
        probability has rounded to 1.""",
    ),
    conventions=MASKED,
)
def softmax_page(x: Array, dy: Array) -> Results:
    y = exp(x) / total(exp(x))
    dx = y * (dy - total(dy * y))
    return y, dx


@family.page(
    "The logarithm of the softmax, without going through the probabilities.",
    sizes=_ROW,
    symbols="""
        x  K  the scores, or logits
        y  K  the log-probabilities
        """,
    derivation="""
        Every output subtracts the same `logsumexp`, whose derivative is the softmax $exp(y)$:
            partial(y[i], x[j]) == indicator(i == j) - exp(y[j])
        The chain rule adds up the paths through all the outputs:
            dx[j] == sum_i(dy[i] * partial(y[i], x[j])) == dy[j] - exp(y[j]) * sum_i(dy[i])
        """,
    why=(
        """The backward takes the probabilities from the input, because the exponential of a
        half-precision output has few correct digits.""",
        ROW_STATISTICS,
        COMMON_DENOMINATOR,
    ),
    conventions=MASKED,
)
def log_softmax_page(x: Array, dy: Array) -> Results:
    y = x - log(total(exp(x)))
    dx = dy - exp(y) * total(dy)
    return y, dx


@family.page(
    "How uncertain the softmax of some scores is, in nats.",
    sizes=_ROW,
    symbols="""
        z  K       `logits`
        y  scalar  the entropy
        """,
    derivation="""
        First go back to the probabilities, with the product rule:
            dp == -dy * (log(p) + 1)
        The rule of `softmax` subtracts their weighted mean. The probabilities add up to 1, so that
        mean is
            total(dp * p) == dy * (y - 1)
        and the two 1s cancel:
            dz == p * (dp - dy * (y - 1)) == -dy * p * (log(p) + y)
        """,
    why=(ROW_STATISTICS, POSITIVE_TERMS),
    conventions=(MASKED, IMPOSSIBLE_CLASS),
)
def entropy_page(z: Array, dy: Array) -> Results:
    p = softmax(z)
    y = -total(p * log(p))
    dz = -dy * p * (log(p) + y)
    return y, dz
