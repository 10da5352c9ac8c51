"""The benchmark's bookkeeping. No test here asserts a speed."""

import dataclasses
import importlib.util
import json
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from jaxrules._commands import timing as _timing
from jaxrules._commands.bench import floors, measure, plots, report, workloads
from jaxrules._commands.main import main
from jaxrules._commands.models.architecture import Config
from jaxrules._specs import specs
from tests.helpers import assert_close

TINY = workloads.Sizes(
    "float32",
    4,
    8,
    (4, 10),
    ((4, 8, 10),),
    (1, 4, 2, 8),
    Config(16, 8, 1, 2, 1, 8),
    (1, 4),
    images=(2, 4, 4, 16),
)
TIMED = [each for each in workloads.workloads(TINY, 1) if each.timed]


def test_every_op_has_a_workload():
    assert {each.op for each in TIMED} == {*specs, "step", "rewrite"}


@pytest.mark.parametrize("workload", TIMED, ids=lambda each: f"{each.op} {each.variant}")
@pytest.mark.exhaustive
def test_both_sides_compute_the_same(workload):
    args = [each(jax.random.key(i)) for i, each in enumerate(workload.operands)]
    assert_close(*jax.jit(lambda *a: (workload.ours(*a), workload.baseline(*a)))(*args))


def test_with_cudnn_one_baseline_still_leaves_attention_to_xla(monkeypatch):
    monkeypatch.setattr(workloads, "strongest_attention", lambda sizes: "cudnn")
    found = [each for each in workloads.workloads(TINY, 1) if each.op == "rewrite"]
    configs = [each.baseline.keywords["config"] for each in found]
    assert [(x.attention, x.checkpoint) for x in configs] == [("cudnn", False), (None, True)]


def test_picks_ops_and_writes_json(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "torch" else name)
    monkeypatch.setattr(
        measure, "median_seconds", lambda runs, seconds: _timing.median_seconds(runs, 0)
    )
    path = tmp_path / "out.json"
    options = "--rows 64 --width 128 --scale 2 --dtype float32 --json"
    assert main(["bench", "mul", "sum", *options.split(), str(path)]) == 0
    results = json.loads(path.read_text())
    mul, total = results["rows"]
    assert (mul["op"], mul["size"], mul["saved_bytes"]) == ("mul", "128×128", 2 * 128 * 128 * 4)
    assert total["saved_bytes"] == 0
    # The forward moves three arrays, the backward five.
    assert mul["floor_seconds"] == pytest.approx(8 * 128 * 128 * 4 / results["bytes_per_second"])
    assert capsys.readouterr().out == report.table(results) + "\n"


def test_a_floor_is_never_above_a_time():
    copy = {"moved_bytes": 80, "flops": 0, "seconds": 4.0, "pytorch_seconds": 2.0}
    product = {"moved_bytes": 8, "flops": 600, "seconds": None, "baseline_seconds": 3.0}
    slow = {"moved_bytes": 40, "flops": 100, "seconds": 9.0}
    untimed = {"moved_bytes": 40, "flops": 100, "seconds": None}
    rows = [copy, product, slow, untimed]
    assert list(map(floors.Rates(10, 10).raised_to(rows).floor, rows)) == [2, 3, 1, None]


@pytest.mark.exhaustive
def test_the_charts_show_what_differs(tmp_path):
    pytest.importorskip("matplotlib")

    def row(op, ours, theirs):
        sizes = {"scratch_bytes": ours * 2**20, "baseline_scratch_bytes": theirs and theirs * 2**20}
        times = {"seconds": 1.0, "baseline_seconds": 2.5}
        return {"op": op, "variant": "", "implementation": None, "size": "8", **sizes, **times}

    rows = [row("less", 21, 1388), row("more", 16, 0), row("level", 4, 4), row("alone", 4, None)]
    results = {"device": "CPU", "dtype": "float32", "rivals": {}, "rows": rows}
    plots.plot_memory(results, tmp_path / "memory.svg")
    plots.plot_speed(results, tmp_path / "speed.svg")
    memory = (tmp_path / "memory.svg").read_text("utf-8")
    assert re.findall(r">([\d,]+ / [\d,]+) MiB<", memory) == ["16 / 0", "21 / 1,388"]
    assert (tmp_path / "speed.svg").read_text("utf-8").count(">2.50×<") == 4


def test_a_named_implementation_gets_a_row_only_if_it_runs():
    workload = next(each for each in TIMED if each.op == "rms_norm")
    workload = dataclasses.replace(workload, implementations=("xla", "none such"), timed=False)
    with ThreadPoolExecutor() as pool:
        rows = measure.Programs.start(workload, pool).measure(0)
    assert [report.label(row) for row in rows] == ["rms_norm", "rms_norm (xla)"]
    assert rows[0]["seconds"] is None and rows[0]["scratch_bytes"] is not None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["layernorm"], "Did you mean layer_norm"),
        (["--json", "no/such/folder.json"], "cannot write"),
        (["--plot-memory", "no/such/folder.svg"], "cannot write"),
    ],
)
def test_mistakes_get_one_line(arguments, message, capsys):
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err
