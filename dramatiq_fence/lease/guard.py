"""Interrupting a run: only inside the actor and, as a rule, not in a step or on a last attempt."""

from __future__ import annotations

import asyncio
import threading
import time
import types
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager
from enum import IntEnum, auto
from typing import Any, TypeVar

from dramatiq.middleware import Interrupt

from ..compat import interrupts
from ..compat.locks import Mutex
from ..errors import LeaseLost
from ..model.ending import Ending

T = TypeVar("T")


class _Cancelled(LeaseLost, asyncio.CancelledError):
    """What a coroutine sees. asyncio cancels the tasks that it waits for only on a CancelledError."""


class Place(IntEnum):
    """Where a run is, as to the call of its actor."""

    BEFORE = auto()
    INSIDE = auto()
    RETURNED = auto()
    RAISED = auto()


class Stop(IntEnum):
    """Why a run has been told to stop. Only a lost lease can be made good again."""

    NO = 0
    LEASE_LOST = 1
    HAND_OVER = 2
    NO_SLOT = 3
    HUNG = 4
    CANCELLED = 5


WHY = {
    Stop.LEASE_LOST: "the lease was lost, and another worker may take this job over",
    Stop.HAND_OVER: "this worker is stopping, and hands the job over to another",
    Stop.NO_SLOT: "the store has forgotten this run's slot, and other jobs have its concurrency key now",
    Stop.CANCELLED: "the job was cancelled",
    Stop.HUNG: "the run has gone without progress for longer than its progress_timeout",
}


