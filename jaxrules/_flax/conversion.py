"""Switching the classes of an NNX model's layers in place."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from flax import linen, nnx

from jaxrules._flax.advice import Path


@dataclass(frozen=True, repr=False)
class ConversionReport:
    """What `convert` or `revert` did. Printing it gives one line for each layer.

    A layer is named by its path, as in `nnx.iter_modules`. A shared one appears once.

    Attributes:
        changed: The class name of each layer that was switched.
        left: Why each other layer was not switched, if it has parameters or a drop-in version.
        by_hand: Advice on what you must change yourself, such as a call of `jax.nn.gelu`.
    """

    changed: Mapping[Path, str]
    left: Mapping[Path, str]
    by_hand: Mapping[Path, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        parts = {"changed": self.changed, "left": self.left, "by hand": self.by_hand}
        rows = [
            (verdict, ".".join(map(str, path)) or "(model)", text)
            for verdict, layers in parts.items()
            for path, text in layers.items()
        ]
        width = max((len(path) for _, path, _ in rows), default=0)
        lines = [f"  {verdict:7}  {path:{width}}  {text}" for verdict, path, text in rows]
        return "\n".join([f"{len(self.changed)} changed, {len(self.left)} left", *lines])


def switch_classes(
    op: str,
    model: Any,
    replacements: Mapping[type, type],
    reason_to_leave: Callable[[nnx.Module], str | None],
    advise: Callable[[Mapping[Path, nnx.Module]], Mapping[Path, str]] = lambda modules: {},
) -> ConversionReport:
    """Give each layer its replacement class, unless there is a reason to leave it."""
    modules = _modules_of(op, model)
    known = (*replacements, *replacements.values())
    layers = {p: m for p, m in modules.items() if isinstance(m, known) or _holds_parameters(m)}
    # Every verdict comes before the first switch, so that an error leaves the model whole.
    left = {path: reason for path, m in layers.items() if (reason := reason_to_leave(m))}
    changed = {path: type(m).__name__ for path, m in layers.items() if path not in left}
    report = ConversionReport(changed, left, advise(modules))
    for path in changed:
        switch_class(layers[path], replacements)
    return report


def switch_class(layer: nnx.Module, replacements: Mapping[type, type]) -> None:
    # Flax 0.12.8 would record a plain assignment as a new attribute, in the model's structure.
    object.__setattr__(layer, "__class__", replacements.get(type(layer), type(layer)))


def _modules_of(op: str, model: Any) -> dict[Path, nnx.Module]:
    if isinstance(model, linen.Module):
        raise TypeError(
            f"{op}: `model` must be an NNX module, got the Linen module {type(model).__name__}, "
            "which builds its layers anew on each call. Import them from jaxrules.linen instead, "
            "or use jaxrules.rewrite(loss)"
        )
    modules = dict(nnx.iter_modules(model, graph=True))
    if not modules:
        got = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(f"{op}: `model` must be an NNX module or hold some, got {got}")
    return modules


def _holds_parameters(module: nnx.Module) -> bool:
    return any(isinstance(value, nnx.Param) for value in vars(module).values())
