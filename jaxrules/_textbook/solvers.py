from jaxrules._textbook.matrix_signs import inverse
from jaxrules._textbook.page import Family
from jaxrules._textbook.signs import Array, Results, entries, indicator

family = Family(
    "Fixed points",
    "A solution depends on its equation, and not on the steps that found it. So the backward pass "
    "differentiates the equation.",
)


@family.page(
    """The state that a function `f` leaves as it is, found by repeating `f`. The backward pass is
    that of "Reverse accumulation and attractive fixed points" (Christianson, 1994).""",
    sizes="""The state has $D$ entries and the parameters have $K$. A gradient depends only on the
    Jacobians of `f` at the solution, so take the affine function with those Jacobians.""",
    symbols="""
        theta  K    `params`
        J      D×D  the Jacobian of `f` with respect to the state
        B      D×K  its Jacobian with respect to the parameters
        b      D    its constant term
        E      D×D  the identity matrix
        z      D    the output
        """,
    derivation="""
        The output solves its equation for every $theta$:
            z == J @ z + B @ theta + b
        Differentiate both sides. That is the implicit function theorem:
            partial(z[i], theta[k]) == sum_j(J[i, j] * partial(z[j], theta[k])) + B[i, k]
            partial(z[i], theta[k]) == sum_j(M[i, j] * B[j, k])
        The chain rule multiplies this by $dz$, which gives $dtheta$. The factor $u$ solves an
        equation of the same kind as $z$ does:
            u == J.T @ u + dz
        Repeating it converges as fast as the forward did near the end, as $J.T$ has the eigenvalues
        of $J$.
        """,
    why="""No matrix is formed or inverted. Both $z$ and $u$ come from repeating their equations,
    and each product with $J.T$ or $B.T$ is a backward pass of `f` at the solution.""",
    saves="The parameters, what `f` closes over, and the output in at least float32, but no step.",
)
def fixed_point_page(theta: Array, J: Array, B: Array, b: Array, D: int, dz: Array) -> Results:
    E = entries([[indicator(i == j) for j in range(D)] for i in range(D)])
    M = inverse(E - J)
    z = M @ (B @ theta + b)
    u = M.T @ dz
    dtheta = B.T @ u
    return z, dtheta
