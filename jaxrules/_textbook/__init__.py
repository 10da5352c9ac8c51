"""Each op as a book would print it: NumPy code that `explain` typesets, and a derivation."""

from jaxrules._textbook import (
    activations,
    arithmetic,
    attention,
    experts,
    gates,
    head,
    layers,
    losses,
    matrices,
    norms,
    products,
    recurrences,
    reductions,
    softmax,
    solvers,
    surrogates,
    vector_norms,
)
from jaxrules._textbook.page import Family, Page

# From simple to hard, so that a derivation builds only on earlier ones.
FAMILIES: tuple[Family, ...] = (
    arithmetic.family,
    reductions.family,
    products.family,
    activations.family,
    gates.family,
    softmax.family,
    losses.family,
    vector_norms.family,
    norms.family,
    layers.family,
    attention.family,
    recurrences.family,
    head.family,
    experts.family,
    matrices.family,
    solvers.family,
    surrogates.family,
)
pages: dict[str, Page] = {name: page for each in FAMILIES for name, page in each.pages.items()}
