"""Watches the process's claims: stops their runs when the lease lapses, and re-adopts them when it is back.

It never calls the store itself, so no call that hangs can delay an interrupt.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ..ledger.batcher import GaveUp
from ..model.events import logger
from .claim import Claim
from .lease import Lease, call_timeout


@dataclass
class _Watch:
    about: dict[str, object]
    adopting: bool = False
    reported: bool = False


def in_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="fence-errand", daemon=True).start()


class Watchdog:
    def __init__(
        self,
        lease: Lease,
        announce: Callable[..., None],
        spawn: Callable[[Callable[[], None]], None] = in_thread,
    ) -> None:
        self._lease = lease
        self._announce = announce
        self._spawn = spawn
        self._claims: dict[Claim, _Watch] = {}
        #: The deliveries here whose jobs have stalled before, and whether each is a last attempt.
        self._suspects: dict[str, bool] = {}
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._closed = False
        self._interval = min(lease.ttl / 20_000, 0.25)
        self._quick_try = min(call_timeout(lease.ttl), 1)
        self._ticked = lease.clock()
        self._lenient_until = -math.inf

    def admit(self, delivery: str, last: bool) -> bool:
        """A job that has stalled may be what kills workers. A last attempt shares no process with one."""
        with self._lock:
            others = [other_last for other, other_last in self._suspects.items() if other != delivery]
            if others and (last or any(others)):
                return False
            self._suspects[delivery] = last
            return True

    def watch(self, claim: Claim, about: dict[str, object]) -> None:
        self._claims[claim] = _Watch(about)

    def forget(self, delivery: str, claim: Claim | None) -> None:
        if delivery in self._suspects:
            with self._lock:
                del self._suspects[delivery]
        if claim:
            claim.closed = True
            self._claims.pop(claim, None)

    @property
    def idle(self) -> bool:
        return not self._claims

    def wake(self) -> None:
        self._wake.set()

    def await_cover(self, claim: Claim) -> bool:
        """Whether the run may go on. Right after a freeze, re-adopting gets its one quick try first."""
        for _ in range(10):
            if claim.covered or claim.lost or claim.guard.stopping:
                break
            time.sleep(self._quick_try / 10)
        return claim.covered and not claim.lost

    def tick(self) -> None:
        now = self._lease.clock()
        # After a freeze, nobody may have taken over yet. One quick try, which a second freeze does not renew.
        if now - self._ticked > self._interval + self._quick_try and self._ticked > self._lenient_until:
            self._lenient_until = now + self._quick_try
        late, self._ticked = now - self._ticked - self._interval, now
        lenient = now < self._lenient_until
        term = self._lease.live_term()

        for claim, watch in list(self._claims.items()):
            adoptable = not (watch.adopting or claim.closed or claim.offline or claim.lost)
            if term and claim.term is not term and adoptable:
                watch.adopting = True
                try:
                    self._spawn(partial(self._adopt, claim, watch))
                except RuntimeError:  # No thread is to be had now.
                    watch.adopting = False
            safe = claim.covered and not claim.lost
            if safe:
                claim.guard.resume()
            elif claim.lost or not lenient:
                claim.guard.stop()
            if safe and not claim.term.expired:
                watch.reported = False
            elif claim.entry.last and claim.guard.inside and not watch.reported:
                watch.reported = True
                self._announce("last_attempt_spared", **watch.about)
        if not term:
            self._lease.note_loss("unreachable", late)

    def _adopt(self, claim: Claim, watch: _Watch) -> None:
        try:
            with suppress(GaveUp):
                claim.adopt(lambda _: not claim.closed)
        finally:
            watch.adopting = False
        self.wake()

    def run(self) -> None:
        while not self._closed:
            try:
                self.tick()
            except Exception:  # Without this thread no run would ever be stopped.
                logger.exception("The watchdog failed, and tries again.")
            self._wake.wait(self._interval)
            self._wake.clear()

    def close(self) -> None:
        self._closed = True
        self.wake()
