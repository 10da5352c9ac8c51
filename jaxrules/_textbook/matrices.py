from jaxrules._textbook.matrix_signs import diag, eigenvalues, eigenvectors, inverse, sym
from jaxrules._textbook.page import Family
from jaxrules._textbook.signs import Array, Results, entries, log, sqrt

family = Family(
    "Matrix functions",
    "Eigenvectors have no derivative where two eigenvalues are equal, so autodiff gives NaN "
    "there. A function of the whole matrix is smooth all the same.",
)

_SIZES = "The matrix has $D$ rows and columns."
_SYMBOLS = """
    A    D×D  `a`, whose symmetric part is positive definite
    lam  D    the eigenvalues
    U    D×D  the eigenvectors, as orthonormal columns
    F    D×D  the divided differences
    y    D×D  the output
    """
_WHY = (
    """Autodiff goes through $U$, and so divides by $lam[i] - lam[j]$ before it multiplies by the
    other difference. That gives NaN for equal eigenvalues, and loses digits for close ones.""",
    """The quotient as printed cancels too. The op writes both of its differences as $exp(t) - 1$,
    with $t$ a multiple of $log(lam[i] / lam[j])$, and takes them from `expm1`.""",
)
_SAVES = "The eigenvalues and eigenvectors, and $A$ for second derivatives."


@family.page(
    "A power of a symmetric positive definite matrix, such as its square root. Its derivative is "
    "the formula of Daleckii and Krein.",
    sizes=_SIZES,
    symbols=f"""{_SYMBOLS}
        r  scalar  `exponent`
        """,
    derivation="""
        A matrix commutes with its own powers:
            sym(A) @ y == y @ sym(A)
        Change $A$ a little, apply the product rule to both sides, and write the result in the basis
        $U$, where both matrices are diagonal. Entry by entry it says that $lam[i] - lam[j]$ times
        the change of $y$ equals $lam[i]**r - lam[j]**r$ times the change of $sym(A)$. On the
        diagonal, an eigenvalue moves by that entry's change, and its power by the usual derivative.
        So in this basis each entry of the change is multiplied by $F[i, j]$. Back in the first:
            partial(y[n, n], A[k, k]) == sum_i(sum_j(F[i, j] * U[n, i]*U[n, j] * U[k, i]*U[k, j]))
        The other entries are alike. Such a map is its own transpose, so the backward pass does the
        same to $dy$:
            U.T @ dA @ U == F * (U.T @ sym(dy) @ U)
        As two eigenvalues meet, their $F[i, j]$ tends to the derivative, and nothing is singular.
        """,
    why=_WHY,
    saves=_SAVES,
)
def spd_power_page(A: Array, r: float, D: int, dy: Array) -> Results:
    lam = eigenvalues(sym(A))
    U = eigenvectors(sym(A))
    y = U @ diag(lam**r) @ U.T
    F = entries(
        [
            [
                r * lam[i] ** (r - 1)
                if lam[i] == lam[j]
                else (lam[i] ** r - lam[j] ** r) / (lam[i] - lam[j])
                for j in range(D)
            ]
            for i in range(D)
        ]
    )
    dA = U @ (F * (U.T @ sym(dy) @ U)) @ U.T
    return y, dA


@family.page(
    "The logarithm of a symmetric positive definite matrix, which maps covariances to a flat "
    "space. Its derivative is the formula of Daleckii and Krein.",
    sizes=_SIZES,
    symbols=_SYMBOLS,
    derivation="""
        The logarithm commutes with its matrix, as a power does:
            sym(A) @ y == y @ sym(A)
        So the rule of `spd_power` holds, with the logarithm's divided differences:
            U.T @ dA @ U == F * (U.T @ sym(dy) @ U)
        """,
    why=_WHY,
    saves=_SAVES,
)
def spd_log_page(A: Array, D: int, dy: Array) -> Results:
    lam = eigenvalues(sym(A))
    U = eigenvectors(sym(A))
    y = U @ diag(log(lam)) @ U.T
    F = entries(
        [
            [
                1 / lam[i] if lam[i] == lam[j] else (log(lam[i]) - log(lam[j])) / (lam[i] - lam[j])
                for j in range(D)
            ]
            for i in range(D)
        ]
    )
    dA = U @ (F * (U.T @ sym(dy) @ U)) @ U.T
    return y, dA


@family.page(
    """The nearest matrix with orthonormal columns. Its derivative is in "Iterative computation of
    the Fréchet derivative of the polar decomposition" (Gawlik and Leok, 2017).""",
    sizes="The matrix has $K$ rows and $D$ independent columns.",
    symbols="""
        A  K×D  `a`
        s  D    its singular values
        V  D×D  its right singular vectors
        H  D×D  the symmetric factor, with $A == y @ H$
        F  D×D  the reciprocals of the sums of two singular values
        y  K×D  the output
        """,
    derivation="""
        The two factors are fixed by three conditions. One is that $y$ has orthonormal columns,
        and the others are
            A == y @ H
            H == H.T
        Split a change of $y$ into a part within the span of its columns and a part outside. By the
        product rule, the part outside is that of $A$'s change, times $inverse(H)$. That is the
        second term of $dA$, which is 0 for a square matrix.
        As the columns stay orthonormal, the part within is $y$ times an antisymmetric matrix.
        Multiply the change of $y @ H$ by $y.T$ and subtract the transpose, which removes the
        symmetric change of $H$. What is left is a Lyapunov equation for that matrix, and the
        gradient's $X$ obeys the same one:
            H @ X + X @ H == G - G.T
        In the basis $V$, where $H$ is diagonal, it is solved by dividing by $s[i] + s[j]$.
        """,
    why="""The op takes the singular values from $A$ itself, as $A.T @ A$ would square its condition
    number. Autodiff of that decomposition divides by $s[i]**2 - s[j]**2$, which is 0 at any
    orthogonal matrix.""",
    saves="The output, $s$ and $V$, and $A$ for higher derivatives.",
)
def polar_page(A: Array, D: int, dy: Array) -> Results:
    s = sqrt(eigenvalues(A.T @ A))
    V = eigenvectors(A.T @ A)
    H = V @ diag(s) @ V.T
    y = A @ inverse(H)
    G = y.T @ dy
    F = entries([[1 / (s[i] + s[j]) for j in range(D)] for i in range(D)])
    X = V @ (F * (V.T @ (G - G.T) @ V)) @ V.T
    dA = y @ X + (dy - y @ G) @ inverse(H)
    return y, dA
