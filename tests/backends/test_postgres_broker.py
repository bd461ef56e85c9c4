"""Real workers with PostgreSQL alone, as the store and as a broker that keeps one row per message id."""

import json
import subprocess
import sys

import pytest

from dramatiq_fence.compat import rows
from tests.support import preloaded
from tests.support.fleet import QUICK, ROOT, TTL
from tests.support.notes import wait_until

from .postgres_brokers import PACKAGES, Queue

FAIL, DECLINE = ["raise", "no"], ["raise", "declined"]
only_iddqueue = pytest.mark.parametrize("queue", ["iddqueue"], indirect=True)


@pytest.fixture(params=PACKAGES)
def queue(request, postgres_url):
    return Queue(request.param, postgres_url)


@pytest.fixture
def fleet(queue, make_fleet):
    options = {"iddqueue": {"queue_control": True}, "dramatiq_postgres": {"poll_interval": 0.1}}
    fleet = make_fleet(
        queue.url, fence={"store": queue.url}, package=queue.package, broker=options.get(queue.package, {})
    )
    if queue.package == "dramatiq_pg":  # It waits in whole seconds, and would spin.
        start = fleet.worker
        fleet.worker = lambda **settings: start(env=QUICK | {"dramatiq_worker_timeout": "1000"}, **settings)
    return fleet


def command(fleet, *arguments):
    done = preloaded.run([sys.executable, "-m", *arguments], env=fleet.environment(), cwd=ROOT)
    assert done.returncode == 0, done.stderr


def kill(worker, queue):
    worker.kill()
    if queue.package == "dramatiq_postgres":
        queue.let_go()  # A callback that the worker had only fetched would wait a minute for the reaper.


def hooks(fleet, name):
    return [note["hook"] for note in fleet.notes.of("hook", name)]


def test_without_faults_rows_results_and_hooks_are_those_of_plain_dramatiq(fleet, queue):
    def observe(prefix, **settings):
        worker = fleet.worker(**settings)
        sent = [
            fleet.send(prefix + "completes"),
            fleet.send(prefix + "is delayed", delay=50),
            fleet.send(prefix + "is retried", [FAIL], []),
            fleet.send(prefix + "is declined", [DECLINE]),
            fleet.send(prefix + "fails", [FAIL], max_retries=1),
            fleet.send(prefix + "is skipped", [["raise", "skip"]]),
            fleet.send(prefix + "sends itself", [["again", 1500]], []),
        ]
        if queue.package == "dramatiq_postgres":  # The other two fetch the first at once, and keep it.
            sent.append(fleet.send(prefix + "sends itself twice", [["again", 60_000], ["again", 1500]], []))
        queue.drain()
        assert worker.stop() == 0
        assert not queue.run(f"SELECT 1 FROM {queue.table} WHERE message->'options' ? %s", [rows.HOME])
        seen = []
        for message in sent:
            name = message.args[0]
            assert {note["id"] for note in fleet.notes.of("hook", name)} == {message.message_id}
            query = (
                f"SELECT state::text, queue_name, message->'options' FROM {queue.table} WHERE message_id = %s"
            )
            row = [
                (state, queue_name, sorted(key for key in options if not key.startswith("fence_")))
                for state, queue_name, options in queue.run(query, [message.message_id])
            ]
            try:
                result = str(fleet.result(message)).replace(prefix, "").replace(str(worker.pid), "")
            except Exception as error:
                result = type(error).__name__
            # Sorted: the consumer of the delay queue calls hooks too.
            seen.append((row, result, sorted(hooks(fleet, name)), fleet.notes.count("start", name)))
        return seen

    assert observe("fenced: ") == observe("plain: ", fence=None)


def test_a_cut_connection_and_one_failure_do_not_lose_the_retry(fleet, queue):
    fleet.worker()
    message = fleet.send("a", [["gate", "go"], FAIL], [], min_backoff=3000, max_backoff=3000)
    fleet.notes.wait("start", "a")
    queue.let_go()
    fleet.worker()
    fleet.wait_event("job_deferred")
    fleet.notes.open_gate("go")
    fleet.notes.wait("on_success", "a")
    queue.drain()
    assert fleet.notes.count("start", "a") == 2
    assert fleet.notes.count("on_failure", "a") == 1
    assert fleet.result(message).startswith("a by")
    assert not queue.letters()


def test_a_killed_workers_job_is_rescued(fleet, queue):
    fleet.worker()
    message = fleet.send("a", [["die"]], [])
    fleet.notes.wait("start", "a")
    fleet.worker()
    fleet.notes.wait("on_success", "a")
    queue.drain()
    assert [note["stalls"] for note in fleet.notes.of("start", "a")] == [0, 1]
    assert fleet.result(message).startswith("a by")


