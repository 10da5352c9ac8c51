"""Draws a walk as SVG. It has no script or style sheet, and brings its own background."""

import html
import re
import textwrap
from dataclasses import dataclass
from typing import Any

from jaxrules._backprop.layers import Box, Edge, arrange
from jaxrules._backprop.numbers import shown_in_parts
from jaxrules._backprop.steps import Step, Variable

MOST_STEPS, MOST_OPERANDS, MOST_ENTRIES, MOST_CHARACTERS = 30, 6, 6, 46
CHARACTER, LINE, PADDING, MARGIN = 7.3, 16, 8, 14  # pixels, for 12-pixel monospace
INK, VALUE, GRADIENT, FAULT, WIRE = "#1f2328", "#0550ae", "#953800", "#cf222e", "#6e7781"
PAPER, OP_FILL, PLAIN_FILL, INPUT_FILL, FAULT_FILL = (
    "#ffffff",
    "#ddf4ff",
    "#f0f2f4",
    "#dafbe1",
    "#ffebe9",
)

Line = tuple[str, str]  # text and colour


@dataclass
class Card:
    lines: list[Line]
    fill: str
    tooltip: str

    def __post_init__(self) -> None:
        self.lines = [(_shortened(text), colour) for text, colour in self.lines]
        longest = max(len(text) for text, _ in self.lines)
        self.box = Box(longest * CHARACTER + 2 * PADDING, len(self.lines) * LINE + 2 * PADDING)


def draw(steps: tuple[Step, ...], arguments: list[Variable], focus: Step | None) -> str:
    """Of a long walk, only the steps around `focus`, or else those nearest the result."""
    start = 0 if focus is None else max(steps.index(focus) - MOST_STEPS // 2, 0)
    start = max(min(start, len(steps) - MOST_STEPS), 0)
    drawn = steps[start : start + MOST_STEPS]
    named = {*arguments, *(y for step in steps for y in step._outputs)}

    cards: list[Card] = []
    card_of: dict[Variable, Card] = {}
    edges = []
    for step in reversed(drawn):
        inputs = [x for x in list(step._inputs.values())[:MOST_OPERANDS] if x in named]
        for x in inputs:
            if x not in card_of:
                card_of[x] = _input_card(x, x in arguments)
                cards.append(card_of[x])
        cards.append(_step_card(step))
        card_of |= dict.fromkeys(step._outputs, cards[-1])
        edges += [Edge(card_of[x].box, cards[-1].box) for x in inputs]
    cards = cards or [Card([("No gradient passes through any op.", INK)], PLAIN_FILL, "")]
    width, height = arrange([card.box for card in cards], edges)

    caption = [("Values flow down.", VALUE), ("Gradients flow back up.", GRADIENT)]
    if len(drawn) < len(steps):
        last = start + len(drawn)
        caption.append((f"Steps {start + 1} to {last} of {len(steps)}; print() shows all.", INK))
    header = len(caption) * LINE + MARGIN
    width = max(width, max(len(text) for text, _ in caption) * CHARACTER) + 2 * MARGIN
    height += header + 2 * MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
            f'viewBox="0 0 {width:.0f} {height:.0f}" role="img" aria-label="The backward pass" '
            'style="max-width: 100%; height: auto" '
            'font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="12">',
            f'<rect width="100%" height="100%" rx="8" fill="{PAPER}"/>',
            *_text(caption, MARGIN, MARGIN),
            f'<g transform="translate({MARGIN} {MARGIN + header})">',
            *(_wire(edge, edges) for edge in edges),
            *map(_card, cards),
            "</g></svg>",
        ]
    )


def _array_lines(label: str, x: Any, colour: str, with_type: bool = False) -> list[Line]:
    parts = shown_in_parts(x, MOST_ENTRIES)
    if len(f"{label} {parts[0]}") > MOST_CHARACTERS:
        parts = shown_in_parts(x, 0)
    if len(parts) == 1:
        return [(f"{label} {parts[0]}", colour)]
    faults = [(f"  with {part}", FAULT) for part in parts[1:] if part.endswith(("NaN", "inf"))]
    summary = ", ".join(part for part in parts[1:] if not part.endswith(("NaN", "inf")))
    if with_type:
        return [
            (f"{label} {parts[0]}", colour),
            *[(f"  {summary}", colour)] * bool(summary),
            *faults,
        ]
    return [(f"{label} {summary}", colour), *faults]


