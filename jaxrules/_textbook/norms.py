from jaxrules._textbook.page import Family
from jaxrules._textbook.signs import (
    Array,
    Results,
    batch_mean,
    batch_sum,
    mean,
    row_mean,
    sqrt,
)
from jaxrules._textbook.vector_norms import RESCALED

family = Family(
    "Normalization layers",
    "Each layer divides by a statistic of its own input, so the gradient has a direct path and "
    "paths through the statistics. The layers differ mostly in which entries are averaged "
    "together.",
)

_ROWS = "There are $N$ rows, such as tokens, of $D$ features."
_SAVES_LITTLE = """The op saves the input and the reciprocal of $sigma$, and computes $x_hat$ again
    in the backward pass."""
_CENTRED = """The variance comes from centred values, because the mean of the squares minus the
    square of the mean cancels when the mean is large. The mean's own rounding error is kept too,
    and subtracted with it."""


@family.page(
    "Scales each row to a root mean square of 1, and then each feature by a learned factor.",
    sizes=_ROWS,
    symbols="""
        x        N×D     the input
        gamma    D       `scale`
        epsilon  scalar  a small number that keeps the divisor from 0
        y        N×D     the output
        """,
    derivation="""
        The forward ends in a product, in which $gamma$ serves every row. Before that, $x[n, j]$ is
        in its own numerator, and in the divisor of its whole row:
            partial(sigma[n], x[n, j]) == x[n, j] / (D * sigma[n]) == x_hat[n, j] / D
        By the quotient rule,
            partial(x_hat[n, i], x[n, j]) == 1 / sigma[n] * (indicator(i == j) - x_hat[n, i] * x_hat[n, j] / D)
        Multiply by $dx_hat[n, i]$ and sum over $i$. The sum and the division by $D$ make the mean.
        """,  # noqa: E501
    why=(_SAVES_LITTLE, RESCALED),
)
def rms_norm_page(x: Array, gamma: Array, epsilon: float, dy: Array) -> Results:
    sigma = sqrt(row_mean(x**2) + epsilon)
    x_hat = x / sigma
    y = gamma * x_hat
    dgamma = batch_sum(dy * x_hat)
    dx_hat = dy * gamma
    dx = (dx_hat - x_hat * row_mean(dx_hat * x_hat)) / sigma
    return y, dx, dgamma


@family.page(
    "Adds a block's output to the residual stream, and normalizes the sum for the next block.",
    sizes=_ROWS,
    symbols="""
        x        N×D     the block's output
        r        N×D     `residual`, the stream
        gamma    D       `scale`
        epsilon  scalar  a small number that keeps the divisor from 0
        y        N×D     the first output: the normalized sum
        s        N×D     the second output: the new stream
        """,
    derivation="""
        The sum $u$ reaches the loss along two paths, whose gradients add. One is the stream, which
        is a copy. The other is `rms_norm`:
            du[n, j] == ds[n, j] + sum_i(dy[n, i] * partial(y[n, i], u[n, j]))
        A sum hands its gradient to both terms. So $ds$ reaches $r$ untouched, however deep the
        network is.
        """,
    why=(
        """The op saves the sum, which it returns anyway, and neither of its terms. It also keeps
        the reciprocal of $sigma$.""",
        RESCALED,
    ),
)
def add_rms_norm_page(
    x: Array, r: Array, gamma: Array, epsilon: float, dy: Array, ds: Array
) -> Results:
    u = x + r
    sigma = sqrt(row_mean(u**2) + epsilon)
    u_hat = u / sigma
    y = gamma * u_hat
    s = u
    dgamma = batch_sum(dy * u_hat)
    du_hat = dy * gamma
    du = ds + (du_hat - u_hat * row_mean(du_hat * u_hat)) / sigma
    dx = du
    dr = du
    return y, s, dx, dr, dgamma


