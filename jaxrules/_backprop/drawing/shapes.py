"""The SVG elements of a drawing. They need no script, style sheet or id."""

import html
import itertools
import re
from dataclasses import dataclass

from jaxrules._backprop.drawing.text import Text

FONT_SIZE, CHARACTER, LINE = 12.5, 7.55, 18  # pixels
PAPER = "#ffffff"
INKS = {
    "ink": "#1f2328",
    "muted": "#59636e",
    "layer": "#424a53",
    "value": "#0550ae",
    "gradient": "#a83c00",
    "fault": "#c4101e",
}
_STRONG = ("layer", "value", "gradient", "fault")
# The fill and the border of a box.
_BOXES = {
    "value": ("#edf5ff", "#a9cbf5"),
    "gradient": ("#fff4e8", "#f2c194"),
    "fault": ("#ffebe9", INKS["fault"]),
    "layer": ("#f6f8fa", "#d1d9e0"),
    "muted": (PAPER, "#c5ccd3"),
    "value pill": (PAPER, "#6ba3e8"),
    "gradient pill": (PAPER, "#e2914a"),
}


@dataclass(frozen=True)
class Box:
    left: float
    top: float
    width: float
    height: float

    @property
    def right(self) -> float:
        return self.left + self.width

    @property
    def bottom(self) -> float:
        return self.top + self.height

    @property
    def middle(self) -> float:
        return self.top + self.height / 2


def escaped(text: str) -> str:
    """XML has no way to write most control characters."""
    return html.escape(re.sub("[\x00-\x1f\ud800-\udfff\ufffe\uffff]", "?", text))


def document(width: float, height: float, elements: list[str], label: str = "") -> str:
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
            f'viewBox="0 0 {width:.0f} {height:.0f}" role="img" aria-label="{escaped(label)}" '
            'style="max-width: 100%; height: auto" '
            f'font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="{FONT_SIZE}">',
            *elements,
            "</svg>\n",
        ]
    )


def rectangle(box: Box, fill: str, stroke: str = "none", radius: float = 6, more: str = "") -> str:
    return (
        f'<rect x="{box.left:.1f}" y="{box.top:.1f}" width="{box.width:.1f}" '
        f'height="{box.height:.1f}" rx="{radius}" fill="{fill}" stroke="{stroke}"{more}/>'
    )


def words(lines: list[Text], left: float, top: float) -> str:
    elements = []
    for i, line in enumerate(lines):
        spans = "".join(
            f'<tspan fill="{INKS[role]}"'
            + ' font-weight="bold"' * (role in _STRONG)
            + f">{escaped(''.join(span.text for span in run))}</tspan>"
            for role, run in itertools.groupby(line, lambda span: span.role)
        )
        y = top + (i + 0.75) * LINE
        elements.append(f'<text x="{left:.1f}" y="{y:.1f}" xml:space="preserve">{spans}</text>')
    return "".join(elements)


def band(box: Box) -> str:
    return rectangle(box, *_BOXES["layer"], 8)


def card(box: Box, lines: list[Text], kind: str, padding: float, radius: float = 6) -> str:
    top = box.middle - len(lines) * LINE / 2
    return rectangle(box, *_BOXES[kind], radius) + words(lines, box.left + padding, top)


def arrow(points: list[tuple[float, float]], role: str) -> str:
    """An arrow along upright and level lines, with round corners. Its tip is the last point."""
    (x0, y0), (x, y) = points[-2:]
    dx, dy = _sign(x - x0), _sign(y - y0)
    base = x - 6 * dx, y - 6 * dy
    path = f"M{points[0][0]:.1f} {points[0][1]:.1f}"
    for before, corner, after in zip(points, points[1:], points[2:], strict=False):
        (ax, ay), (bx, by) = _towards(corner, before), _towards(corner, after)
        path += f"L{ax:.1f} {ay:.1f}Q{corner[0]:.1f} {corner[1]:.1f} {bx:.1f} {by:.1f}"
    path += f"L{base[0]:.1f} {base[1]:.1f}"
    head = f"M{x:.1f} {y:.1f}l{4 * dy - 7 * dx} {4 * dx - 7 * dy}l{-8 * dy} {-8 * dx}z"
    return (
        f'<path d="{path}" fill="none" stroke="{INKS[role]}" stroke-width="1.5"/>'
        f'<path d="{head}" fill="{INKS[role]}"/>'
    )


def dotted(left: float, right: float, y: float) -> str:
    return f'<path d="M{left:.1f} {y:.1f}H{right:.1f}" stroke="#9aa4ae" stroke-dasharray="2 3"/>'


def _towards(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
    return a[0] + 6 * _sign(b[0] - a[0]), a[1] + 6 * _sign(b[1] - a[1])


def _sign(x: float) -> int:
    return (x > 0) - (x < 0)
