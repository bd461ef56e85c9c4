"""A broker that goes away while the store is well."""

import dramatiq
import pytest

from tests.support.notes import wait_until
from tests.support.proxy import Proxy
from tests.support.servers import RedisServer

GATE = [["gate", "go"]]


@pytest.fixture
def proxied(make_fleet, sqlite_url):
    """A fleet, and a worker that reaches the broker and the results through a proxy."""
    with RedisServer() as server, Proxy(server.port) as proxy:
        fleet = make_fleet(server.url, fence={"store": sqlite_url})
        yield fleet, proxy, fleet.worker(broker_url=proxy.url(server.url))


def end_in_an_outage(fleet, proxy, worker):
    fleet.notes.wait("start")
    proxy.cut()
    fleet.notes.open_gate("go")
    wait_until(lambda: "is repeated until it works" in worker.log)
    proxy.heal()
    fleet.drain()


def test_the_result_the_callback_and_the_next_step_wait_for_the_broker(proxied):
    fleet, _, worker = proxied
    first = fleet.message("a", GATE)
    dramatiq.pipeline([first, fleet.message("next", actor="mark")], broker=fleet.broker).run()
    end_in_an_outage(*proxied)
    assert fleet.result(first) == f"a by {worker.pid}"
    assert [note["values"] for note in fleet.notes.of("mark")] == [[f"a by {worker.pid}"]]
    assert fleet.notes.count("start") == fleet.notes.count("on_success") == 1


def test_a_retry_waits_for_the_broker(proxied):
    fleet = proxied[0]
    fleet.send("a", [*GATE, ["raise", "once"]], [])
    end_in_an_outage(*proxied)
    assert [fleet.notes.count(kind) for kind in ("start", "on_failure", "on_success")] == [2, 1, 1]


def test_a_groups_barrier_is_counted_when_its_back_end_returns(proxied):
    fleet = proxied[0]
    group = dramatiq.group([fleet.message("a", GATE, store_results=False)], broker=fleet.broker)
    group.add_completion_callback(fleet.message("group done", actor="mark"))
    group.run()
    end_in_an_outage(*proxied)
    assert fleet.notes.count("mark") == 1


def test_delayed_messages_that_the_consumer_forgot_are_sent_on(proxied):
    fleet, proxy, worker = proxied
    fleet.send("a", delay=2000)
    wait_until(lambda: not fleet.broker.client.llen("dramatiq:default.DQ"))
    proxy.cut()
    wait_until(lambda: "ConsumerThread(default.DQ)] [CRITICAL]" in worker.log)
    proxy.heal()
    fleet.drain()
    assert "forgotten messages" in worker.log
    assert fleet.notes.count("start") == fleet.notes.count("on_success") == 1


def test_a_delayed_job_that_is_moved_twice_and_fails_runs_once(proxied):
    fleet, proxy, _ = proxied
    proxy.lose_next_reply(b'"fence_nonce":".')
    fleet.send("a", [["raise", "declined"]], delay=50)
    fleet.wait_event("job_already_completed")
    fleet.drain()
    assert proxy.lost_replies == fleet.notes.count("start") == fleet.notes.count("on_failure") == 1

    fleet.broker.enqueue(fleet.dead_letters()[0], delay=50)
    fleet.notes.wait("start", count=2)


def test_acks_that_were_sent_together_survive_a_lost_reply_and_a_shutdown(proxied):
    fleet, proxy, worker = proxied
    proxy.lose_next_reply(b'redis.call("SREM"')
    worker.freeze()
    for number in range(300):
        fleet.send(number, actor="mark")
    worker.thaw()
    wait_until(lambda: proxy.lost_replies)
    fleet.notes.wait("mark", count=100)
    assert worker.stop() == 0
    assert fleet.unacked() == 300 - fleet.notes.count("mark")
