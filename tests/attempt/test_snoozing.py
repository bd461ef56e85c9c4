"""`attempt.snooze`, under a worker in this process."""

import time
from contextlib import suppress
from datetime import timedelta
from itertools import pairwise

import dramatiq
import pytest
from dramatiq.results import ResultMissing

from tests.delivery.local import drain, eventually, unacked, work_off, working
from tests.support.notes import wait_until

from .local import App


def snooze_often(app, times):
    sizes = []

    async def body(run):
        await run.step("order", lambda: run.number)
        await run.checkpoint(run.number + 10_000)
        if run.number in (10, times):
            sizes.append(app.stored_bytes(message))
        if run.number <= times:
            run.snooze(0)
        return run.stalls

    message = app.broker.enqueue(app.job(body, max_retries=0, max_stalls=0))
    with working(app.broker):
        wait_until(lambda: app.successes or app.failures, 120)
        drain(app.broker)
    record = app.fence.record(message)
    assert (len(app.runs), app.count("job_snoozed")) == (times + 1, times)
    assert (app.successes, app.failures, app.broker.dead_letters) == ([0], [], [])
    assert (record.state, record.attempt, record.stalls) == ("completed", 0, 0)
    # Only counters gain digits.
    assert sizes[1] - sizes[0] <= 8
    copies = [len(copy.encode()) for copy in app.enqueued.of("job")]
    assert max(copies[10:]) - max(copies[:10]) <= 8


def test_a_thousand_snoozes_spend_nothing_fire_nothing_and_grow_nothing():
    snooze_often(App(), 1000)


def test_snoozes_spend_nothing_on_each_store(on_each_store):
    snooze_often(on_each_store, 25)


def test_a_snoozed_job_keeps_its_steps_progress_and_key_and_all_its_retries(app):
    seen = []

    async def body(run):
        seen.append((await run.step("order", lambda: run.number), run.progress, run.key))
        await run.checkpoint(run.number)
        if run.number % 2:
            run.snooze(timedelta(milliseconds=2))
        raise RuntimeError("down")

    app.run(body, max_retries=2)
    assert seen == [(1, progress, seen[0][2]) for progress in (None, 1, 2, 3, 4, 5)]
    assert (len(app.failures), len(app.broker.dead_letters)) == (3, 1)


def test_except_exception_does_not_swallow_a_snooze(app):
    passed = []

    async def body(run):
        try:
            if run.first:
                run.snooze(1)
        except Exception:
            passed.append("except")
        finally:
            passed.append("finally")
        return run.number

    app.run(body)
    assert (passed, app.successes) == (["finally", "finally"], [2])


def test_an_actor_that_swallows_its_snooze_and_returns_is_snoozed_all_the_same(app):
    async def body(run):
        with suppress(BaseException):
            if run.first:
                run.snooze(1)
        return run.number

    app.run(body, max_retries=0)
    assert (app.successes, app.failures) == ([2], [])


def test_a_snooze_inside_a_step_records_no_step(app):
    async def body(run):
        return await run.step("poll", lambda: run.snooze(1) if run.first else "ready")

    app.run(body, max_retries=0)
    assert (app.successes, app.failures) == (["ready"], [])


def test_a_sleeping_job_frees_its_thread_and_has_no_result_and_no_next_step(app):
    async def body(run):
        run.snooze(timedelta(hours=1))

    message = app.job(body)
    dramatiq.pipeline([message, app.child.message("next step")], broker=app.broker).run()
    with working(app.broker, threads=1):
        eventually(lambda: app.count("job_snoozed"), "the snooze")
        app.child.send("other")
        eventually(lambda: app.children, "the other job")
    assert (app.children, app.successes, app.failures) == ([("other",)], [], [])
    assert app.enqueued.of("job")[-1].options["eta"] / 1000 == pytest.approx(time.time() + 3600, abs=60)
    with pytest.raises(ResultMissing):
        message.get_result(backend=app.results)


def test_a_pipeline_and_a_group_go_on_once_after_a_snooze(app):
    async def body(run):
        return run.snooze(1) if run.number < 3 else "ready"

    group = dramatiq.group([app.job(body), app.child.message("member")], broker=app.broker)
    group.children[0].options["pipe_target"] = app.child.message("next step").asdict()
    group.add_completion_callback(app.child.message("all done"))
    group.run()
    work_off(app.broker)
    assert sorted(app.children) == [("all done",), ("member",), ("next step", "ready")]


def test_a_duplicate_neither_wakes_a_sleeping_job_nor_doubles_it(on_each_store):
    app, times = on_each_store, []

    async def body(run):
        times.append(time.time())
        if run.first:
            run.snooze(400)

    message = app.broker.enqueue(app.job(body))
    with working(app.broker, threads=2):
        eventually(lambda: app.count("job_snoozed") and app.enqueued.of("job")[1:], "the snooze")
        sleeping = app.enqueued.of("job")[1]
        app.broker.enqueue(message)
        app.from_outside(sleeping)
        sent_at = time.time()
        drain(app.broker)
    if sent_at > times[0] + 0.4:
        pytest.skip("the machine was too busy to send the duplicates during the snooze")
    assert (len(times), app.successes) == (2, [None])
    assert times[1] - times[0] >= 0.399


def test_a_duplicate_does_not_double_the_polls_of_a_job_that_snoozes_again_and_again(app):
    times = []

    async def body(run):
        times.append(time.time())
        if run.first:
            app.from_outside(message)
        if run.number < 6:
            run.snooze(40)

    message = app.broker.enqueue(app.job(body))
    work_off(app.broker)
    assert (len(times), app.successes, unacked(app.broker)) == (6, [None], 0)
    assert min(later - earlier for earlier, later in pairwise(times)) >= 0.039


def test_a_job_that_sleeps_for_longer_than_its_record_ttl_keeps_its_progress(app):
    async def body(run):
        if run.first:
            await run.checkpoint("kept")
            run.snooze(150)
        return run.progress

    app.run(body, record_ttl=timedelta(milliseconds=20))
    assert app.successes == ["kept"]


def test_a_sleeping_job_keeps_its_idempotency_key(app):
    async def body(run):
        if run.first:
            app.from_outside(app.broker.get_actor("job").message())
            run.snooze(100)
        return run.number

    app.run(body, idempotency_key=lambda: "order 1")
    assert (len(app.runs), app.successes) == (2, [2, 2])


@pytest.mark.parametrize("delay", [-1, None, "soon", float("nan")])
def test_a_delay_that_is_no_duration_is_an_error_that_says_so(delay):
    async def body(run):
        run.snooze(delay)

    app = App()
    app.run(body, max_retries=0)
    [error] = app.errors
    assert "milliseconds" in error


def test_a_job_wakes_though_its_copy_arrives_before_the_snooze_is_recorded(app):
    def linger(copy):
        if len(app.enqueued.of("job")) == 2 and copy.actor_name == "job":
            eventually(lambda: app.count("job_deferred") or app.runs[1:], "the other thread to get the copy")

    async def body(run):
        return run.snooze(0) if run.first else run.stalls

    app.enqueued.after = linger
    app.broker.enqueue(app.job(body, max_retries=0))
    work_off(app.broker, threads=2)
    assert (len(app.runs), app.successes, app.failures) == (2, [0], [])
