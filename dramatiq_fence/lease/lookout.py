"""Finding dead leases. One worker at a time, the lookout, looks for the whole fleet."""

from __future__ import annotations

import math

from ..ledger.batcher import KeepWaiting
from ..ledger.records import Ledger
from ..model.events import Outage
from ..model.identity import random_hex
from ..model.record import Entry
from ..model.watch import KEY, Absence, Sighting, Watch, read_owner
from ..stores.base import ABSENT, VERSION_LENGTH, Write
from .lease import Lease

#: The most milliseconds between two looks.
LONGEST_INTERVAL = 2500
#: Any other worker takes the lookout's place once its last look is this many intervals old.
LATE = 1.5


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
        #: When this worker found each missing lease. With a slow store, the row may not last to say so.
        self._missing: dict[str, int] = {}
        self._cleared: set[str] = set()
        #: The dead leases that hold jobs whose actors this worker does not have.
        self.wanted: set[str] = set()

    def look(self, keep_waiting: KeepWaiting) -> tuple[Sighting, float]:
        """Look for dead leases if it is this worker's turn, or else for those that are wanted.

        Returns what was found, and the milliseconds until the next look.
        """
        if self._ours:
            return self._keep_watch(*self._ours, keep_waiting)
        sighting = Sighting()
        version, watch = self._read(keep_waiting)
        if self._offset is None or watch.wanted:
            sighting = self._expired(keep_waiting)
            version, watch = self._read(keep_waiting)
        age = self._lease.clock() * 1000 + (self._offset or 0) - watch.looked
        if not -self._interval < age < LATE * self._interval:  # A clock that jumped can make it negative.
            self._outages = self._outage.count
            return self._keep_watch(version, watch, keep_waiting)
        sighting = watch.complete(sighting)
        wanted = [absence for absence in sighting.absences if sighting.now and absence.lease in watch.wanted]
        return sighting._replace(absences=wanted), LATE * self._interval - age

    def _keep_watch(self, version: str, old: Watch, keep_waiting: KeepWaiting) -> tuple[Sighting, float]:
        sweeps = not 0 <= self._lease.clock() * 1000 + (self._offset or 0) - old.swept < self._lease.ttl / 2
        holders = self._ledger.call(lambda session: session.holders(), keep_waiting) if sweeps else {}
        sighting = self._expired(keep_waiting)
        now = sighting.now
        found = {lease: now for lease, left in holders.items() if left is None}
        known = {**found, **self._missing, **old.missing}
        self._missing = {lease: at for lease, at in known.items() if lease not in self._cleared}
        self._cleared = set()
        # Nobody else has written the row since our last look, so our outage may have been everybody's.
        had_outage, self._outages = self._outages != self._outage.count, self._outage.count
        # `now` may date from before an outage that this write waits out. So it starts the clock only where
        # the write finds the row still there.
        since = 0 if version == ABSENT or had_outage else old.in_reach_since or now
        dead = {absence.lease for absence in sighting.absences} | self._missing.keys()
        self.wanted &= dead
        wanted = sorted(dead & {*old.wanted, *self.wanted})
        watch = Watch(since, now, now if sweeps else old.swept, dict(self._missing), wanted)
        write = Write(KEY, version, random_hex(VERSION_LENGTH), watch.encode(), keep=self._lease.ttl // 2)
        if self._ledger.swap(write, keep_waiting) is not True:
            self._ours = None
            return watch._replace(in_reach_since=0).complete(sighting), self._interval / 10
        # After an outage another worker gets the turn, or one bad link would keep the fleet's clock at zero.
        self._ours = None if had_outage else (write.version, watch)
        return watch.complete(
            sighting
        ), LATE * self._interval if had_outage else self._interval if since else 0

    def forget(self, lease: str) -> None:
        """Note that nothing is left to rescue from a dead lease."""
        self._cleared.add(lease)

    def takeover_delay(self, entry: Entry, keep_waiting: KeepWaiting) -> float:
        """Milliseconds until a delivery may take the record from its holder."""
        left = self._ledger.call(lambda session: session.lease_left(entry.lease), keep_waiting)
        if left is not None and left > 0:
            return math.inf
        sighting = self._expired(keep_waiting)
        _, watch = self._read(keep_waiting)
        sighting = watch._replace(missing={**self._missing, **watch.missing}).complete(sighting)
        absence = next((each for each in sighting.absences if each.lease == entry.lease), None)
        return sighting.takeover_delay(entry, absence) if absence else math.inf

    def _read(self, keep_waiting: KeepWaiting) -> tuple[str, Watch]:
        row = self._ledger.call(lambda session: session.get(KEY), keep_waiting)
        return (row.version, Watch.decode(row.data)) if row else (ABSENT, Watch())

    def _expired(self, keep_waiting: KeepWaiting) -> Sighting:
        """The expired leases, and for how long this worker has itself been in touch with the store."""
        now, leases = self._ledger.call(lambda session: session.expired_leases(), keep_waiting)
        self._offset = now - self._lease.clock() * 1000
        absences = [Absence(each.id, now + each.left, owner=read_owner(each.owner)) for each in leases]
        return Sighting(absences, now, self._lease.in_touch())
