"""Places a graph's boxes in rows, so that no box overlaps another and no edge crosses a box."""

from dataclasses import dataclass, field
from statistics import fmean

GAP_ACROSS, GAP_DOWN, LANE = 18.0, 34.0, 2.0


@dataclass(eq=False)
class Box:
    width: float
    height: float
    row: int = 0
    x: float = 0  # of the centre
    top: float = 0


@dataclass(eq=False)
class Edge:
    source: Box
    target: Box
    lanes: list[Box] = field(default_factory=list)  # an empty box in each row that it passes

    @property
    def chain(self) -> list[Box]:
        return [self.source, *self.lanes, self.target]


def arrange(boxes: list[Box], edges: list[Edge]) -> tuple[float, float]:
    """Set every position, and return the width and height. Sources come first in `boxes`."""
    # Each box stands just above its first reader, so that parameters appear beside their layer.
    for box in reversed(boxes):
        box.row = min((e.target.row - 1 for e in edges if e.source is box), default=0)
    for edge in edges:
        edge.lanes = [Box(LANE, 0, row) for row in range(edge.source.row + 1, edge.target.row)]
    placed = [*boxes, *(lane for edge in edges for lane in edge.lanes)]
    rows = [[box for box in placed if box.row == n] for n in sorted({box.row for box in placed})]

    above: dict[Box, list[Box]] = {box: [] for box in placed}
    below: dict[Box, list[Box]] = {box: [] for box in placed}
    for edge in edges:
        for upper, lower in zip(edge.chain, edge.chain[1:], strict=False):
            above[lower].append(upper)
            below[upper].append(lower)
    for sweep, neighbours in [(rows[::-1], below), (rows, above)] * 3 + [(rows[::-1], below)]:
        for row in sweep:
            _line_up(row, {b: fmean(n.x for n in neighbours[b] or [b]) for b in row})

    left, top = min(box.x - box.width / 2 for box in placed), 0.0
    for row in rows:
        height = max(box.height for box in row)
        for box in row:
            box.x, box.top, box.height = box.x - left, top, height
        top += height + GAP_DOWN
    return max(box.x + box.width / 2 for box in placed), top - GAP_DOWN


def _line_up(row: list[Box], wanted: dict[Box, float]) -> None:
    """Put a row's boxes as near to where they are wanted as their widths allow."""
    row.sort(key=wanted.__getitem__)
    offsets, end = {}, 0.0
    for box in row:
        offsets[box] = end + box.width / 2
        end += box.width + GAP_ACROSS

    def shift(run: list[Box]) -> float:
        return fmean(wanted[box] - offsets[box] for box in run)

    runs: list[list[Box]] = []  # boxes that touch move as one
    for box in row:
        runs.append([box])
        while len(runs) > 1 and shift(runs[-2]) > shift(runs[-1]):
            runs[-2:] = [runs[-2] + runs[-1]]
    for run in runs:
        for box in run:
            box.x = offsets[box] + shift(run)
