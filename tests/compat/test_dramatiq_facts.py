"""What the fence relies on in Dramatiq, pinned against the installed version. No fence is involved."""

import sys
import threading
import time

import dramatiq
import pytest
from dramatiq import Middleware, Worker
from dramatiq.brokers.redis import RedisBroker
from dramatiq.brokers.stub import StubBroker
from dramatiq.middleware import (
    AgeLimit,
    Callbacks,
    Interrupt,
    MiddlewareError,
    Retries,
    SkipMessage,
    raise_thread_exception,
)
from dramatiq.results import ResultFailure, ResultMissing, Results
from dramatiq.results.backends import StubBackend

from dramatiq_fence.compat.actors import StandIn
from tests.support.notes import wait_until
from tests.support.proxy import Proxy
from tests.support.servers import RedisServer


def hooks(**functions):
    """A middleware of these functions, which get the message and any keywords."""
    middleware = Middleware()
    for name, function in functions.items():
        setattr(middleware, name, lambda broker, *args, call=function, **kwargs: call(*args, **kwargs))
    return middleware


def raising(error):
    def function(*args, **kwargs):
        raise error

    return function


def run(middleware, fn, *, other=None, patch=None, **options):
    broker = StubBroker(middleware=middleware)
    dramatiq.actor(other or print, broker=broker, actor_name="other")
    message = dramatiq.actor(fn, broker=broker, actor_name="job").send_with_options(**options)
    if patch:
        patch(broker)
    worker = Worker(broker, worker_threads=1, worker_timeout=10)
    worker.start()
    broker.join("default", fail_fast=False)
    worker.stop()
    return broker, message


def test_a_hooks_exception_is_swallowed_and_the_actor_runs():
    runs = []
    run([hooks(before_process_message=raising(RuntimeError))], lambda: runs.append(1))
    assert runs == [1]


def test_only_a_middleware_error_stops_a_boot():
    with pytest.raises(MiddlewareError):
        Worker(StubBroker(middleware=[hooks(before_worker_boot=raising(MiddlewareError))])).start()


def test_the_worker_finds_the_brokers_methods_on_the_instance():
    calls = []

    def patch(broker):
        for name in ("emit_before", "emit_after", "consume", "enqueue"):

            def spy(*args, name=name, method=getattr(broker, name), **kwargs):  # noqa: B008
                calls.append((name, args[0]) if name.startswith("emit") else name)
                return method(*args, **kwargs)

            setattr(broker, name, spy)

    run([Callbacks()], lambda: None, patch=patch, on_success="other")
    assert {("emit_before", "process_message"), ("emit_after", "process_message"), "consume", "enqueue"} <= {
        *calls
    }


