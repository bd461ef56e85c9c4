"""retry and forget."""

import pytest

from dramatiq_fence.cli import changes, reports
from dramatiq_fence.cli.exits import Refused
from dramatiq_fence.ledger import records
from dramatiq_fence.model import identity
from tests.support.notes import wait_until
from tests.support.proxy import Proxy
from tests.support.servers import RedisServer

from .conftest import Cli

GATE = [["gate", "go"]]


def stall(fleet, **options):
    """A job that loses two workers, so that its kept body is a rescuer's copy. A third worker is left."""
    message = fleet.send("a", GATE, GATE, [], max_stalls=1, **options)
    for run in (1, 2):
        worker = fleet.worker(fence={"lease_ttl": 1000, "journal": False})
        fleet.notes.wait("start", count=run)
        worker.kill()
    fleet.worker()
    fleet.wait_event("job_stalled")
    return message


def test_retry_runs_a_stalled_job_once_more(make_fleet):
    fleet = make_fleet()
    cli, message = Cli(fleet), stall(fleet)
    # Sent as it is, that copy would be taken for a duplicate.
    assert identity.NONCE.encode() in records.find(fleet.store(), message.message_id)[1].entry.body

    assert cli.json("retry", message.message_id)["state"] == "stalled"
    fleet.notes.wait("on_success")
    assert [(note["token"], note["stalls"]) for note in fleet.notes.of("start")] == [(1, 0), (2, 1), (3, 0)]
    wait_until(lambda: fleet.fence.record(message).settled)
    assert "only a stalled one" in cli("retry", message.message_id, code=4).stderr
    fleet.broker.enqueue(fleet.dead_letters()[0])
    fleet.wait_event("job_already_completed", state="completed")
    assert fleet.notes.count("start") == 3


def test_a_retry_that_the_broker_does_not_take_can_be_made_again(make_fleet, sqlite_url):
    with RedisServer() as broker, Proxy(broker.port) as proxy:
        fleet = make_fleet(broker.url, fence={"store": sqlite_url, "lease_ttl": 1000})
        cli, worker = Cli(fleet), fleet.worker()
        message = fleet.send("a", GATE, [], max_stalls=0)
        fleet.notes.wait("start")
        worker.kill()
        fleet.worker()
        fleet.wait_event("job_stalled")

        proxy.silence()
        through_proxy = {"broker_url": proxy.url(broker.url), "options": ["--timeout", "500"]}
        assert "did not answer" in cli("retry", message.message_id, code=5, **through_proxy).stderr
        assert proxy.dropped_bytes
        cli("retry", message.message_id)
        fleet.notes.wait("on_success")


def test_a_job_under_a_live_lease_is_neither_retried_nor_forgotten(fleet, cli):
    fleet.worker()
    message = fleet.send("a", GATE)
    fleet.notes.wait("start")
    for args in (["retry"], ["forget"], ["forget", "--force"]):
        assert "live lease" in cli(*args, message.message_id, code=4).stderr
    assert fleet.fence.record(message).state == "running"
    assert fleet.unacked() == 1


def test_forget_drops_the_record_with_its_steps_alias_and_idempotency_key(on_each_store):
    fleet, cli = on_each_store
    fleet.worker()
    session = fleet.store()
    message = fleet.message("a", [["step", "charge"]], idempotency_key="order-1")
    message = identity.with_identity(message, "as a follow-up has")
    key = identity.job_key(message)
    fleet.broker.enqueue(message)
    fleet.drain()
    keys = [
        key,
        identity.alias_key(message.message_id),
        records.Seen.of(session.get(key)).entry.idempotency_pointer,
    ]
    wait_until(lambda: all(map(session.get, keys)))
    assert session.steps(key)

    assert cli.json("forget", message.message_id)["key"] == key
    assert not any(map(session.get, keys))
    assert not session.steps(key)
    fleet.broker.enqueue(message)
    fleet.drain()
    assert fleet.notes.count("start") == fleet.notes.count("paid") == 2
    session.close()


def test_forget_leaves_an_idempotency_key_that_another_job_has_taken(fleet, cli):
    fleet.worker()
    failed = fleet.send("a", [["raise", "declined"]], [], idempotency_key="order-1")
    fleet.drain()
    fleet.send("a", [["raise", "declined"]], [], idempotency_key="order-1")
    fleet.drain()
    cli("forget", failed.message_id)
    fleet.send("a", [["raise", "declined"]], [], idempotency_key="order-1")
    fleet.wait_event("job_already_completed", reason="idempotency-key")
    assert fleet.notes.count("start") == 2


def test_an_unsettled_job_is_forgotten_only_by_force_and_then_waits_for_the_broker(on_each_store):
    fleet, cli = on_each_store
    worker = fleet.worker()
    message = fleet.send("a", GATE, [])
    fleet.notes.wait("start")
    worker.kill()
    fleet.expire_leases()

    assert "needs no retry" in cli("retry", message.message_id, code=4).stderr
    assert "nobody rescues it" in cli("forget", message.message_id, code=4).stderr
    cli("forget", message.message_id, "--force")
    session = fleet.store()
    assert session.holders() == {}
    session.close()
    fleet.worker()
    assert fleet.redeliver() == 1
    fleet.notes.wait("on_success")
    assert [(note["token"], note["stalls"]) for note in fleet.notes.of("start")] == [(1, 0), (1, 0)]


def test_forget_leaves_a_record_that_was_claimed_after_it_was_read(fleet):
    fleet.worker()
    message = fleet.send("a", [["raise", "declined"]], GATE)
    fleet.drain()
    session = fleet.store()
    found = reports.Found(*records.find(session, message.message_id), None)
    fleet.broker.enqueue(message)
    fleet.notes.wait("start", count=2)
    with pytest.raises(Refused, match="changed just now"):
        changes.forget(session, found, force=True)
    assert fleet.fence.record(message).state == "running"
