import math

from jaxrules._textbook.page import Family
from jaxrules._textbook.signs import Array, Results, cos, row_sum, sin, softmax, sqrt, where

family = Family(
    "Attention",
    "Attention consists of matrix products and a softmax, so its backward pass applies their "
    "rules in reverse order.",
)


@family.page(
    """Rotary position embedding rotates each pair of features by an angle that grows with the
    token's position. The product of a query and a key then depends on their relative position.""",
    sizes="""Take one token and one head, whose features make $n$ pairs. By default the first pair
    rotates by 1 radian for each step, and the others more slowly, down to about 1 / `theta`.""",
    symbols="""
        a      n       the first feature of each pair: the first half of `x`
        b      n       the second feature of each pair: the second half of `x`
        t      scalar  `positions`: the token's position
        omega  n       `inverse_frequencies`: each pair's angle for one step
        u      n       the first half of the output
        w      n       the second half of the output
        """,
    derivation="""
        Each input takes part in both outputs of its pair, and the chain rule adds the two paths:
            da == du * partial(u, a) + dw * partial(w, a)
            db == du * partial(u, b) + dw * partial(w, b)
        The result is the forward with $-alpha$ for $alpha$. The gradient is rotated back, and keeps
        its length:
            da**2 + db**2 == du**2 + dw**2
        """,
    why="""A float32 angle of a million radians is only good to 0.03. So the op keeps the rounding
    error of $alpha$ as a second, tiny angle, and rotates by both.""",
    conventions="""With `rotary_dim`, only that many leading features of `x` make pairs. The others
    pass through unchanged, and so do their gradients.""",
)
def rope_page(a: Array, b: Array, t: int, omega: Array, du: Array, dw: Array) -> Results:
    alpha = t * omega
    u = a * cos(alpha) - b * sin(alpha)
    w = a * sin(alpha) + b * cos(alpha)
    da = du * cos(alpha) + dw * sin(alpha)
    db = -du * sin(alpha) + dw * cos(alpha)
    return u, w, da, db


@family.page(
    "Each query takes a weighted mean of the values. The weights are the softmax of how well it "
    "matches their keys.",
    sizes="""Take one head, with $n$ queries and $m$ keys of size $d_k$, and values of size $d_v$.
    A sum of $d_k$ random products has a magnitude of about $sqrt(d_k)$, so dividing by that keeps
    the softmax from saturating.""",
    symbols="""
        Q     n×d_k  `query`
        K     m×d_k  `key`
        V     m×d_v  `value`
        mask  n×m    true where a query may attend to a key
        S     n×m    the scores
        P     n×m    the attention probabilities, with a row for each query
        y     n×d_v  the output
        """,
    derivation="""
        Undo the three steps, last first. The output is a `matmul`, whose rule gives $dV$ and $dP$:
            dP[i, j] == sum_f(dy[i, f] * V[j, f])
        The rule of `softmax`, row by row, gives $dS$. A masked score has the probability 0, and so
        gets no gradient:
            dS[i, j] == P[i, j] * (dP[i, j] - sum_t(dP[i, t] * P[i, t]))
        The scores are another `matmul`, divided by $sqrt(d_k)$, which gives $dQ$ and $dK$:
            dQ[i, f] == 1 / sqrt(d_k) * sum_j(dS[i, j] * K[j, f])
        A row of $dS$ needs no other query's row. So the queries can be taken a block at a time.
        """,
    why=(
        """The scores and the weights grow with the square of the length, so for long sequences the
        op never holds them whole. Its two functions run on one tile of scores at a time, and tiles
        that the mask hides are skipped. The gradients add up over the tiles.""",
        """On a CPU a tile holds only a part of each row, as in FlashAttention. The forward then
        saves each row's maximum and sum as `rows`, and the weighted mean of $dP$ is taken from the
        output. A key that has most of a row's weight would lose its gradient to rounding. So it is
        left out, and afterwards gets minus the sum of the others.""",
        """The softmax subtracts each row's maximum, so that nothing overflows. On whole rows its
        backward subtracts the weighted mean twice, as that of `softmax` does.""",
    ),
    conventions=(
        """`mask`, `is_causal`, `local_window_size`, `segment_ids` and the sequence lengths all go
        into $M$: a key is seen only if each of them allows it. A NaN in a key or a value reaches
        only the queries that see it, except in a flash kernel with no more than a causal mask or a
        window.""",
        """An attention sink is an extra score in every row's softmax, with no value vector. The
        keys' part of the row's probability and the sink's are each computed as a sigmoid, so that
        neither overflows nor cancels.""",
        """With `return_residual`, each row's logsumexp is a second output, and brings a gradient of
        its own.""",
    ),
    saves="""The inputs, and where rows are split, the output and three numbers for each row. The
    backward computes each tile's scores and weights again.""",
)
def dot_product_attention_page(
    Q: Array, K: Array, V: Array, mask: Array, d_k: int, dy: Array
) -> Results:
    M = where(mask, 0, -math.inf)
    S = Q @ K.T / sqrt(d_k) + M
    P = softmax(S)
    y = P @ V
    dV = P.T @ dy
    dP = dy @ V.T
    dS = P * (dP - row_sum(dP * P))
    dQ = dS @ K / sqrt(d_k)
    dK = dS.T @ Q / sqrt(d_k)
    return y, dQ, dK, dV