def test_the_worker_calls_whatever_get_actor_returns_right_after_the_before_hooks():
    calls = []

    def patch(broker):
        broker.get_actor = lambda name, get=broker.get_actor: (
            StandIn(get(name), lambda: calls.append("stand-in")) if calls == ["before"] else get(name)
        )

    before = hooks(before_process_message=lambda message: calls.append("before"))
    run([before], lambda: calls.append("actor"), patch=patch)
    assert calls == ["before", "stand-in"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_interrupt_at_the_ack_ends_the_thread_and_another_can_be_added():
    broker = StubBroker(middleware=[hooks(before_ack=raising(Interrupt))])
    dramatiq.actor(print, broker=broker).send()
    worker = Worker(broker, worker_threads=1, worker_timeout=10)
    worker.start()
    [thread] = worker.workers
    thread.join(10)
    assert (thread.is_alive(), thread.running, worker.work_queue.unfinished_tasks) == (False, True, 1)
    worker._add_worker()
    wait_until(lambda: worker.workers[1].running)
    worker.stop()


def test_a_message_marked_failed_passes_the_actor_by_and_can_still_be_acked():
    runs = []
    mark = hooks(
        before_process_message=lambda message: message.fail(),
        after_process_message=lambda message, result: setattr(message, "failed", False),
    )
    broker, _ = run([mark], lambda: runs.append(1))
    assert (runs, broker.dead_letters) == ([], [])


def test_on_failure_fires_for_an_interrupt_too():
    failures = []
    run(
        [Callbacks()],
        raising(Interrupt),
        other=lambda _, error: failures.append(error["type"]),
        on_failure="other",
    )
    assert failures == ["Interrupt"]


def test_results_stores_none_for_a_skip_and_a_failure_only_after_the_nack():
    backend, before_nack = StubBackend(), []
    _, skipped = run([Results(backend=backend)], raising(SkipMessage), store_results=True)
    assert skipped.get_result(backend=backend) is None

    def look(message):
        with pytest.raises(ResultMissing):
            message.get_result(backend=backend)
        before_nack.append("missing")

    middleware = [Results(backend=backend), Retries(max_retries=0), hooks(before_nack=look)]
    _, failed = run(middleware, raising(RuntimeError), store_results=True)
    with pytest.raises(ResultFailure):
        failed.get_result(backend=backend)
    assert before_nack == ["missing"]


def test_age_limit_fails_an_old_message_before_later_middleware_see_it():
    seen = []
    later = hooks(before_process_message=seen.append, after_skip_message=lambda message: seen.append("skip"))
    broker, _ = run([AgeLimit(), later], print, max_age=1, patch=lambda _: time.sleep(0.005))
    assert (seen, len(broker.dead_letters)) == (["skip"], 1)


def test_a_follow_up_that_cannot_be_sent_is_dropped_and_the_job_acked():
    def patch(broker):
        broker.enqueue = raising(ConnectionError)

    broker, _ = run([Retries()], raising(RuntimeError), patch=patch)
    assert (broker.dead_letters, broker.queues["default.DQ"].qsize()) == ([], 0)


def test_retries_counts_in_place_and_retries_a_message_that_was_failed():
    attempts = []

    def fail_it(message):
        attempts.append(message.options)
        if len(attempts) == 1:
            message.fail()
            raise MiddlewareError

    run([Retries(min_backoff=1), hooks(before_process_message=fail_it)], print)
    assert [options["retries"] for options in attempts] == [1, 1]


def test_the_stub_broker_enqueues_the_callers_own_object():
    broker = StubBroker(middleware=[])
    message = dramatiq.actor(print, broker=broker).message()
    assert broker.enqueue(message) is message


def test_an_interrupt_waits_behind_a_system_call():
    entered, release, landed = threading.Event(), threading.Lock(), threading.Event()

    def blocked():
        try:
            entered.set()
            release.acquire()
            time.sleep(0)
        except Interrupt:
            landed.set()

    release.acquire()
    (thread := threading.Thread(target=blocked)).start()
    entered.wait()
    # The thread can give up the GIL in `set`, where the interrupt would land at once.
    acquiring = blocked.__code__.co_firstlineno + 3
    wait_until(lambda: sys._current_frames()[thread.ident].f_lineno == acquiring)
    time.sleep(0.1)
    raise_thread_exception(thread.ident, Interrupt)
    assert not landed.wait(0.1)
    release.release()
    assert landed.wait(10)


def test_a_redis_redelivery_is_the_same_stored_copy(redis_url):
    def consumer(**options):
        broker = RedisBroker(url=redis_url, middleware=[], **options)
        return broker, broker.consume("default", timeout=10)

    broker, first = consumer(maintenance_chance=0)
    message = dramatiq.actor(print, broker=broker).message()
    assert len({broker.enqueue(message).options["redis_message_id"] for _ in range(2)}) == 2
    held = next(first)
    acks = f"dramatiq:__acks__.{broker.broker_id}.default"
    assert broker.client.smembers(acks) == {held.options["redis_message_id"].encode()}
    assert (broker.heartbeat_timeout, consumer()[0].maintenance_chance) == (60_000, 1000)

    _, second = consumer(heartbeat_timeout=1, maintenance_chance=1_000_000)
    second.ack(next(second))
    again = wait_until(lambda: next(second))
    assert again.options == held.options and not hasattr(again, "redelivered")
    second.ack(again)
    first.nack(held)
    assert broker.client.keys("dramatiq:default*") == []


def test_a_redis_consumer_forgets_its_delayed_messages_after_a_connection_error(monkeypatch):
    monkeypatch.setattr("dramatiq.worker.CONSUMER_RESTART_DELAY_SECS", 0.05)
    with RedisServer() as server, Proxy(server.port) as proxy:
        broker = RedisBroker(url=proxy.url(server.url), middleware=[])
        dramatiq.actor(print, broker=broker).send_with_options(delay=60_000)
        worker = Worker(broker, worker_threads=1, worker_timeout=10)
        worker.start()
        thread = worker.consumers["default.DQ"]
        wait_until(lambda: thread.delay_queue.unfinished_tasks)
        before = thread.delay_queue
        proxy.cut()
        wait_until(lambda: thread.delay_queue is not before)
        proxy.heal()
        worker.stop()
        assert type(thread).__name__.endswith("ConsumerThread")
        assert broker.client.scard(f"dramatiq:__acks__.{broker.broker_id}.default.DQ") == 1
