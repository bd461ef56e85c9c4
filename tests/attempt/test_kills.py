"""Checkpoints, snoozes and sends in worker processes that are killed, stopped or of the released version."""

import json
import time
from collections import Counter
from functools import partial

import psycopg
import pytest
from dramatiq import Message

from tests.cli.conftest import command
from tests.support.fleet import ROOT
from tests.support.notes import wait_until
from tests.support.released import released_code, start_worker

from . import orms

APP = "tests.attempt.app"
DIE, WAIT, DECLINE = ["die"], ["wait"], ["decline"]
ACTORS = ["long_job", "async_long_job"]


@pytest.fixture
def make_fleet(make_fleet):
    return partial(make_fleet, app=APP)


@pytest.fixture
def released(tmp_path_factory):
    return released_code(tmp_path_factory)


def seen(fleet, field, job=None):
    return [note[field] for note in fleet.notes.of("start", job)]


def children(fleet):
    return Counter(note["job"] for note in fleet.notes.of("mark"))


def run_until_death(fleet, **settings):
    """The worker has one thread, so that its death cuts no child short, which would rightly run again."""
    worker = fleet.worker(threads=1, wait=False, **settings)
    fleet.notes.wait("died")
    worker.kill()  # Dramatiq's main process would wait 30 s for a child that died while it booted.


def finish(fleet, ending="on_success"):
    """Replace dead workers until the job has ended, and then deliver what they had not acked."""
    fleet.keep_alive_until(lambda: fleet.notes.count(ending), count=1)
    fleet.redeliver()
    fleet.drain()


def delayed_copy_when_due(fleet):
    """Return the one delayed message, as a worker would enqueue it when its time has come."""
    [delayed] = map(Message.decode, fleet.broker.client.hvals("dramatiq:default.DQ.msgs"))
    due = delayed.copy(queue_name="default")
    del due.options["eta"]
    return due


def show(fleet, message, *args, code=ROOT):
    # `python -m` looks in the current folder first.
    return command(
        f"{APP}:setup", "show", message.message_id, *args, env=fleet.environment(), cwd=code
    ).stdout


@pytest.mark.parametrize(
    ("store_url", "actor"),
    [("redis", "long_job"), ("postgres", "async_long_job"), ("sqlite", "long_job")],
    indirect=["store_url"],
)
def test_progress_and_sends_survive_a_kill_and_a_hand_over(make_fleet, store_url, actor):
    fleet = make_fleet(fence={"store": store_url})
    send = ["send", "receipt"]
    scripts = [["checkpoint", 1], send, DIE], [send, ["checkpoint", 2], WAIT], [send]
    fleet.send("a", *scripts, actor=actor, drain_timeout=0)
    run_until_death(fleet)
    second = fleet.worker()
    fleet.notes.wait("waiting")
    assert second.stop() == 0
    finish(fleet)
    assert (seen(fleet, "progress"), seen(fleet, "stalls")) == ([None, 1, 2], [0, 1, 1])
    assert (children(fleet), len(fleet.events("job_handed_over"))) == ({"receipt": 1}, 1)


def test_a_child_that_dies_with_its_parent_is_restarted_as_the_same_job(fleet):
    send = ["send slow", "child"]
    fleet.send("a", [send, WAIT], [send], actor="long_job")
    worker = fleet.worker()
    fleet.notes.wait("start", "child")
    worker.kill()
    finish(fleet)
    assert (seen(fleet, "stalls", "a"), seen(fleet, "stalls", "child")) == ([0, 1], [0, 1])
    assert fleet.notes.count("on_success", "child") == 1


@pytest.mark.parametrize(
    ("actor", "moment", "then"),
    [
        ("long_job", "before", "resumes past that line"),
        ("async_long_job", "after", "resumes past that line"),
        ("async_long_job", "before", "has no attempt left"),
    ],
)
def test_a_group_runs_once_when_its_parent_dies_in_the_middle_of_sending(make_fleet, actor, moment, then):
    fleet, last = make_fleet(), then == "has no attempt left"
    fleet.send("a", [["group", ["x", "y"]]], [], actor=actor, max_retries=0 if last else 3)
    run_until_death(fleet, die_at_enqueue=moment)
    finish(fleet, "on_failure" if last else "on_success")
    assert (fleet.notes.count("died"), children(fleet)) == (1, {"x": 1, "y": 1, "all done": 1})
    assert fleet.notes.count("start") == (1 if last else 2)


@pytest.mark.parametrize(
    ("kind", "final"), [("django proxy", True), ("AsyncSession", True), ("Session", False)]
)
def test_a_send_in_a_block_is_made_though_the_worker_dies_right_after_the_commit(
    make_fleet, postgres_url, kind, final
):
    pytest.importorskip("django" if kind in orms.DJANGO else "sqlalchemy")
    fleet = make_fleet(fence={"store": postgres_url})
    with psycopg.connect(postgres_url, autocommit=True) as db:
        db.execute(orms.SCHEMA)
        fleet.send("a", [["order", {"kind": kind, "final": final}]], [], actor=ACTORS[kind == "AsyncSession"])
        run_until_death(fleet, die_at_enqueue="before")
        assert db.execute("SELECT name FROM orders").fetchall() == [("order",)]
        assert (fleet.notes.count("died"), children(fleet)) == (1, {})
        finish(fleet)
        assert db.execute("SELECT name FROM orders").fetchall() == [("order",)]
    assert (children(fleet), seen(fleet, "progress")) == (
        {"receipt": 1},
        [None] if final else [None, "ordered"],
    )


