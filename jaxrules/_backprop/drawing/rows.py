"""What a drawing says: a row for each step, in the order of the forward pass."""

from collections import Counter
from dataclasses import dataclass, field

from jaxrules._backprop.chain.lines import Line
from jaxrules._backprop.chain.working import gradient_line
from jaxrules._backprop.drawing.text import Span, Text, text_of
from jaxrules._backprop.numbers import is_scalar
from jaxrules._backprop.steps import Step
from jaxrules._backprop.variables import Variable

MOST_LINES = 12  # of one card, as a `scan` may read a whole model's parameters


@dataclass(eq=False)
class Row:
    """A step, or an argument that several steps read."""

    forward: list[Text]
    backward: list[Text]
    asks: str  # the gradients that it works out
    layer: str = ""
    faulty: str = ""  # the side on which a NaN or inf is born
    # The operands that no row above holds, and the gradients of those that have one.
    values: list[Text] = field(default_factory=list)
    gradients: list[Text] = field(default_factory=list)
    totals: list[Text] = field(default_factory=list)  # those gradients that add up several shares
    sources: dict["Row", bool] = field(default_factory=dict)  # and if a gradient goes back there


def rows_of(steps: tuple[Step, ...], arguments: list[Variable]) -> list[Row]:
    readers = Counter(x for step in steps for x in set(step._call.inputs.values()))
    rows: list[Row] = []
    row_of: dict[Variable, Row] = {}
    for step in reversed(steps):
        row, inputs = _step_row(step), step._call.inputs
        for x in dict.fromkeys(inputs.values()):
            gets_share = any(inputs[name] is x for name in step.shares)
            if x not in row_of and x in arguments and x.shares and readers[x] > 1:
                row_of[x] = _argument_row(x, row.layer)
                rows.append(row_of[x])
            if x in row_of:
                row.sources[row_of[x]] = gets_share or row.sources.get(row_of[x], False)
            elif not x.is_number:
                row.values.append(text_of(Line(x.name, (), x.value), "value", with_size=False))
                row.gradients += [_gradient_label(x)] * gets_share
                row.totals += [_gradient_label(x)] * (gets_share and len(x.shares) > 1)
        row.values, row.gradients = _first_few(row.values), _first_few(row.gradients)
        rows.append(row)
        row_of |= dict.fromkeys(step._call.outputs, row)
    return rows


def _argument_row(x: Variable, layer: str) -> Row:
    value = text_of(Line(x.name, (), x.value), "value")
    return Row([value], [text_of(gradient_line(x), "gradient")], f"d{x.name}", layer)


def _gradient_label(x: Variable) -> Text:
    """An array's summary is on the card below, unless it is a sum."""
    if is_scalar(x.gradient) or len(x.shares) > 1:
        return text_of(gradient_line(x), "gradient")
    return [Span(f"d{x.name}", "gradient")]


def _step_row(step: Step) -> Row:
    sums = [line for line in step._receives if line.sides]
    forward = _first_few([text_of(line, "value") for line in step._forward])
    backward = _first_few([text_of(line, "gradient") for line in (*sums, *step._working.lines)])
    backward += [[Span(remark, "muted")] for remark in step._working.remarks]
    asks = ", ".join(dict.fromkeys(f"d{step._call.inputs[name].name}" for name in step.shares))
    backward = backward or [[Span("no gradient passes through it", "muted")]]
    row = Row(forward, backward, asks, str(step._layer or ""))
    if step._fault:
        row.faulty = "backward" if step.origin._is_born_backward else "forward"
        texts = row.backward if row.faulty == "backward" else row.forward
        texts.append([Span(step._fault, "fault")])
        if inner := step._inner:
            texts += [text_of(line, "value") for line in (*inner._reads, *inner._forward)]
            texts += [
                text_of(line, "gradient") for line in (*inner._receives, *inner._working.lines)
            ]
    return row


def _first_few(texts: list[Text]) -> list[Text]:
    if len(texts) <= MOST_LINES:
        return texts
    return [*texts[: MOST_LINES - 1], [Span(f"and {len(texts) - MOST_LINES + 1} more", "muted")]]
