"""The last link: whether a job runs, and what is recorded when it has."""

from __future__ import annotations

import logging
import time
from functools import partial
from typing import Any

from dramatiq import Broker, MessageProxy, Middleware

from ..compat.consumers import can_ack_later
from ..compat.hooks import is_expected
from ..delivery.admission import Admission
from ..delivery.delivery import Delivery, Phase
from ..delivery.follow_ups import FollowUps
from ..errors import IdempotencyConflict
from ..ledger.batcher import TICK, GaveUp
from ..model import rules
from ..model.outcome import NOT_KEPT, Ending, pack_error, pack_result
from ..model.record import Entry, State
from ..model.rules import Action, KeyVerdict

RUN_AGAIN = "To run it again, send a new message, or this one with a new message_id."


class RecordCheck(Middleware):
    """Claims a job, short-circuits or defers duplicates, records the outcome, sees follow-ups through."""

    def before_process_message(self, broker: Broker, message: MessageProxy) -> None:
        delivery = Delivery.of(message)
        admission = Admission(delivery)
        admission.claim()
        action, _, rejected = admission.decision
        found = admission.found.entry
        if rejected:
            level = logging.DEBUG if rejected == "other-attempt" else 0
            delivery.emit(
                "job_lost_lock_record_rejected", found, source="store", reason=rejected, level=level
            )

        if action is Action.RUN:
            self._start(delivery, admission)
        elif action is Action.DEFER:
            self._defer(delivery, found, rejected or admission.held_back or "held")
        elif action in (Action.ACK, Action.DEAD_LETTER):
            delivery.emit("job_already_completed", found, source="store", detail=RUN_AGAIN)
            delivery.dead = action is Action.DEAD_LETTER
            delivery.enter(Phase.DONE)
        elif delivery.held.entry.state is State.STALLED:
            delivery.enter(Phase.CONDEMNED)
        else:
            delivery.emit("job_lost_lock_after_completion", found, source="store")
            delivery.enter(Phase.RECORDED)

    def _defer(self, delivery: Delivery, found: Entry | None, reason: str) -> None:
        delivery.send_copy(delayed=True)
        delivery.emit("job_deferred", found, reason=reason)
        delivery.enter(Phase.DONE)

    def _start(self, delivery: Delivery, admission: Admission) -> None:
        delivery.runtime.finisher.await_record()
        verdict, owner = (
            admission.share() if delivery.held.entry.idempotency_pointer else (KeyVerdict.TAKE, None)
        )
        # The claim may have waited for the store for longer than the lease that it names.
        if verdict is KeyVerdict.WAIT or not delivery.await_cover(delivery.runtime.until_shutdown):
            give_up = partial(rules.give_up, delivery=delivery.id, state=State.WAITING)
            delivery.held.closed = True
            delivery.held.update(give_up, delivery.runtime.until_shutdown)
            self._defer(delivery, owner, "idempotency-key" if verdict is KeyVerdict.WAIT else "held")
            return

        entry, key = delivery.held.entry, delivery.idempotency_key[:200]
        if verdict is KeyVerdict.CONFLICT:
            delivery.refusal = IdempotencyConflict(
                f"the idempotency key {key!r} is in use with other arguments"
            )
        elif verdict is KeyVerdict.REUSE and owner and owner.result == NOT_KEPT:
            delivery.refusal = IdempotencyConflict(
                f"the job with the idempotency key {key!r} completed, but its result could not be recorded"
            )
        if error := delivery.refusal:
            delivery.emit("job_refused", entry, detail=f"{type(error).__name__}, so it is dead-lettered.")
            done = entry._replace(
                state=State.STOPPED, error=pack_error(error), marked_failed=True, idempotency_pointer=""
            )
        elif verdict is KeyVerdict.REUSE and owner:
            delivery.emit("job_already_completed", owner, source="store", reason="idempotency-key")
            done = entry._replace(state=State.COMPLETED, result=owner.result, idempotency_pointer="")
        else:
            delivery.held.guard.resume()
            delivery.enter(Phase.RUNNING)
            delivery.opened = delivery.armed = True
            return
        delivery.enter(Phase.RECORDED if self._record(delivery, done) else Phase.STALE)

    def after_process_message(
        self,
        broker: Broker,
        message: MessageProxy,
        *,
        result: Any = None,
        exception: BaseException | None = None,
    ) -> None:
        self._end(Delivery.of(message), Ending(result, exception))

    def after_skip_message(self, broker: Broker, message: MessageProxy) -> None:
        self._end(Delivery.of(message), Ending(skipped=True))

    def _end(self, delivery: Delivery, ending: Ending) -> None:
        if delivery.phase is Phase.RUNNING:
            if delivery.armed:
                delivery.hooks.disarm(delivery.message)
            # A stray interrupt that lands in here brings us back with an exception. The first ending stands.
            ending = delivery.ending = delivery.ending or ending
            done = _concluded(delivery, ending)
            if self._post(delivery, done):
                return
            recorded = self._record(delivery, done)
            entry = delivery.held.entry
            if recorded and (entry.state is not done.state or (entry.result and not done.result)):
                delivery.ending = None  # The job's own transaction recorded another outcome, which stands.
            delivery.enter(Phase.RECORDED if recorded else Phase.STALE)
        if delivery.phase is not Phase.RECORDED:
            return
        if delivery.ending and not delivery.held.entry.lease:
            # Settled with its outcome, as it has no follow-up.
            _close_plainly(delivery, delivery.ending)
            delivery.enter(Phase.DONE)
        else:
            FollowUps(delivery).run()

    def _post(self, delivery: Delivery, done: Entry) -> bool:
        """Send the completion without waiting, if only the ack is left and nothing speaks of trouble."""
        claim, runtime = delivery.held, delivery.runtime
        if delivery.posted or not (can_ack_later(delivery.message) and _settles_at_once(delivery, done)):
            return False
        if runtime.stopping or runtime.runs_without_store or runtime.outage.failing:
            return False
        if not (claim.covered and claim.entry.state is State.RUNNING and delivery.ending):
            return False
        claim.closed = True
        runtime.ledger.alias(delivery.job, done.record_ttl)
        delivery.posted = claim.post(partial(rules.finish_and_settle, done=done))
        if delivery.posted:
            delivery.enter(Phase.POSTED)
            _close_plainly(delivery, delivery.ending)
        return bool(delivery.posted)

    def _record(self, delivery: Delivery, done: Entry) -> bool:
        """False if the store refuses the outcome."""
        claim, runtime = delivery.held, delivery.runtime
        late = not (claim.covered or claim.offline)
        journaled = False
        at_once = _settles_at_once(delivery, done)

        def rule(entry: Entry) -> Entry | None:
            nonlocal late
            late |= entry.state is State.STALLED
            return (rules.finish_and_settle if at_once else rules.finish)(entry, done)

        def keep_waiting(waited: float) -> bool:
            nonlocal journaled
            if not journaled:
                journaled = True
                runtime.journal.write(claim.key, claim.id, done)
            return runtime.by_policy(waited)

        if delivery.posted:
            keep_waiting(TICK)  # It has had its time, so it goes to the journal now.
        elif at_once and not claim.offline:
            claim.closed = True
            runtime.ledger.alias(delivery.job, done.record_ttl)
        waited = 0.0
        while not (recorded := delivery.write(rule, keep_waiting)) and rules.awaits_report(
            claim.seen.entry, done
        ):
            if not keep_waiting(waited := waited + TICK) and not runtime.runs_without_store:
                raise GaveUp("the report of the stall is not settled")
            time.sleep(TICK)
            claim.refresh(runtime.until_shutdown)
        if journaled and not claim.offline:
            runtime.journal.discard(claim.key, claim.id)
        if recorded and late and done.state is State.COMPLETED:
            delivery.emit("late_result_accepted", claim.entry, source="store")
        return recorded


def _settles_at_once(delivery: Delivery, done: Entry) -> bool:
    """With nothing to follow, one write finishes and settles."""
    return done.state is State.COMPLETED and not (
        done.marked_failed
        or done.idempotency_pointer
        or delivery.hooks.success_has_follow_ups(delivery.actor, delivery.message)
    )


def _close_plainly(delivery: Delivery, ending: Ending) -> None:
    if delivery.opened:
        delivery.opened = False
        delivery.hooks.close_plainly(delivery.message, ending.result)


def _concluded(delivery: Delivery, ending: Ending) -> Entry:
    entry, message = delivery.held.entry, delivery.message
    if ending.exception is not None:
        state = State.STOPPED if is_expected(delivery.actor, message, ending.exception) else State.FAILED
        return entry._replace(
            state=state, error=pack_error(ending.exception), marked_failed=message.failed, result=b""
        )
    state = State.STOPPED if ending.skipped or message.failed else State.COMPLETED
    return entry._replace(
        state=state, result=pack_result(ending.result), skipped=ending.skipped, marked_failed=message.failed
    )
