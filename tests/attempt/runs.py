"""A test job is written once, as a coroutine for threaded and async actors. Released workers use it too."""

import inspect
from contextlib import asynccontextmanager

from dramatiq_fence import current_attempt


async def done(value):
    """Return the value of a call that may or may not be async."""
    return await value if inspect.isawaitable(value) else value


def without_a_loop(coroutine):
    """Run a coroutine that never waits, as plain threaded code."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("A threaded job waited for an event loop.")


@asynccontextmanager
async def entered(manager, *, is_async):
    if is_async:
        async with manager as value:
            yield value
    else:
        with manager as value:
            yield value


class Run:
    """The current attempt. `step`, `checkpoint` and `send` are its async twins in an async actor."""

    def __init__(self, is_async, number):
        self.attempt, self.is_async, self.number = current_attempt(), is_async, number
        self.first = number == 1

    def __getattr__(self, name):
        if name not in ("step", "checkpoint", "send"):
            return getattr(self.attempt, name)
        method = getattr(self.attempt, f"a{name}" if self.is_async else name)
        return lambda *args, **kwargs: done(method(*args, **kwargs))

    def transaction(self, db, **options):
        return entered(self.attempt.transaction(db, **options), is_async=self.is_async)
