"""The notation that all formulas share. The catalogue's index and `explain` both show it."""

from jaxrules._explain.book import equation
from jaxrules._explain.content import Content, Section, Table, maths, plain
from jaxrules._explain.opening import prose
from jaxrules._explain.typeset import Typesetter

NAME = "notation"
POINTER = Section.of("", plain(f'`jaxrules.explain("{NAME}")` lists the signs in these formulas.'))

_GRADIENTS = """A backward pass receives $dy$, the gradient of the loss $L$ with respect to the op's
    output $y$, and computes the gradients with respect to the op's inputs. Each op's page defines
    its own symbols. The signs below mean the same everywhere."""
_MEANINGS = {
    "dx": "the gradient $partial(L, x)$, which has the shape of $x$. Likewise $dW$ for $W$",
    "d_k": "the size of an attention head. Like $d_v$, it is a size and not a gradient",
    "a * b": "the entrywise product of two arrays, with broadcasting",
    "c * a": "a product with a scalar $c$",
    "A @ B": "the matrix product, or for two vectors their inner product",
    "A.T": "the transpose",
    "a / b": "division, which is entrywise, as are powers and functions such as the logarithm",
    "A[i, j]": "an entry of a matrix, whose rows are $A[i]$. Indices count from 0",
    "partial(y, x)": "a partial derivative. Between arrays of one shape, it is taken entrywise",
    "indicator(x > 0)": "1 where the condition holds, and 0 elsewhere",
    "total(x)": "the sum of all entries. Likewise $mean(x)$ is their mean",
    "sum_i(x[i])": "the sum over the index $i$. In a rule of your own, $i$ is the axis",
    "row_sum(x)": "the sum of each row, along the last axis. Likewise $row_mean(x)$",
    "batch_sum(x)": "the sum of each column, over all the rows. Likewise $batch_mean(x)$",
    "broadcast_sum(a, x)": "the sum of $a$ over any axes along which $x$ was broadcast",
    "softmax(x)": "the softmax of each row, $exp(x) / row_sum(exp(x))$",
    "p": "probabilities, such as the output of a softmax",
    "onehot(t)": "for each index in $t$, a row of zeros with a 1 at that index",
    "clip(x, low, high)": "$x$, limited to the range from $low$ to $high$",
    "round(x)": "the nearest integer, and at a tie the even one",
    "stop(x)": "the value of $x$, which counts as a constant in every derivative",
    "diag(a)": "the matrix with the vector $a$ on its diagonal",
    "inverse(A)": "the inverse of a matrix",
    "eigenvalues(A)": "its eigenvalues, in the order of the columns of $eigenvectors(A)$",
    "sym(A)": "the symmetric part of a matrix, $(A + A.T) / 2$",
}


def content() -> Content:
    write = Typesetter(False, ranks={"a": 1, "b": 1})
    rows = tuple(
        (maths(write, equation(sign)), plain(""), prose(write, meaning))
        for sign, meaning in _MEANINGS.items()
    )
    return Content("Notation", "", (Section.of("", prose(write, _GRADIENTS), Table(rows)),))
