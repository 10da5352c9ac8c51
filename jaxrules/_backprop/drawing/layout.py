"""Places the rows. A graph of any depth keeps one width, as wires that skip run in a margin.

A wide drawing has a step's two cards side by side. A narrow one, for a phone, stacks them.
"""

import itertools
from dataclasses import dataclass, replace

from jaxrules._backprop.drawing import shapes
from jaxrules._backprop.drawing.rows import Row, rows_of
from jaxrules._backprop.drawing.shapes import CHARACTER, LINE, PAPER, Box
from jaxrules._backprop.drawing.text import Span, Text, length, wrapped
from jaxrules._backprop.steps import Step
from jaxrules._backprop.variables import Variable

MOST_STEPS = 30
WIDEST, MARGIN, BETWEEN, PADDING = 690, 14, 18, 9  # pixels, as are all below
GAP, STEM, SPINE = 18, 13, 18  # between rows, under a pill, and from a card's edge to its arrow
LANE, WIDEST_LANES, PILL_RADIUS, BUTTON = 9, 45, 11, 120
NARROW, NARROW_MARGIN, NARROW_LANES, STAGGER = 350, 9, 14, 20

Pill = tuple[Box, list[Text]]


@dataclass
class Reveal:
    """One row's backward half, and the question that stands in its place until it is shown."""

    box: Box
    asks: str
    question: str
    elements: list[str]


@dataclass
class Drawing:
    width: float
    height: float
    label: str
    forward: list[str]
    reveals: list[Reveal]  # in the order of the backward pass
    foot: Box  # free room under the forward column

    def svg(self) -> str:
        backward = [element for each in self.reveals for element in each.elements]
        return shapes.document(self.width, self.height, self.forward + backward, self.label)


@dataclass(frozen=True)
class _Column:
    left: float
    cells: int
    role: str
    spine: float  # from a card's left edge to the arrow between it and the next

    @property
    def width(self) -> float:
        return self.cells * CHARACTER + 2 * PADDING

    def box(self, top: float, height: float) -> Box:
        return Box(self.left, top, self.width, height)

    def card(self, box: Box, lines: list[Text], pills: list[Pill], is_faulty: bool) -> list[str]:
        """A card with its pills above it. Values come from them, and gradients go to them."""
        elements = [shapes.card(box, lines, "fault" if is_faulty else self.role, PADDING)]
        for pill, texts in pills:
            pill = replace(pill, top=pill.top + box.top - STEM)
            stem = [(pill.left + SPINE, pill.bottom), (pill.left + SPINE, box.top)]
            elements.append(shapes.card(pill, texts, f"{self.role} pill", PADDING, PILL_RADIUS))
            elements.append(shapes.arrow(stem if self.role == "value" else stem[::-1], self.role))
        return elements

    def wire(self, source: Box, reader: Box, reach: float) -> list[tuple[float, float]]:
        """A wire runs straight down, or out into the left or the right margin and back."""
        if not reach:
            return [(self.left + self.spine, y) for y in (source.bottom, reader.top)]
        x = source.left if reach < 0 else source.right
        leaves, enters = source.bottom - 8, reader.top + 8
        return [(x, leaves), (x + reach, leaves), (x + reach, enters), (x, enters)]

    def lines(self, texts: list[Text]) -> list[Text]:
        return [line for text in texts for line in wrapped(text, self.cells)]

    def pills(self, texts: list[Text], indent: float) -> list[Pill]:
        """A pill for each text, side by side, or one for all. Their bottom is at 0."""
        left, room = self.left + indent, self.width - indent
        groups = [[text] for text in texts]
        if sum(length(text) * CHARACTER + 2 * PADDING + 6 for text in texts) - 6 > room:
            cells = int((room - 2 * PADDING) / CHARACTER)
            groups = [[line for text in texts for line in wrapped(text, cells)]]
        pills = []
        for lines in groups:
            width, height = max(map(length, lines)) * CHARACTER + 2 * PADDING, len(lines) * LINE + 4
            pills.append((Box(left, -height, width, height), lines))
            left += width + 6
        return pills


