from jaxrules._textbook.page import Family
from jaxrules._textbook.signs import Array, Results, argmax, entries, indicator

family = Family(
    "Convolution and other layers",
    "These layers copy, drop or reuse entries. A gradient goes back to where its entry came from, "
    "and an entry that was used several times gets the sum.",
)

_WINDOWS = """Take one channel along one axis. There are $n$ inputs and $m$ windows of $k$ entries.
    An image has one such index for each axis."""
_POOL = """
    x  n       the input
    s  scalar  `strides`: how far each window starts after the one before
    y  m       the output
    """


@family.page(
    "Looks up a learned vector for each token.",
    sizes="There are $N$ tokens, $K$ different ids and $D$ features.",
    symbols="""
        E  K×D  `table`, with a row for each id
        t  N    `ids`, integers
        y  N×D  the output
        """,
    derivation="""
        An output is a copy of one row of the table, and does not depend on the others:
            partial(y[n, i], E[k, i]) == indicator(t[n] == k)
        So a row gets the sum of $dy$ over the tokens that have its id, and an unused row gets 0.
        """,
    why="""No token is compared with every id. The forward copies rows, and the backward adds to
    them in at least float32.""",
)
def embedding_page(E: Array, t: Array, N: int, K: int, dy: Array) -> Results:
    y = entries([E[t[n]] for n in range(N)])
    dE = entries([sum(indicator(t[n] == k) * dy[n] for n in range(N)) for k in range(K)])
    return y, dE


@family.page(
    "Sets entries to 0 at random, and scales up the others so that the expected value stays.",
    symbols="""
        x  any     the input
        p  scalar  `rate`, the chance of being dropped
        m  any     the mask that is drawn from `key`: 0 for a dropped entry, else 1
        y  any     the output
        """,
    derivation="""
        Once it is drawn, the mask is a constant, and the op is a product with it:
            partial(y, x) == m / (1 - p)
        A dropped entry had no effect and gets no gradient, so both passes need the same mask.
        """,
    why="The op saves the key in place of the mask, and draws the mask again in the backward pass.",
)
def dropout_page(x: Array, p: float, m: Array, dy: Array) -> Results:
    y = x * m / (1 - p)
    dx = dy * m / (1 - p)
    return y, dx


@family.page(
    "The mean of each window.",
    sizes=_WINDOWS,
    symbols=_POOL,
    derivation="""
        An input counts once in each window that holds it:
            partial(y[i], x[j]) == 1 / k * indicator(s * i <= j < s * i + k)
        So each window spreads its gradient evenly, and where windows overlap their shares add up.
        """,
    conventions="Without `count_include_pad`, the divisor leaves out a window's padding.",
)
def avg_pool_page(x: Array, s: int, n: int, m: int, k: int, dy: Array) -> Results:
    y = entries([1 / k * sum(x[s * i + t] for t in range(k)) for i in range(m)])
    dx = entries(
        [1 / k * sum(dy[i] * indicator(s * i <= j < s * i + k) for i in range(m)) for j in range(n)]
    )
    return y, dx


@family.page(
    "The largest entry of each window.",
    sizes=_WINDOWS,
    symbols=f"""{_POOL}
        w  m  where in $x$ each window's winner lies
        """,
    derivation="""
        A small change leaves the winners as they are, so each output is a copy of one input:
            partial(y[i], x[j]) == indicator(w[i] == j)
        Each window sends its gradient to its winner, and an entry that wins several gets the sum.
        """,
    why="The op saves only each winner's place within its window, and not the input.",
)
def max_pool_page(x: Array, s: int, n: int, m: int, k: int, dy: Array) -> Results:
    w = entries([s * i + argmax([x[s * i + t] for t in range(k)]) for i in range(m)])
    y = entries([x[w[i]] for i in range(m)])
    dx = entries([sum(dy[i] * indicator(w[i] == j) for i in range(m)) for j in range(n)])
    return y, dx


@family.page(
    "Slides one small linear layer along the input.",
    sizes="""Take one example and one axis, with stride 1 and no padding. There are $n$ input
    positions and $m$ output positions, with $C$ channels in and $F$ out. The kernel has $k$
    positions, called taps, so $m == n - k + 1$. An entry whose index is out of range is 0.""",
    symbols="""
        x  n×C    the input
        W  k×C×F  `kernel`
        b  F      `bias`
        y  m×F    the output
        """,
    derivation="""
        The input at $j$ meets the output at $i$ through the tap $j - i$:
            partial(y[i, f], x[j, c]) == W[j - i, c, f]
        Sum over the outputs, and count them by their tap, $i == j - t$. The index that ran forward
        now runs backward, so $dx$ is $dy$ convolved with the flipped kernel.
        A weight is used at every position, each time with the input that lies under it:
            partial(y[i, f], W[t, c, f]) == x[i + t, c]
        So $dW$ is a convolution too, of $x$ with $dy$.
        """,
    why="""Each of the three sums runs as one convolution, for any axes, strides, padding and
    dilation.""",
    conventions="With `groups`, an output channel reads only the input channels of its own group.",
)
def conv_page(
    x: Array, W: Array, b: Array, n: int, m: int, k: int, C: int, F: int, dy: Array
) -> Results:
    y = entries(
        [
            [
                b[f] + sum(x[i + t, c] * W[t, c, f] for t in range(k) for c in range(C))
                for f in range(F)
            ]
            for i in range(m)
        ]
    )
    dx = entries(
        [
            [
                sum(dy[j - t, f] * W[t, c, f] for t in range(k) for f in range(F) if 0 <= j - t < m)
                for c in range(C)
            ]
            for j in range(n)
        ]
    )
    dW = entries(
        [
            [[sum(x[i + t, c] * dy[i, f] for i in range(m)) for f in range(F)] for c in range(C)]
            for t in range(k)
        ]
    )
    db = entries([sum(dy[i, f] for i in range(m)) for f in range(F)])
    return y, dx, dW, db
