"""What no switch of a class can reach in an NNX model, and what to write instead."""

import dis
import inspect
import re
from collections.abc import Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any

import jax
from flax import nnx

from jaxrules._flax.functions import REPLACEMENTS

Path = tuple[Any, ...]

_POSITIONS = re.compile("pos|wpe")  # what a table of positions is usually called
_INSTEAD = {id(each.stock): f"jaxrules.nnx.{each.__name__}" for each in REPLACEMENTS} | {
    id(nnx.dot_product_attention): "jaxrules.nnx.dot_product_attention",
    id(jax.nn.dot_product_attention): (
        "jaxrules.dot_product_attention if each query sees some key (else it gives zeros)"
    ),
}


def by_hand(modules: Mapping[Path, nnx.Module]) -> dict[Path, str]:
    """What to use instead, for each module that uses stock functions. A class is named once."""
    advice, seen = {}, set()
    for path, module in modules.items():
        used = [] if isinstance(module, nnx.MultiHeadAttention) else list(vars(module).values())
        for cls in type(module).__mro__:
            if cls.__module__.partition(".")[0] not in ("flax", "jaxrules"):
                used += _used_by(cls)
        names = sorted({_INSTEAD[id(each)] for each in used if id(each) in _INSTEAD})
        if names and (type(module), *names) not in seen:
            seen.add((type(module), *names))
            advice[path] = f"uses stock functions: write {', '.join(names)}"
            if any("softmax" in name or "attention" in name for name in names):
                advice[path] += "; or use jaxrules.rewrite(loss), which finds attention and losses"
    return advice | _head(modules)


def _used_by(cls: type) -> Iterator[Any]:
    for method in filter(inspect.isfunction, vars(cls).values()):
        yield from _named_in(method.__code__, method.__globals__)


def _named_in(code: CodeType, scope: dict[str, Any]) -> Iterator[Any]:
    """What the code's global names stand for, such as `nnx.gelu`. Nothing is run."""
    found = None
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            found = scope.get(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(found, ModuleType):
            found = vars(found).get(step.argval)
        else:
            found = None
        yield found
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _named_in(inner, scope)


def _head(modules: Mapping[Path, nnx.Module]) -> dict[Path, str]:
    """A pointer for a language model, at its largest table of tokens."""
    tables = {
        path: each.num_embeddings
        for path, each in modules.items()
        if isinstance(each, nnx.Embed) and not _POSITIONS.search(str(path[-1:]))
    }
    text = "suggests a language model: use jaxrules.rewrite(loss) to avoid storing its logits"
    return {max(tables, key=tables.__getitem__): text} if tables else {}
