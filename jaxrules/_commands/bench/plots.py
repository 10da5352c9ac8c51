"""The benchmark's results as bar charts."""

from pathlib import Path
from typing import Any

from jaxrules._commands.bench.report import heading, label, speedup

_GAIN, _LOSS, _BASELINE = "#2a7f62", "#c8553d", "#b5b5b5"


def plot_speed(results: dict[str, Any], path: Path) -> None:
    found = sorted((ratio, label(row)) for row in results["rows"] if (ratio := speedup(row)))
    ratios = [ratio for ratio, _ in found]
    axes = _axes(results, [name for _, name in found], 0.18)
    colors = [_GAIN if ratio >= 1 else _LOSS for ratio in ratios]
    bars = axes.barh(range(len(found)), [ratio - 1 for ratio in ratios], left=1, color=colors)
    axes.bar_label(bars, [f"{ratio:.2f}×" for ratio in ratios], padding=3, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.set_xlim(min([*ratios, 1]) / 1.5, max([*ratios, 1]) * 1.6)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("speed of forward and backward, against plain JAX")
    _save(axes, path)


def plot_memory(results: dict[str, Any], path: Path) -> None:
    """Our scratch as a part of the baseline's, wherever the two differ by a MiB."""
    found = []
    for row in results["rows"]:
        if None not in (sizes := (row["scratch_bytes"], row["baseline_scratch_bytes"])):
            ours, theirs = (round(size / 2**20) for size in sizes)
            found += [(theirs, ours, f"{label(row)}\n{row['size']}")] * (ours != theirs)
    found.sort()
    axes, places = _axes(results, [name for *_, name in found], 0.32), range(len(found))
    widths = [(ours / max(ours, theirs), theirs / max(ours, theirs)) for theirs, ours, _ in found]
    colors = [_GAIN if ours < theirs else _LOSS for ours, theirs in widths]
    axes.barh(places, [theirs for _, theirs in widths], 0.8, color=_BASELINE)
    axes.barh(places, [ours for ours, _ in widths], 0.5, color=colors)
    for place, (theirs, ours, _) in enumerate(found):
        axes.text(1.02, place, f"{ours:,} / {theirs:,} MiB", va="center", fontsize=8)
    axes.set_xlim(0, 1.36)
    axes.set_xticks([0, 0.25, 0.5, 0.75, 1], ["0", "25%", "50%", "75%", "100%"])
    axes.set_xlabel("temporary memory: ours in colour, plain JAX's in grey")
    _save(axes, path)


def _axes(results: dict[str, Any], labels: list[str], inches_a_bar: float) -> Any:
    from matplotlib.figure import Figure

    axes = Figure((7.5, 1.3 + inches_a_bar * len(labels)), layout="constrained").subplots()
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.margins(y=0.01)
    axes.set_title(heading(results), fontsize=9, loc="right")
    return axes


def _save(axes: Any, path: Path) -> None:
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none"}):  # text stays text, at a tenth of the size
        axes.figure.savefig(path)
