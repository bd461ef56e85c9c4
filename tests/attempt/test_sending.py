"""`attempt.send`, under a worker in this process."""

import time
from datetime import timedelta

import dramatiq
import pytest

from tests.delivery.local import eventually, work_off


def test_the_child_runs_once_however_often_the_parent_does(on_each_store):
    app, ids = on_each_store, []

    async def body(run):
        ids.append((await run.send("receipt", app.child.message(run.number))).message_id)
        if run.number == 1:
            run.snooze(1)
        if run.number < 4:
            raise RuntimeError("down")

    app.run(body, max_retries=1)
    app.resend_dead_letter()
    assert (app.children, app.successes, ids) == ([(1,)], [None], ids[:1] * 4)
    [sent] = app.enqueued.of("child")
    assert (sent.message_id, sent.get_result(backend=app.results)) == (ids[0], "after 1")


def test_a_parent_that_is_resent_after_the_childs_record_has_expired_sends_nothing(on_each_store):
    app, sent = on_each_store, []

    async def body(run):
        child = app.child.message_with_options(args=("receipt",), record_ttl=timedelta(milliseconds=1))
        sent.append(await run.send("receipt", child))
        if run.first:
            raise RuntimeError("down")

    app.run(body, max_retries=0)
    eventually(lambda: app.fence.record(sent[0]) is None, "the child's record to expire")
    app.resend_dead_letter()
    assert (app.children, app.successes) == ([("receipt",)], [None])


def test_a_name_used_twice_in_a_run_is_an_error(app):
    async def body(run):
        await run.send("receipt", app.child.message("first"))
        await run.send("receipt", app.child.message("second"))

    app.run(body, max_retries=1)
    assert app.children == [("first",)]
    assert app.errors and all("'receipt'" in error for error in app.errors)


def test_a_step_and_a_send_may_share_a_name(app):
    async def body(run):
        value = await run.step("receipt", lambda: "rendered")
        await run.send("receipt", app.child.message(value))
        if run.first:
            raise RuntimeError("down")

    app.run(body)
    assert (app.children, app.successes) == ([("rendered",)], [None])


def test_equal_messages_under_two_names_or_from_two_jobs_are_separate_children(app):
    async def body(run):
        for name in ("one", "zwei \N{RECEIPT}"):
            await run.send(name, app.child.message("same"))

    app.broker.enqueue(app.job(body))
    app.broker.get_actor("job").send()
    work_off(app.broker)
    assert app.children == [("same",)] * 4


@pytest.mark.parametrize("delay", [80, timedelta(milliseconds=80)], ids=["ms", "timedelta"])
def test_a_child_may_be_delayed(app, delay):
    times = []
    late = dramatiq.actor(lambda: times.append(time.time()), actor_name="late", broker=app.broker)

    async def body(run):
        times.append(time.time())
        await run.send("reminder", late.message(), delay=delay)

    app.run(body)
    sent, ran = times
    assert ran - sent >= 0.079


def test_a_pipeline_runs_once(app):
    async def body(run):
        await run.send("both", dramatiq.pipeline(map(app.child.message, "ab"), broker=app.broker))
        if run.first:
            raise RuntimeError("down")

    app.run(body)
    assert (app.children, app.successes) == ([("a",), ("b", "after a")], [None])


@pytest.mark.parametrize("nested", [False, True], ids=["of messages", "with a pipeline"])
def test_a_group_and_its_completion_callback_run_once(app, nested):
    async def body(run):
        members = [app.child.message("a"), app.child.message("b")]
        if nested:
            members.append(dramatiq.pipeline(map(app.child.message, "cd"), broker=app.broker))
        group = dramatiq.group(members, broker=app.broker)
        group.add_completion_callback(app.child.message("all done"))
        await run.send("all", group)
        if run.first:
            raise RuntimeError("down")

    app.run(body)
    assert app.errors == ["RuntimeError: down"]
    assert sorted(app.children[:-1]) == [("a",), ("b",), *[("c",), ("d", "after c")] * nested]
    assert app.children[-1] == ("all done",)


@pytest.mark.parametrize("then", ["fails for good", "resumes past that line"])
def test_a_send_that_the_broker_refuses_at_first_is_made_all_the_same(app, then):
    refusals, enqueue = [], app.broker.enqueue

    def refusing(message, *, delay=None):
        if message.actor_name == "child" and len(refusals) < 2:
            refusals.append(message)
            raise dramatiq.ConnectionClosed("the broker is down")
        return enqueue(message, delay=delay)

    async def body(run):
        if run.progress is None:
            await run.checkpoint("past it")
            await run.send("receipt", app.child.message("receipt"))
            raise RuntimeError("down")

    app.broker.enqueue = refusing
    app.run(body, max_retries=0 if then == "fails for good" else 1)
    assert (len(refusals), app.children) == (2, [("receipt",)])


def test_an_actor_in_place_of_its_message_is_an_error_that_says_so(app):
    async def body(run):
        await run.send("receipt", app.child)

    app.run(body, max_retries=0)
    [error] = app.errors
    assert ("message" in error.lower(), "AttributeError" in error, app.children) == (True, False, []), error


def test_a_delay_beyond_the_brokers_limit_is_refused_before_anything_is_stored(app, monkeypatch):
    async def body(run):
        await run.send("late", app.child.message("late"), delay=900_001)

    monkeypatch.setattr("dramatiq_fence.compat.brokers.limits_delays", lambda broker: True)
    message = app.run(body, max_retries=0)
    assert app.errors == [
        "ValueError: The send 'late' has a delay of 900001 ms, and the broker's limit is 900000."
    ]
    assert (app.beside(message), app.children) == ({}, [])
