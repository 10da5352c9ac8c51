from numpy import zeros

from jaxrules._textbook.page import Family
from jaxrules._textbook.signs import Array, Results, entries, exp, indicator, log, softmax, total

family = Family(
    "Recurrences and CTC",
    "The gradient of a recurrence is a recurrence too, which runs from the last step to the first.",
)


@family.page(
    "Each step scales the state and adds to it. This is the core of the gated linear RNNs, such as "
    "Griffin's RG-LRU (De et al., 2024).",
    sizes="Take one channel, over $n$ steps that count from 0. The channels do not interact.",
    symbols="""
        a     n       the factors
        b     n       what each step adds
        h_in  scalar  `initial`: the state before the first step
        h     n       the states, which are the output
        """,
    derivation="""
        What a step adds goes straight into its state. From there it reaches the loss as an output,
        and through the next step, which multiplies it by its factor:
            partial(h[t + 1], b[t]) == a[t + 1] * partial(h[t], b[t]) == a[t + 1]
        So the gradient is the same recurrence from the other end, with $dh$ for $b$. An entry
        beyond the end counts as 0:
            db[t] == sum_j(dh[j] * partial(h[j], b[t])) == dh[t] + a[t + 1] * db[t + 1]
        A factor and the state before it are a product, which is added in the same place as $b[t]$.
        The rule of `mul` gives $da$ and $dh_in$.
        """,
    why="""A CPU takes one step after another. An accelerator would wait for each, so there two
    steps are merged into one of the same kind, again and again, as in "Parallelizing Linear
    Recurrent Neural Nets Over Sequence Length" (Martin and Cundy, 2018).""",
    conventions="""On an accelerator, products of many factors are formed. If those overflow, a
    state of 0 becomes NaN.""",
)
def linear_recurrence_page(a: Array, b: Array, h_in: Array, n: int, dh: Array) -> Results:
    h = zeros(n)
    for t in range(n):
        h[t] = a[t] * (h[t - 1] if t > 0 else h_in) + b[t]
    db = zeros(n)
    for t in reversed(range(n)):
        db[t] = dh[t] + (a[t + 1] * db[t + 1] if t < n - 1 else 0)
    da = entries([db[t] * (h[t - 1] if t > 0 else h_in) for t in range(n)])
    dh_in = db[0] * a[0]
    return h, da, db, dh_in


@family.page(
    'The layer of "Mamba: Linear-Time Sequence Modeling with Selective State Spaces" (Gu and Dao, '
    "2023). Each token chooses how far the state decays, what is written to it, and what is read.",
    sizes="""Take one channel, with $n$ tokens and a state of $N$ entries. The channels share what
    is written and read, so those two gradients add up over them.""",
    symbols="""
        x      n    the input
        Delta  n    `delta`: the step sizes
        a      N    the rates
        b      n×N  what each token writes
        c      n×N  what it reads
        h_in   N    `initial`: the state before the first token
        A      n×N  the decays
        u      n×N  what is added to the state
        h      n×N  the states
        y      n    the output
        h_out  N    the last state, which is the second output
        """,
    derivation="""
        Each entry of the state follows the rule of `linear_recurrence`, with $A$ for its factors.
        A state is read by its own token, and the last one is an output too:
            du[t] == dy[t] * c[t] + A[t + 1] * du[t + 1] + indicator(t == n - 1) * dh_out
        A step size is in both the decay and what is added, and the chain rule adds the two paths:
            partial(A[t, j], Delta[t]) == a[j] * A[t, j]
            partial(u[t, j], Delta[t]) == x[t] * b[t, j]
        All else is products. Only $dA$ and $dc$ need the states.
        """,
    why="""The states are $N$ times as large as the input, so the op never holds them all. Its two
    functions run on a chunk of tokens at a time. A chunk's $h_out$ is the next one's $h_in$, and
    on the way back a chunk's $dh_in$ is the $dh_out$ of the one before.""",
    conventions="A rate may be −∞. A step size of 0 then still leaves the state as it is.",
    saves="The inputs, and the state before each chunk. The backward computes the others again.",
)
def selective_scan_page(
    x: Array,
    Delta: Array,
    a: Array,
    b: Array,
    c: Array,
    h_in: Array,
    n: int,
    N: int,
    dy: Array,
    dh_out: Array,
) -> Results:
    A = entries([exp(Delta[t] * a) for t in range(n)])
    u = entries([Delta[t] * x[t] * b[t] for t in range(n)])
    h = zeros((n, N))
    for t in range(n):
        h[t] = A[t] * (h[t - 1] if t > 0 else h_in) + u[t]
    y = entries([total(h[t] * c[t]) for t in range(n)])
    h_out = h[n - 1]
    du = zeros((n, N))
    for t in reversed(range(n)):
        du[t] = dy[t] * c[t] + (A[t + 1] * du[t + 1] if t < n - 1 else dh_out)
    dA = entries([du[t] * (h[t - 1] if t > 0 else h_in) for t in range(n)])
    dx = entries([Delta[t] * total(du[t] * b[t]) for t in range(n)])
    dDelta = entries([total(dA[t] * A[t] * a + x[t] * du[t] * b[t]) for t in range(n)])
    da = sum(Delta[t] * dA[t] * A[t] for t in range(n))
    db = entries([Delta[t] * x[t] * du[t] for t in range(n)])
    dc = entries([dy[t] * h[t] for t in range(n)])
    dh_in = du[0] * A[0]
    return y, h_out, dx, dDelta, da, db, dc, dh_in