@family.page(
    "Gives each row a mean of 0 and a variance of 1, and then a learned scale and shift.",
    sizes=_ROWS,
    symbols="""
        x        N×D     the input
        gamma    D       `scale`
        beta     D       `bias`
        epsilon  scalar  a small number that keeps the divisor from 0
        y        N×D     the output
        """,
    derivation="""
        The parameters $gamma$ and $beta$ serve every row, so their gradients are sums. The
        input $x[n, j]$ has three paths: directly, through the mean and through the deviation.
            partial(mu[n], x[n, j]) == 1 / D
            partial(sigma[n], x[n, j]) == x_hat[n, j] / D
        For $sigma$, the way through $mu$ drops out, because the centred entries add up to 0. The
        quotient rule then has a term for each path:
            partial(x_hat[n, i], x[n, j]) == 1 / sigma[n] * (indicator(i == j) - 1 / D - x_hat[n, i] * x_hat[n, j] / D)
        Multiply by $dx_hat[n, i]$ and sum over $i$ to get the three terms of $dx$. Shifting a row
        changes nothing, and the gradient agrees:
            sum_j(dx[n, j]) == 0
        """,  # noqa: E501
    why=(_SAVES_LITTLE, _CENTRED, RESCALED),
)
def layer_norm_page(x: Array, gamma: Array, beta: Array, epsilon: float, dy: Array) -> Results:
    mu = row_mean(x)
    sigma = sqrt(row_mean((x - mu) ** 2) + epsilon)
    x_hat = (x - mu) / sigma
    y = gamma * x_hat + beta
    dbeta = batch_sum(dy)
    dgamma = batch_sum(dy * x_hat)
    dx_hat = dy * gamma
    dx = (dx_hat - row_mean(dx_hat) - x_hat * row_mean(dx_hat * x_hat)) / sigma
    return y, dx, dgamma, dbeta


@family.page(
    "Gives each channel a mean of 0 and a variance of 1 over the batch, and then a learned scale "
    "and shift.",
    sizes="There are $N$ rows of $C$ channels. In a batch of images, every pixel is a row.",
    symbols="""
        x        N×C     the input
        gamma    C       `scale`
        beta     C       `bias`
        epsilon  scalar  a small number that keeps the divisor from 0
        y        N×C     the first output
        """,
    derivation="""
        This is `layer_norm` down the columns, so one example's input moves every example's output:
            partial(x_hat[i, c], x[j, c]) == 1 / sigma[c] * (indicator(i == j) - 1 / N - x_hat[i, c] * x_hat[j, c] / N)
        A column has only one $gamma$, which therefore comes out of both means. What is left of them
        is the parameters' own gradients:
            batch_mean(dy) == dbeta / N
            batch_mean(dy * x_hat) == dgamma / N
        """,  # noqa: E501
    why=(
        """The op also returns the mean and the variance, for running statistics. If the loss uses
        those outputs, each adds a term to $dx$.""",
        _SAVES_LITTLE,
        _CENTRED,
    ),
    conventions="With `axis_name`, the batch is that of all the devices together.",
)
def batch_norm_page(
    x: Array, gamma: Array, beta: Array, epsilon: float, N: int, dy: Array
) -> Results:
    mu = batch_mean(x)
    sigma = sqrt(batch_mean((x - mu) ** 2) + epsilon)
    x_hat = (x - mu) / sigma
    y = gamma * x_hat + beta
    dbeta = batch_sum(dy)
    dgamma = batch_sum(dy * x_hat)
    dx = gamma / sigma * (dy - dbeta / N - x_hat * (dgamma / N))
    return y, dx, dgamma, dbeta


@family.page(
    "Normalizes a group of channels over all the positions of one example.",
    sizes="Take one group of one example: $N$ positions, such as pixels, and $C$ channels.",
    symbols="""
        x        N×C     the input
        gamma    C       `scale`
        beta     C       `bias`
        epsilon  scalar  a small number that keeps the divisor from 0
        y        N×C     the output
        """,
    derivation="""
        This is `layer_norm` with the whole group as one row of $N * C$ entries:
            partial(mu, x[n, c]) == 1 / (N * C)
            partial(sigma, x[n, c]) == x_hat[n, c] / (N * C)
        So both means in $dx$ are over the whole group. The scale and the bias belong to a channel,
        so their gradients are summed over the positions, and in a batch over the examples too.
        """,
    why=(_SAVES_LITTLE, _CENTRED),
)
def group_norm_page(x: Array, gamma: Array, beta: Array, epsilon: float, dy: Array) -> Results:
    mu = mean(x)
    sigma = sqrt(mean((x - mu) ** 2) + epsilon)
    x_hat = (x - mu) / sigma
    y = gamma * x_hat + beta
    dbeta = batch_sum(dy)
    dgamma = batch_sum(dy * x_hat)
    dx_hat = dy * gamma
    dx = (dx_hat - mean(dx_hat) - x_hat * mean(dx_hat * x_hat)) / sigma
    return y, dx, dgamma, dbeta
