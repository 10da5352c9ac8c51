"""The benchmark's results as Markdown tables."""

from typing import Any

RIVALS = {"pytorch": "PyTorch", "liger": "Liger"}


def label(row: dict[str, Any]) -> str:
    details = ", ".join(filter(None, [row["variant"], row["implementation"]]))
    return f"{row['op']} ({details})" if details else row["op"]


def speedup(row: dict[str, Any]) -> float | None:
    both = row["seconds"] and row["baseline_seconds"]
    return row["baseline_seconds"] / row["seconds"] if both else None


def _number(value: float | None, unit: float) -> str:
    if value is None:
        return "-"
    value /= unit
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.1 else f"{value:.2f}"


def _mebibytes(row: dict[str, Any], key: str) -> str:
    sizes = row[key], row[f"baseline_{key}"]
    return " / ".join("-" if size is None else f"{size / 2**20:,.0f}" for size in sizes)


def heading(results: dict[str, Any]) -> str:
    rivals = "".join(f", {RIVALS[name]} {v}" for name, v in results["rivals"].items())
    return f"{results['device']}{rivals}, {results['dtype']}"


def table(results: dict[str, Any]) -> str:
    """Time, and below it memory."""
    rivals = results["rivals"]
    keys = ["seconds", "baseline_seconds", *(f"{n}_seconds" for n in rivals), "floor_seconds"]
    times = [
        ["op", "size", "speedup", "ours", "baseline", *map(RIVALS.__getitem__, rivals), "floor"]
    ]
    memory = [["op", "size", "temporary", "saved"]]
    for row in results["rows"]:
        name, ratio = [label(row), row["size"]], speedup(row)
        if any(row.get(key) for key in keys[:-1]):
            numbers = (_number(row.get(key), 1e-3) for key in keys)
            times.append([*name, "-" if ratio is None else f"{ratio:.2f}×", *numbers])
        memory.append([*name, _mebibytes(row, "scratch_bytes"), _mebibytes(row, "saved_bytes")])
    return "\n\n".join(
        [
            f"{heading(results)}.\nForward and backward, in ms:",
            "\n".join(_markdown(times)),
            "Memory in MiB, ours / the baseline's:",
            "\n".join(_markdown(memory)),
        ]
    )


def table_of_estimates(results: dict[str, Any]) -> str:
    lines = [["op", "size", "time ratio", "ours", "baseline", "temporary"]]
    failures: dict[str, str] = {}
    for row in results["rows"]:
        ratio, at_least = speedup(row), "≥ " if row["implementation"] and row["seconds"] else ""
        lines.append(
            [
                label(row),
                row["size"],
                "-" if ratio is None else f"{at_least}{1 / ratio:.2f}",
                at_least + _number(row["seconds"], 1e-3),
                _number(row["baseline_seconds"], 1e-3),
                _mebibytes(row, "scratch_bytes"),
            ]
        )
        failures[label(row)] = failures.get(label(row)) or row["error"]
        baseline = f"The baseline of {label(row | {'implementation': None})}"
        failures[baseline] = failures.get(baseline) or row["baseline_error"]
    notes = [f"{name} did not compile: {why}" for name, why in failures.items() if why]
    return "\n".join(
        [
            f"{heading(results)}. Nothing was run.",
            "Forward and backward, in estimated ms. The ratio is ours over the baseline's, so less",
            "is better. Temporary memory is in MiB, ours / the baseline's. Ours runs in XLA",
            "unless a kernel is named. Only a kernel's bytes are counted, so its time is a lower",
            "bound (≥).",
            "",
            *_markdown(lines),
            *(["", *notes] if notes else []),
        ]
    )


def _markdown(lines: list[list[str]]) -> list[str]:
    """Two columns of text, then numbers."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    rule = ["-" * (n - 1) + ("-" if i < 2 else ":") for i, n in enumerate(widths)]
    padded = [
        [cell.ljust(widths[i]) if i < 2 else cell.rjust(widths[i]) for i, cell in enumerate(line)]
        for line in [lines[0], rule, *lines[1:]]
    ]
    return [f"| {' | '.join(line)} |" for line in padded]
