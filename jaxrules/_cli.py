"""The `jaxrules` command."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

from jaxrules import __version__
from jaxrules._command import CommandError

COMMANDS = {
    "demo": "train a small transformer with the library, and compare it with plain JAX",
    "check": "verify every rule and implementation on this device",
    "bench": "time each op against plain JAX on this device",
    "explain": "show an op's forward, its backward and what it saves",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="jaxrules", description="Hand-written backward passes.")
    parser.add_argument("--version", action="version", version=f"jaxrules {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:
            module = importlib.import_module(f"jaxrules._{name}.command")
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # formulas and samples on a narrow code page
    try:
        return arguments.run(arguments)
    except CommandError as error:
        print(f"jaxrules {arguments.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
