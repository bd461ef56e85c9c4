"""RabbitMQ as the broker, with CLI workers."""

import errno
import socket
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from dramatiq import Message

from dramatiq_fence.compat.brokers import is_passing
from tests.support.fleet import QUICK
from tests.support.notes import wait_until
from tests.support.proxy import Proxy
from tests.support.rabbitmq import RabbitServer, channel_to

pytest.importorskip("pika")
pytestmark = [
    pytest.mark.xdist_group("rabbitmq"),
    # Dramatiq's broker uses it too.
    pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated"),
]

GATE = [["gate", "go"]]


@pytest.fixture(scope="module")
def rabbit():
    with RabbitServer() as server:
        yield server


@pytest.fixture(params=["redis", "postgres"])
def store(request):
    return request.getfixturevalue(f"{request.param}_url")


class Site:
    """A fleet in a vhost of its own, a channel to look at its queues, and a proxy for its workers."""

    def __init__(self, stack, make_fleet, url, **config):
        self.fleet = make_fleet(url, **config)
        self.fleet.broker.declare_queue("default", ensure=True)
        self.notes = self.fleet.notes
        self.channel = stack.enter_context(channel_to(url))
        self.proxy = stack.enter_context(Proxy(urlsplit(url).port))
        self.through_proxy = self.proxy.url(url)

    def state(self, queue="default"):
        return self.channel.queue_declare(queue, passive=True).method

    def take(self, queue):
        """The next delivery's tag and message. It stays unacknowledged."""
        method, _, body = wait_until(lambda: (got := self.channel.basic_get(queue))[0] and got, what=queue)
        return method.delivery_tag, Message.decode(body)

    def counts(self):
        return [self.notes.count(kind) for kind in ("start", "on_failure", "on_success")]

    def stop_workers(self):
        """Returns how many messages are left. RabbitMQ does not count them while a worker has them."""
        for worker in self.fleet.workers:
            if worker.running:
                assert worker.stop() == 0
        queues = ("default", "default.DQ")
        wait_until(lambda: not any(self.state(queue).consumer_count for queue in queues))
        return sum(self.state(queue).message_count for queue in queues)

    def wait_for_the_consumer(self):
        """Until it has dealt with all earlier deliveries and acks: it dead-letters an unknown actor's job."""
        self.fleet.broker.enqueue(Message("default", "unknown", (), {}, {}))
        self.take("default.XQ")


@pytest.fixture
def make_site(rabbit, make_fleet):
    with ExitStack() as stack:
        yield lambda kind="plain", **config: Site(stack, make_fleet, rabbit.new_vhost(kind), **config)


def test_a_job_whose_connection_is_cut_runs_once(store, make_site):
    site = make_site(fence={"store": store})
    site.fleet.worker(broker_url=site.through_proxy)
    site.fleet.send("a", GATE)
    site.notes.wait("start")
    site.proxy.cut()
    site.fleet.worker()
    site.fleet.wait_event("job_deferred")
    # It ends while its worker is still cut off, so the callback has to wait for the broker.
    site.notes.open_gate("go")
    wait_until(lambda: "is repeated until it works" in site.fleet.workers[0].log)
    site.proxy.heal()
    site.notes.wait("on_success")
    site.fleet.wait_event("job_already_completed")

    assert site.stop_workers() == 0
    assert site.counts() == [1, 0, 1]
    assert "confirm_delivery" not in site.fleet.workers[0].log


def test_a_connection_that_is_reset_as_it_opens_counts_as_an_outage(rabbit, monkeypatch):
    """The test above meets this only when the reset wins a race. pika then raises no error of its own."""
    url = rabbit.new_vhost()

    def not_connected(self):
        raise OSError(errno.ENOTCONN, "Transport endpoint is not connected")

    monkeypatch.setattr(socket.socket, "getpeername", not_connected)
    with pytest.raises(Exception, match="not connected") as caught, channel_to(url):
        pass
    assert is_passing(caught.value)


def test_a_job_that_outlives_the_consumer_timeout_runs_once(store, make_site):
    site = make_site("impatient", fence={"store": store})
    worker = site.fleet.worker()
    site.fleet.send("a", GATE)
    site.fleet.wait_event("job_deferred", count=2)
    assert "delivery acknowledgement on channel 1 timed out" in worker.log
    site.notes.open_gate("go")
    site.notes.wait("on_success")
    site.fleet.wait_event("job_already_completed")

    assert site.stop_workers() == 0
    assert site.counts() == [1, 0, 1]


@pytest.mark.parametrize(("fenced", "left"), [(False, []), (True, ["b"])], ids=["control", "fenced"])
def test_a_stale_ack_takes_another_job_off_the_queue_only_without_the_fence(
    redis_url, make_site, fenced, left
):
    site = make_site(fence={"store": redis_url} if fenced else None)
    worker = site.fleet.worker(
        broker_url=site.through_proxy, threads=1, env={**QUICK, "dramatiq_queue_prefetch": "9"}
    )
    site.fleet.send("a", GATE)
    site.notes.wait("start", "a")
    site.proxy.cut()
    site.take("default")  # As another worker would. Tag 1 of the next channel is then free for b.
    site.fleet.send("b", [["gate", "never"]])
    site.proxy.heal()
    site.wait_for_the_consumer()

    site.notes.open_gate("go")
    site.notes.wait("start", "b")
    site.wait_for_the_consumer()
    worker.kill()
    wait_until(lambda: site.state().consumer_count == 0)
    queued = [site.take("default")[1] for _ in range(site.state().message_count)]
    assert [message.args[0] for message in queued if message.actor_name == "job"] == left