@family.page(
    'The layer of "Gated Delta Networks: Improving Mamba2 with Delta Rule" (Yang, Kautz and '
    "Hatamizadeh, 2025). The state is a matrix from keys to values. Each token decays it, corrects "
    "the value that is stored under its key, and reads the state with its query.",
    sizes="""Take one head and a chunk of $n$ tokens, with keys of size $d_k$ and values of size
    $d_v$.""",
    symbols="""
        Q      n×d_k    `query`
        K      n×d_k    `key`
        V      n×d_v    `value`
        g      n        `log_decay`
        beta   n        the step size of each token's correction
        S      d_k×d_v  `initial`: the state before the chunk
        gamma  n        the decay of that state up to each token
        D      n×n      the decay from an earlier token to a later one
        G      n×n      the inner products of each key with the earlier keys, decayed
        A      n×n      the inner products of each query with the keys so far, decayed
        R      n×d_v    each value, minus what its key retrieves from the decayed $S$
        U      n×d_v    what each token writes under its key
        W      n×d_v    those writes, decayed to the end of the chunk
        Y      n×d_v    the output
        Z      d_k×d_v  the state after the chunk, which is the second output
        """,
    derivation="""
        No state within the chunk is needed. Each is what is left of $S$, and of every $U[j]$ that
        has been written under its key. So a token writes its value minus what its key retrieves:
            U[t] == beta[t] * (V[t] - gamma[t] * (K[t] @ S) - sum_j(G[t, j] * U[j]))
        That is a triangular system for $U$. Given $U$, the outputs are attention without a softmax,
        and the rule of `matmul` gives $dA$ and $dU$, where no token's write yet changes another's.
        A change in $R[t]$ also reaches each later write, through $G$. So the gradient solves the
        transposed system, from the last token to the first:
            dR[t] == beta[t] * (dU[t] - sum_j(G[j, t] * dR[j]))
        An entry of $G$ enters where $R$ does, times a write:
            dG[t, j] == -indicator(j < t) * (dR[t] @ U[j])
        Last, a token's decay is in every span that crosses it:
            partial(D[t, j], g[i]) == indicator(j < i) * indicator(i <= t) * D[t, j]
        """,
    why=(
        """The op's two functions run on one chunk after another. A chunk's $Z$ is the next one's
        $S$, and on the way back a chunk's $dS$ is the $dZ$ of the one before.""",
        """The triangular system is inverted with a few matmuls, and not solved row by row.""",
        """The exponents of $D$ are not differences of a running sum, as is usual. Those would lose
        a slow decay that follows a fast one, and be NaN after a decay of 0.""",
    ),
    conventions=(
        "Without `beta`, $U$ is $V$, and there is no system to solve.",
        "The first token of each further segment gets a decay of 0, and $dg$ is 0 there.",
    ),
    saves="The inputs, and the state before each chunk. The backward computes the rest again.",
)
def gated_delta_rule_page(
    Q: Array,
    K: Array,
    V: Array,
    g: Array,
    beta: Array,
    S: Array,
    n: int,
    d_k: int,
    d_v: int,
    dY: Array,
    dZ: Array,
) -> Results:
    gamma = entries([exp(sum(g[i] for i in range(t + 1))) for t in range(n)])
    D = entries(
        [
            [
                indicator(j <= t) * exp(sum(indicator(j < i) * g[i] for i in range(t + 1)))
                for j in range(n)
            ]
            for t in range(n)
        ]
    )
    G = entries([[indicator(j < t) * D[t, j] * (K[t] @ K[j]) for j in range(n)] for t in range(n)])
    A = D * (Q @ K.T)
    R = entries([V[t] - gamma[t] * (K[t] @ S) for t in range(n)])
    U = zeros((n, d_v))
    for t in range(n):
        U[t] = beta[t] * (R[t] - sum(G[t, j] * U[j] for j in range(t)))
    W = entries([D[n - 1, t] * U[t] for t in range(n)])
    Y = entries([gamma[t] * (Q[t] @ S) + A[t] @ U for t in range(n)])
    Z = gamma[n - 1] * S + K.T @ W
    dW = K @ dZ
    dA = dY @ U.T
    dU = entries([(A.T @ dY)[t] + D[n - 1, t] * dW[t] for t in range(n)])
    dR = zeros((n, d_v))
    for t in reversed(range(n)):
        dR[t] = beta[t] * (dU[t] - sum(G[j, t] * dR[j] for j in range(n)))
    dG = entries([[-indicator(j < t) * (dR[t] @ U[j]) for j in range(n)] for t in range(n)])
    dbeta = entries([(dU - G.T @ dR)[t] @ (R - G @ U)[t] for t in range(n)])
    dV = dR
    dQ = entries([((D * dA) @ K)[t] + gamma[t] * (S @ dY[t]) for t in range(n)])
    M = (D * dA).T @ Q + (D * dG + (D * dG).T) @ K + W @ dZ.T
    dK = entries([M[t] - gamma[t] * (S @ dR[t]) for t in range(n)])
    dS = entries(
        [
            gamma[n - 1] * dZ[i]
            + sum(gamma[t] * (Q[t, i] * dY[t] - K[t, i] * dR[t]) for t in range(n))
            for i in range(d_k)
        ]
    )
    dgamma = entries(
        [
            dY[t] @ (Q[t] @ S) - dR[t] @ (K[t] @ S) + indicator(t == n - 1) * total(dZ * S)
            for t in range(n)
        ]
    )
    dD = entries(
        [
            [
                (dA[t, j] * Q[t] + dG[t, j] * K[t]) @ K[j] + indicator(t == n - 1) * (dW[j] @ U[j])
                for j in range(n)
            ]
            for t in range(n)
        ]
    )
    dg = entries(
        [
            sum(
                indicator(i <= t) * (dgamma[t] * gamma[t] + sum((dD * D)[t, j] for j in range(i)))
                for t in range(n)
            )
            for i in range(n)
        ]
    )
    return Y, Z, dQ, dK, dV, dg, dbeta, dS


