"""How many axes a term has, which tells an entrywise product from a product with a scalar."""

from collections.abc import Iterable, Mapping

from jaxrules._explain.terms import Applied, FunctionCall, Symbol, Term

_FIXED = {"sum": 0, "mean": 0, "largest": 0, "smallest": 0, "eigenvalues": 1, "diag": 2}
_ADDED = {"onehot": 1, "batch_sum": -1, "batch_mean": -1}
_SIZES = ("len", "ndim", "shape", "size")


def rank_of(x: Term, ranks: Mapping[str, int]) -> int:
    """A name that is not in `ranks`, such as an index or a size, is a scalar."""
    match x:
        case Symbol(name):
            return ranks.get(name, 0)
        case Applied("subscript", (array, *indices)):
            return max(rank_of(array, ranks) - len(indices), 0)
        case Applied("matmul", (a, b)):
            return max(rank_of(a, ranks) + rank_of(b, ranks) - 2, 0)
        case Applied(form, operands):
            widest = max(rank_of(each, ranks) for each in operands)
            return _FIXED.get(form, widest + _ADDED.get(form, 0))
        case FunctionCall(name, operands) if name not in _SIZES:
            return max((rank_of(each, ranks) for each in operands), default=0)
    return 0


def with_lines(ranks: Mapping[str, int], lines: Iterable[Symbol]) -> dict[str, int]:
    """`ranks`, extended to each gradient `dx` and to the names that `lines` define in order."""
    found = {"d" + name: rank for name, rank in ranks.items()} | dict(ranks)
    for line in lines:
        if line.definition is not None and line.name not in found:
            found[line.name] = len(line.indices) + rank_of(line.definition, found)
            found.setdefault("d" + line.name, found[line.name])
    return found
