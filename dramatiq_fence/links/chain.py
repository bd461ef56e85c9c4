"""Puts the links around all of the broker's other middleware, wherever the fence stands in the list.

A hook can neither stop the hooks after it nor keep a message from those before it. So in a worker the
chain takes the place of four of the broker's methods: emit_before, emit_after, enqueue and consume.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from dramatiq import Message, MessageProxy

from ..compat.consumers import Consumers, ack_later, hold_ack
from ..compat.hooks import Hooks, Role
from ..delivery.delivery import CURRENT, Delivery, Phase
from ..delivery.runtime import Runtime, Site
from ..errors import SettingError
from ..ledger.batcher import GaveUp
from ..model import identity, options
from ..model.events import logger
from .lease_renewal import LeaseRenewal
from .record_check import RecordCheck
from .stall_suppression import StallSuppression


class Chain:
    def __init__(self, site: Site) -> None:
        broker = self._broker = site.broker
        self._site = site
        self.lease_renewal = LeaseRenewal(self._start)
        self._links = (self.lease_renewal, StallSuppression(), RecordCheck())
        self._emit_before, self._emit_after = broker.emit_before, broker.emit_after
        self.plain_enqueue = broker.enqueue
        self._consumers = Consumers(broker, self)
        vars(broker).update(
            emit_before=self.emit_before,
            emit_after=self.emit_after,
            enqueue=self.enqueue,
            consume=self._consumers,
        )

    def _start(self) -> Runtime:
        runtime = Runtime(self._site, self.plain_enqueue)
        try:
            runtime.start()
        except BaseException:
            runtime.close()
            raise
        return runtime

    def passes_on(self, message: MessageProxy) -> bool:
        """A worker that only the store is lost to would sit on a rescued job, which others could run."""
        runtime = self.lease_renewal.runtime
        if (
            identity.DEFERRALS not in message._message.options
            or runtime is None
            or runtime.runs_without_store
        ):
            return False
        if runtime.lease.live_term() and "lease" not in runtime.outage.failing:
            return False
        runtime.sender.send_ours(message._message, delay=min(runtime.settings.lease_ttl // 4, 1000))
        return True

    def may_ack(self, message: MessageProxy) -> bool:
        return vars(message).get("fence_done", True) is True

    def is_stopping(self) -> bool:
        runtime = self.lease_renewal.runtime
        return runtime is None or runtime.stopping

    def emit_before(self, signal: str, *args: Any, **kwargs: Any) -> None:
        if signal == "process_message" and (delivery := self._receive(args[0])):
            self._begin(delivery)
            return
        if runtime := self.lease_renewal.runtime:
            if signal == "process_message":
                runtime.finisher.await_record()
            elif signal == "worker_thread_shutdown":
                runtime.finisher.await_ends()
        if not _is_hidden(signal, args):
            self._emit_before(signal, *args, **kwargs)

    def emit_after(self, signal: str, *args: Any, **kwargs: Any) -> None:
        if signal in ("process_message", "skip_message", "nack") and "fence_done" in vars(args[0]):
            if signal == "nack":
                self._after_nack(args[0])
            elif "fence_delivery" in vars(args[0]) and "fence_held" not in vars(args[0]):
                self._end(Delivery.of(args[0]), f"after_{signal}", kwargs)
        elif not _is_hidden(signal, args):
            self._emit_after(signal, *args, **kwargs)

    def _options(self, message: Message[Any]) -> dict[str, Any] | None:
        """Our options for a message, or None if it is not fenced here."""
        actor = self._broker.actors.get(message.actor_name)
        if actor is None:
            return None
        try:
            chosen = options.read(actor.options, options.OF_ACTOR)
            chosen |= options.read(message.options, options.OF_MESSAGE)
        except SettingError as error:
            return {"refusal": error}
        # A copy of ours has a record that waits for it, even if its actor is no longer fenced.
        fenced = chosen.get("fenced", self._site.settings.fenced) or identity.DEFERRALS in message.options
        return chosen if fenced else None

    def _receive(self, message: MessageProxy) -> Delivery | None:
        runtime = self.lease_renewal.runtime
        if runtime is None or (chosen := self._options(message._message)) is None:
            return None
        delivery = Delivery(runtime, message, self._broker.actors[message._message.actor_name], chosen)
        vars(message).update(fence_delivery=delivery, fence_done=False)
        return delivery

    def _begin(self, delivery: Delivery) -> None:
        CURRENT.set(delivery)
        try:
            for link in self._links:
                link.before_process_message(self._broker, delivery.message)
        except Exception as error:
            _leave_to_the_broker(delivery, error)
        if delivery.phase is Phase.RUNNING:
            # Only now, so that waiting for the store neither uses up a time limit nor takes a Shutdown.
            delivery.hooks.open(delivery.message, may_veto=True)
        else:
            delivery.message.failed = True  # The worker's only way past the actor. It is put right below.

    def _end(self, delivery: Delivery, hook: str, outcome: dict[str, Any]) -> None:
        try:
            for link in reversed(self._links):
                getattr(link, hook)(self._broker, delivery.message, **outcome)
        except Exception as error:
            _leave_to_the_broker(delivery, error)
        if delivery.opened:
            delivery.opened = False
            delivery.hooks.close_silently(delivery.message)
        delivery.message.failed = delivery.dead
        CURRENT.set(None)
        if delivery.phase is Phase.POSTED and delivery.posted:
            hold_ack(delivery.message)
            delivery.runtime.finisher.follow(delivery.posted, partial(self._end_posted, delivery))
        else:
            self._release(delivery)

    def _end_posted(self, delivery: Delivery, confirmed: bool) -> None:
        if confirmed:
            delivery.enter(Phase.DONE)
            self._release(delivery)
        else:
            # The ordinary way, on which a first write that was applied is one whose reply was lost.
            delivery.enter(Phase.RUNNING)
            self._end(delivery, "after_process_message", {})
        ack_later(delivery.message)

    def _release(self, delivery: Delivery) -> None:
        self.lease_renewal.release(delivery)
        # No reference cycle is left to keep a result or a traceback until the next collection.
        marks = vars(delivery.message)
        marks["fence_done"] = delivery.phase is Phase.DONE
        del marks["fence_delivery"]
        vars(delivery).pop("attempt", None)

    def _after_nack(self, message: MessageProxy) -> None:
        runtime = self.lease_renewal.runtime
        hooks = runtime.hooks if runtime else Hooks(self._broker, self._site.fence)
        for hook in hooks.after_nack:
            if hook.role is not Role.RESULTS:
                hooks.call(hook, message)

    def enqueue(self, message: Message[Any], *, delay: int | None = None, **kwargs: Any) -> Message[Any]:
        # An actor's own threads have no context, but the message that they were handed knows its delivery.
        delivery = CURRENT.get() or vars(message).get("fence_delivery")
        if delivery and delivery.enqueue and not kwargs:
            return delivery.enqueue(message, delay=delay)
        if delivery and delivery.phase is Phase.RUNNING and delivery.is_own(message):
            message = delivery.derive(message, "actor")
            if not delivery.armed and delivery.idempotency_key and _has_same_key(message, delivery):
                message.options["idempotency_key"] = False  # Or it would be handed this run's result.
        elif self._consumers.moves_delayed_messages and self._options(message) is not None:
            message = identity.after_delay(message)
        return self.plain_enqueue(message, delay=delay, **kwargs)


def _has_same_key(message: Message[Any], delivery: Delivery) -> bool:
    return message.options.get("idempotency_key") in (None, delivery.idempotency_key)


def _is_hidden(signal: str, args: tuple[Any, ...]) -> bool:
    # To other middleware, a deferred or rescued copy would be news of a job that was sent again.
    return signal in ("enqueue", "delay_message") and identity.DEFERRALS in args[0].options


def _leave_to_the_broker(delivery: Delivery, error: Exception) -> None:
    text = "The message %r is left unacknowledged, and will be delivered again once this worker has stopped."
    if isinstance(error, GaveUp):
        logger.info(text, delivery.job.message_id[:200])
    else:
        logger.critical(text, delivery.job.message_id[:200], exc_info=error)
