"""Reads a rule's two functions, and explains what is wrong with them."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrules._validation import describe

OUTPUT = "y"
SHAPE_SUFFIX = "_shape"


@dataclass(frozen=True)
class Parameters:
    """A function's parameter names: arrays come by position, options by keyword only."""

    arrays: tuple[str, ...]
    options: tuple[str, ...]


def parameters_of(rule: str, role: str, function: Callable[..., Any]) -> Parameters:
    if not callable(function):
        raise TypeError(f"{rule}: `{role}` must be a function, got {describe(function)}")
    found = inspect.signature(function).parameters.values()
    for each in found:
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            raise TypeError(
                f"{rule}: {role} takes `{each}`, but a rule matches values by name. "
                "List each parameter"
            )
    arrays = tuple(each.name for each in found if each.kind != each.KEYWORD_ONLY)
    if not arrays:
        needs = "at least one array" if role == "forward" else "the cotangent `dy` first"
        raise TypeError(f"{rule}: {role} has no positional parameter; it must take {needs}")
    return Parameters(arrays, tuple(each.name for each in found if each.kind == each.KEYWORD_ONLY))


def check_names(
    rule: str, role: str, forward: Parameters, backward: Parameters, constants: Iterable[str]
) -> None:
    for name in constants:
        if name not in forward.arrays:
            raise ValueError(
                f"{rule}: `constants` names `{name}`, but forward's arrays are "
                f"{_listed(forward.arrays)}"
            )
    if set(forward.arrays) <= set(constants):
        raise ValueError(f"{rule}: `constants` names every array; leave one to differentiate")
    if backward.arrays[0] in (*forward.arrays, OUTPUT):
        raise TypeError(
            f"{rule}: {role}'s first parameter receives the cotangent, but it is named "
            f"`{backward.arrays[0]}`. Write {role}(dy, {backward.arrays[0]}, ...)"
        )
    for name in backward.options:
        if name not in forward.options:
            raise TypeError(
                f"{rule}: {role} takes the option `{name}`, which forward lacks. Add it after "
                "the `*` in forward, or move it before the `*` if it is a saved array"
            )
    for name in backward.arrays[1:]:
        if name in forward.options:
            raise TypeError(f"{rule}: `{name}` is an option; put it after a `*` in {role} too")


def split_result(rule: str, result: Any, inputs: Collection[str]) -> tuple[Any, dict[str, Array]]:
    """Forward's output, and the statistics that it offers to the backward."""
    statistics: dict[str, Array] = {}
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict):
        result, statistics = result
    outputs = result if isinstance(result, tuple) else (result,)
    if not outputs or not all(map(_is_array, [*outputs, *statistics.values()])):
        raise TypeError(
            f"{rule}: forward must return an array, a tuple of arrays, or either with a dict of "
            f"arrays to save, as in `return y, {{'rstd': rstd}}`; got {describe(result)}"
        )
    for name in statistics:
        if name in inputs or name == OUTPUT:
            raise ValueError(
                f"{rule}: forward saves `{name}`, a name that an input or the output has. Drop "
                "it from the dict: backward gets those by naming them"
            )
    return result, statistics


def check_saved(rule: str, wanted: Iterable[str], available: Mapping[str, Any]) -> None:
    for name in wanted:
        if name not in available:
            raise TypeError(
                f"{rule}: backward asks for `{name}`, but can only have {_listed(available)}, or "
                f"an input's shape as `<input>{SHAPE_SUFFIX}`. To save it, end forward with "
                f"`return y, {{'{name}': {name}}}`"
            )


def name_gradients(rule: str, result: Any, names: tuple[str, ...]) -> dict[str, Array | None]:
    gradients = tuple(result) if isinstance(result, tuple | list) else (result,)
    if len(gradients) != len(names):
        raise TypeError(
            f"{rule}: backward must return one gradient for each of {_listed(names)}, got "
            f"{len(gradients)}. List arrays that have no gradient in `constants=`"
        )
    return dict(zip(names, gradients, strict=True))


def check_gradient(rule: str, name: str, gradient: Any, shape: tuple[int, ...]) -> None:
    if not _is_array(gradient):
        raise TypeError(
            f"{rule}: backward returned {describe(gradient)} for the floating array `{name}`. "
            "Return its gradient, or list it in `constants=` to make asking for one an error"
        )
    sizes = zip(gradient.shape[::-1], shape[::-1], strict=False)
    if gradient.ndim < len(shape) or any(want not in (1, have) for have, want in sizes):
        raise ValueError(
            f"{rule}: backward's gradient for `{name}` must have shape {shape}, or one that "
            f"{shape} broadcasts to, got {gradient.shape}. Check the order of the gradients, "
            "and look for a missing transpose or broadcast"
        )


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | jax.core.Tracer | np.ndarray)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