class Guard:
    """Calls one run's actor, and raises LeaseLost in it when told to stop it."""

    place = Place.BEFORE
    stopping = Stop.NO
    #: LeaseLost has been raised in the run. Whatever the run raises from then on is a stall.
    hit = False
    #: It was raised in the actor's own thread or task, and not only in one that the actor started.
    _landed = False
    _sent = False
    _target: interrupts.Target | None = None

    def __init__(self, spared: bool, has_key: bool = False) -> None:
        #: No other run of its job can overlap this one. One of another job with its concurrency key can.
        self.spared = spared
        self.has_key = has_key
        self.ending = Ending()
        # Leaving the actor takes the lock too, so no interrupt can be sent after a run has left.
        self._lock = Mutex()
        #: The thread of each step that is in progress.
        self._shields: list[int] = []

    @property
    def is_busy(self) -> bool:
        """Whether the run is in its actor, or has left a step of another thread behind and waits for that."""
        return self.place is Place.INSIDE or (self.place is Place.RAISED and bool(self._shields))

    def stop(self, why: Stop = Stop.LEASE_LOST, *, even_in_a_step: bool = False) -> None:
        """Raise LeaseLost in the run. A spared run is stopped only if its job, or a person, asked for it."""
        with self._lock:
            if not self.spared or why > Stop.HAND_OVER or (why is Stop.LEASE_LOST and self.has_key):
                # What the run has been interrupted for stands.
                self.stopping = self.stopping if self.hit and self.stopping else max(self.stopping, why)
                self._send(even_in_a_step)

    def resume(self) -> None:
        """The lease is back. Withdraw an interrupt that has not landed, as it waits behind a system call."""
        if self.stopping is Stop.LEASE_LOST:
            with self._lock:
                if self.stopping is Stop.LEASE_LOST:
                    self.stopping = Stop.NO
                    self._withdraw()

    def spare(self) -> None:
        """The job has completed, so no other run can follow this one."""
        with self._lock:
            self.spared = True
            if not (self.has_key and self.stopping in (Stop.LEASE_LOST, Stop.NO_SLOT)):
                self.stopping = Stop.NO
                self._withdraw()

    def interrupt(self) -> LeaseLost:
        """The exception with which the run stops itself."""
        self.hit = True
        if (target := self._target) and target.is_here():
            self._landed = True
        return LeaseLost(WHY[self.stopping or Stop.LEASE_LOST])

    def _send(self, even_in_a_step: bool) -> None:
        if self._target and not (self._sent or self._landed) and (even_in_a_step or not self._shields):
            self._sent = True
            self._target.send(self._may_land, self._exception())

    def _withdraw(self) -> None:
        if self._sent and self._target and not self._landed:
            self._target.withdraw()
        self._sent = False

    def _may_land(self) -> bool:
        with self._lock:
            if not self._sent or self._landed:
                return False
            self.hit = self._landed = True
            return True

    def _exception(self) -> type[LeaseLost]:
        # A thread is sent a class. That it was instantiated is the only sign that it landed.
        def landed(error: LeaseLost) -> None:
            LeaseLost.__init__(error, *self.interrupt().args)

        return type("LeaseLost", (LeaseLost,), {"__init__": landed, "__module__": LeaseLost.__module__})

    def _aim(self, target: interrupts.Target | None) -> None:
        with self._lock:
            self._withdraw()
            self._target = target

    def _raise_if_stopping(self) -> None:
        if self.stopping:
            raise self.interrupt()

    def call(self, actor: Callable[[], object]) -> Ending | None:
        """Call the actor, and return how it ended, or None if the run was interrupted.

        After an interrupt that lands outside the actor, call this again: the actor is not called twice.
        """
        if self.place is Place.BEFORE and not self.hit:
            self._aim(interrupts.here())
            self._raise_if_stopping()
            try:
                self.place = Place.INSIDE
                self.ending.result = actor()
                self.place = Place.RETURNED
            except BaseException as error:
                self.ending.exception = error
        self._aim(None)
        if self.place is Place.RETURNED:
            return self.ending
        self.place = Place.RAISED
        # A step in another thread or task is still a part of this run, and its answer is paid for.
        waits = self.hit or isinstance(self.ending.exception, Exception)
        while waits and set(self._shields) - {threading.get_ident()}:
            time.sleep(0.01)
        return None if self.hit else self.ending

    def call_coroutine(self, run: Callable[[Awaitable[T]], T], coroutine: Any) -> T:
        """Aim at the coroutine's task, and keep the thread here until that has really ended."""
        # The task holds it while it runs. The thread takes it for good, so a task that is late never starts.
        turn = threading.RLock()

        async def watched() -> Any:
            if not turn.acquire(blocking=False):
                return None
            try:
                self._aim(interrupts.Task())
                self._raise_if_stopping()
                return await self._relay(coroutine)
            except asyncio.CancelledError:
                if self.hit:
                    raise self.interrupt() from None
                raise
            finally:
                self._aim(None)
                turn.release()

        thread = self._target
        self._aim(None)
        try:
            return run(watched())
        finally:
            # Not through a helper: an interrupt on the way into that would replace the task's outcome.
            while True:
                try:
                    turn.acquire()  # Dramatiq waits only a second for a task that it has cancelled.
                    coroutine.close()
                    self._aim(thread)
                    break
                except Interrupt as late:
                    if isinstance(late, LeaseLost):
                        raise

    @types.coroutine
    def _relay(self, coroutine: Any) -> Generator[Any, Any, Any]:
        resume, value = coroutine.send, None
        while True:
            try:
                awaited = resume(value)
            except StopIteration as end:
                return end.value
            try:
                resume, value = coroutine.send, (yield awaited)
            except BaseException as error:
                ours = self._landed and isinstance(error, asyncio.CancelledError)
                resume, value = coroutine.throw, _Cancelled(*self.interrupt().args) if ours else error

    @contextmanager
    def shield(self, *, even_if_stopping: bool = False) -> Iterator[None]:
        """Hold interrupts back until the block has ended."""
        with self._lock:
            if not even_if_stopping:
                self._raise_if_stopping()
            self._shields.append(thread := threading.get_ident())
        try:
            yield
        except LeaseLost:
            raise self.interrupt() from None  # Once more, here: it may have come from the step's thread.
        finally:
            with self._lock:
                self._shields.remove(thread)
        if not self._shields:
            self._raise_if_stopping()
