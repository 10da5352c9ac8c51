"""Tells from an equation's traceback which call of the user's it belongs to.

One call such as `jax.nn.gelu(x)` leaves many equations in a jaxpr, and nothing else joins them.
"""

import functools
import os
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import jax

import jaxrules
from jaxrules._backprop.graph.arguments import Arguments
from jaxrules._core.registry import entries
from jaxrules._core.rule import Rule

Frame = tuple[CodeType, int]  # the code, and the offset of the running instruction

JAX = os.path.dirname(jax.__file__) + os.sep
PACKAGE = os.path.dirname(jaxrules.__file__) + os.sep
_INSTALLED = (sysconfig.get_path("stdlib"), JAX, PACKAGE, "<frozen ")


@dataclass(frozen=True)
class Site:
    """A traceback, innermost first, cut where the user's code called JAX or one of the ops."""

    inside: tuple[Frame, ...]
    outside: tuple[Frame, ...]

    @classmethod
    def of(cls, traceback: Any) -> "Site":
        frames = () if traceback is None else tuple(zip(*traceback.raw_frames(), strict=True))
        # What lies beyond the call of `f` differs from one trace of it to the next.
        ends = (i for i, (code, _) in enumerate(frames) if code is Arguments.call.__code__)
        frames = frames[: next(ends, len(frames) - 1) + 1]
        cut = _library_frames([code for code, _ in frames])
        return cls(frames[:cut], frames[cut:])

    @property
    def function(self) -> str | None:
        """The public JAX function that was called, if it left a frame."""
        names = (_public_name(code) for code, _ in reversed(self.inside))
        return next(filter(None, names), None)

    @property
    def callee(self) -> CodeType | None:
        """The library function that the user's code entered."""
        return self.inside[-1][0] if self.inside else None

    @property
    def is_in_op(self) -> bool:
        """Whether that function is one of the ops."""
        return self.callee in _entry_points()

    @property
    def location(self) -> str:
        """`file:line` in the user's own code."""
        own = (frame for frame in self.outside if is_users_file(frame[0].co_filename))
        return next(map(_file_and_line, own), "")

    @property
    def caller(self) -> str:
        """`file:line` of the call, which may lie in an installed package."""
        return next(map(_file_and_line, self.outside), "")


@functools.cache
def is_users_file(path: str) -> bool:
    """Whether it is neither Python's own nor an installed package's."""
    folders = path.split(os.sep)
    return not (path.startswith(_INSTALLED) or {"site-packages", "dist-packages"} & set(folders))


def _file_and_line(frame: Frame) -> str:
    code, offset = frame
    line = next((n for start, end, n in code.co_lines() if start <= offset < end), 0)
    return f"{file_name(code.co_filename)}:{line}"


def file_name(path: str) -> str:
    """A cell runs from a temporary file, which IPython knows by a name such as `In[3]`."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell.compile.format_code_name(path) if shell else None
    return cell[1] if cell else os.path.basename(path)


def is_defined_in_jax(source_info: str | None) -> bool:
    """`source_info` is a jaxpr's `name at file:line`."""
    return f" at {JAX}" in (source_info or "")


def _library_frames(codes: Sequence[CodeType]) -> int:
    """How many of the innermost frames are JAX's, or lie within a call of an op.

    The package's other code, such as a Flax layer, calls ops as a user's does.
    """
    entry_points, within = _entry_points(), 0
    for i, code in enumerate(codes):
        if not code.co_filename.startswith((JAX, PACKAGE)):
            break
        within = i + 1 if code in entry_points else within
    beyond = (i for i in range(within, len(codes)) if not codes[i].co_filename.startswith(JAX))
    return next(beyond, len(codes))


@functools.cache
def _entry_points() -> set[CodeType]:
    """The functions by which a program enters an op."""
    return {each.__code__ for each in (Rule.__call__, *(entry.op for entry in entries.values()))}


def _public_name(code: CodeType) -> str | None:
    if not code.co_filename.startswith(JAX):
        return None
    folder = code.co_filename.removeprefix(JAX).removeprefix("_src" + os.sep).split(os.sep)[0]
    name = code.co_name.lstrip("_")
    if folder == "numpy" and name in ("getitem", "rewriting_take"):
        return "index"
    return name if any(name in vars(module) for module in _modules(folder)) else None


def _modules(folder: str) -> Sequence[Any]:
    return {
        "numpy": (jax.numpy, jax.numpy.linalg),
        "nn": (jax.nn,),
        "ops": (jax.nn, jax.ops),
        "scipy": (jax.scipy.special,),
        "random": (jax.random,),
        "random.py": (jax.random,),
    }.get(folder, ())
