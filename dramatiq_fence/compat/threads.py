"""Dramatiq's worker threads, and living with the interrupts that it raises in them from another thread."""

from __future__ import annotations

import inspect
import multiprocessing
import os
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from dramatiq.middleware import Interrupt

from ..model.identity import fingerprint

P = ParamSpec("P")
T = TypeVar("T")

#: Starts work in a thread of its own. Tests and the Harness pass one that starts no thread.
Spawn = Callable[[Callable[[], None]], object]


def in_thread(work: Callable[[], None], name: str = "errand") -> threading.Thread:
    thread = threading.Thread(target=work, name=f"fence-{name}", daemon=True)
    thread.start()
    return thread


def outlast_interrupts(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `work`, and call it again whenever an interrupt lands in it. It has to be safe to repeat."""
    while True:
        try:
            return work(*args, **kwargs)
        except Interrupt:
            continue


def dead_threads(worker: Any) -> list[threading.Thread]:
    """The worker's threads that have ended. An interrupt that lands outside Dramatiq's `try` ends one."""
    return [thread for thread in list(worker.workers) if not thread.is_alive()]


def replace(worker: Any, dead: list[Any]) -> None:
    """Start a thread in place of each of these that was not told to stop."""
    for thread in dead:
        if thread.running and hasattr(worker, "_add_worker"):
            worker._add_worker()
            worker.workers.remove(thread)


def family() -> str:
    """Name the `dramatiq` command that is booting this process, or return "" if none is.

    When one of its processes dies, the command stops all the others.
    """
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "dramatiq.cli":
        frame = frame.f_back
    # The key is random, and inherited from the command. Its pid alone would be the same in every container.
    return fingerprint(bytes(multiprocessing.current_process().authkey).hex(), os.getppid()) if frame else ""
