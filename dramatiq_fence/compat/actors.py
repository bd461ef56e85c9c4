"""Getting between a worker and the actor's code, which no hook can."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from dramatiq import Actor
from dramatiq.asyncio import get_event_loop_thread

#: Gets the actor that is being called and the call itself, and makes the call.
Around = Callable[[Actor[Any, Any], Callable[[], Any]], Any]
_lock = threading.Lock()


def surround(actor: Actor[Any, Any], around: Around) -> None:
    """Make `around` the outermost layer of the actor's function, again if that has been replaced."""
    if actor.fn is vars(actor).get("fence_fn"):
        return
    with _lock:
        fn = actor.fn
        if fn is not vars(actor).get("fence_fn"):

            @functools.wraps(fn, updated=())
            def surrounded(*args: Any, **kwargs: Any) -> Any:
                return around(actor, functools.partial(fn, *args, **kwargs))

            actor.fn = vars(actor)["fence_fn"] = surrounded


def surround_coroutines(around: Callable[[Callable[[Any], Any], Any], Any]) -> None:
    """`around` gets the method that runs an async actor's coroutine, and the coroutine."""
    thread = get_event_loop_thread()
    if thread and "run_coroutine" not in vars(thread):
        vars(thread).setdefault(
            "run_coroutine", functools.partial(around, type(thread).run_coroutine.__get__(thread))
        )


def stop_event_loop() -> None:
    """AsyncIO may have started its thread, which would keep a worker that failed to boot from exiting."""
    if thread := get_event_loop_thread():
        thread.stop()
