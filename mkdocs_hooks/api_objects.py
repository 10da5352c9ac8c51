"""A Griffe extension that links each op to its derivation and to its backward function."""

from typing import Any

import griffe

import jaxrules
from jaxrules._explain.catalogue import link_to


class OpsAndTheirBackward(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        if pkg.name != "jaxrules":
            return
        for op in jaxrules.rules:
            name = f"{op}_backward"
            backward = f"[`{name}`](../api-backward.md#jaxrules.backward.{name})"
            _add_links(pkg[op], f"[Derivation](../{link_to(op)})", backward)
            if name in pkg["backward"].members:
                derivation = f"[Derivation]({link_to(op)})"
                _add_links(pkg["backward"][name], derivation, f"[`{op}`][jaxrules.{op}]")


def _add_links(function: griffe.Function, *links: str) -> None:
    """After the prose that opens its docstring."""
    prose = function.docstring.parsed[0]
    prose.value += "\n\n" + " · ".join(links)
