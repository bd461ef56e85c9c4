"""A delivery's hold on a record."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from ..ledger.batcher import KeepWaiting, Ticket
from ..ledger.records import Ledger, Seen
from ..model import rules
from ..model.identity import random_hex
from ..model.record import Entry
from .guard import Guard
from .lease import Lease, Term

Rule = Callable[[Entry], Entry | None]


class Claim:
    """Its own thread, its steps and the watchdog may all write at once: each write is a compare-and-set."""

    def __init__(self, ledger: Ledger, lease: Lease, key: str, delivery: str, seen: Seen, term: Term) -> None:
        assert seen.entry
        self.key = key
        self.id = delivery
        self.seen = seen
        #: The record as it last was while it was ours.
        self.entry = seen.entry
        #: The term that the store is known to hold the record under.
        self.term = term
        self.guard = Guard(spared=self.entry.last or self.entry.run != delivery)
        #: With on_store_error="run": it goes on without the store, on its own copy of the record.
        self.offline = False
        #: Its last write has begun. Adopting it now could write a settled record that has expired again.
        self.closed = False
        self._ledger = ledger
        self._lease = lease
        self._lock = threading.Lock()

    @property
    def lost(self) -> bool:
        """Another delivery has taken the record over."""
        current = self._current(self.seen)
        return current is None or current.holder != self.id

    @property
    def covered(self) -> bool:
        return self._lease.covers(self.term)

    def _current(self, seen: Seen) -> Entry | None:
        if seen.entry:
            return seen.entry
        # A record that has vanished is written again. One that cannot be read may be a later release's.
        return None if seen.lease not in ("", self.entry.lease) else self.entry

    def next_entry(self, rule: Rule, seen: Seen, term: Term) -> Entry | None:
        """Every write re-adopts as well."""
        current = self._current(seen)
        entry = current and rule(rules.adopt(current, self.id, term.id) or current)
        if entry and entry.holder == self.id and entry.lease not in ("", term.id):
            return entry._replace(lease=term.id)
        return entry

    def note(
        self, seen: Seen, written_under: Term | None = None, *, unless_since: Seen | None = None
    ) -> None:
        """The run's own thread acts on what it notes. Other threads, whose news may be older, give way."""
        with self._lock:
            if (
                written_under
                and seen.lease == written_under.id
                and written_under.deadline >= self.term.deadline
            ):
                self.term = written_under
            if unless_since is None or unless_since is self.seen:
                self.seen = seen
                if seen.entry and (written_under or seen.entry.holder == self.id):
                    self.entry = seen.entry

    def update(self, rule: Rule, keep_waiting: KeepWaiting, *, aside: bool = False) -> bool:
        """`aside`: the caller may be another thread than the run's own."""
        if self.offline:
            entry = rule(self.entry)
            self.entry = entry or self.entry
            return entry is not None
        before, term = self.seen, self.term

        def apply(seen: Seen) -> Entry | None:
            nonlocal term
            term = self._lease.term
            return self.next_entry(rule, seen, term)

        applied, seen = self._ledger.update(self.key, before, apply, keep_waiting)
        self.note(seen, term if applied else None, unless_since=before if aside else None)
        return applied

    def post(self, rule: Rule) -> Ticket | None:
        """Send what `update` would try first, and do not wait for it."""
        seen = self.seen
        entry = self.next_entry(rule, seen, self._lease.term)
        return entry and self._ledger.post(self.key, seen, entry)

    def refresh(self, keep_waiting: KeepWaiting) -> None:
        before = self.seen
        self.note(self._ledger.read(self.key, keep_waiting), unless_since=before)

    def adopt(self, keep_waiting: KeepWaiting) -> None:
        def rule(entry: Entry) -> Entry | None:
            return entry if entry.holder == self.id and not (self.closed or self.offline) else None

        self.update(rule, keep_waiting, aside=True)

    def recorded_steps(self, keep_waiting: KeepWaiting) -> dict[str, bytes]:
        prefix = self.entry.steps
        if not prefix:
            return {}
        steps = self._ledger.call(lambda session: session.steps(self.key), keep_waiting)
        return {name[len(prefix) :]: data for name, data in steps.items() if name.startswith(prefix)}

    def put_step(self, name: str, data: bytes, keep_waiting: KeepWaiting) -> bool:
        """False if a newer run has been granted."""
        prefix = self.entry.steps or random_hex(8)

        def open_steps(entry: Entry) -> Entry | None:
            return entry._replace(steps=entry.steps or prefix) if rules.owns_run(entry, self.id) else None

        while True:
            seen = self.seen
            if not (seen.entry and seen.entry.steps):
                if not self.update(open_steps, keep_waiting, aside=True):
                    return False
            elif not rules.owns_run(seen.entry, self.id):
                return False
            elif self._put(seen.version, seen.entry.steps + name, data, keep_waiting):
                return True
            else:
                self.refresh(keep_waiting)
                if self.seen.version == seen.version:
                    time.sleep(0.005)  # The row is locked.

    def _put(self, version: str, name: str, data: bytes, keep_waiting: KeepWaiting) -> bool:
        return self._ledger.call(
            lambda session: session.put_step(self.key, version, name, data), keep_waiting
        )
