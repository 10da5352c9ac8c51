from jaxrules._textbook.losses import (
    CROSS_ENTROPY_CONVENTIONS,
    DISTILLATION_CONVENTIONS,
    NO_NEGATIVE_TERMS,
)
from jaxrules._textbook.page import Family
from jaxrules._textbook.products import TRANSPOSED
from jaxrules._textbook.signs import Array, Results, exp, log, onehot, row_sum, softmax, total
from jaxrules._textbook.softmax import (
    COMMON_DENOMINATOR,
    IMPOSSIBLE_CLASS,
    POSITIVE_TERMS,
    ROW_STATISTICS,
)

family = Family(
    "Fused language model heads",
    "These ops fuse a language model's output layer with its loss. The logits of all tokens can "
    "take more memory than the rest of the model, so the ops compute them for one chunk of tokens "
    "at a time.",
)

_SIZES = "There are $N$ tokens, $D$ features and $K$ classes: the vocabulary."
_IN_CHUNKS = """The op's two functions run on one chunk of tokens at a time, and $dW$ adds up over
    the chunks in float32. A chunk's logits stay in float32, and are dropped when it is done."""
_GRADIENTS_FIRST = """For a mean or a sum, $dy$ is one number that only scales the gradients. So the
    forward pass already computes them, with $dy == 1$, and saves them in place of the logits."""
_ROUNDED = """In half precision, $dz$ is rounded for the two products. Its rows then no longer sum
    to 0, and the error that this causes is taken out of $dx$."""
_SAVES_GRADIENTS = "For a mean or a sum, $dx$ and $dW$. The conventions give the exceptions."


@family.page(
    "A linear layer followed by `cross_entropy_loss`.",
    sizes=_SIZES,
    symbols="""
        x  N×D     the hidden states
        W  D×K     `weight`
        t  N       `labels`: each token's correct class, an integer
        z  N×K     the logits
        y  scalar  the mean loss
        """,
    derivation="""
        The rule of `cross_entropy_loss` gives $dz$, and that of `linear` carries it on. A token's
        row of $dz$ needs only its own row of logits, and so does its row of $dx$:
            dx[n, i] == sum_k(dz[n, k] * W[i, k])
        The weight's gradient is a sum with one term for each token:
            dW[i, k] == sum_n(x[n, i] * dz[n, k])
        So a token's logits can be computed, used and dropped before the next token's exist.
        """,
    why=(_IN_CHUNKS, _GRADIENTS_FIRST, ROW_STATISTICS, COMMON_DENOMINATOR, _ROUNDED),
    conventions=(
        *CROSS_ENTROPY_CONVENTIONS,
        TRANSPOSED,
        """With `return_statistics`, each token's argmax, entropy and logsumexp come beside the
        loss.""",
    ),
    saves=_SAVES_GRADIENTS,
)
def linear_cross_entropy_loss_page(
    x: Array, W: Array, t: Array, N: int, K: int, dy: Array
) -> Results:
    z = x @ W
    p = softmax(z)
    y = -(1 / N) * sum(log(p[n, t[n]]) for n in range(N))
    dz = dy / N * (p - onehot(t, K))
    dx = dz @ W.T
    dW = x.T @ dz
    return y, dx, dW


@family.page(
    "A linear layer, followed by each token's log-probability, entropy and logsumexp.",
    sizes=_SIZES,
    symbols="""
        x  N×D  the hidden states
        W  D×K  `weight`
        t  N    `ids`: the class to score at each token, an integer
        z  N×K  the logits
        y  N×1  the output `log_probs`
        H  N×1  the output `entropy`
        s  N×1  the output `logsumexp`
        """,
    derivation="""
        The logits reach the loss through three outputs, whose derivatives are those of
        `log_softmax`, `entropy` and `logsumexp`:
            partial(y[n], z[n, j]) == indicator(j == t[n]) - p[n, j]
            partial(H[n], z[n, j]) == -p[n, j] * (log(p[n, j]) + H[n])
            partial(s[n], z[n, j]) == p[n, j]
        The chain rule weighs each by its output's gradient and adds them up. The rule of `linear`
        carries the sum on.
        """,
    why=(
        _IN_CHUNKS,
        """Each token has gradients of its own, which are not known until the backward pass. So the
        op saves its inputs, and computes the logits again.""",
        ROW_STATISTICS,
        COMMON_DENOMINATOR,
        POSITIVE_TERMS,
        _ROUNDED,
    ),
    conventions=(
        """The formulas are for a `temperature` of 1. With several ids for a token, their terms in
        $dz$ add up. The term of an output that is not used is left out.""",
        """An ignored id has log-probability 0, and one out of range NaN. A token with only ignored
        ids gives 0 for what is not finite, and leaks no NaN.""",
        IMPOSSIBLE_CLASS,
        TRANSPOSED,
    ),
    saves="The inputs.",
)
def linear_log_probs_page(
    x: Array, W: Array, t: Array, K: int, dy: Array, dH: Array, ds: Array
) -> Results:
    z = x @ W
    p = softmax(z)
    y = row_sum(onehot(t, K) * log(p))
    H = -row_sum(p * log(p))
    s = log(row_sum(exp(z)))
    dz = dy * (onehot(t, K) - p) - dH * p * (log(p) + H) + ds * p
    dx = dz @ W.T
    dW = x.T @ dz
    return y, H, s, dx, dW


@family.page(
    "A student's and a teacher's linear layers, followed by `distillation_loss`.",
    sizes="There are $N$ tokens and $K$ classes. The student has $D$ features, the teacher $F$.",
    symbols="""
        x          N×D     the student's hidden states
        W          D×K     `weight`
        x_teacher  N×F     `teacher_x`, a constant
        W_teacher  F×K     `teacher_weight`, a constant
        T          scalar  `temperature`
        z          N×K     the student's logits
        z_teacher  N×K     the teacher's logits
        y          scalar  the mean loss
        """,
    derivation="""
        The rule of `distillation_loss` gives $dz$, and that of `linear` carries it on. The teacher
        is fixed, so nothing goes back through $z_teacher$. Each token adds one term to the weight's
        gradient:
            dW[i, k] == dy / (N * T) * sum_n(x[n, i] * (p_student[n, k] - p_teacher[n, k]))
        So neither model's logits are needed for more than a few tokens at once.
        """,
    why=(_IN_CHUNKS, _GRADIENTS_FIRST, NO_NEGATIVE_TERMS, _ROUNDED),
    conventions=(*DISTILLATION_CONVENTIONS, TRANSPOSED),
    saves=_SAVES_GRADIENTS,
)
def linear_distillation_loss_page(
    x: Array, W: Array, x_teacher: Array, W_teacher: Array, T: float, N: int, dy: Array
) -> Results:
    z = x @ W
    z_teacher = x_teacher @ W_teacher
    p_student = softmax(z / T)
    p_teacher = softmax(z_teacher / T)
    y = 1 / N * total(p_teacher * log(p_teacher / p_student))
    dz = dy / (N * T) * (p_student - p_teacher)
    dx = dz @ W.T
    dW = x.T @ dz
    return y, dx, dW
