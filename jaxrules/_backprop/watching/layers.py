"""Tells which layer of a Flax model a module is. Flax is used only if the user has imported it."""

import sys
from typing import Any

from jaxrules._backprop.graph.notes import Layer

# An NNX module does not know its own place. Each is kept beside its path, so its id stays its own.
Paths = dict[int, tuple[Any, str]]


def paths_in(variables: dict[str, Any], known: Paths) -> Paths:
    """The NNX modules that the variables hold, as the code would reach them: `model.layers[0]`."""
    nnx = sys.modules.get("flax.nnx")
    found: Paths = {}
    for name, root in variables.items():
        if _is_module(root, nnx) and id(root) not in known | found:
            for keys, x in nnx.iter_graph(root):  # type: ignore[union-attr]
                if _is_module(x, nnx) and id(x) not in known:
                    path = "".join(
                        f".{key}" if isinstance(key, str) else f"[{key}]" for key in keys
                    )
                    found.setdefault(id(x), (x, name + path))
    return found


def layer_of(module: Any, paths: Paths) -> Layer | None:
    """A Linen module's path is that of its parameters: `Block_0/Dense_1`."""
    kind = type(module).__name__
    if _is_module(module, sys.modules.get("flax.linen")) and module.scope is not None:
        return Layer("/".join(module.path) or kind, kind)
    return Layer(paths[id(module)][1], kind) if id(module) in paths else None


def _is_module(x: Any, library: Any) -> bool:
    return isinstance(x, getattr(library, "Module", ()))