def draw(
    steps: tuple[Step, ...], arguments: list[Variable], focus: Step | None, loss: str, is_wide: bool
) -> Drawing:
    """A long walk shows only the steps around `focus`, or else those nearest the result."""
    start = 0 if focus is None else max(steps.index(focus) - MOST_STEPS // 2, 0)
    start = max(min(start, len(steps) - MOST_STEPS), 0)
    drawn = steps[start : start + MOST_STEPS]
    rows = rows_of(drawn, arguments)
    headings = [
        [Span("Forward:", "value"), Span(" values", "muted")],
        [Span("Backward:", "gradient"), Span(f" dv means ∂{loss}/∂v", "muted")],
    ]
    notes = [] if steps else ["No gradient passes through any op."]
    if len(drawn) < len(steps):
        notes = [f"{len(drawn)} of {len(steps)} steps are drawn; print() shows all."]

    lanes = _lanes(rows, WIDEST_LANES if is_wide else NARROW_LANES)
    gutter = max(lanes.values(), default=0)
    left, right = _side_by_side(rows, headings, gutter) if is_wide else _staggered(gutter)
    width = round(right.left + right.width + left.left)
    titles = [*headings[: 1 if is_wide else 2], *([Span(note, "muted")] for note in notes)]
    titles = [line for text in titles for line in wrapped(text, left.cells + 5)]
    forward = [shapes.words(titles, left.left, 10)]
    forward += [shapes.words(right.lines(headings[1:]), right.left, 10)] * is_wide
    y = 12.0 + LINE * max(len(titles), len(right.lines(headings[1:])) * is_wide)

    boxes: dict[Row, tuple[Box, Box]] = {}
    bands, reveals, above = [], [], None
    for layer, group in itertools.groupby(rows, lambda row: row.layer):
        top = y + 8
        if layer:
            title = wrapped([Span(layer, "layer")], left.cells - 3)
            forward.append(shapes.words(title, left.left + 2 * SPINE, top + 4))
            y = top + len(title) * LINE
        for i, row in enumerate(group):
            indent = 2 * SPINE * (above in row.sources)
            pills = left.pills(row.values, indent), right.pills(row.gradients * is_wide, indent)
            tallest = max((box.height for side in pills for box, _ in side), default=0)
            y += tallest + STEM + 6 if tallest else GAP if above and (i or not layer) else 6
            lines = left.lines(row.forward), right.lines(row.backward + row.totals * (not is_wide))
            heights = [len(each) * LINE + 10 for each in lines]
            if is_wide:
                ahead, back = left.box(y, max(heights)), right.box(y, max(heights))
                forward.append(shapes.dotted(ahead.right, back.left, ahead.middle))
            else:
                ahead, back = left.box(y, heights[0]), right.box(y + heights[0] + 2, heights[1])
            boxes[row], y = (ahead, back), back.bottom

            forward += left.card(ahead, lines[0], pills[0], row.faulty == "forward")
            backward = right.card(back, lines[1], pills[1], row.faulty == "backward")
            for source, has_share in row.sources.items():
                reach = 0 if source is above else lanes[source]
                forward.append(shapes.arrow(left.wire(boxes[source][0], ahead, -reach), "value"))
                wire = right.wire(boxes[source][1], back, reach)[::-1]
                backward += [shapes.arrow(wire, "gradient")] * has_share
            question = _question(back, row.asks, right.cells)
            reveals.append(Reveal(back, row.asks, question, backward))
            above = row
        if layer:
            y += 6
            bands.append(shapes.band(Box(left.left - 5, top, width - 2 * left.left + 10, y - top)))

    foot = left.box(y + STEM, LINE + 4)
    if above and start == 0 and drawn[0]._receives:
        seed, elements = _seed(right, boxes[above][1], loss)
        forward += elements
        if seed.left < foot.left + BUTTON or seed.bottom > foot.bottom:  # The name is long.
            foot = replace(foot, top=seed.bottom + 6)
    height = round(foot.bottom + 12) if rows else round(y + 10)
    paper = shapes.rectangle(Box(0.5, 0.5, width - 1, height - 1), PAPER, "#d1d9e0", 10)
    label = "A backward pass: the values flow down on the left, the gradients up on the right"
    return Drawing(width, height, label, [paper, *bands, *forward], reveals[::-1], foot)


def _side_by_side(rows: list[Row], headings: list[Text], gutter: float) -> tuple[_Column, _Column]:
    """The columns are as wide as their lines, or else they divide the room between them."""
    room = int((WIDEST - 2 * (MARGIN + gutter) - BETWEEN - 4 * PADDING) / CHARACTER)

    def wanted(heading: Text, cards: list[Text], pills: list[list[Text]]) -> int:
        in_a_line = [sum(length(text) + 4 for text in texts) + 2 for texts in pills]
        return max(*map(length, [heading, *cards]), *in_a_line, 22)

    left = wanted(headings[0], [t for r in rows for t in r.forward], [r.values for r in rows])
    left = max([left, *(len(r.layer) + 3 for r in rows)])
    right = wanted(headings[1], [t for r in rows for t in r.backward], [r.gradients for r in rows])
    left = min(left, max(room - right, round(0.45 * room)))
    first = _Column(MARGIN + gutter, left, "value", SPINE)
    start = first.left + first.width + BETWEEN
    return first, _Column(start, min(right, room - left), "gradient", SPINE)


def _staggered(gutter: float) -> tuple[_Column, _Column]:
    """The columns overlap, but for a strip on each side in which its arrows pass the other."""
    start = NARROW_MARGIN + gutter
    cells = int((NARROW - 2 * start - STAGGER - 2 * PADDING) / CHARACTER)
    first = _Column(start, cells, "value", STAGGER / 2)
    return first, _Column(start + STAGGER, cells, "gradient", first.width - STAGGER / 2)


def _lanes(rows: list[Row], room: float) -> dict[Row, float]:
    """How far out a row's wire runs, if it skips rows. Short wires run innermost."""
    spans = {
        source: (rows.index(source), i)
        for i, row in enumerate(rows)
        for source in row.sources
        if source is not rows[i - 1]
    }
    lanes: dict[Row, int] = {}
    for row in sorted(spans, key=lambda row: spans[row][1] - spans[row][0]):
        start, end = spans[row]
        busy = {lane for r, lane in lanes.items() if spans[r][0] < end and start < spans[r][1]}
        lanes[row] = min(set(range(len(busy) + 1)) - busy)
    apart = min(LANE, room / (max(lanes.values(), default=0) + 1))
    return {row: 6 + LANE + lane * apart for row, lane in lanes.items()}


def _seed(column: _Column, last: Box, loss: str) -> tuple[Box, list[str]]:
    """The gradient that the walk starts from, under the last card."""
    text = [Span(f"d{loss}", "ink"), Span(" = 1", "gradient")]
    ((box, lines),) = column.pills([text], 0)
    x = column.left + column.spine
    box = replace(box, left=min(x - SPINE, last.right - box.width), top=last.bottom + STEM)
    pill = shapes.card(box, lines, "gradient pill", PADDING, PILL_RADIUS)
    return box, [pill, shapes.arrow([(x, box.top), (x, last.bottom + 1)], "gradient")]


def _question(box: Box, asks: str, cells: int) -> str:
    hint = Span("  click to see", "muted")
    texts = [[Span(f"{asks} = ?", "gradient"), hint], [Span("?", "gradient"), hint]]
    text = texts[not asks or length(texts[0]) > cells]
    return shapes.card(box, [text], "muted", PADDING)
