"""The first link: keeping the process's lease alive, and running actors under it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ..compat import actors
from ..compat.threads import in_thread
from ..delivery.delivery import CURRENT, Delivery
from ..delivery.phases import Phase
from ..errors import SettingError
from ..lease.guard import Place
from ..lease.lease import Lease
from ..lease.renewer import Renewer
from ..lease.rescue import Rescuer
from ..lease.watchdog import Watchdog
from ..ledger.batcher import GaveUp, KeepWaiting
from ..ledger.journal import Journal
from ..ledger.waiting import WAIT_AT_SHUTDOWN
from ..model.ending import Ending

#: Seconds that a booting worker waits to hear whether the store will have it.
WAIT_AT_BOOT = 2


class LeaseRenewal:
    """Renews the lease, interrupts runs when it lapses, and rescues the jobs of workers that lost theirs."""

    def __init__(
        self,
        lease: Lease,
        watchdog: Watchdog,
        rescuer: Rescuer,
        journal: Journal,
        on_renewal: Callable[[float], None],
    ) -> None:
        self._lease = lease
        self._watchdog = watchdog
        self._rescuer = rescuer
        self._journal = journal
        self._on_renewal = on_renewal
        self._helper: Renewer | None = None
        self._renewing: threading.Thread | None = None
        self._closed = threading.Event()
        #: A claim may have been left as it stood. The lease has to run out, so that it is rescued.
        self._left_behind = False

    def start(self, helper: Renewer | None) -> None:
        """Open the lease and keep renewing it. `helper` renews it too, from another process."""
        if helper:
            self._helper = helper
            self._lease.renewed_elsewhere = helper.last_renewal
        self._renewing = in_thread(self._keep_renewing, "lease")
        in_thread(self._watchdog.run, "watchdog")
        in_thread(self._rescuer.run, "rescue")
        self._lease.tried.wait(WAIT_AT_BOOT)
        if refusal := self._lease.refusal:
            raise SettingError(f"store: {refusal}")

    def _keep_renewing(self) -> None:
        while not self._closed.wait(max(0, self.renew())):
            pass
        self._lease.close(release=not self._left_behind)

    def renew(self) -> float:
        """Try once, and return the seconds until the next try."""
        pause, took = self._lease.renew()
        if self._helper:
            self._helper.report(self._lease.term.id)
        if took is not None:
            self._watchdog.wake()
            self._on_renewal(took)
        return pause

    def watch(self, delivery: Delivery) -> None:
        """Keep the delivery's claim under a live lease from now on, or else stop its run."""
        self._watchdog.watch(delivery.held, delivery.about)

    def run(self, delivery: Delivery) -> Phase:
        """Call the actor where LeaseLost can reach it, unless the outcome is known without a call."""
        guard, message = delivery.held.guard, delivery.message
        if guard.place is Place.BEFORE and (delivery.ending or message.failed):
            delivery.ending = delivery.ending or Ending()
        else:
            actors.surround_coroutines(_guard_coroutine)
            delivery.ending = guard.call(partial(delivery.actor, *message.args, **message.kwargs))
        return Phase.ENDED if delivery.ending else Phase.STALE

    def release(self, delivery: Delivery) -> None:
        """Stop watching a delivery that will write no more."""
        claim = delivery.claim
        if delivery.phase is Phase.LEFT:
            self._left_behind |= not claim or bool(claim.entry.lease)
        elif claim and claim.offline and claim.term.id:
            self._journal.leave(claim.key, claim.id, claim.entry)
        self._watchdog.forget(delivery.id, claim)

    def close(self, keep_waiting: KeepWaiting) -> None:
        """Stop renewing, and give the lease up unless a job still has to be rescued from it."""
        if self._left_behind and self._lease.live_term():
            with suppress(GaveUp):  # The store is back since a delivery gave up on it.
                self._journal.send_on(keep_waiting)
        self._closed.set()
        self._rescuer.close()
        self._watchdog.close()
        if self._renewing:
            self._renewing.join(WAIT_AT_SHUTDOWN)
        if self._helper:
            self._helper.close()


def _guard_coroutine(run: Callable[[Any], Any], coroutine: Any) -> Any:
    delivery = CURRENT.get()
    if not (delivery and delivery.phase is Phase.RUNNING):
        return run(coroutine)
    # The task gets a copy of this context, but not this stack, which alone shows a direct call.
    token = CURRENT.set(None if actors.in_direct_call(delivery.job.actor) else delivery)
    try:
        if delivery.thread is threading.current_thread():
            return delivery.held.guard.call_coroutine(run, coroutine)
        return run(coroutine)
    finally:
        CURRENT.reset(token)
