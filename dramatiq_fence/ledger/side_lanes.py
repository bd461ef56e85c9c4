"""Threads with connections of their own, for calls that would hold others up on the shared one."""

from __future__ import annotations

import heapq
import itertools
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ..compat.threads import in_thread
from ..stores.base import Session

Task = Callable[[Session], None]

MOST_LANES = 3
#: Seconds after which a lane that has nothing to do closes its connection, and ends unless it is the last.
LINGER = 10


class SideLanes:
    """Runs each task on the first free lane. A lane is started when none is free.

    A job's thread must not call it: an interrupt could leave the condition locked.
    """

    def __init__(self, open_session: Callable[[], Session]) -> None:
        self._open_session = open_session
        self._changed = threading.Condition()
        self._tasks: list[tuple[float, int, Task]] = []
        self._order = itertools.count()
        self._lanes = self._busy = 0
        self._closed = False
        self._add_lane()

    def run(self, task: Task, delay: float = 0) -> None:
        """Queue the task. It takes up no lane during the `delay`, which is in seconds."""
        with self._changed:
            heapq.heappush(self._tasks, (time.monotonic() + delay, next(self._order), task))
            self._changed.notify_all()
            if not delay:
                self._staff()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _add_lane(self) -> None:
        in_thread(self._serve, "store-side")
        self._lanes += 1

    def _staff(self) -> None:
        if self._tasks and self._busy == self._lanes < MOST_LANES:
            with suppress(RuntimeError):  # No more threads can be started: the task waits for a lane.
                self._add_lane()

    def _serve(self) -> None:
        session = None
        while True:
            while task := self._next():
                session = session or self._open_session()
                task(session)
                with self._changed:
                    self._busy -= 1
            if session:
                session.close()
            with self._changed:
                if self._closed or (self._lanes > 1 and not self._tasks):
                    self._lanes -= 1
                    return

    def _next(self) -> Task | None:
        """Wait for a task to be due. None after LINGER seconds without one, or once closed."""
        idle_until = time.monotonic() + LINGER
        with self._changed:
            while not self._closed:
                now = time.monotonic()
                due = self._tasks[0][0] if self._tasks else idle_until
                if due > now:
                    self._changed.wait(due - now)
                elif self._tasks:
                    task = heapq.heappop(self._tasks)[2]
                    self._busy += 1
                    self._staff()
                    return task
                else:
                    break
        return None
