"""Putting the jobs of dead workers back on their queues."""

from __future__ import annotations

import math
import threading
from typing import Any

from dramatiq import Broker, Message

from ..ledger.batcher import GaveUp, KeepWaiting
from ..ledger.journal import Journal
from ..ledger.records import Ledger, Seen
from ..model import rules
from ..model.events import Events, logger
from ..model.record import Entry
from .lease import Lease
from .sender import Sender

SCANS_PER_TTL = 2
#: How many dead leases are remembered. Forgetting one only makes its takeover wait again.
MEMORY = 10_000


class Absences:
    """For how long this process has seen each dead lease dead."""

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._since: dict[str, float] = {}

    def takeover_delay(self, entry: Entry, left: int | None) -> float:
        """Milliseconds until the record may be taken over, given the time `left` on its lease."""
        if left is not None and left > 0:
            return math.inf
        if len(self._since) > MEMORY:
            self._since = {}
        now = self._lease.clock()
        seen_for = (now - self._since.setdefault(entry.lease, now)) * 1000
        return rules.takeover_delay(
            entry, missing=left is None, seen_for=seen_for, in_touch=self._lease.in_touch()
        )


class Rescuer:
    """Looks for records under dead leases, and enqueues the messages that they hold."""

    def __init__(
        self,
        ledger: Ledger,
        lease: Lease,
        absences: Absences,
        journal: Journal,
        sender: Sender,
        events: Events,
        broker: Broker,
    ) -> None:
        self._ledger = ledger
        self._lease = lease
        self._absences = absences
        self._journal = journal
        self._sender = sender
        self._events = events
        self._broker = broker
        self._closed = threading.Event()
        self._keep_waiting: KeepWaiting = lambda _: not self._closed.is_set()
        self._interval = lease.ttl / SCANS_PER_TTL

    def scan(self) -> float:
        """Rescue what is due. Returns the milliseconds until more may be."""
        self._journal.send_on(self._keep_waiting)
        wait = self._interval
        for holder, left in self._ledger.call(lambda session: session.holders(), self._keep_waiting).items():
            if left is not None and left > 0:
                wait = min(wait, left)
            elif holder != self._lease.term.id:
                wait = min(wait, self._rescue_all(holder, left))
        return wait

    def _rescue_all(self, holder: str, left: int | None) -> float:
        keys = self._ledger.call(lambda session: session.held(holder), self._keep_waiting)
        return min((self._rescue(key, holder, left) for key in keys), default=math.inf)

    def _rescue(self, key: str, holder: str, left: int | None) -> float:
        seen = self._ledger.read(key, self._keep_waiting)
        if not seen.entry or seen.lease != holder:
            return math.inf
        if (delay := self._absences.takeover_delay(seen.entry, left)) > 0:
            return delay
        if not (message := self._message(seen.entry)):
            return math.inf
        self._journal.send_on(self._keep_waiting, only=key)

        def rule(seen: Seen) -> Entry | None:
            term = self._lease.live_term()
            if not term or not seen.entry or seen.lease != holder:
                return None
            return rules.rescue(seen.entry, term.id, self._lease.ttl)

        won, seen = self._ledger.update(key, seen, rule, self._keep_waiting)
        # A reply may have been lost and the record changed again. Left under our lease, it needs its copy.
        if seen.entry and (won or (seen.entry.queued and seen.lease == self._lease.term.id)):
            self._sender.send_copy(message, self._keep_waiting)
            self._events.emit(
                "job_rescued",
                message_id=message.message_id,
                actor_name=message.actor_name,
                state=seen.entry.state.label,
                token=seen.entry.token,
                stalls=seen.entry.stalls,
            )
        return math.inf

    def _message(self, entry: Entry) -> Message[Any] | None:
        """None for a job that has to wait for another rescuer, or for the broker."""
        try:
            # Enqueueing can declare a queue, and this worker would then consume jobs that it cannot run.
            return Message.decode(entry.body) if entry.actor in self._broker.actors else None
        except Exception:
            return None

    def run(self) -> None:
        while not self._closed.is_set():
            if not self._lease.live_term(timeout=0.5):
                continue
            wait = self._interval
            try:
                wait = self.scan()
            except GaveUp:
                return
            except Exception:
                logger.exception("Looking for jobs to rescue failed, and will be tried again.")
            self._closed.wait(wait / 1000 + 0.01)

    def close(self) -> None:
        self._closed.set()
