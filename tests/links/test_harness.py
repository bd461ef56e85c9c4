import time

import pytest
from dramatiq import Worker
from dramatiq.brokers.stub import StubBroker

from dramatiq_fence import LeaseLost, current_attempt
from dramatiq_fence.testing import Harness

from .conftest import App


@pytest.fixture(autouse=True)
def no_sleeping(monkeypatch):
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    yield
    assert not slept


@pytest.fixture
def runs():
    return []


@pytest.fixture
def job(app, runs):
    @app.actor
    def job():
        attempt = current_attempt()
        runs.append(attempt.token)
        try:
            return attempt.step("one", lambda: attempt.token)
        except LeaseLost:
            runs.append("interrupted")
            raise

    return job


def test_a_message_delivered_twice_runs_once(app, harness, job, runs):
    harness.deliver_twice(job.message())
    assert (runs, app.successes, harness.event_names) == ([1], [1], ["job_already_completed"])


def test_a_failed_job_delivered_twice_is_not_taken_for_a_replay(app, harness):
    harness.deliver_twice(app.actor(lambda: 1 / 0, max_retries=0).message())
    assert len(app.failures) == 1


@pytest.mark.parametrize(("after_step", "value"), [(None, 2), ("one", 1)])
def test_a_lost_lease_interrupts_the_run_and_another_follows(app, harness, job, runs, after_step, value):
    harness.lose_lease(job.message(), after_step=after_step)
    assert (runs, app.successes, app.failures) == ([1, "interrupted", 2], [value], [])
    assert harness.event_names == ["lease_lost", "lease_regained", "job_interrupted"]


def test_a_last_attempt_survives_a_lost_lease(app, harness, job, runs):
    harness.lose_lease(job.message_with_options(max_stalls=0))
    assert (runs, app.successes) == ([1], [1])
    assert {"last_attempt_spared", "late_result_accepted"} <= set(harness.event_names)


def test_a_last_attempt_that_lost_its_lease_can_still_fail(app, harness):
    harness.lose_lease(app.actor(lambda: 1 / 0, max_retries=0).message())
    assert [error["type"] for error in app.failures] == ["ZeroDivisionError"]


@pytest.mark.parametrize("after_step", [None, "one"])
def test_a_crashed_job_is_rescued(app, harness, job, runs, after_step):
    harness.crash(job.message(), after_step=after_step)
    assert (runs, app.successes) == ([1, 2], [1])
    assert harness.event_names == ["job_rescued", "job_already_completed"]
    app.broker.join("default")


def test_a_crashed_last_attempt_is_reported_once(app, harness, job, runs):
    harness.crash(job.message_with_options(max_retries=0))
    assert (runs, [error["type"] for error in app.failures]) == ([1], ["JobStalled"])


@pytest.mark.parametrize(("after_step", "first"), [(None, [1]), ("one", [1, "interrupted"])])
def test_a_deploy_hands_a_run_over_at_no_cost(app, harness, job, runs, after_step, first):
    harness.deploy(message := job.message_with_options(drain_timeout=0, max_stalls=1), after_step=after_step)
    assert (runs, app.successes, harness.event_names) == ([*first, 2], [1], ["job_handed_over"])
    assert app.fence.record(message).stalls == 0


@pytest.mark.parametrize("options", [{}, {"drain_timeout": 0, "max_retries": 0}], ids=["no timeout", "last"])
def test_a_deploy_lets_other_runs_go_on(app, harness, job, runs, options):
    harness.deploy(job.message_with_options(**options), after_step="one")
    assert (runs, app.successes, harness.events) == ([1], [1], [])


def test_a_fault_that_never_strikes_fails_the_test(harness, job):
    with pytest.raises(AssertionError, match="never recorded a step 'two'"):
        harness.crash(job.message(), after_step="two")


def test_the_fences_own_store_is_left_alone(tmp_path):
    app = App(store=tmp_path / "fence.db", renewal="process")
    message = app.actor(lambda: 1).message()
    with Harness(app.broker) as harness:
        harness.run(message)
        assert app.fence.record(message).state == "completed"
    assert not list(tmp_path.iterdir())


def test_misuse_is_named(app):
    with pytest.raises(ValueError, match="has a Fence"):
        Harness(StubBroker(middleware=[]))
    with pytest.raises(RuntimeError, match="`with` block"):
        Harness(app.broker).run()
    app.fence.before_worker_boot(app.broker, worker := Worker(app.broker))
    with pytest.raises(RuntimeError, match="takes the place of a Worker"), Harness(app.broker):
        pass
    app.fence.before_worker_shutdown(app.broker, worker)
    app.fence.after_worker_shutdown(app.broker, worker)
