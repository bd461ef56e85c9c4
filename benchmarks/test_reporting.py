"""How the benchmarks report: the exit code of the fault drills, and the tables in the docs."""

import pytest

from benchmarks.docs import write_section
from benchmarks.faults import __main__ as command
from tests.support.drills.rig import Outcome
from tests.support.drills.trials import Result


@pytest.mark.parametrize(
    ("variant", "staged", "code"), [("fence", True, 1), ("plain", True, 0), ("plain", False, 1)]
)
def test_the_command_fails_for_the_fence_or_a_fault_that_was_not_staged(monkeypatch, variant, staged, code):
    def run_all(trials, *_):
        return [Result(trial, Outcome(False, "2 runs"), staged) for trial in trials]

    monkeypatch.setattr(command, "run_all", run_all)
    assert command.main(["--drill", "gil", "--variant", variant]) == code


def test_writing_the_docs_replaces_only_that_section(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("before <!-- a -->old<!-- /a --> after <!-- b -->kept<!-- /b -->")
    write_section(page, "a", "new")
    assert page.read_text() == "before <!-- a -->\n\nnew\n\n<!-- /a --> after <!-- b -->kept<!-- /b -->"
