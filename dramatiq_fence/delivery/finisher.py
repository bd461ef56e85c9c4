"""Waits for the completions that worker threads have sent and moved on from.

On a busy queue, a job with no follow-up leaves its thread nothing to do but wait for the store and ack. The
thread takes its next job instead, whose claim queues behind the completion and shares its round trip.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ..ledger.batcher import TICK, Ticket
from ..model.events import logger

#: Seconds between looks. Being woken for each reply would cost the thread switch that is saved here.
SWEEP = 0.005


class _Pending(NamedTuple):
    ticket: Ticket
    then: Callable[[bool], None]
    deadline: float


class Finisher:
    def __init__(self, spawn: Callable[[Callable[[], None]], None]) -> None:
        self._spawn = spawn
        self._waiting: deque[_Pending] = deque()
        #: The writes whose `then` has not returned, each with its thread. And each thread's last write.
        self._unfinished: dict[Ticket, int] = {}
        self._latest: dict[int, Ticket] = {}
        self._wake = threading.Event()
        self._closed = threading.Event()

    def follow(self, ticket: Ticket, then: Callable[[bool], None]) -> None:
        """Call `then` with whether the write was confirmed within a TICK. If it was, `then` must not block.

        If not, it is called in a thread of its own, and the write may yet be applied.
        """
        self._unfinished[ticket] = thread = threading.get_ident()
        self._latest[thread] = ticket
        self._waiting.append(_Pending(ticket, then, time.monotonic() + TICK))
        if not self._wake.is_set():
            self._wake.set()

    def await_record(self) -> None:
        """Before a job starts, which may end the process: the thread's last completion has to be safe."""
        ticket = self._latest.pop(threading.get_ident(), None)
        while ticket and ticket.reply is not True and self._is_open(ticket):
            time.sleep(SWEEP / 5)

    def await_ends(self) -> None:
        """Of all that the calling thread has left here."""
        for ticket, thread in self._unfinished.copy().items():
            while thread == threading.get_ident() and self._is_open(ticket):
                time.sleep(SWEEP)

    def _is_open(self, ticket: Ticket) -> bool:
        return ticket in self._unfinished and not self._closed.is_set()

    def sweep(self) -> None:
        while self._waiting and _is_due(pending := self._waiting[0]):
            if pending.ticket.reply is True:
                self._end(pending, True)
            else:
                self._spawn(partial(self._end, pending, False))
            self._waiting.popleft()

    def _end(self, pending: _Pending, confirmed: bool) -> None:
        try:
            pending.then(confirmed)
        except Exception:  # Without this thread no later job would be acked.
            logger.exception("A completed job is left unacknowledged.")
        finally:
            del self._unfinished[pending.ticket]

    def run(self) -> None:
        while not self._closed.wait(SWEEP):
            with suppress(RuntimeError):  # No thread is to be had now.
                self.sweep()
            self._wake.clear()
            if not (self._waiting or self._closed.is_set()):
                self._wake.wait()

    def close(self) -> None:
        self._closed.set()
        self._wake.set()


def _is_due(pending: _Pending) -> bool:
    return not pending.ticket.done.locked() or time.monotonic() >= pending.deadline
