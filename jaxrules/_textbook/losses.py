from jaxrules._textbook.activations import SOFTPLUS_OVERFLOWS
from jaxrules._textbook.arithmetic import SAVES_LESS
from jaxrules._textbook.page import Family
from jaxrules._textbook.signs import (
    Array,
    Results,
    clip,
    log,
    onehot,
    sigmoid,
    sign,
    softmax,
    total,
    where,
)
from jaxrules._textbook.softmax import COMMON_DENOMINATOR, MASKED, ROW_STATISTICS

family = Family(
    "Losses",
    "A backward pass starts here. If the op's output is the whole loss, then $dy == 1$.",
)

_ENTRIES = "There are $n$ entries, in any shape."
_PREDICTION_AND_TARGET = """
    x  n       `prediction`
    t  n       `target`
    y  scalar  the mean loss
    """
_COMPLEMENT = """Near a probability of 1, the difference from the target is taken from the
    complement, which is still accurate."""
NO_NEGATIVE_TERMS = """Once two distributions are close, the terms of their divergence have both
    signs and nearly cancel. The op adds the difference of the two probabilities to each term. That
    changes no row's sum, and leaves no term negative."""
_REDUCTION = """The formulas are for `reduction="mean"`. With "sum" nothing is divided, and with
    "none" the losses are not added up either."""
_WEIGHTS = """`weights` multiply the losses, and a mean then divides by their total. A loss of
    weight 0 adds 0, even if it is not finite."""
CROSS_ENTROPY_CONVENTIONS = (
    _REDUCTION,
    _WEIGHTS,
    "A row whose label is ignored adds 0 to the loss and to every gradient, even if it is NaN.",
    MASKED,
)
DISTILLATION_CONVENTIONS = (
    _REDUCTION,
    _WEIGHTS,
    "A row in which the student or the teacher has only logits of −∞ adds 0 too.",
    """A `beta` between 0 and 1 gives a weighted Jensen-Shannon divergence. Above 0, the gradient's
    mean is subtracted twice, as in `softmax`. Where the divergence is infinite, the gradient
    is 0.""",
)


@family.page(
    "The mean squared error.",
    sizes=_ENTRIES,
    symbols=_PREDICTION_AND_TARGET,
    derivation="""
        Only one term of the sum contains $x[i]$, and the power rule gives its derivative:
            partial(y, x[i]) == 2 / n * (x[i] - t[i])
        The loss depends only on the difference, so the target gets the opposite gradient.
        """,
    conventions=_REDUCTION,
    saves=SAVES_LESS,
)
def mse_loss_page(x: Array, t: Array, n: int, dy: Array) -> Results:
    y = 1 / n * total((x - t) ** 2)
    dx = dy / n * 2 * (x - t)
    dt = -dx
    return y, dx, dt


@family.page(
    "The mean absolute error.",
    sizes=_ENTRIES,
    symbols=_PREDICTION_AND_TARGET,
    derivation="""
        The absolute value has the derivative 1 to the right of 0, and −1 to the left:
            partial(y, x[i]) == 1 / n * sign(x[i] - t[i])
        So an outlier pulls no harder than a near miss.
        """,
    conventions=_REDUCTION,
    saves=SAVES_LESS,
)
def l1_loss_page(x: Array, t: Array, n: int, dy: Array) -> Results:
    y = 1 / n * total(abs(x - t))
    dx = dy / n * sign(x - t)
    dt = -dx
    return y, dx, dt


@family.page(
    "Squared for small errors and linear for large ones, so that outliers count less.",
    sizes=_ENTRIES,
    symbols="""
        x      n       `prediction`
        t      n       `target`
        delta  scalar  the error at which the loss turns linear
        y      scalar  the mean loss
        """,
    derivation="""
        Take the derivative of each piece:
            partial(ell, r) == where(abs(r) <= delta, r, delta * sign(r)) == clip(r, -delta, delta)
        The two meet where $abs(r) == delta$, so the gradient has no jump.
        """,
    why="With the clipped error, one expression gives both pieces.",
    conventions=_REDUCTION,
)
def huber_loss_page(x: Array, t: Array, delta: float, n: int, dy: Array) -> Results:
    r = x - t
    ell = where(abs(r) <= delta, r**2 / 2, delta * (abs(r) - delta / 2))
    y = 1 / n * total(ell)
    dx = dy / n * clip(r, -delta, delta)
    dt = -dx
    return y, dx, dt


@family.page(
    "Binary cross-entropy: how surprising a yes or a no is, given the predicted chance of a yes.",
    sizes=_ENTRIES,
    symbols="""
        p  n       `prediction`, between 0 and 1
        t  n       `target`: 1 for yes, 0 for no, or a probability
        y  scalar  the mean loss
        """,
    derivation="""
        Differentiate both logarithms, and bring them over one denominator:
            partial(ell, p) == -(t / p) + (1 - t) / (1 - p) == (p - t) / (p * (1 - p))
        That denominator vanishes for a confident prediction. `bce_with_logits_loss` has none.
        """,
    why=(
        """The prediction and its complement are each clamped away from 0, so that no logarithm is
        infinite.""",
        _COMPLEMENT,
    ),
    conventions=(_REDUCTION, _WEIGHTS),
)
def bce_loss_page(p: Array, t: Array, n: int, dy: Array) -> Results:
    ell = -t * log(p) - (1 - t) * log(1 - p)
    y = 1 / n * total(ell)
    dp = dy / n * ((p - t) / (p * (1 - p)))
    dt = dy / n * log((1 - p) / p)
    return y, dp, dt


