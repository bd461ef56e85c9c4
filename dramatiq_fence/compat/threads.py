"""Dramatiq's worker threads, and living with the interrupts that it raises in them from another thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from dramatiq.middleware import Interrupt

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


def replace_dead_threads(worker: Any) -> None:
    """Start a thread for each that died of an interrupt which landed outside Dramatiq's `try`."""
    for thread in list(worker.workers):
        if thread.running and not thread.is_alive() and hasattr(worker, "_add_worker"):
            worker._add_worker()
            worker.workers.remove(thread)
