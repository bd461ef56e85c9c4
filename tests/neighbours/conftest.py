from contextlib import ExitStack

import dramatiq
import pytest
from dramatiq.brokers.stub import StubBroker

from tests.support.proxy import Proxy
from tests.support.servers import RedisServer

GATE = [["gate", "go"]]


@pytest.fixture(autouse=True)
def global_broker(monkeypatch):
    """For the packages that declare an actor when they are imported."""
    monkeypatch.setattr(dramatiq.broker, "global_broker", StubBroker())


@pytest.fixture
def neighbourhood(make_fleet):
    """Makes a Fleet. A worker with `fence=fleet.through_proxy` reaches the store through `fleet.proxy`."""
    with ExitStack() as stack:

        def make(*neighbours, **config):
            store = stack.enter_context(RedisServer())
            config = {"app": "tests.neighbours.app", "neighbours": neighbours, **config}
            fleet = make_fleet(fence={"store": store.url}, **config)
            fleet.proxy = stack.enter_context(Proxy(store.port))
            fleet.through_proxy = {"store": fleet.proxy.url(store.url)}
            return fleet

        yield make


def duplicate(fleet):
    """Deliver a completed job and a running one again. The second is left running."""
    done = fleet.send("done")
    fleet.notes.wait("on_success", "done")
    fleet.drain()
    fleet.broker.enqueue(done)
    fleet.wait_event("job_already_completed", message_id=done.message_id)
    running = fleet.send("interrupted", GATE, [])
    fleet.notes.wait("start", "interrupted")
    fleet.broker.enqueue(running)
    fleet.wait_event("job_deferred", message_id=running.message_id, count=2)
    return done, running


def cut_off(fleet, start_other_worker):
    """After `duplicate`. The running job is interrupted, and another is reported stalled and ends stale."""
    stale = fleet.send("stale", [*GATE, ["raise", "declined"]], max_stalls=0)
    fleet.notes.wait("start", "stale")
    start_other_worker()
    fleet.proxy.cut()
    fleet.wait_event("job_interrupted")
    # Not for its callback, which the worker that is cut off may fetch, and hold until the store answers.
    fleet.notes.wait("end", "interrupted")
    fleet.wait_event("job_stalled")
    fleet.notes.open_gate("go")
    fleet.proxy.heal()
    fleet.wait_event("stale_result_refused")
    fleet.drain()
    assert fleet.notes.count("on_success", "interrupted") == 1
    return stale
