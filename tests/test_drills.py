"""The fault drills against the fence, and the judges that they rely on."""

from dataclasses import replace

import pytest

from benchmarks.docs import write_section
from benchmarks.faults import __main__ as command
from benchmarks.faults import audit, storm
from benchmarks.faults.audit import Audit, Job
from benchmarks.faults.catalogue import DRILLS
from benchmarks.faults.drills import OUTAGES
from benchmarks.faults.rig import STORES, Outcome
from benchmarks.faults.runs import Run
from benchmarks.faults.timeline import Fault, Timeline
from benchmarks.faults.trials import Result

# The other pairs add little, and `python -m benchmarks.faults` has them all.
PAIRS = [(name, "redis") for name in OUTAGES]
PAIRS += [(name, "postgres") for name in ("outage-kill", "partition", "last-attempt", "freeze", "store-down")]
PAIRS += [(name, "sqlite") for name in ("outage-kill", "freeze", "store-down")]


@pytest.mark.parametrize(("name", "store"), PAIRS)
def test_the_fence_holds_the_drill(tmp_path, name, store):
    outcome = DRILLS[name].run(tmp_path, "fence", store)
    assert outcome.held, outcome.counted


def test_plain_dramatiq_fails_a_drill(tmp_path):
    outcome = DRILLS["freeze"].run(tmp_path, "plain", "redis")
    assert not outcome.held
    assert "1 follow-up doubled" in outcome.counted


@pytest.mark.parametrize("store", STORES)
def test_a_small_storm_leaves_nothing_unexplained(tmp_path, store):
    damage = storm.run(tmp_path, "fence", store, seed=1, jobs=300, seconds=8)
    assert not damage.findings, "\n".join(damage.details)


def test_a_seed_gives_one_schedule():
    assert storm.schedule(1, 20, "redis") == storm.schedule(1, 20, "redis") != storm.schedule(2, 20, "redis")


# Workers 1 and 2 are on hosts of those numbers. The TTL is 2 s.
ENDED = Run("first", "a", 1, start=9, stop=10, ending="end", token=1)
UNENDED = Run("first", "a", 1, start=9, token=1)
INTERRUPTED = replace(ENDED, ending="LeaseLost", stop=11.5)
RERUN = Run("second", "a", 2, start=14, stop=15, ending="end", token=2, stalls=1)
REPORT = Run("report", "a/on_failure/JobStalled", 2, start=15, stop=15, ending="end")
SUCCESS = Run("callback", "a/on_success", 2, start=16, stop=16, ending="end", given="first")


def fault(kind, start, end, host=1, hides_store=True):
    return Fault(kind, host, start, end, hides_store, pid=host)


def judge(runs, faults=(), result=None, **job):
    by_job = {name: [run for run in runs if run.job == name] for name in {run.job for run in runs}}
    timeline = Timeline(list(faults), {1: 1, 2: 2}, reconnect=0.5)
    found = Audit([Job("a", stores_result=bool(result), **job)], by_job, {"a": result}, timeline)
    return [finding.kind for finding in found.findings] or list(found.explained)


@pytest.mark.parametrize(
    ("first", "cause", "limit"),
    [
        (UNENDED, fault("kill", 10, 11), audit.KILLED),
        (ENDED, fault("kill", 10.1, 11), audit.KILLED_AS_IT_ENDED),
        (ENDED, fault("cut", 9.5, 16), audit.STAYED_AWAY),
        (INTERRUPTED, fault("silence", 10, 13), audit.INTERRUPTED),
    ],
)
def test_a_fault_of_its_own_worker_explains_a_rerun(first, cause, limit):
    assert judge([first, RERUN], [cause]) == [limit]


@pytest.mark.parametrize(
    ("first", "cause"),
    [
        pytest.param(ENDED, fault("kill", 11, 16), id="killed long after the end"),
        pytest.param(ENDED, fault("cut", 9.5, 12), id="back before the rerun"),
        pytest.param(ENDED, fault("cut", 9.5, 16, host=2), id="another host"),
        pytest.param(ENDED, fault("cut", 9.5, 16, hides_store=False), id="only the broker"),
        pytest.param(ENDED, fault("redis", 9.5, 13.9, host=None), id="an outage for everybody"),
        pytest.param(ENDED, fault("restart", 10, 16), id="a clean restart"),
        pytest.param(INTERRUPTED, fault("cut", 11, 11.4), id="well inside the TTL"),
    ],
)
def test_a_fault_that_the_fence_should_ride_out_explains_no_rerun(first, cause):
    assert judge([first, RERUN], [cause]) == ["unexplained rerun"]


def test_nothing_explains_the_rerun_of_a_last_attempt():
    assert judge([UNENDED, RERUN], [fault("kill", 10, 11)], max_retries=0) == ["unexplained rerun"]


def test_only_a_freeze_explains_an_overlap_and_only_until_it_ends():
    stale, rerun = replace(ENDED, stop=16.2), replace(RERUN, stop=30)
    assert judge([stale, rerun], [fault("freeze", 10, 16)]) == [audit.OVERLAP, audit.STAYED_AWAY]
    assert judge([stale, rerun], [fault("cut", 10, 16)]) == ["unexplained overlap"]
    assert judge([replace(stale, stop=19), rerun], [fault("freeze", 10, 16)]) == ["unexplained overlap"]


def test_a_stall_report_takes_as_many_losses_as_the_job_may_have():
    kill = [fault("kill", 10, 11)]
    assert judge([UNENDED, REPORT], kill, max_retries=0) == [audit.STALLED]
    assert judge([UNENDED, REPORT], kill) == ["false failure"]
    assert judge([UNENDED, REPORT], [fault("kill", 10, 11, host=2)], max_retries=0) == ["false failure"]
    assert judge([REPORT], [fault("redis", 9, 13, host=None)], max_retries=0) == ["false failure"]


def test_a_late_success_has_to_overturn_the_report_of_its_stall():
    cut, job = [fault("cut", 9.5, 16)], {"max_retries": 0, "on_success": True}
    assert judge([ENDED, REPORT, SUCCESS], cut, "first", **job) == [audit.STALLED]
    assert judge([ENDED, REPORT], cut, "JobStalled", **job) == ["wrong result", "missing follow-up"]


@pytest.mark.parametrize(
    ("runs", "findings"),
    [
        ([ENDED, SUCCESS], []),
        ([], ["lost job"]),
        ([UNENDED], ["lost job"]),
        ([replace(ENDED, ending="raise")], ["missing follow-up", "lost job"]),
        ([ENDED], ["missing follow-up"]),
        ([ENDED, SUCCESS, replace(SUCCESS, start=17, stop=17)], ["doubled follow-up"]),
        ([ENDED, replace(SUCCESS, given="another")], ["wrong result"]),
        ([ENDED, SUCCESS, replace(REPORT, job="a/on_failure/ConnectionError")], ["false failure"]),
        ([ENDED, SUCCESS, replace(RERUN, attempt=1)], ["unexplained rerun"]),
    ],
)
def test_without_a_fault_every_difference_is_a_finding(runs, findings):
    assert judge(runs, on_success=True) == findings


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
