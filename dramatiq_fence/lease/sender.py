"""Writes to the broker that have to get through, whatever the outage."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from dramatiq import Broker, Message

from ..compat import brokers
from ..ledger.batcher import GaveUp, KeepWaiting
from ..model import identity
from ..model.events import logger

Enqueue = Callable[..., Message[Any]]


class Sender:
    def __init__(self, broker: Broker, enqueue: Enqueue, max_pause: float) -> None:
        #: The broker's own method, which stamps nothing.
        self.enqueue = enqueue
        self._broker = broker
        self._max_pause = max_pause
        self._failing = False

    def can_send_for(self, actor_name: str) -> bool:
        # Enqueueing can declare a queue, and this worker would then consume jobs that it cannot run.
        return actor_name in self._broker.actors

    def insist(
        self, write: Callable[[], object], keep_waiting: KeepWaiting, *, on_any_error: bool = False
    ) -> None:
        started, pause = time.monotonic(), 0.02
        while True:
            try:
                write()
            except Exception as error:
                if not (on_any_error or brokers.is_passing(error)):
                    raise
                if not self._failing:
                    self._failing = True
                    logger.warning(
                        "A write failed with %s, and is repeated until it works.", type(error).__name__
                    )
            else:
                self._failing = False
                return
            time.sleep(pause := min(pause * 2, self._max_pause))
            if not keep_waiting(time.monotonic() - started):
                raise GaveUp("the broker did not answer")

    def send_copy(
        self, message: Message[Any], keep_waiting: KeepWaiting, *, deferrals: int = 0, delay: int = 0
    ) -> None:
        """Enqueue the same job again. Its last copy may be acked next, so no error is a reason to stop."""
        copy = message.copy(options={identity.DEFERRALS: deferrals})
        self.insist(partial(self.send_ours, copy, delay or None), keep_waiting, on_any_error=True)

    def send_ours(self, message: Message[Any], delay: int | None) -> None:
        # A nonce per try: one whose reply was lost leaves a twin, which must not pass for a replay.
        self.enqueue(identity.with_nonce(message), delay=delay)


class Outbox:
    """One delivery's writes that met an outage."""

    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._writes: list[Callable[[], object]] = []

    def attempt(self, write: Callable[[], Any]) -> Any:
        """Returns None if the write has to wait for `flush`."""
        try:
            return write()
        except Exception as error:
            if not brokers.is_passing(error):
                raise
            self._writes.append(write)
            return None

    def flush(self, keep_waiting: KeepWaiting, on_error: Callable[[Exception], None]) -> None:
        while self._writes:
            try:
                if not keep_waiting(0):
                    raise GaveUp("the follow-ups are no longer ours")
                self._sender.insist(self._writes[0], keep_waiting)
            except GaveUp:
                raise
            except Exception as error:
                on_error(error)
            del self._writes[0]
