"""Finding dead leases. One worker at a time, the lookout, looks for the whole fleet."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..ledger.batcher import KeepWaiting
from ..ledger.records import Ledger
from ..model.events import Outage
from ..model.identity import random_hex
from ..model.record import Entry
from ..model.watch import KEY, Absence, Watch, read_owner
from ..stores.base import ABSENT, VERSION_LENGTH, Write
from .lease import Lease

#: The most milliseconds between two looks.
LONGEST_INTERVAL = 2500
#: Any other worker takes the lookout's place once its last look is this many intervals old.
LATE = 1.5


class Sighting(NamedTuple):
    """What one look found."""

    #: Milliseconds until the next look is due.
    pause: float
    absences: tuple[Absence, ...] = ()
    #: The watch, and the store's clock from just before that was read or written.
    watch: Watch = Watch()
    now: int = 0


class Lookout:
    """Keeps the watch if nobody else does. Whoever wrote its row last is the lookout."""

    def __init__(self, ledger: Ledger, lease: Lease, outage: Outage) -> None:
        self._ledger = ledger
        self._lease = lease
        self._outage = outage
        self._interval = min(lease.ttl / 4, LONGEST_INTERVAL)
        #: The row's version and content, while this worker is the lookout.
        self._ours: tuple[str, Watch] | None = None
        #: The store's clock less ours, in milliseconds. It only says whose turn it is.
        self._offset: float | None = None
        self._outages = 0
        #: What to tell the fleet: leases that need another worker's actors, and leases that hold nothing now.
        self.wanted: set[str] = set()
        self.cleared: set[str] = set()

    def look(self, keep_waiting: KeepWaiting) -> Sighting:
        """Look for dead leases if it is this worker's turn. Otherwise report those that are wanted."""
        if self._ours:
            return self._keep_watch(*self._ours, keep_waiting)
        version, watch = self._read(keep_waiting)
        if self._offset is None or watch.wanted:
            now, expired = self._expired(keep_waiting)
            version, watch = self._read(keep_waiting)
        else:
            now, expired = int(self._lease.clock() * 1000 + self._offset), []
        # A look in the future comes of a clock that has jumped.
        if not -self._interval < (age := now - watch.looked) < LATE * self._interval:
            self._outages = self._outage.count
            return self._keep_watch(version, watch, keep_waiting)
        wanted = tuple(absence for absence in _absences(expired, watch) if absence.lease in watch.wanted)
        return Sighting(LATE * self._interval - age, wanted, watch, now)

    def _keep_watch(self, version: str, old: Watch, keep_waiting: KeepWaiting) -> Sighting:
        now, expired = self._expired(keep_waiting)
        missing, swept = (
            {lease: at for lease, at in old.missing.items() if lease not in self.cleared},
            old.swept,
        )
        if not 0 <= now - swept < self._lease.ttl / 2:
            holders, swept = self._ledger.call(lambda session: session.holders(), keep_waiting), now
            if new := [lease for lease, left in holders.items() if left is None and lease not in missing]:
                # The clock is read again: the lease may have been live when it was read last.
                missing |= dict.fromkeys(new, self._expired(keep_waiting)[0])
        # Nobody else has written the row since our last look, so our outage may have been everybody's.
        had_outage, self._outages = self._outages != self._outage.count, self._outage.count
        # `now` may date from before an outage that this write waits out. So it starts the clock only where
        # the write finds the row still there.
        since = 0 if version == ABSENT or had_outage else old.in_reach_since or now
        dead = {absence.lease for absence in expired} | missing.keys()
        self.wanted &= dead
        watch = Watch(since, now, swept, missing, sorted(dead & {*old.wanted, *self.wanted}))
        write = Write(KEY, version, random_hex(VERSION_LENGTH), watch.encode(), keep=self._lease.ttl // 2)
        if self._ledger.swap(write, keep_waiting) is not True:
            self._ours = None
            return Sighting(self._interval / 10)
        self.cleared.clear()
        # After an outage another worker gets the turn, or one bad link would keep every clock from running.
        self._ours = None if had_outage else (write.version, watch)
        pause = LATE * self._interval if had_outage else self._interval if since else 0
        return Sighting(pause, _absences(expired, watch), watch, now)

    def takeover_delay(self, entry: Entry, keep_waiting: KeepWaiting) -> float:
        """Milliseconds until a delivery may take the record from its holder."""
        left = self._ledger.call(lambda session: session.lease_left(entry.lease), keep_waiting)
        if left is not None and left > 0:
            return math.inf
        now, expired = self._expired(keep_waiting)
        _, watch = self._read(keep_waiting)
        absence = next((each for each in _absences(expired, watch) if each.lease == entry.lease), None)
        return watch.takeover_delay(entry, absence, now) if absence else math.inf

    def _read(self, keep_waiting: KeepWaiting) -> tuple[str, Watch]:
        row = self._ledger.call(lambda session: session.get(KEY), keep_waiting)
        return (row.version, Watch.decode(row.data)) if row else (ABSENT, Watch())

    def _expired(self, keep_waiting: KeepWaiting) -> tuple[int, list[Absence]]:
        now, leases = self._ledger.call(lambda session: session.expired_leases(), keep_waiting)
        self._offset = now - self._lease.clock() * 1000
        return now, [Absence(each.id, now + each.left, owner=read_owner(each.owner)) for each in leases]


def _absences(expired: list[Absence], watch: Watch) -> tuple[Absence, ...]:
    return (*expired, *(Absence(lease, at, missing=True) for lease, at in watch.missing.items()))
