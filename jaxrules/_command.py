"""What the commands share. Each is a module with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import difflib
import importlib.util
from collections.abc import Collection


class CommandError(Exception):
    """A mistake of the user's, shown as one line without a traceback."""


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def unknown_name(kind: str, name: str, known: Collection[str]) -> str:
    """A message that offers the nearest names, or all of them."""
    near = difflib.get_close_matches(name.lower(), known, cutoff=0.6)
    near += [each for each in known if name and name.lower() in each and each not in near]
    if near:
        return f"no {kind} is named {name!r}. Did you mean {', '.join(near[:5])}?"
    return f"no {kind} is named {name!r}. Choose from {', '.join(sorted(known))}"


def require(extra: str, *packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise CommandError(
            f"this needs the `{extra}` extra of jaxrules; run: pip install {' '.join(missing)}"
        )
