"""The orders of writes that lose a job in one row per message id, step by step on the real brokers."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from importlib import import_module

import pytest
from dramatiq import Message

from dramatiq_fence.compat import brokers, row_consumers, rows
from dramatiq_fence.model import identity
from tests.support.notes import wait_until

from .postgres_brokers import PACKAGES, Queue


@pytest.fixture(params=PACKAGES)
def queue(request, postgres_url):
    return Queue(request.param, postgres_url, "my jobs", "app_")


@pytest.fixture
def broker(queue):
    options = {"listen": False} if queue.package == "dramatiq_postgres" else {}
    kind = import_module(queue.package).PostgresBroker
    with closing(kind(url=queue.url, schema="my jobs", prefix="app_", middleware=[], **options)) as broker:
        yield broker
    for module in "broker", "results":  # Two of the packages keep the table's name in a global.
        sys.modules[f"{queue.package}.{module}"].QUERIES.build_queries("dramatiq", "")


@pytest.fixture
def keeper(broker):
    return rows.Rows(broker)


@pytest.fixture
def consume(broker, keeper, monkeypatch):
    # No look for lost messages by chance: a row has to be announced.
    monkeypatch.setattr(sys.modules[type(broker).__module__], "randint", lambda *_: 1, raising=False)
    with ExitStack() as stack:

        def consume():
            inner = broker.consume("default", prefetch=10, timeout=20)
            return stack.enter_context(closing(row_consumers.checked(inner, keeper, lambda _: True)))

        yield consume


def fetch(consumer):
    return wait_until(lambda: next(consumer), 10, "a message")


def job(**options):
    return Message("default", "job", (), {}, options)


@pytest.mark.parametrize("reply", ["ack", "nack"])
def test_a_stale_reply_leaves_a_later_copy_that_another_worker_has_fetched(broker, queue, consume, reply):
    message, first = broker.enqueue(job()), consume()
    stale = fetch(first)
    queue.let_go()
    retry = broker.enqueue(message.copy(options={"retries": 1}))
    assert fetch(consume()) == retry
    getattr(first, reply)(stale)
    assert queue.messages("consumed") == [retry]
    assert not first.in_processing


def test_a_stale_requeue_does_not_resend_a_dead_letter(broker, queue, consume):
    dead, first = broker.enqueue(job()), consume()
    stale = fetch(first)
    queue.let_go()
    second = consume()
    second.nack(fetch(second))
    third, other = consume(), broker.enqueue(job())
    third.requeue([stale, fetch(third)])
    assert [letter.message_id for letter in queue.letters()] == [dead.message_id]
    assert queue.messages("queued") == [other]


def test_a_requeued_message_goes_to_another_worker_while_the_first_lives(broker, consume):
    message, first, second = broker.enqueue(job()), consume(), consume()
    fetched = fetch(first)
    assert next(second) is None
    first.requeue([fetched])
    assert fetch(second) == message


def test_a_copy_that_was_enqueued_before_the_ack_is_delivered(broker, keeper, consume):
    message, consumer = broker.enqueue(job()), consume()
    fetched = fetch(consumer)
    copy = keeper.enqueue(broker.enqueue, None, identity.with_nonce(message))
    early = next(consumer)
    consumer.ack(fetched)
    assert (early or fetch(consumer)) == copy


def test_a_closed_consumer_leaves_no_lock_in_the_pool(broker, queue, consume):
    broker.enqueue(job())
    consumer = consume()
    fetch(consumer)
    consumer.close()
    ours = "database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    wait_until(lambda: not queue.run(f"SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND {ours}"), 5)


@pytest.mark.parametrize(
    "later",
    [
        lambda message: message.copy(options={"retries": 1}),
        lambda message: identity.with_identity(message, "its next run"),
        lambda message: message.copy(options={rows.LETTER: "resent"}),
        lambda message: message.copy(options={identity.WAKES: ["run", 1]}),
    ],
    ids=["retry", "sent by itself", "resend", "the end of a snooze"],
)
def test_a_copy_gets_a_spare_row_beside_a_later_message(broker, keeper, queue, consume, later):
    message = job()
    kept, copy = broker.enqueue(later(message)), identity.with_nonce(message)
    assert keeper.enqueue(broker.enqueue, None, copy) == copy
    consumer = consume()
    fetched = [fetch(consumer), fetch(consumer)]
    assert kept in fetched
    consumer.nack(fetched[fetched.index(copy)])
    assert queue.waiting() == [kept]
    (letter,) = queue.letters()
    broker.enqueue(letter)
    resent = fetch(consumer)
    assert (resent.message_id, resent.actor_name) == (message.message_id, "job")
    assert not brokers.describe(resent).redelivered


def test_a_delivery_that_puts_its_job_back_leaves_the_retry_that_it_has_sent(broker, keeper, queue, consume):
    message = broker.enqueue(job())
    fetched = fetch(consume())
    for copy in (message.copy(options={"retries": 1}), identity.copy_of_ours(message, {})):
        keeper.enqueue(broker.enqueue, fetched, identity.with_nonce(copy))
    assert sorted(map(identity.attempt_of, queue.waiting())) == [0, 1]


def test_writers_that_race_for_a_missing_row_all_keep_their_message(broker, keeper, queue):
    sent = [identity.with_identity(message, n) for message in [job() for _ in range(20)] for n in range(4)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda message: keeper.enqueue(broker.enqueue, None, message), sent))
    assert len(queue.waiting()) == len(sent)


def test_a_release_whose_writes_cannot_be_checked_is_a_finding(broker, monkeypatch):
    assert not brokers.findings(broker)
    monkeypatch.delattr(sys.modules[type(broker).__module__], "transaction")
    (finding,) = brokers.findings(broker)
    assert "one row per message id" in finding[0]
    assert rows.Rows(broker).table is None
