"""Why the fence refuses dramatiq-postgres as the broker. The first two tests pin its behaviour."""

from contextlib import closing

import psycopg
import pytest
from dramatiq import Message

dramatiq_postgres = pytest.importorskip("dramatiq_postgres")


@pytest.fixture
def database(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        dramatiq_postgres.init(connection.cursor())
        yield connection


@pytest.fixture
def broker(database, postgres_url):
    with closing(dramatiq_postgres.PostgresBroker(url=postgres_url, listen=False)) as broker:
        yield broker


def rows(database):
    return database.execute(
        "SELECT state::text, message->'options'->'retries' FROM dramatiq.queue"
    ).fetchall()


def test_a_copy_of_a_job_overwrites_its_retry(broker, database):
    message = Message("default", "job", (), {}, {"retries": 0})
    broker.enqueue(message.copy(options={"retries": 1}), delay=60_000)
    broker.enqueue(message, delay=250)
    assert rows(database) == [("queued", 0)]


def test_an_ack_deletes_the_copy_that_another_worker_has_fetched(broker, database):
    message = broker.enqueue(Message("default", "job", (), {}, {"retries": 0}))
    with closing(broker.consume("default")) as first, closing(broker.consume("default")) as second:
        delivery = next(first)
        broker.enqueue(message)
        assert next(second).message_id == message.message_id
        first.ack(delivery)
    assert rows(database) == []


def test_a_worker_refuses_to_boot_and_says_why(database, postgres_url, make_fleet):
    fleet = make_fleet(postgres_url, fence=None)
    fleet.send("a", retries=0)
    fleet.config["fence"] = {"store": postgres_url, "journal": False}
    worker = fleet.worker()
    assert not worker.running
    assert worker.main.returncode != 0
    assert "one row per message id" in worker.log
    assert rows(database) == [("queued", 0)]
