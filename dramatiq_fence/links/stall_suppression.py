"""The middle link: whether losing a lease is a failure."""

from __future__ import annotations

from functools import partial
from typing import Any

from dramatiq import Broker, MessageProxy, Middleware

from ..delivery.delivery import Delivery, Phase
from ..delivery.follow_ups import FollowUps
from ..model import rules
from ..model.record import State


class StallSuppression(Middleware):
    """Reports a job that is really lost once, and silences every run that only lost its lease."""

    def after_process_message(
        self,
        broker: Broker,
        message: MessageProxy,
        *,
        result: Any = None,
        exception: BaseException | None = None,
    ) -> None:
        delivery = Delivery.of(message)
        if delivery.phase is Phase.CONDEMNED:
            self._report(delivery)
        if delivery.phase in (Phase.INTERRUPTED, Phase.STALE):
            self._silence(delivery)

    def after_skip_message(self, broker: Broker, message: MessageProxy) -> None:
        self.after_process_message(broker, message)

    def _report(self, delivery: Delivery) -> None:
        follow_ups = FollowUps(delivery)
        entry = delivery.held.entry
        follow_ups.run(partial(self._tell_of_exhaustion, delivery))
        if delivery.phase is Phase.DONE:
            # With the exception that the hooks got, so that an error tracker takes the two for one.
            delivery.emit(
                "job_stalled", entry, detail=f"{rules.STALLED_TEXT}.", exception=follow_ups.exception
            )

    def _tell_of_exhaustion(self, delivery: Delivery) -> None:
        message, actor = delivery.message, delivery.actor
        if target := message.options.get("on_retry_exhausted") or actor.options.get("on_retry_exhausted"):
            counts = {"retries": delivery.job.attempt, "max_retries": delivery.policy.max_retries}
            actor.broker.get_actor(target).send(message.asdict(), counts)

    def _silence(self, delivery: Delivery) -> None:
        claim, ran = delivery.held, delivery.opened or delivery.posted
        if delivery.opened:
            delivery.opened = False
            delivery.hooks.close_silently(delivery.message)
        claim.closed = True
        if delivery.phase is Phase.INTERRUPTED:
            delivery.emit("job_interrupted", claim.entry)
            give_up = partial(rules.give_up, delivery=delivery.id, state=State.INTERRUPTED)
            claim.update(give_up, delivery.runtime.until_shutdown)

        current = claim.seen.entry
        completed = current is not None and current.state is State.COMPLETED
        if ran and completed and delivery.ending and delivery.ending.exception:
            delivery.emit("job_lost_lock_after_completion", current, source="store")
        elif (
            ran
            and current
            and delivery.phase is Phase.STALE
            and (current.token, current.state)
            != (
                claim.entry.token,
                State.COMPLETED,
            )
        ):
            delivery.emit("stale_result_refused", current, source="store")
        # On Redis this delivery and the new holder's may be one stored copy, which our ack would delete.
        if not (current and ((completed and not current.lease) or current.attempt > delivery.job.attempt)):
            delivery.send_copy(delayed=claim.lost)
        delivery.enter(Phase.DONE)
