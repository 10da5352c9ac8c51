from jaxrules._textbook.page import Family
from jaxrules._textbook.signs import Array, Results, batch_sum

family = Family(
    "Matrix products",
    "An input now reaches the loss through many outputs, and the chain rule adds up all the paths.",
)

TRANSPOSED = "With `transpose_weight=True` the weight and its gradient are stored transposed."


@family.page(
    "The inner product of two vectors.",
    sizes="The vectors have $n$ entries.",
    symbols="""
        a  n       the first vector
        b  n       the second vector
        y  scalar  the output
        """,
    derivation="""
        Only one term of the sum contains $a[i]$, and there it is multiplied by $b[i]$:
            da[i] == dy * partial(y, a[i]) == dy * b[i]
        The same holds with the two exchanged.
        """,
)
def dot_page(a: Array, b: Array, n: int, dy: Array) -> Results:
    y = sum(a[i] * b[i] for i in range(n))
    da = dy * b
    db = dy * a
    return y, da, db


@family.page(
    "The matrix product.",
    sizes="There are $N$ rows, $D$ inner entries and $K$ columns.",
    symbols="""
        A  N×D  `a`
        B  D×K  `b`
        y  N×K  the output
        """,
    derivation="""
        Write out one entry of the product:
            y[i, j] == sum_k(A[i, k] * B[k, j])
        The entry $A[i, k]$ takes part in every output of row $i$, and the chain rule adds up
        those paths:
            dA[i, k] == sum_j(dy[i, j] * partial(y[i, j], A[i, k])) == sum_j(dy[i, j] * B[k, j])
        That is an entry of $dy @ B.T$. Likewise $B[k, j]$ takes part in every output of column $j$:
            dB[k, j] == sum_i(A[i, k] * dy[i, j])
        So the backward pass is two products, each as costly as the forward's.
        """,
)
def matmul_page(A: Array, B: Array, dy: Array) -> Results:
    y = A @ B
    dA = dy @ B.T
    dB = A.T @ dy
    return y, dA, dB


@family.page(
    "A dense layer: a matrix product, and a bias that is added to every row.",
    sizes="There are $N$ examples, $D$ input features and $K$ output features.",
    symbols="""
        x  N×D  the input, with a row for each example
        W  D×K  `weight`
        b  K    `bias`
        y  N×K  the output
        """,
    derivation="""
        Write out one output:
            y[n, k] == sum_i(x[n, i] * W[i, k]) + b[k]
        An input feature takes part in all the outputs of its example. A weight and a bias take part
        in one output of every example. The chain rule adds up those paths:
            dx[n, i] == sum_k(dy[n, k] * W[i, k])
            dW[i, k] == sum_n(x[n, i] * dy[n, k])
            db[k] == sum_n(dy[n, k])
        """,
    conventions=(
        "All leading axes of $x$ count as rows, so $dW$ and $db$ sum over them.",
        TRANSPOSED,
    ),
)
def linear_page(x: Array, W: Array, b: Array, dy: Array) -> Results:
    y = x @ W + b
    dx = dy @ W.T
    dW = x.T @ dy
    db = batch_sum(dy)
    return y, dx, dW, db