@family.page(
    "Binary cross-entropy of the sigmoid of a score, as one op.",
    sizes=_ENTRIES,
    symbols="""
        z  n       `logits`
        t  n       `target`: 1 for yes, 0 for no, or a probability
        y  scalar  the mean loss
        """,
    derivation="""
        Multiply the derivatives of `bce_loss` and of `sigmoid`. The troublesome denominator
        cancels:
            partial(ell, z) == (p - t) / (p * (1 - p)) * p * (1 - p) == p - t
        For the target, the logarithms undo the sigmoid:
            partial(ell, t) == log((1 - p) / p) == -z
        """,
    why=(
        """A sigmoid can round to 0 or 1, and its logarithm would then be infinite. The op uses
        $-log(sigmoid(z)) == log(1 + exp(-z))$, which is `softplus`.""",
        SOFTPLUS_OVERFLOWS,
        _COMPLEMENT,
    ),
    conventions=(
        _REDUCTION,
        _WEIGHTS,
        "`pos_weight` multiplies the loss of a yes.",
    ),
)
def bce_with_logits_loss_page(z: Array, t: Array, n: int, dy: Array) -> Results:
    p = sigmoid(z)
    ell = -t * log(p) - (1 - t) * log(1 - p)
    y = 1 / n * total(ell)
    dz = dy / n * (p - t)
    dt = -(dy / n) * z
    return y, dz, dt


@family.page(
    "The loss of a classifier: minus the logarithm of the softmax, at the correct class.",
    sizes="There are $N$ examples and $K$ classes.",
    symbols="""
        z  N×K     `logits`, with a row of scores for each example
        t  N       `labels`: each example's correct class, an integer
        y  scalar  the mean loss
        """,
    derivation="""
        The logarithm undoes the softmax's exponential, so one example's loss is
            -log(p[n, t[n]]) == log(sum_k(exp(z[n, k]))) - z[n, t[n]]
        The first term is `logsumexp`, whose derivative is the softmax. The second picks one entry:
            partial(y, z[n, j]) == 1 / N * (p[n, j] - indicator(j == t[n]))
        So the gradient is the prediction minus the truth. A step against it lowers each wrong
        class's logit in proportion to its probability, and raises the correct one's.
        """,
    why=(
        """A probability can round to 0, and its logarithm would then be infinite. So the op takes
        the first line of the derivation as its forward.""",
        ROW_STATISTICS,
        COMMON_DENOMINATOR,
        "The backward computes the softmax again, so no second array of that size is saved.",
    ),
    conventions=CROSS_ENTROPY_CONVENTIONS,
)
def cross_entropy_loss_page(z: Array, t: Array, N: int, K: int, dy: Array) -> Results:
    p = softmax(z)
    y = -(1 / N) * sum(log(p[n, t[n]]) for n in range(N))
    dz = dy / N * (p - onehot(t, K))
    return y, dz


@family.page(
    "The Kullback-Leibler divergence of a student's probabilities from its teacher's.",
    sizes="There are $N$ examples and $K$ classes.",
    symbols="""
        z          N×K     `logits`, the student's
        z_teacher  N×K     `teacher_logits`, which are constants
        T          scalar  `temperature`: above 1 it flattens both distributions
        y          scalar  the mean loss
        """,
    derivation="""
        Split the logarithm. The first sum is the teacher's alone, and the second is a cross-entropy
        with $p_teacher$ in place of a label:
            y == 1 / N * total(p_teacher*log(p_teacher)) - 1 / N * total(p_teacher*log(p_student))
        The derivative of `log_softmax` gains a factor from the temperature:
            partial(log(p_student[n, k]), z[n, j]) == (indicator(k == j) - p_student[n, j]) / T
        Weigh it by the teacher's probabilities, which add up to 1:
            partial(y, z[n, j]) == (p_student[n, j] - p_teacher[n, j]) / (N * T)
        """,
    why=(
        """The backward computes both softmaxes again, from the logits and each row's maximum and
        sum, as in `logsumexp`.""",
        NO_NEGATIVE_TERMS,
    ),
    conventions=DISTILLATION_CONVENTIONS,
)
def distillation_loss_page(z: Array, z_teacher: Array, T: float, N: int, dy: Array) -> Results:
    p_student = softmax(z / T)
    p_teacher = softmax(z_teacher / T)
    y = 1 / N * total(p_teacher * log(p_teacher / p_student))
    dz = dy / (N * T) * (p_student - p_teacher)
    return y, dz
