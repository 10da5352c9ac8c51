"""Page faults stay out of the timings. Tests that count them have a process of their own."""

import importlib.util
import itertools
import json
import platform
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from jaxrules._commands import allocator, timing
from jaxrules._commands.main import main
from jaxrules._commands.worker import Worker
from jaxrules._specs.operands import Operand

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

SHAPE = 4096, 4096  # more than glibc ever keeps by itself
CALL, FAULT = 2**-7, 2**-17
FEW = CALL + 16 * FAULT  # even of huge pages, such an array has more


def count_faults_as_time():
    """Then a call takes `CALL` seconds, and `FAULT` more for each page fault."""
    import resource

    ticks = itertools.count()

    def now():
        return CALL * next(ticks) + FAULT * resource.getrusage(resource.RUSAGE_SELF).ru_minflt

    timing.time = SimpleNamespace(perf_counter=now)


def faults_of_jax():
    count_faults_as_time()
    x = jnp.ones(SHAPE)
    return timing.median_seconds({"neg": lambda: -x}, 0)["neg"]


def faults_in_the_benchmark(path):
    from jaxrules._commands.bench import floors, measure, pytorch

    count_faults_as_time()
    pytorch._installed = lambda platform: []
    floors.Rates.measure = lambda *_: floors.Rates(1, 1)
    measure.median_seconds = lambda runs, _: timing.median_seconds(runs, 0)
    size = ["--rows", str(SHAPE[0]), "--width", str(SHAPE[1])]
    assert main(["bench", "neg", *size, "--json", str(path)]) == 0
    (row,) = json.loads(path.read_text())["rows"]
    return row["seconds"], row["baseline_seconds"]


def faults_of_pytorch():
    from jaxrules._commands.bench import pytorch_worker
    from jaxrules._commands.bench.pytorch import Job

    count_faults_as_time()
    return pytorch_worker.time_job("pytorch", Job("relu", (Operand(SHAPE, "float32"),)), "cpu", 0)


def in_a_new_process(function, *args):
    with Worker() as worker:
        return worker.call(f"{__name__}:{function.__name__}", *args)


@needs_glibc
@pytest.mark.exhaustive
def test_without_it_every_call_faults():
    assert in_a_new_process(faults_of_jax) > FEW


@needs_glibc
@pytest.mark.exhaustive
def test_the_benchmark_keeps_its_pages(tmp_path):
    assert max(in_a_new_process(faults_in_the_benchmark, tmp_path / "results.json")) < FEW


@needs_glibc
@pytest.mark.exhaustive
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is optional")
def test_pytorch_keeps_its_pages():
    assert in_a_new_process(faults_of_pytorch) < FEW


@pytest.mark.parametrize(("faulting_calls", "wanted"), [(0, 1), (9, 1), (10**6, 5)])
def test_samples_with_faults_count_only_if_they_never_stop(faulting_calls, wanted, monkeypatch):
    state = SimpleNamespace(calls=0, faults=0, now=0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: state.now))
    monkeypatch.setattr(timing, "avoidable_faults", lambda: state.faults)

    def run():
        state.calls += 1
        faults = state.calls <= faulting_calls
        state.now, state.faults = state.now + 1 + 4 * faults, state.faults + 10**5 * faults

    assert timing.median_seconds({"op": run}, 0) == {"op": wanted}
    assert state.calls <= 21


def test_says_so_where_it_cannot(monkeypatch, capsys):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    allocator.prepare_for_timing()
    assert "page faults" in capsys.readouterr().out