def test_only_a_changed_checkpoint_forgives_a_stall(fleet):
    # With max_stalls=1 the second run is the last, unless the first is forgiven.
    scripts = [[["checkpoint", value], DIE] for value in (1, 2, 2, 2, 2)]
    fleet.send("a", *scripts, [], actor="long_job", max_stalls=1)
    fleet.keep_alive_until(
        lambda: fleet.notes.count("on_failure") or fleet.notes.count("on_success"), count=1
    )
    assert (seen(fleet, "stalls"), fleet.notes.count("on_failure", type="JobStalled")) == ([0, 1, 2, 3], 1)


def test_show_says_until_when_a_job_sleeps_and_the_released_command_still_works(fleet, released):
    script = [["checkpoint", {"row": 7}], ["send", "receipt"], ["snooze", 3_600_000]]
    message = fleet.send("a", script, actor="long_job")
    fleet.worker()
    snoozed = fleet.wait_event("job_snoozed")
    report = json.loads(show(fleet, message, "--json"))
    assert report["standing"] == "snoozed"
    began = fleet.notes.wait("start")["at"]
    assert began * 1000 - 1 <= report["sleeps_until"] - 3_600_000 <= snoozed["at"] * 1000 + 1
    assert "until" in show(fleet, message)
    old = json.loads(show(fleet, message, "--json", "--values", code=released))
    assert ("sleeps_until" in old, old["message_id"]) == (False, message.message_id)


def test_a_job_wakes_on_time_though_the_worker_that_held_its_delayed_copy_was_killed(fleet):
    fleet.send("a", [["snooze", 1500]], [], actor="long_job", max_retries=0)
    first = fleet.worker()
    fleet.wait_event("job_snoozed")
    wait_until(lambda: list(fleet.broker.client.scan_iter("dramatiq:__acks__.*.default.DQ")))
    first.kill()
    fleet.worker()
    fleet.notes.wait("on_success")
    began, woke = seen(fleet, "at")
    assert (woke - began >= 1.499, seen(fleet, "stalls")) == (True, [0, 0])


def test_the_copy_of_a_snooze_that_a_kill_cut_short_does_not_run_the_finished_job_again(fleet):
    message = fleet.send("a", [["snooze", 3_600_000]], [], actor="long_job", record_ttl=100)
    run_until_death(fleet, die_at_enqueue="after", of="long_job")
    due = delayed_copy_when_due(fleet)
    fleet.worker()
    fleet.notes.wait("on_success")
    wait_until(lambda: (record := fleet.fence.record(message)) is None or record.settled)
    time.sleep(0.2)  # The snooze is longer than the record_ttl.
    fleet.broker.enqueue(due)
    wait_until(lambda: fleet.unacked() == 1, what="only the delayed copy to be left")
    assert (fleet.notes.count("died"), fleet.notes.count("start")) == (1, 2)


@pytest.mark.parametrize("duplicate", [False, True], ids=["its own copy", "a duplicate first"])
def test_a_released_worker_runs_a_snoozed_job_and_keeps_its_progress_and_sends(fleet, released, duplicate):
    notes, send = fleet.notes, ["send", "receipt"]
    scripts = [["checkpoint", 7], send, ["snooze", 3_600_000]], [DECLINE], [send]
    message = fleet.send("a", *scripts, actor="long_job", max_retries=0)
    new = fleet.worker()
    fleet.wait_event("job_snoozed")
    notes.wait("mark")
    assert new.stop() == 0

    old, due = start_worker(fleet, released), delayed_copy_when_due(fleet)
    fleet.broker.enqueue(message if duplicate else due)
    notes.wait("on_failure")
    wait_until(fleet.dead_letters)
    if duplicate:  # Only now: a duplicate that came after the dead letter would rightly be a resend.
        fleet.broker.enqueue(due)
    wait_until(lambda: fleet.unacked() == 1, what="only the delayed copy to be left")
    assert (old.stop(), notes.count("start", pid=old.pid)) == (0, 1)

    fleet.broker.enqueue(fleet.dead_letters()[0])
    fleet.worker()
    notes.wait("on_success")
    assert (seen(fleet, "progress"), children(fleet)) == ([None, "unknown", 7], {"receipt": 1})


def test_a_pending_send_survives_a_released_workers_rewriting_the_record(fleet, released):
    scripts = [["checkpoint", 7], ["send", "receipt"]], [WAIT], []
    fleet.send("a", *scripts, actor="long_job")
    run_until_death(fleet, die_at_enqueue="before")
    old = start_worker(fleet, released)
    fleet.notes.wait("waiting", pid=old.pid)
    old.kill()
    assert (fleet.notes.count("died"), children(fleet)) == (1, {})
    finish(fleet)
    assert (seen(fleet, "progress"), children(fleet)) == ([None, "unknown", 7], {"receipt": 1})
