"""Notes an index as it was written, before JAX turns it into slices and gathers."""

from typing import Any

import jax
import numpy as np

from jaxrules._backprop.graph.notes import Subscript, leave


def open_subscript(array: Any, index: Any) -> bool:
    """Whether a note was left. A list of traced indices has no one array to stand for it."""
    items = index if isinstance(index, tuple) and index else (index,)
    traced = [x for x in items if _is_traced(x)]
    if not _is_traced(array) or sum(map(_is_traced, jax.tree.leaves(items))) > len(traced):
        return False
    leave(Subscript(tuple(map(_written, items))), array, *traced)
    return True


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def _written(item: Any) -> Any:
    if isinstance(item, jax.Array | np.ndarray):
        return None if _is_traced(item) else item
    if isinstance(item, slice):
        bounds = ("" if x is None else str(x) for x in (item.start, item.stop, item.step))
        return ":".join(bounds).removesuffix(":")
    return "..." if item is Ellipsis else str(item)
