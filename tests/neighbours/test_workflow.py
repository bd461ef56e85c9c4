"""dramatiq-workflow."""

import pytest

from tests.support.notes import wait_until

from .conftest import GATE


@pytest.fixture
def flows():
    return pytest.importorskip("dramatiq_workflow")


def run(flows, fleet, *members):
    """A group and then a mark. Returns the members as they were sent."""
    sent = []
    fleet.broker.middleware[0].after_enqueue = lambda broker, message, delay: sent.append(message)
    last = fleet.message("after the group", actor="mark")
    flows.Workflow(flows.Chain(flows.Group(*members), last), fleet.broker).run()
    return list(sent)


def assert_released_by_the_slow_member_alone(fleet):
    wait_until(lambda: fleet.unacked() == 1)
    assert fleet.notes.count("mark") == 0
    fleet.notes.open_gate("slow")
    fleet.drain()
    assert fleet.notes.count("mark") == 1


def test_a_duplicate_does_not_release_a_barrier(flows, neighbourhood):
    fleet = neighbourhood("workflow")
    fleet.worker()
    quick, _ = run(flows, fleet, fleet.message("quick", GATE), fleet.message("slow", [["gate", "slow"]]))
    fleet.notes.wait("start", "quick")
    fleet.broker.enqueue(quick)
    fleet.wait_event("job_deferred")
    fleet.notes.open_gate("go")
    fleet.wait_event("job_already_completed")
    assert_released_by_the_slow_member_alone(fleet)
    assert fleet.notes.count("start", "quick") == 1


@pytest.mark.parametrize("ending", ["job_interrupted", "stale_result_refused"])
def test_a_member_that_runs_twice_counts_once(flows, neighbourhood, ending):
    fleet = neighbourhood("workflow")
    fleet.worker(fence=fleet.through_proxy)
    twice, slow = fleet.message("twice", GATE, []), fleet.message("slow", [["gate", "slow"]], fenced=False)
    run(flows, fleet, twice, slow)
    fleet.notes.wait("start", count=2)
    # As on another host. A shared journal would give it the first run's outcome.
    fleet.worker(fence={"journal": False})
    fleet.proxy.cut()
    if ending == "stale_result_refused":
        fleet.notes.open_gate("go")
    # Not for its callback, which the worker that is cut off may fetch, and hold until the store answers.
    wait_until(lambda: fleet.fence.record(twice.message_id).settled)
    fleet.proxy.heal()
    fleet.wait_event(ending)
    assert_released_by_the_slow_member_alone(fleet)
    assert fleet.notes.count("start", "twice") == 2
    assert fleet.notes.count("on_success", "twice") == 1


def test_one_message_runs_as_often_as_a_workflow_holds_it(flows, neighbourhood):
    fleet = neighbourhood("workflow")
    fleet.worker()
    step = fleet.message("step")
    flows.Workflow(flows.Chain(step, step, flows.Group(step, step), step, step), fleet.broker).run()
    fleet.drain()
    assert fleet.notes.count("start") == fleet.notes.count("on_success") == 6
    run(flows, fleet, step, step)
    fleet.drain()
    assert (fleet.notes.count("start"), fleet.notes.count("mark")) == (8, 1)
