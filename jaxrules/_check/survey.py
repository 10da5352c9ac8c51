"""Holds one of the library's ops, on the default device, to its reference in float64."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

from jaxrules._check.checker import Checker
from jaxrules._check.variants import calls
from jaxrules._dtypes import is_float
from jaxrules._examples import Example
from jaxrules._registry import Entry

# Relative to the largest entry of each output and gradient.
TOLERANCES = {"float64": 1e-10, "float32": 3e-5, "bfloat16": 2**-6, "float16": 2**-9}


@dataclass
class Outcome:
    """How one implementation did in one dtype, over all the op's calls."""

    checked: int = 0
    worst_error: float = 0.0
    failures: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)


def survey(entry: Entry, implementation: str | None, dtype: str) -> Outcome:
    outcome = Outcome()
    with jax.enable_x64(dtype == "float64"):
        for example in calls(entry):
            try:
                _check_call(entry, example, implementation, dtype, outcome)
            except Exception as error:  # one op that crashes on this device must not hide the rest
                outcome.failures.append(f"{example}\n{type(error).__name__}: {error}")
    return outcome


def _check_call(
    entry: Entry, example: Example, implementation: str | None, dtype: str, outcome: Outcome
) -> None:
    drawn = example.draw(jnp.dtype(dtype))
    arrays = {name: x for name, x in drawn.items() if isinstance(x, np.ndarray)}
    options = {name: x for name, x in drawn.items() if name not in arrays}
    options.pop("implementation", None)
    chosen = {} if implementation is None else {"implementation": implementation}
    # Cross-entropy's labels are a constant only when they are integers.
    constants = set(entry.rule.constants) - {"labels"}
    fixed = {n: arrays.pop(n) for n in list(arrays) if n in constants and is_float(arrays[n])}

    def op(*values: Any) -> Any:
        with _on_one_device():
            return entry.op(**dict(zip(arrays, values, strict=True)), **fixed, **options, **chosen)

    def reference(*values: Any) -> Any:
        assert entry.rule.reference is not None
        like = next(filter(is_float, values))
        given = {name: jnp.asarray(x).astype(like.dtype) for name, x in fixed.items()}
        return entry.rule.reference(**dict(zip(arrays, values, strict=True)), **given, **options)

    kind = inspect.Parameter.POSITIONAL_ONLY
    vars(op).update(__signature__=inspect.Signature([inspect.Parameter(n, kind) for n in arrays]))
    args = tuple(arrays.values())
    try:
        checker = Checker(op, args, reference, TOLERANCES[dtype])
    except ValueError as error:
        if implementation in (None, "xla"):  # these always run
            raise
        outcome.refusals.append(str(error).removeprefix(f"{entry.rule.name}: "))
        return
    report = checker.run(args)
    outcome.checked += 1
    outcome.worst_error = max(outcome.worst_error, report._worst_error)
    outcome.failures += [f"{example}\n{failure}" for failure in report.failures]


@contextlib.contextmanager
def _on_one_device() -> Iterator[None]:
    """On a host with several devices, fast paths run only if they can see that nothing is split."""
    if jax.device_count() == 1:
        yield
        return
    with jax.sharding.use_abstract_mesh(_mesh_of_one()):
        yield


@functools.cache
def _mesh_of_one() -> Any:
    devices = jax.local_devices()[:1]
    return jax.make_mesh((1,), ("device",), (AxisType.Auto,), devices=devices).abstract_mesh