def test_a_rescue_finishes_a_failures_follow_ups_and_keeps_its_retry(fleet, queue):
    first = fleet.worker()
    message = fleet.send(
        "a", [FAIL], [], at={"after_process_message": "never"}, min_backoff=60_000, max_backoff=60_000
    )
    fleet.notes.wait("hook", "a", hook="after_process_message")
    kill(first, queue)
    assert [each.options["retries"] for each in queue.waiting() if each.actor_name == "job"] == [1]
    fleet.worker()
    wait_until(lambda: fleet.fence.record(message).settled and len(queue.waiting()) == 1)
    assert [(each.message_id, each.options["retries"]) for each in queue.waiting()] == [
        (message.message_id, 1)
    ]
    assert {note["id"] for note in fleet.notes.of("hook", "a")} == {message.message_id}
    assert fleet.notes.count("start", "a") == 1


def test_a_rescue_keeps_the_next_run_of_an_actor_that_sent_itself(fleet, queue):
    first = fleet.worker()
    message = fleet.send("a", [["again", 600_000]], [], at={"after_process_message": "never"})
    fleet.notes.wait("hook", "a", hook="after_process_message")
    kill(first, queue)
    (later,) = (each for each in queue.waiting() if each.actor_name == "job")
    fleet.worker()
    fleet.notes.wait("hook", "a", hook="after_ack")
    wait_until(lambda: len(queue.waiting()) <= 1)
    assert queue.waiting() == [later]
    assert fleet.result(message).startswith("a by")
    assert fleet.notes.count("start", "a") == 1


@pytest.mark.parametrize(
    ("scripts", "at"),
    [
        ([[["again", 0], DECLINE]], {}),
        ([[DECLINE]], {"after_nack": "enqueue"}),
        ([[FAIL], [FAIL]], {"after_nack": "enqueue"}),
    ],
    ids=["actor", "hook", "hook after the last retry"],
)
def test_a_nack_spares_what_the_job_has_enqueued_again(fleet, queue, scripts, at):
    fleet.worker(threads=1)
    fleet.send("a", *scripts, [], max_retries=1, at=at)
    fleet.notes.wait("on_success", "a")
    queue.drain()
    assert fleet.notes.count("start", "a") == len(scripts) + 1


def test_a_redelivery_does_not_repeat_a_failed_payment_and_a_resend_does(fleet, queue):
    """Each time, the worker dies after the record is settled, and before its nack is committed."""
    queue.run(
        "CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS"
        " 'BEGIN PERFORM pg_sleep(60); RETURN NEW; END'"
    )
    sleepers = "FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
    worker, message = fleet.worker(), fleet.message("pay", [DECLINE], max_retries=0)
    for runs in 1, 2:
        queue.run(
            f"CREATE TRIGGER hold BEFORE UPDATE ON {queue.table} FOR EACH ROW"
            " WHEN (NEW.state = 'rejected' AND OLD.state <> 'rejected') EXECUTE FUNCTION hold()"
        )
        fleet.broker.enqueue(message)
        wait_until(lambda: queue.run(f"SELECT 1 {sleepers}"))
        worker.kill()
        queue.run(f"SELECT pg_terminate_backend(pid, 5000) {sleepers}")
        queue.run(f"DROP TRIGGER hold ON {queue.table}")
        assert fleet.fence.record(message).dead_lettered
        assert not queue.letters()
        if queue.package == "dramatiq_postgres":
            queue.let_go()
        worker = fleet.worker()
        (message,) = wait_until(queue.letters)
        assert fleet.notes.count("start", "pay") == runs


def test_the_retry_command_runs_a_stalled_job(fleet, queue):
    fleet.worker()
    message = fleet.send("a", [["die"]], [], max_retries=0)
    fleet.notes.wait("start", "a")
    fleet.worker()
    fleet.wait_event("job_stalled")
    queue.drain()
    command(fleet, "dramatiq_fence", "tests.backends.app:setup", "retry", message.message_id)
    fleet.notes.wait("on_success", "a")


@only_iddqueue
def test_iddqueues_own_retry_command_is_a_resend(fleet, queue):
    fleet.worker()
    message = fleet.send("a", [FAIL], [FAIL], [], max_retries=1)
    wait_until(
        lambda: queue.letters() and not queue.run("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'")
    )
    main = "from iddqueue.cli import entrypoint; entrypoint()"
    subprocess.run([sys.executable, "-c", main, "--dsn", queue.url, "retry", message.message_id], check=True)
    fleet.notes.wait("on_success", "a")


def prefetch(fleet, queue, **options):
    """Leave a job waiting in a worker whose only thread is busy until the gate "go" opens."""
    worker = fleet.worker(threads=1)
    fleet.send("busy", [["gate", "go"]], actor="bare_job")
    fleet.notes.wait("start", "busy")
    message = fleet.send("a", **options)
    wait_until(lambda: len(queue.messages("consumed")) == 2)
    return worker, message