def _variable_lines(x: Variable) -> list[Line]:
    lines = _array_lines("value", x.value, VALUE, with_type=True)
    if x.gradient is not None:
        lines += _array_lines("grad ", x.gradient, GRADIENT)
    if len(x.shares) > 1:
        lines.append((f"  the sum of {len(x.shares)} shares", GRADIENT))
    return lines


def _input_card(x: Variable, is_argument: bool) -> Card:
    title = x.name if is_argument else f"{x.name}, from a step not drawn"
    return Card([(title, INK), *_variable_lines(x)], INPUT_FILL if is_argument else PAPER, x.name)


def _step_card(step: Step) -> Card:
    lines = [(f"{step._number}. {step._call}", INK)]
    lines += [line for y in step._outputs[:MOST_OPERANDS] for line in _variable_lines(y)]
    operands = list(step._inputs.items())
    for name, x in operands[:MOST_OPERANDS]:
        # A lone share is the operand's whole gradient, which its own card shows.
        if name in step.shares and len(x.shares) > 1:
            lines += _array_lines(f"↑ {_shortened(x.name, 14)} +=", step.shares[name], GRADIENT)
    if len(operands) > MOST_OPERANDS:
        lines.append((f"{len(operands) - MOST_OPERANDS} more operands are not drawn", INK))
    lines += [(text, FAULT) for text in textwrap.wrap(step._fault, MOST_CHARACTERS - 10)]
    fill = FAULT_FILL if step._fault else PLAIN_FILL if step._is_plain else OP_FILL
    return Card(lines, fill, repr(step))


def _shortened(text: str, most: int = MOST_CHARACTERS) -> str:
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-(most // 2) :]}"


def _escaped(text: str) -> str:
    """XML has no way to write most control characters."""
    return html.escape(re.sub("[\x00-\x08\x0b-\x1f]", "?", text))


def _text(lines: list[Line], left: float, top: float, bold_title: bool = False) -> list[str]:
    elements = []
    for i, (text, colour) in enumerate(lines):
        weight = ' font-weight="bold"' * (bold_title and i == 0)
        elements.append(
            f'<text x="{left:.1f}" y="{top + 12 + i * LINE:.1f}" fill="{colour}"{weight} '
            f'xml:space="preserve">{_escaped(text)}</text>'
        )
    return elements


def _card(card: Card) -> str:
    box, stroke = card.box, FAULT if card.fill == FAULT_FILL else WIRE
    left = box.x - box.width / 2
    return "".join(
        [
            f"<g><title>{_escaped(card.tooltip)}</title>",
            f'<rect x="{left:.1f}" y="{box.top:.1f}" width="{box.width:.1f}" '
            f'height="{box.height:.1f}" rx="6" fill="{card.fill}" stroke="{stroke}"/>',
            *_text(card.lines, left + PADDING, box.top + PADDING, bold_title=True),
            "</g>",
        ]
    )


def _wire(edge: Edge, edges: list[Edge]) -> str:
    leaving = sorted((e for e in edges if e.source is edge.source), key=lambda e: e.chain[1].x)
    entering = sorted((e for e in edges if e.target is edge.target), key=lambda e: e.chain[-2].x)
    x, y = _port(edge.source, edge, leaving), edge.source.top + edge.source.height
    path = f"M{x:.1f} {y:.1f}"
    end = _port(edge.target, edge, entering)
    stops = [(lane.x, lane.top, lane.top + lane.height) for lane in edge.lanes]
    for next_x, top, bottom in [*stops, (end, edge.target.top - 7, edge.target.top - 6)]:
        middle = (y + top) / 2
        path += (
            f"C{x:.1f} {middle:.1f} {next_x:.1f} {middle:.1f} {next_x:.1f} {top:.1f}V{bottom:.1f}"
        )
        x, y = next_x, bottom
    return (
        f'<path d="{path}" fill="none" stroke="{WIRE}" stroke-width="1.3"/>'
        f'<path d="M{x - 4:.1f} {y:.1f}h8l-4 6z" fill="{WIRE}"/>'
    )


def _port(box: Box, edge: Edge, siblings: list[Edge]) -> float:
    """Edges share a box's side evenly, so that the two of `mul(x, x)` stay apart."""
    return box.x + box.width * ((siblings.index(edge) + 1) / (len(siblings) + 1) - 0.5)
