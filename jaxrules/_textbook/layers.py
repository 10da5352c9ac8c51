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
    "Sets entries to 0 at random, and scales up the others to preserve the expected value.",
    symbols="""
        x  any     the input
        r  scalar  `rate`, the probability of being dropped
        m  any     the mask that is drawn from `key`: 0 for a dropped entry, else 1
        y  any     the output
        """,
    derivation="""
        Once it is drawn, the mask is a constant, and the op is a product with it:
            partial(y, x) == m / (1 - r)
        A dropped entry had no effect and gets no gradient, so both passes need the same mask.
        """,
    why="The op saves the key in place of the mask, and draws the mask again in the backward pass.",
)
def dropout_page(x: Array, r: float, m: Array, dy: Array) -> Results:
    y = x * m / (1 - r)
    dx = dy * m / (1 - r)
    return y, dx


@family.page(
    "The mean of each window.",
    sizes=_WINDOWS,
    symbols=_POOL,
    derivation="""
        An input counts once in each window that contains it:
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
        w  m  the position in $x$ of each window's maximum
        """,
    derivation="""
        A small change does not move the maxima, so each output is a copy of one input:
            partial(y[i], x[j]) == indicator(w[i] == j)
        Each window sends its gradient to its maximum. An entry that is the maximum of several
        windows gets the sum.
        """,
    why="The op saves only the position of each maximum in its window, and not the input.",
)
def max_pool_page(x: Array, s: int, n: int, m: int, k: int, dy: Array) -> Results:
    w = entries([s * i + argmax([x[s * i + t] for t in range(k)]) for i in range(m)])
    y = entries([x[w[i]] for i in range(m)])
    dx = entries([sum(dy[i] * indicator(w[i] == j) for i in range(m)) for j in range(n)])
    return y, dx


@family.page(
    "Slides one small linear layer along the input.",
    sizes="""Take one example and one spatial axis. There are $n$ input positions with $C$ channels,
    and $m$ output positions with $F$ channels, one for each window that fits. The kernel has $k$
    positions, called taps. An entry whose index is out of range is 0.""",
    symbols="""
        x  n×C     the input
        W  k×C×F   `kernel`
        b  F       `bias`
        s  scalar  `strides`: how far each window starts after the one before
        y  m×F     the output
        u  n×F     $dy$, with its rows moved to where their windows start, and zeros between them
        """,
    derivation="""
        Window $i$ starts at $s * i$, so it reads the input at $j$ with the tap $j - s * i$:
            partial(y[i, f], x[j, c]) == W[j - s * i, c, f]
        The chain rule adds up the windows:
            dx[j, c] == sum_i(sum_f(dy[i, f] * W[j - s * i, c, f]))
        Now count the same terms by their tap $t$. A tap contributes only if a window starts at
        $j - t$, and $u$ is 0 wherever none does. So $dx$ is a convolution of $u$ with the flipped
        kernel, at stride 1. This is known as a transposed convolution. If $s == 1$, $u$ is $dy$.

        A weight is used once in every window, with the input that lies under it:
            partial(y[i, f], W[t, c, f]) == x[s * i + t, c]
        So $dW$ is a convolution of $x$ with $dy$ as the kernel, in which the stride has become the
        distance between the taps. The other options need no new rule.

        Padding adds rows of zeros to $x$. Apply the rule to the padded input, and drop those rows
        from $dx$. Likewise `input_dilation` puts rows of zeros between those of $x$.

        Dilation puts zeros between the taps of $W$. Apply the rule to that longer kernel, and drop
        those taps from $dW$.

        Groups split the input and output channels into equal parts. Apply the rule to each part
        separately, so that the sums over $c$ and $f$ stay within one group.
        """,
    why="""Each of the three sums runs as one convolution, for any number of axes, strides, padding
    and dilation.""",
)
def conv_page(
    x: Array, W: Array, b: Array, s: int, n: int, m: int, k: int, C: int, F: int, dy: Array
) -> Results:
    y = entries(
        [
            [
                b[f] + sum(x[s * i + t, c] * W[t, c, f] for t in range(k) for c in range(C))
                for f in range(F)
            ]
            for i in range(m)
        ]
    )
    u = entries(
        [
            [sum(indicator(j == s * i) * dy[i, f] for i in range(m)) for f in range(F)]
            for j in range(n)
        ]
    )
    dx = entries(
        [
            [
                sum(u[j - t, f] * W[t, c, f] for t in range(k) for f in range(F) if t <= j)
                for c in range(C)
            ]
            for j in range(n)
        ]
    )
    dW = entries(
        [
            [
                [sum(x[s * i + t, c] * dy[i, f] for i in range(m)) for f in range(F)]
                for c in range(C)
            ]
            for t in range(k)
        ]
    )
    db = entries([sum(dy[i, f] for i in range(m)) for f in range(F)])
    return y, dx, dW, db