@family.page(
    'The loss of "Connectionist Temporal Classification" (Graves et al., 2006), for labels that '
    "are not aligned with the frames. It adds up the probability of every path of classes that "
    "gives the labels, once its repeats are merged and its blanks removed.",
    sizes="""Take one sequence of $n$ frames and $K$ classes. With a blank before, between and after
    the labels there are $m$ states, which a path goes through in order.""",
    symbols="""
        z      n×K     `logits`
        ell    m       each state's class, an integer: a blank, the first label, a blank, and so on
        e      n×m     the probability that a frame emits a state's class
        M      m×m     1 where a path may move: it stays, steps on, or skips between unequal labels
        alpha  n×m     the probability of all the paths up to a frame that are then in a state
        beta   n×m     that of all the ways to finish from there
        gamma  n×m     the posterior: how likely the state is at that frame, given the labels
        Z      scalar  the total probability of the paths that give the labels
        y      scalar  the loss
        """,
    derivation="""
        At any one frame, each path is in exactly one state:
            Z == sum_i(alpha[t, i] * beta[t, i])
        The paths through that state have its emission as a factor once, and the others not at all:
            e[t, i] * partial(Z, e[t, i]) == alpha[t, i] * beta[t, i] == Z * gamma[t, i]
        Several states may have one class, and their terms add up:
            p[t, k] * dp[t, k] == -dy * sum_i(gamma[t, i] * indicator(ell[i] == k))
        The rule of `softmax` subtracts $p[t, k]$ times the sum of these over the classes. That sum
        is $-dy$, because
            sum_i(gamma[t, i]) == 1
        """,
    why=(
        """A long sequence's probabilities underflow, so the op keeps the logarithms of $alpha$,
        minus their maximum at each frame.""",
        """It never forms $beta$. The posterior has a recursion of its own, in which each state
        hands its share back to the states that its paths came from. That needs no logarithm.""",
        """Where $Z$ is above a half, the op adds up the probability of all the other paths, and
        takes $Z$ as 1 minus that. So a tiny loss stays accurate.""",
        """For a class with most of a frame's probability, the two terms of $dz$ would cancel. It
        gets minus the sum of the others.""",
    ),
    conventions=(
        "A frame of padding emits a blank for certain, and gets no gradient.",
        """Where two classes both fit a frame, the error of its gradient is relative to the less
        likely one's probability, even if the gradient itself is far smaller.""",
    ),
    saves="""The inputs, two numbers for each frame, and for each frame and state, where its paths
    came from. If that table is large, only $alpha$ at the start of each chunk of frames.""",
)
def ctc_loss_page(z: Array, ell: Array, n: int, m: int, K: int, dy: Array) -> Results:
    p = softmax(z)
    e = entries([[p[t, ell[i]] for i in range(m)] for t in range(n)])
    M = entries(
        [
            [indicator(0 <= i - j < 3 - indicator(ell[i] == ell[j])) for i in range(m)]
            for j in range(m)
        ]
    )
    alpha = zeros((n, m))
    for t in range(n):
        alpha[t] = e[t] * (alpha[t - 1] @ M if t > 0 else M[0])
    beta = zeros((n, m))
    for t in reversed(range(n)):
        beta[t] = M @ (e[t + 1] * beta[t + 1]) if t < n - 1 else M.T[m - 1]
    Z = alpha[n - 1, m - 2] + alpha[n - 1, m - 1]
    gamma = alpha * beta / Z
    y = -log(Z)
    dz = entries(
        [
            [
                dy * (p[t, k] - sum(gamma[t, i] * indicator(ell[i] == k) for i in range(m)))
                for k in range(K)
            ]
            for t in range(n)
        ]
    )
    return y, dz
