"""The library's own rules, each with the calls that verify it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, TypeVar

from jaxrules._examples import BadCall, Example
from jaxrules._rule import Rule

Op = TypeVar("Op", bound=Callable[..., Any])


@dataclass(frozen=True)
class Entry:
    rule: Rule
    op: Callable[..., Any]
    examples: Sequence[Example]
    bad_calls: Sequence[BadCall]


entries: dict[str, Entry] = {}
_rules: dict[str, Rule] = {}
rules: Mapping[str, Rule] = MappingProxyType(_rules)
"""Every op's `Rule`, by the op's name. Read-only."""


def register(rule: Rule, *calls: Example) -> Callable[[Op], Op]:
    """Make the decorated function `rule`'s public op. `calls` are its examples and bad calls.

    The rule's `reference` takes the same arguments as the op.
    """

    def decorate(op: Op) -> Op:
        bad_calls = [call for call in calls if isinstance(call, BadCall)]
        examples = [call for call in calls if not isinstance(call, BadCall)]
        entries[rule.name] = Entry(rule, op, examples, bad_calls)
        _rules[rule.name] = rule
        rule._op = op
        return op

    return decorate
