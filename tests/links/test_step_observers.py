"""A listener's optional `observe_step` method."""

import asyncio
from contextlib import contextmanager, suppress

import pytest
from dramatiq.middleware import TimeLimitExceeded

from dramatiq_fence import current_attempt


def observe_with(app, observe_step):
    def listener(event):
        pass

    listener.observe_step = observe_step
    app.fence._events.listeners.append(listener)


@pytest.mark.parametrize("is_async", [False, True])
def test_it_stands_around_each_step_and_is_told_which_are_replayed(app, harness, is_async):
    seen = []

    @contextmanager
    def observe(step):
        seen.append((step.name, step.replayed, step.stalls))
        yield
        seen.append("left")

    def job():
        for name in "ab":
            current_attempt().step(name, seen.append, "called")

    async def async_job():
        for name in "ab":
            await current_attempt().astep(name, asyncio.to_thread, seen.append, "called")

    observe_with(app, observe)
    harness.crash(app.actor(async_job if is_async else job).message(), after_step="a")
    assert seen == [("a", False, 0), "called", ("a", True, 1), "left", ("b", False, 1), "called", "left"]


@contextmanager
def fails_to_enter(step):
    raise SystemExit
    yield


@contextmanager
def fails_to_leave(step):
    try:
        yield
    finally:
        raise RuntimeError


@pytest.mark.parametrize(
    "observe", [lambda step: None, fails_to_enter, fails_to_leave, lambda step: suppress(Exception)]
)
def test_a_broken_one_changes_neither_a_value_nor_an_error(app, harness, observe):
    @app.actor
    def job():
        with pytest.raises(ZeroDivisionError):
            current_attempt().step("a", lambda: 1 / 0)
        return current_attempt().step("a", lambda: 7)

    observe_with(app, observe)
    harness.run(job.message())
    assert (app.successes, app.failures) == ([7], [])


def test_a_time_limit_that_lands_in_it_still_ends_the_job(app, harness):
    def observe(step):
        raise TimeLimitExceeded

    observe_with(app, observe)
    harness.run(app.actor(lambda: current_attempt().step("a", int), max_retries=0).message())
    assert [failure["type"] for failure in app.failures] == ["TimeLimitExceeded"]
