"""dramatiq-abort."""

import pytest

from .conftest import GATE

dramatiq_abort = pytest.importorskip("dramatiq_abort")


def abort(fleet, message):
    [abortable] = [each for each in fleet.broker.middleware if isinstance(each, dramatiq_abort.Abortable)]
    dramatiq_abort.abort(message.message_id, middleware=abortable)


def assert_closed(fleet, message, runs):
    fleet.drain()
    record = fleet.fence.record(message)
    assert (record.state, record.settled) == ("stopped", True)
    assert (fleet.notes.count("start"), fleet.notes.count("end")) == (runs, 0)


def test_a_job_can_be_aborted_after_its_duplicate_passed_through_the_same_process(neighbourhood):
    fleet = neighbourhood("abort")
    fleet.worker()
    message = fleet.send("a", GATE)
    fleet.notes.wait("start")
    fleet.broker.enqueue(message)
    fleet.wait_event("job_deferred", count=2)
    abort(fleet, message)
    fleet.notes.wait("on_failure", type="Abort")
    assert_closed(fleet, message, runs=1)


def test_the_run_that_follows_an_interrupted_one_can_be_aborted(neighbourhood):
    fleet = neighbourhood("abort")
    fleet.worker(fence=fleet.through_proxy)
    message = fleet.send("a", GATE)
    fleet.notes.wait("start")
    fleet.proxy.cut()
    fleet.wait_event("job_interrupted")
    fleet.proxy.heal()
    fleet.notes.wait("start", count=2)
    abort(fleet, message)
    fleet.notes.wait("on_failure", type="Abort")
    assert_closed(fleet, message, runs=2)


def test_a_job_that_is_aborted_while_its_worker_is_dead_is_not_restarted(neighbourhood):
    fleet = neighbourhood("abort")
    holder = fleet.worker()
    message = fleet.send("a", GATE)
    fleet.notes.wait("start")
    holder.kill()
    abort(fleet, message)
    fleet.worker()
    fleet.wait_event("job_rescued")
    assert_closed(fleet, message, runs=1)
