from jaxrules._textbook.page import Family
from jaxrules._textbook.signs import Array, Results, entries, indicator

family = Family(
    "Mixture of experts",
    "Each row is multiplied by only one of several weight matrices, and so is its gradient.",
)


@family.page(
    "The dense layer of a mixture of experts. The rows are sorted by expert, and each expert "
    'multiplies only its own, as in "MegaBlocks" (Gale et al., 2023).',
    sizes="There are $N$ rows, $C$ experts, $D$ input features and $K$ output features.",
    symbols="""
        x  N×D    the input
        W  C×D×K  `weights`, with a matrix for each expert
        g  N      each row's expert, an integer. `group_sizes` counts the rows of each
        y  N×K    the output
        """,
    derivation="""
        An output depends on its own row, and on the matrix of that row's expert alone:
            partial(y[n, k], x[n, i]) == W[g[n], i, k]
            partial(y[n, k], W[c, i, k]) == indicator(g[n] == c) * x[n, i]
        The chain rule adds up the paths, which gives the rule of `linear` within each group. So
        $dx$ is a grouped product again, with the transposed matrices, and an expert's gradient is
        a sum over its own rows.
        """,
    why="""No row is compared with every expert. Each group is cut into blocks of one length, and
    each block takes one matrix product. A TPU runs `lax.ragged_dot`, for which it has a kernel, and
    so does an NVIDIA GPU if the rows are few.""",
)
def grouped_linear_page(
    x: Array, W: Array, g: Array, N: int, C: int, D: int, K: int, dy: Array
) -> Results:
    y = entries(
        [[sum(x[n, i] * W[g[n], i, k] for i in range(D)) for k in range(K)] for n in range(N)]
    )
    dx = entries(
        [[sum(dy[n, k] * W[g[n], i, k] for k in range(K)) for i in range(D)] for n in range(N)]
    )
    dW = entries(
        [
            [
                [sum(indicator(g[n] == c) * x[n, i] * dy[n, k] for n in range(N)) for k in range(K)]
                for i in range(D)
            ]
            for c in range(C)
        ]
    )
    return y, dx, dW
