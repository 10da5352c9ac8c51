"""Says in a few lines what to write in place of code that cannot run on traced values."""

import linecache
import re
import traceback

import jax
import jax.numpy as jnp

from jaxrules._backprop.graph.sites import file_name, is_users_file


def hint_for(error: Exception) -> str:
    """The user's innermost line, with what went wrong there and the fix."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((each for each in reversed(frames) if is_users_file(each.filename)), None)
    line = (frame and frame.line) or ""
    problem, fix = _diagnosis(error, line, _expression(frame) if frame else "")
    place = f" at {file_name(frame.filename)}:{frame.lineno}" if frame else ""
    code = f"\n    {line}" if line else ""
    return f"backprop: {problem}{place}{code}\nbackprop traces `f` as jit does. {fix}."


def _expression(frame: traceback.FrameSummary) -> str:
    """The line from the start of the part that failed."""
    line = linecache.getline(frame.filename, frame.lineno or 0)
    return line.encode()[frame.colno or 0 :].decode(errors="ignore")


def _diagnosis(error: Exception, line: str, expression: str) -> tuple[str, str]:
    if isinstance(error, jax.errors.TracerBoolConversionError):
        return _of_a_test(line, expression)
    call = re.match(r"(?:np|numpy|math)\.([\w.]+)(?=\()", expression)
    if call and _is_in_jnp(call[1]):
        return f"`{call[0]}` cannot take a traced value", f"Use `jnp.{call[1]}`"
    if isinstance(error, jax.errors.NonConcreteBooleanIndexError):
        return (
            "a traced mask cannot pick entries, as their number is not known",
            "Keep the shape with `jnp.where(mask, x, 0)`",
        )
    if isinstance(error, jax.errors.TracerArrayConversionError):
        return (
            "NumPy cannot take a traced value",
            "Use `jnp` in place of `np`, and index a NumPy array as `jnp.asarray(a)[i]`",
        )
    if re.search(r"`float` function|item\(\) method", str(error)):
        return (
            "a traced value cannot become a Python float",
            "Leave out `float()` and `.item()`, and use `jnp` in place of `math`",
        )
    return (
        "a traced value cannot serve as a Python number",
        "Pass a size or a count as a Python int, cast with `.astype`, and index only JAX arrays",
    )


def _of_a_test(line: str, expression: str) -> tuple[str, str]:
    if re.match(r"while\b", line):
        return (
            "`while` cannot test a traced value",
            "Loop a fixed number of times, and keep a finished value with `jnp.where`",
        )
    if call := re.match(r"(max|min)(?=\()", expression):
        return (
            f"`{call[0]}` cannot compare traced values",
            f"Use `jnp.{call[0]}imum(a, b)` or `jnp.{call[0]}(array)`",
        )
    return (
        "Python cannot branch on a traced value",
        "Branch with `jnp.where(condition, a, b)` or `lax.cond`, and write `and` as `&`",
    )


def _is_in_jnp(name: str) -> bool:
    """A function that takes a shape, such as `zeros`, would fail there too."""
    module, _, function = name.rpartition(".")
    found = hasattr(getattr(jnp, module, None) if module else jnp, function)
    return found and function not in ("zeros", "ones", "full", "arange", "eye")
