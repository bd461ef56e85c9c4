"""The one thread through which a worker's threads reach the store's records.

It sends whatever is waiting in one round trip, and never waits for more. Callers only wait on a lock, so
they can give up on a call that hangs, and no interrupt can land inside the store's client.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, cast

from .errors import StoreError
from .events import Outage
from .stores.base import Session, Swapped, Write

T = TypeVar("T")

#: Asked after every TICK of waiting, with the seconds so far, whether to wait on.
Patience = Callable[[float], bool]
TICK = 0.1
MAX_BATCH_BYTES = 4 << 20


class GaveUp(StoreError):
    """The caller's patience ran out. Its write may still have been applied."""


class _Ticket:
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
        self._inbox: SimpleQueue[_Ticket | None] = SimpleQueue()
        self._closed = threading.Event()
        threading.Thread(target=self._serve, name="fence-store", daemon=True).start()

    def swap(self, write: Write, patience: Patience) -> Swapped:
        reply: Swapped = self._wait(_Ticket(write), patience)
        return reply

    def call(self, operation: Callable[[Session], T], patience: Patience) -> T:
        return cast(T, self._wait(_Ticket(operation), patience))

    def post(self, write: Write) -> None:
        """Send a write that nobody waits for."""
        self._inbox.put(_Ticket(write))

    def close(self) -> None:
        self._closed.set()
        self._inbox.put(None)

    def _wait(self, ticket: _Ticket, patience: Patience) -> Any:
        self._inbox.put(ticket)
        started = time.monotonic()
        try:
            while not ticket.done.acquire(timeout=TICK):
                if self._closed.is_set() or not patience(time.monotonic() - started):
                    raise GaveUp("the store did not answer")
        finally:
            ticket.cancelled = True
        return ticket.reply

    def _serve(self) -> None:
        waiting: deque[_Ticket] = deque()
        faults = 0
        while self._collect(waiting):
            # After a fault each goes alone, in turn, so that one that can never succeed holds up no other.
            batch = self._take(waiting, alone=faults > 1)
            if not batch:
                continue
            activity = "write" if isinstance(batch[0].work, Write) else "read"
            try:
                replies = self._send(batch)
            except Exception as error:
                waiting.extend(batch)
                faults += 1
                # A first fault is often just a connection that went stale while idle.
                if faults > 1:
                    self._outage.failed(activity, error)
                    self._closed.wait(min(0.005 * 2 ** min(faults, 10), self._max_pause))
                continue
            faults = 0
            self._outage.worked(activity)
            for ticket, reply in zip(batch, replies, strict=True):
                ticket.reply = reply
                ticket.done.release()
        self._session.close()

    def _collect(self, waiting: deque[_Ticket]) -> bool:
        try:
            while ticket := self._inbox.get(block=not waiting):
                waiting.append(ticket)
        except Empty:
            return True
        return False

    def _take(self, waiting: deque[_Ticket], alone: bool) -> list[_Ticket]:
        batch: dict[str, _Ticket] = {}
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

    def _send(self, batch: list[_Ticket]) -> list[Any]:
        works: list[Any] = [ticket.work for ticket in batch]
        return self._session.swap(works) if isinstance(works[0], Write) else [works[0](self._session)]
