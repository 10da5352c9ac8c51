"""What a check found."""

from dataclasses import dataclass, field

# Stands for the argument's name when it is the function's value that is wrong.
OUTPUT = "output"


@dataclass(frozen=True)
class Failure:
    """One wrong gradient, or one wrong output.

    Attributes:
        argument: The parameter's name, or "output".
        path: The way to the leaf within it, such as `['layer']['w']`. Empty for a plain array.
        cause: The likely cause, in words.
        index: The worst entry, or None if the fault is not in the values.
        actual: What the function gave there.
        expected: What it should have given.
    """

    argument: str
    path: str
    cause: str
    index: tuple[int, ...] | None = None
    actual: float | None = None
    expected: float | None = None

    def __str__(self) -> str:
        where = f" at {list(self.index)}" if self.index else ""
        values = ""
        if self.actual is not None and self.expected is not None:
            values = f"{where}: got {self.actual:z.8g}, expected {self.expected:z.8g}"
        return f"{self.argument}{self.path}{values}\n  Likely cause: {self.cause}"


@dataclass(frozen=True, repr=False)
class Report:
    """The verdict of `check`. It is true if `ok` is, and prints as text.

    Attributes:
        failures: What is wrong, in the order of the arguments, after any wrong output.
    """

    failures: tuple[Failure, ...]
    _subject: str
    _notes: tuple[str, ...] = ()
    # The largest error of any array compared, relative to that array's largest entry.
    _worst_error: float = field(default=0.0, compare=False)

    @property
    def ok(self) -> bool:
        """Whether nothing is wrong."""
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [f"{'OK' if self.ok else 'FAILED'}: {self._subject}", *map(str, self.failures)]
        return "\n".join([*lines, *(f"Note: {note}" for note in self._notes)])
