import pytest
from dramatiq.middleware import CurrentMessage

from dramatiq_fence import current_attempt


@pytest.fixture
def runs():
    return []


@pytest.fixture
def charge(app, runs):
    @app.actor(idempotency_key=lambda order, amount=1: order, max_retries=0)
    def charge(order, amount=1):
        runs.append(current_attempt().key)
        if amount < 0:
            raise ValueError
        return "x" * amount

    return charge


def test_a_second_send_gets_the_first_ones_result_whatever_its_size(app, harness, charge, runs):
    first, second = charge.message("o1", 100_000), charge.message("o1", 100_000)
    harness.run(first)
    harness.run(second)
    assert len(runs) == 1
    assert app.successes == [app.result(first), app.result(second)] == ["x" * 100_000] * 2


def test_a_key_is_per_actor_and_may_be_on_the_message(app, harness, charge, runs):
    refund = app.actor(lambda: runs.append("refund"))
    harness.run(charge.message("o1"))
    for _ in range(2):
        harness.run(refund.message_with_options(idempotency_key="o1"))
    assert runs[1:] == ["refund"]


@pytest.mark.parametrize("options", [{"args": (None,)}, {"args": ("o1",), "idempotency_key": False}])
def test_a_send_can_go_without_a_key(harness, charge, runs, options):
    for _ in range(2):
        harness.run(charge.message_with_options(**options))
    assert len(set(runs)) == 2


def test_other_arguments_fail_that_message_and_name_the_key(app, harness, charge, runs):
    harness.run(charge.message("o1", 1))
    harness.run(charge.message_with_options(args=("o1", 2), max_retries=5))
    harness.run(charge.message("o1", 1))
    [failure] = app.failures
    assert failure["type"] == "IdempotencyConflict" and "'o1'" in failure["message"]
    assert (len(runs), app.successes, len(app.broker.dead_letters)) == (1, ["x", "x"], 1)


def test_after_a_final_failure_the_next_send_runs(app, harness, charge, runs):
    for amount in (-1, -1, 3):
        harness.run(charge.message("o1", amount))
    assert runs[0] == runs[1] != runs[2]
    assert app.successes == ["xxx"]


def test_a_second_send_waits_through_the_first_ones_retries(app, harness, runs):
    @app.actor(idempotency_key=lambda: "k")
    def job():
        runs.append(1)
        if len(runs) < 3:
            raise RuntimeError
        return len(runs)

    job.send()
    harness.run(job.message())
    assert app.successes == [3, 3]
    assert "idempotency-key" in [event.reason for event in harness.events if event.name == "job_deferred"]


def test_the_key_is_free_after_record_ttl(harness, charge, runs):
    for _ in range(2):
        harness.run(charge.message_with_options(args=("o1",), record_ttl=0))
    assert len(runs) == 2


def test_a_result_that_was_not_recorded_fails_the_second_send_without_a_run(app, harness, runs):
    job = app.actor(lambda: runs.append(1) or object(), idempotency_key=lambda: "k", store_results=False)
    harness.run(job.message())
    harness.run(job.message())
    assert runs == [1]
    assert "could not be recorded" in app.failures[0]["message"]


@pytest.mark.parametrize("key", [lambda: 1 / 0, lambda: 7, lambda: ""])
def test_a_bad_key_function_dead_letters_the_message(app, harness, runs, key):
    harness.run(app.actor(lambda: runs.append(1), idempotency_key=key).message())
    assert (runs, len(app.broker.dead_letters)) == ([], 1)
    assert "idempotency_key function" in app.failures[0]["message"]


def test_a_polling_job_with_a_key_runs_each_time(app, harness, runs):
    @app.actor(idempotency_key=lambda: "k")
    def poll():
        runs.append(1)
        if len(runs) < 3:
            app.broker.enqueue(CurrentMessage.get_current_message())

    harness.run(poll.message())
    assert len(runs) == 3


def test_an_actor_that_changes_its_argument_keeps_its_keys(app, harness, runs):
    @app.actor(idempotency_key=lambda order: str(order))
    def job(order):
        order.setdefault("currency", "usd")
        runs.append(current_attempt().key)
        return 1 / (len(runs) - 1)

    harness.run(job.message({"id": 1}))
    harness.run(job.message({"id": 1}))
    assert (runs, app.successes) == ([runs[0]] * 2, [1, 1])