@only_iddqueue
@pytest.mark.parametrize("restart", [False, True])
def test_a_prefetched_job_runs_after_a_pause(fleet, queue, restart):
    worker, message = prefetch(fleet, queue, max_retries=0)
    fleet.broker.pause_queue("default")
    fleet.notes.open_gate("go")
    fleet.notes.wait("hook", "a", hook="after_ack")
    assert [json.loads(each.encode()) for each in queue.messages("queued")] == [json.loads(message.encode())]
    if restart:
        assert worker.stop() == 0
        fleet.worker()
        fleet.wait_event("job_rescued")
    fleet.broker.resume_queue("default")
    fleet.notes.wait("on_success", "a")
    assert [note["stalls"] for note in fleet.notes.of("start", "a")] == [0]
    assert fleet.result(message).startswith("a by")
    assert "after_skip_message" not in hooks(fleet, "a")


@only_iddqueue
def test_a_prefetched_job_that_is_cancelled_does_not_run(fleet, queue):
    _, message = prefetch(fleet, queue)
    assert fleet.broker.cancel(message.message_id)["status"] == "cancelled"
    fleet.notes.open_gate("go")
    fleet.notes.wait("hook", "a", hook="after_ack")
    assert not fleet.notes.of("start", "a")
    assert fleet.fence.record(message).settled
    with pytest.raises(sys.modules["iddqueue"].ResultCancelled):
        fleet.result(message)


@only_iddqueue
def test_a_dead_workers_job_that_is_cancelled_is_settled_without_a_run(fleet, queue):
    first = fleet.worker()
    message = fleet.send("a", [["gate", "never"]], [])
    fleet.notes.wait("start", "a")
    first.kill()
    fleet.broker.enqueue(message)  # As a redelivery does, this makes it a job that has not started.
    assert fleet.broker.cancel(message.message_id)["status"] == "cancelled"
    fleet.worker()
    wait_until(lambda: fleet.fence.record(message).settled)
    queue.drain()
    assert fleet.notes.count("start", "a") == 1


@only_iddqueue
def test_the_refused_result_of_a_cancelled_job_holds_up_no_thread(fleet, queue):
    fleet.worker()
    message = fleet.send("a", [["gate", "go"]])
    fleet.notes.wait("start", "a")
    queue.run(f"UPDATE {queue.table} SET started = FALSE")  # As a redelivery does.
    assert fleet.broker.cancel(message.message_id)["status"] == "cancelled"
    fleet.notes.open_gate("go")
    fleet.notes.wait("hook", "a", hook="after_ack")
    assert fleet.events("follow_up_failed")


def test_a_stopping_worker_gives_back_what_it_has_prefetched(fleet, queue):
    stopping = fleet.worker(threads=1)
    fleet.send("long", [["gate", "go"]])
    fleet.notes.wait("start", "long")
    fleet.send("prefetched")
    consumed = f"SELECT count(*) FROM {queue.table} WHERE state = 'consumed'"
    wait_until(lambda: queue.run(consumed) == [(2,)])
    stopping.main.terminate()
    other = fleet.worker()
    assert fleet.notes.wait("end", "prefetched")["pid"] == other.pid
    assert stopping.running


def queue_up(fleet, name, *scripts):
    message = fleet.send(name, *scripts, concurrency_key="tenant")
    fleet.wait_event("job_deferred", reason="concurrency-key", message_id=message.message_id)
    return message


def test_waiters_at_a_concurrency_key_each_run_once_and_in_turn(fleet, queue):
    fleet.worker()
    fleet.send("holder", [["gate", "go"]], concurrency_key="tenant")
    fleet.notes.wait("start", "holder")
    completes = queue_up(fleet, "completes")
    queue_up(fleet, "is retried", [FAIL], [])
    queue_up(fleet, "is declined", [DECLINE])
    fleet.notes.open_gate("go")
    fleet.notes.wait("on_success", count=3)
    queue.drain()
    started = [note["job"] for note in fleet.notes.of("start")]
    assert started[:3] == ["holder", "completes", "is retried"]
    assert sorted(started[3:]) == ["is declined", "is retried"]
    assert fleet.result(completes).startswith("completes by")
    assert [letter.args[0] for letter in queue.letters()] == ["is declined"]


def test_a_waiters_spent_fallback_copy_does_not_take_the_row_of_its_snooze(fleet, queue):
    fleet.worker()
    fleet.send("holder", [["gate", "go"]], concurrency_key="tenant")
    fleet.notes.wait("start", "holder")
    queue_up(fleet, "waiter", [["snooze", TTL + 1000]], [])
    fleet.notes.open_gate("go")
    fleet.notes.wait("on_success", "waiter")
