"""A message that is delivered more than once, to CLI workers on a real Redis."""

import json
import time

import dramatiq
import pytest
import redis
from dramatiq.results import ResultFailure, ResultMissing

from tests.support.notes import wait_until

GATE = [["gate", "go"]]


@pytest.mark.parametrize("fence_first", [False, True])
def test_a_completed_job_is_not_run_again(make_fleet, fence_first):
    fleet = make_fleet(fence_first=fence_first)
    worker = fleet.worker()
    message = fleet.send("a")
    fleet.drain()
    assert "dramatiq_fence" not in worker.log
    fleet.broker.enqueue(message)
    fleet.wait_event("job_already_completed")
    fleet.drain()

    assert fleet.notes.count("start") == fleet.notes.count("on_success") == 1
    assert fleet.result(message) == f"a by {worker.pid}"
    assert "was skipped" not in worker.log


def test_a_completed_job_does_not_fail_when_it_comes_again_past_its_max_age(fleet):
    worker = fleet.worker()
    message = fleet.send("a", max_age=2000)
    fleet.notes.wait("on_success")
    wait_until(lambda: time.time() * 1000 > message.message_timestamp + 2000)
    fleet.broker.enqueue(message)
    fleet.wait_event("job_already_completed")
    fleet.drain()

    assert fleet.notes.count("start") == fleet.notes.count("on_success") == 1
    assert fleet.result(message) == f"a by {worker.pid}"
    assert not fleet.dead_letters()


def test_a_duplicate_in_a_group_does_not_release_its_barrier(fleet):
    worker = fleet.worker()
    group = dramatiq.group([fleet.message("quick"), fleet.message("slow", GATE)], broker=fleet.broker)
    group.add_completion_callback(fleet.message("group done", actor="mark"))
    sent = []
    fleet.broker.middleware[0].after_enqueue = lambda broker, message, delay: sent.append(message)
    group.run()
    fleet.notes.wait("on_success", "quick")
    fleet.broker.enqueue(sent[0])
    fleet.wait_event("job_already_completed")
    wait_until(lambda: fleet.unacked() == 1)
    assert fleet.notes.count("mark") == 0

    fleet.notes.open_gate("go")
    fleet.drain()
    assert fleet.notes.count("mark") == 1
    assert fleet.notes.count("start", "quick") == fleet.notes.count("on_success", "quick") == 1
    assert fleet.result(group.children[0]) == f"quick by {worker.pid}"
    assert fleet.fence.record(group.children[0]).state == "completed"


def test_a_duplicate_waits_and_the_job_completes_though_its_holder_is_killed(fleet):
    holder = fleet.worker()
    message = fleet.send("a", GATE, [])
    fleet.notes.wait("start")
    other = fleet.worker()
    assert fleet.redeliver() == 1
    fleet.wait_event("job_deferred", count=2)
    assert fleet.notes.count("start") == 1
    holder.kill()

    def stored():
        try:
            return [fleet.result(message)]
        except ResultMissing:
            return None

    assert wait_until(stored) == [f"a by {other.pid}"]
    fleet.notes.wait("on_success")
    assert [(note["token"], note["stalls"]) for note in fleet.notes.of("start")] == [(1, 0), (2, 1)]
    assert fleet.notes.count("on_failure") == 0


def test_the_deferred_copy_keeps_the_job_when_the_store_loses_everything(make_fleet, redis_url):
    fleet = make_fleet(fence={"store": redis_url})
    holder = fleet.worker(threads=1)
    fleet.send("a", GATE, [])
    fleet.notes.wait("start")
    fleet.worker()
    holder.freeze()
    assert fleet.redeliver() == 1
    fleet.wait_event("job_deferred")
    holder.kill()
    redis.Redis.from_url(redis_url).flushdb()
    fleet.redeliver()
    fleet.notes.wait("on_success")


@pytest.mark.parametrize("delay", [None, 10])
def test_an_actor_that_enqueues_its_own_message_runs_each_time(fleet, delay):
    fleet.worker()
    again = [["again", delay]]
    message = fleet.send("poll", again, again, again, [])
    fleet.notes.wait("on_success", count=4)
    fleet.drain()
    assert fleet.notes.count("start") == fleet.notes.count("on_success") == 4
    assert fleet.fence.record(message).state == "completed"


def test_a_pipeline_that_holds_one_message_twice_runs_both(fleet):
    fleet.worker()
    step = fleet.message("twice", pipe_ignore=True)
    last = fleet.message("last", actor="mark")
    dramatiq.pipeline([step, step, last], broker=fleet.broker).run()
    fleet.drain()
    assert fleet.notes.count("start", "twice") == 2
    assert fleet.notes.count("mark") == 1
    assert fleet.fence.record(last).actor_name == fleet.fence.record(last.message_id).actor_name == "mark"


def test_a_replayed_dead_letter_runs(fleet):
    fleet.worker()
    fail = [["raise", "down"]]
    message = fleet.send("a", fail, fail, fail, [], max_retries=1)
    fleet.drain()
    with pytest.raises(ResultFailure, match="down"):
        fleet.result(message)
    [letter] = fleet.dead_letters()

    fleet.broker.enqueue(letter)
    fleet.drain()
    assert fleet.notes.count("start") == fleet.notes.count("on_failure") == 3
    fleet.broker.enqueue(fleet.dead_letters()[0])
    fleet.drain()
    assert [note["token"] for note in fleet.notes.of("start")] == [1, 2, 3, 4]
    assert fleet.notes.count("on_success") == 1
    assert len(fleet.events("job_lost_lock_record_rejected", reason="failed")) == 2


def test_a_job_that_fails_after_its_duplicate_took_the_stored_copy_is_still_dead_lettered(fleet):
    fleet.worker()
    fleet.send("a", [*GATE, ["raise", "declined"]])
    fleet.notes.wait("start")
    assert fleet.redeliver() == 1
    fleet.wait_event("job_deferred")
    fleet.notes.open_gate("go")
    fleet.drain()

    assert fleet.notes.count("start") == fleet.notes.count("on_failure") == 1
    [letter] = fleet.dead_letters()
    fleet.broker.enqueue(letter)
    fleet.notes.wait("start", count=2)


def test_a_job_that_skipped_itself_is_not_run_again(fleet):
    fleet.worker()
    message = fleet.send("a", [["raise", "skip"]])
    fleet.drain()
    fleet.broker.enqueue(message)
    fleet.wait_event("job_already_completed", state="stopped")
    assert fleet.notes.count("start") == 1
    assert fleet.result(message) is None


@pytest.mark.parametrize("missing", ["message_id", "message_timestamp"])
def test_a_copy_is_the_same_job_if_its_sender_left_a_field_to_dramatiq(make_fleet, missing):
    fleet = make_fleet(fence={"clock_tolerance": 0})
    for name in ("first", "prefetched"):
        decoy = {"redis_message_id": name, missing: "of another message"}
        fields = fleet.message(name, [["sleep", 0.01], ["snooze", 1]], [], **decoy).asdict()
        del fields[missing]
        fleet.broker.do_enqueue("default", name, json.dumps(fields))
    fleet.worker()
    fleet.notes.wait("on_success", count=2)
    assert sorted(note["token"] for note in fleet.notes.of("start")) == [1, 1, 2, 2]
