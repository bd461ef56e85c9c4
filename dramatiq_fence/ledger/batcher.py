"""The one connection through which a worker's threads reach the store's records.

Whatever is waiting goes in one round trip, and nothing waits for more. A thread of its own makes the calls,
so callers can give up on one that hangs, and no interrupt can land inside the store's client.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar, cast

from ..errors import StoreError
from ..model.events import Outage
from ..stores.base import Session, Swapped, Write

T = TypeVar("T")

#: Asked after every TICK of waiting, with the seconds so far, whether to wait on.
KeepWaiting = Callable[[float], bool]
TICK = 0.1
MAX_BATCH_BYTES = 4 << 20


class GaveUp(StoreError):
    """The caller stopped waiting. Its write may still have been applied."""


class Ticket:
    """One call. `done` is locked until it has its `reply`."""

    __slots__ = ("cancelled", "done", "reply", "work")

    def __init__(self, work: Write | Callable[[Session], Any]) -> None:
        self.work = work
        self.reply: Any = None
        self.cancelled = False
        self.done = threading.Lock()
        self.done.acquire()


class Batcher:
    """Repeats each call until the store answers it. A write is repeated as it is, with the same version."""

    def __init__(self, session: Session, outage: Outage, max_pause: float) -> None:
        self._session = session
        self._outage = outage
        self._max_pause = max_pause
        self._waiting: deque[Ticket] = deque()
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._faults = 0
        self._closed = threading.Event()
        threading.Thread(target=self._serve, name="fence-store", daemon=True).start()

    def swap(self, write: Write, keep_waiting: KeepWaiting) -> Swapped:
        reply: Swapped = self._wait(Ticket(write), keep_waiting)
        return reply

    def call(self, operation: Callable[[Session], T], keep_waiting: KeepWaiting) -> T:
        return cast(T, self._wait(Ticket(operation), keep_waiting))

    def post(self, write: Write) -> Ticket:
        """Send a write without waiting for it."""
        self._waiting.append(ticket := Ticket(write))
        self._ring()
        return ticket

    def close(self) -> None:
        self._closed.set()
        self._ring()

    def _ring(self) -> None:
        if self._bell.empty():
            self._bell.put(None)

    def _wait(self, ticket: Ticket, keep_waiting: KeepWaiting) -> Any:
        self._waiting.append(ticket)
        started = time.monotonic()
        try:
            self._ring()
            while not ticket.done.acquire(timeout=TICK):
                if self._closed.is_set() or not keep_waiting(time.monotonic() - started):
                    raise GaveUp("the store did not answer")
        finally:
            ticket.cancelled = True
        return ticket.reply

    def _serve(self) -> None:
        while not self._closed.is_set():
            if not self._waiting:
                self._bell.get()
                continue
            self._round_trip()
            if self._faults > 1:
                self._closed.wait(min(0.005 * 2 ** min(self._faults, 10), self._max_pause))
        self._session.close()

    def _round_trip(self) -> None:
        # After a fault each goes alone, in turn, so that one that can never succeed holds up no other.
        batch = self._take(alone=self._faults > 1)
        if not batch:
            return
        activity = "write" if isinstance(batch[0].work, Write) else "read"
        try:
            replies = self._send(batch)
        except Exception as error:
            self._waiting.extend(batch)
            self._faults += 1
            # A first fault is often just a connection that went stale while idle.
            if self._faults > 1:
                self._outage.failed(activity, error)
            return
        self._faults = 0
        self._outage.worked(activity)
        for ticket, reply in zip(batch, replies, strict=True):
            ticket.reply = reply
            ticket.done.release()

    def _take(self, alone: bool) -> list[Ticket]:
        waiting = self._waiting
        batch: dict[str, Ticket] = {}
        size = 0
        while waiting and size < MAX_BATCH_BYTES and not (alone and batch):
            ticket = waiting[0]
            work = ticket.work
            if ticket.cancelled:
                waiting.popleft()
            elif not isinstance(work, Write):
                return list(batch.values()) or [waiting.popleft()]
            elif work.key in batch:
                break
            else:
                batch[work.key] = waiting.popleft()
                size += len(work.data) + 256
        return list(batch.values())

    def _send(self, batch: list[Ticket]) -> list[Any]:
        works: list[Any] = [ticket.work for ticket in batch]
        return self._session.swap(works) if isinstance(works[0], Write) else [works[0](self._session)]
