"""Claiming a job: finding out what the rules need to know, and doing what they decide."""

from __future__ import annotations

import time
from contextlib import suppress
from functools import partial

from dramatiq.middleware import Interrupt

from ..compat import brokers
from ..compat.consumers import is_orphaned
from ..lease.claim import Claim
from ..lease.lease import Term
from ..ledger.batcher import TICK, GaveUp
from ..ledger.records import NOTHING, Seen
from ..model import rules
from ..model.record import Entry, Pointer, State
from ..model.rules import Action, Decision, KeyVerdict
from .delivery import Delivery


class Admission:
    decision = Decision(Action.DEFER)
    #: The record that the decision was made on.
    found = NOTHING
    #: Why the delivery is deferred, if not because the record is held.
    held_back = ""

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._runtime = delivery.runtime
        self._term = Term("")

    def claim(self) -> None:
        """Sets `decision`, and the delivery's claim if it gets one."""
        delivery, runtime, key = self._delivery, self._runtime, self._delivery.job.key
        try:
            runtime.send_journal(self._live_term())
            applied, seen = self._write()
        except GaveUp:
            if not runtime.runs_without_store:
                runtime.left_behind = True
                raise
            self._run_unfenced()
            return
        if applied and self.decision.action is not Action.DEAD_LETTER:
            delivery.claim = Claim(runtime.ledger, runtime.lease, key, delivery.id, seen, self._term)
            runtime.watchdog.watch(delivery.claim, delivery.about)
            runtime.ledger.alias(delivery.job, max(delivery.policy.record_ttl, brokers.WEEK))

    def _write(self) -> tuple[bool, Seen]:
        runtime, key = self._runtime, self._delivery.job.key
        while True:
            # The time limit of this thread's last job can land late. The rules know their own claim again.
            with suppress(Interrupt):
                return runtime.ledger.update(key, NOTHING, self._decide, runtime.by_policy)

    def _live_term(self) -> Term:
        runtime, waited = self._runtime, 0.0
        while not (term := runtime.lease.live_term()):
            if not runtime.by_policy(waited):
                raise GaveUp("there is no live lease")
            runtime.lease.live_term(TICK)
            waited += TICK
        return term

    def _claimant(self, term: Term) -> rules.Claimant:
        lease = self._runtime.lease
        return rules.Claimant(self._delivery.id, term.id, lease.ttl, lease.worker, int(time.time() * 1000))

    def _decide(self, seen: Seen) -> Entry | None:
        delivery, entry = self._delivery, seen.entry
        self._term = self._live_term()
        self.found, self.held_back = seen, ""
        job = (
            delivery.job._replace(redelivered=True)
            if entry and is_orphaned(delivery.message)
            else delivery.job
        )
        decide = partial(rules.decide, entry, job, delivery.policy, self._claimant(self._term))
        if entry is None:
            self.decision = self._decide_unreadable(seen, decide()) if seen.unreadable else decide()
            return self.decision.entry

        broker = self._runtime.site.broker
        buried = bool(entry.dead_letters) and brokers.in_dead_letters(broker, delivery.message, entry.seen)
        decision = decide(in_dead_letters=buried)
        if decision.action is Action.DEFER and not decision.rejected and self._holder_is_gone(entry):
            decision = decide(holder_gone=True)
        after = decision.entry
        if after and entry.state is State.RUNNING:
            # The run may have left its outcome on this host. Our write then meets it, and we decide again.
            self._runtime.journal.send_on(self._runtime.by_policy, only=delivery.job.key)
        starts_suspect = after and decision.action is Action.RUN and after.stalls
        if after and starts_suspect and not self._runtime.watchdog.admit(delivery.id, after.last):
            decision, self.held_back = Decision(Action.DEFER), "kept-apart"
        self.decision = decision
        return decision.entry

    def _lease_left(self, lease: str) -> int | None:
        return self._runtime.ledger.call(lambda session: session.lease_left(lease), self._runtime.by_policy)

    def _decide_unreadable(self, seen: Seen, fresh: Decision) -> Decision:
        # It may be a later release's, and running.
        if seen.lease and (self._lease_left(seen.lease) or 0) > 0:
            return Decision(Action.DEFER, rejected="unreadable")
        return fresh._replace(rejected="unreadable")

    def _holder_is_gone(self, entry: Entry) -> bool:
        return self._runtime.absences.takeover_delay(entry, self._lease_left(entry.lease)) <= 0

    def _run_unfenced(self) -> None:
        """A fault counts as no record. If a claim was sent it may stand, and the outcome has to follow it."""
        delivery, runtime = self._delivery, self._runtime
        self.found = NOTHING
        self.decision = rules.decide(None, delivery.job, delivery.policy, self._claimant(Term("unfenced")))
        assert self.decision.entry
        seen = Seen(entry=self.decision.entry._replace(token=0))
        claim = delivery.claim = Claim(
            runtime.ledger, runtime.lease, delivery.job.key, delivery.id, seen, self._term
        )
        claim.offline = claim.guard.spared = True
        delivery.emit("job_ran_unfenced")

    def share(self) -> tuple[KeyVerdict, Entry | None]:
        """Take the job's idempotency key, or find the record of the job that has it."""
        delivery, ledger, keep_waiting = self._delivery, self._runtime.ledger, self._runtime.by_policy
        job, shared = (
            delivery.job._replace(digest=delivery.held.entry.digest),
            delivery.held.entry.idempotency_pointer,
        )
        try:
            while not delivery.held.offline:
                seen = ledger.read(shared, keep_waiting)
                other = seen.pointer and seen.pointer.key != job.key
                owner = ledger.read(seen.pointer.key, keep_waiting).entry if seen.pointer and other else None
                verdict = rules.judge_key(seen.pointer, owner, job, shared)
                if verdict is not KeyVerdict.TAKE or ledger.point(
                    shared, seen, Pointer(job.key, job.digest), None, keep_waiting
                ):
                    return verdict, owner
        except GaveUp:
            if not self._runtime.runs_without_store:
                raise
        return KeyVerdict.TAKE, None
