"""Every planted bug is caught and explained on every seed, and no sound twin raises an alarm."""

from pathlib import Path

import pytest

from tests.check.planted import BUGS, SEEDS

pytestmark = pytest.mark.usefixtures("on_cpu")  # where the docs' table was measured
every_bug = pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.name)


@every_bug
def test_catches_the_bug(bug):
    for report in bug.reports(True):
        assert not report.ok
        assert report.failures[0].argument == bug.argument, report
        assert bug.cause in report.failures[0].cause, report


@pytest.mark.exhaustive
@every_bug
def test_passes_the_sound_twin(bug):
    for report in bug.reports(False):
        assert report.ok, report


def test_the_docs_show_this_table():
    page = (Path(__file__).parents[2] / "docs/contributing/checker.md").read_text(encoding="utf-8")
    for bug in BUGS:
        assert f"| {bug.name} | {len(SEEDS)} | 0 |" in page
