"""Getting between a worker and an actor's call, which no hook can, while the actor stays as it is."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from dramatiq import Actor
from dramatiq.asyncio import get_event_loop_thread


class StandIn:
    """What the worker gets from `broker.get_actor` just before its call: the actor, but for the call."""

    def __init__(self, actor: Actor[Any, Any], call: Callable[[], Any]) -> None:
        self._actor = actor
        self._call = call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._actor, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call()


def in_direct_call(actor_name: str) -> bool:
    """Whether the stack holds a call of any actor, other than the worker's one call of the named actor."""
    frame, methods = inspect.currentframe(), set()
    while frame:
        if frame.f_code.co_name == "__call__":
            called: Any = frame.f_locals.get("self")
            if issubclass(type(called), Actor):
                # A subclass that calls `super()` has two frames for one call, but never one method twice.
                if called.actor_name != actor_name or frame.f_code in methods:
                    return True
                methods.add(frame.f_code)
        frame = frame.f_back
    return False


def surround_coroutines(around: Callable[[Callable[[Any], Any], Any], Any]) -> None:
    """Have `around` called with the method that runs an async actor's coroutine, and the coroutine."""
    thread = get_event_loop_thread()
    if thread and "run_coroutine" not in vars(thread):
        vars(thread).setdefault("run_coroutine", partial(around, type(thread).run_coroutine.__get__(thread)))


def stop_event_loop() -> None:
    """AsyncIO may have started its thread, which would keep a worker that failed to boot from exiting."""
    if thread := get_event_loop_thread():
        thread.stop()