def test_a_dead_letter_runs_again_when_it_is_replayed(store, make_site):
    site = make_site(fence={"store": store})
    site.fleet.worker()
    fail = [["raise", "no"]]
    message = site.fleet.send("a", fail, fail, [], max_retries=1)
    _, letter = site.take("default.XQ")
    assert site.fleet.fence.record(message).dead_lettered
    site.channel.basic_publish("", "default", letter.encode())
    site.notes.wait("on_success")
    # A second replay, as by another operator, finds the job completed.
    site.channel.basic_publish("", "default", letter.encode())
    site.fleet.wait_event("job_already_completed")

    assert site.stop_workers() == 0
    assert site.counts() == [3, 2, 1]
    assert site.state("default.XQ").message_count == 0


def test_a_killed_workers_job_runs_again_once(store, make_site):
    site = make_site(fence={"store": store})
    # With room in its prefetch, the dead worker could be handed the rescued copy too.
    holder = site.fleet.worker(broker_url=site.through_proxy, env={**QUICK, "dramatiq_queue_prefetch": "1"})
    site.fleet.send("a", GATE, [])
    site.notes.wait("start")
    # RabbitMQ hears of the death only later, as when the host is lost. Until then it is up to the rescue.
    site.proxy.silence()
    holder.kill()
    site.fleet.worker()
    site.notes.wait("on_success")
    assert len(site.fleet.events("job_rescued")) == 1
    site.proxy.cut()
    site.fleet.wait_event("job_already_completed")

    assert [note["stalls"] for note in site.notes.of("start")] == [0, 1]
    assert site.counts() == [2, 0, 1]


def test_a_killed_last_attempt_fails_once_and_can_be_replayed(store, make_site):
    site = make_site(fence={"store": store})
    holder = site.fleet.worker()
    site.fleet.send("a", GATE, [], max_retries=0)
    site.notes.wait("start")
    holder.kill()
    site.fleet.worker()
    assert site.notes.wait("on_failure")["type"] == "JobStalled"
    # The job is now on the broker twice: RabbitMQ's redelivery, and the rescued copy.
    site.fleet.wait_event("job_already_completed")
    assert site.counts() == [1, 1, 0]
    site.channel.basic_publish("", "default", site.take("default.XQ")[1].encode())
    site.notes.wait("on_success")

    assert site.stop_workers() == 0
    assert site.counts() == [2, 1, 1]


@pytest.mark.parametrize(("how", "end"), [("published as it is", "stop"), ("enqueued", "kill")])
def test_a_resent_dead_letter_runs_though_a_worker_had_prefetched_it(redis_url, make_site, how, end):
    site = make_site(fence={"store": redis_url})
    worker = site.fleet.worker(threads=1)
    site.fleet.send("a", [["raise", "declined"]], [])
    _, letter = site.take("default.XQ")
    site.notes.wait("on_failure")
    site.fleet.send("long", GATE, [])
    site.notes.wait("start", "long")
    if how == "enqueued":
        site.fleet.broker.enqueue(letter)
    else:
        site.channel.basic_publish("", "default", letter.encode())
    wait_until(lambda: not site.state().message_count, what="the worker to prefetch the letter")
    time.sleep(0.5)  # For whatever the worker does with a message that it has fetched.
    if end == "kill":
        worker.kill()
    else:
        worker.main.terminate()
        wait_until(lambda: site.state().message_count)
    site.fleet.worker()
    site.notes.wait("on_success", "a")
    assert site.notes.count("start", "a") == 2


def test_a_stopping_worker_gives_back_what_it_has_not_begun_and_keeps_its_job(redis_url, make_site):
    site = make_site(fence={"store": redis_url})
    stopping = site.fleet.worker(threads=1)
    site.fleet.send("long", GATE)
    site.notes.wait("start")
    site.fleet.send("prefetched")
    site.fleet.send("delayed", delay=600_000)
    wait_until(lambda: site.state().message_count == site.state("default.DQ").message_count == 0)
    time.sleep(0.5)  # For whatever the worker does with a message that it has fetched.
    stopping.main.terminate()
    wait_until(lambda: site.state().message_count == site.state("default.DQ").message_count == 1)
    assert site.state().consumer_count == 0

    site.notes.open_gate("go")
    assert stopping.main.wait(30) == 0
    queued = [site.take("default")[1].actor_name for _ in range(site.state().message_count)]
    assert (sorted(queued), site.notes.of("event")) == (["job", "succeeded"], [])


def test_a_worker_warns_when_confirm_delivery_is_off(redis_url, make_site):
    site = make_site(fence={"store": redis_url}, broker={"confirm_delivery": False})
    worker = site.fleet.worker()
    wait_until(lambda: "confirm_delivery is off" in worker.log, what="the warning")


def test_a_worker_without_a_store_refuses_to_boot(make_site):
    worker = make_site().fleet.worker()
    assert not worker.running
    assert "needs a store with a RabbitmqBroker" in worker.log


def test_waiters_at_a_concurrency_key_each_run_once_and_in_turn(make_site, redis_url):
    site = make_site(fence={"store": redis_url})
    site.fleet.worker()
    site.fleet.send("holder", GATE, concurrency_key="tenant")
    site.notes.wait("start", "holder")
    for name, script in {"completes": [], "is declined": [["raise", "declined"]], "last": []}.items():
        message = site.fleet.send(name, script, concurrency_key="tenant")
        site.fleet.wait_event("job_deferred", reason="concurrency-key", message_id=message.message_id)
    site.notes.open_gate("go")
    site.notes.wait("on_success", "last")
    site.notes.wait("on_failure", "is declined")
    assert [note["job"] for note in site.notes.of("start")] == ["holder", "completes", "is declined", "last"]
    assert site.take("default.XQ")[1].args[0] == "is declined"
