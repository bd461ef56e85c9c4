"""One delivery's life in a worker."""

from __future__ import annotations

import os
import threading
import time
from collections import Counter
from contextvars import ContextVar
from enum import IntEnum, auto
from typing import TYPE_CHECKING, Any

from dramatiq import Actor, Message, MessageProxy

from ..compat import brokers
from ..errors import SettingError
from ..lease.claim import Claim, Rule
from ..ledger.batcher import TICK, GaveUp, KeepWaiting, Ticket
from ..model import identity, options, rules
from ..model.outcome import Ending
from ..model.record import Entry
from ..stores.base import LEASE_ID_LENGTH
from .runtime import Runtime

if TYPE_CHECKING:
    from ..lease.sender import Enqueue

FIRST_DEFERRAL = 250
LONGEST_DEFERRAL = 30_000


class Phase(IntEnum):
    RECEIVED = auto()
    #: Claimed: the middleware's before-hooks and the actor run.
    RUNNING = auto()
    #: Its completion is on the way to the store, and its thread moves on. Unconfirmed, it is RUNNING again.
    POSTED = auto()
    #: The record has an outcome, and the follow-ups are this delivery's to do.
    RECORDED = auto()
    #: The same, where the outcome is JobStalled.
    CONDEMNED = auto()
    #: The run stopped after LeaseLost.
    INTERRUPTED = auto()
    #: The run ended, or the follow-ups began, after another delivery had taken over.
    STALE = auto()
    #: The job is settled, or another copy is on the broker. Only now may the broker be told.
    DONE = auto()


NEXT = {
    Phase.RECEIVED: {Phase.RUNNING, Phase.RECORDED, Phase.CONDEMNED, Phase.STALE, Phase.DONE},
    Phase.RUNNING: {Phase.POSTED, Phase.RECORDED, Phase.INTERRUPTED, Phase.STALE},
    Phase.POSTED: {Phase.DONE, Phase.RUNNING},
    Phase.RECORDED: {Phase.DONE, Phase.STALE},
    Phase.CONDEMNED: {Phase.DONE, Phase.STALE},
    Phase.INTERRUPTED: {Phase.DONE},
    Phase.STALE: {Phase.DONE},
    Phase.DONE: set(),
}

CURRENT: ContextVar[Delivery | None] = ContextVar("dramatiq_fence.delivery", default=None)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: CURRENT.set(None))  # The child has none of our threads.


class Delivery:
    claim: Claim | None = None
    #: How the run ended, once that is known.
    ending: Ending | None = None
    #: The write of its completion, if its thread did not wait for that.
    posted: Ticket | None = None
    #: Whether the broker is to dead-letter this copy.
    dead = False
    #: An error that fails the job without running it.
    refusal: Exception | None = None
    idempotency_key = ""
    #: The other middleware have seen it begin, and are owed an end.
    opened = False
    #: The actor's guard is still to be passed.
    armed = False
    #: Where enqueues go while a hook does its follow-ups.
    enqueue: Enqueue | None = None

    def __init__(
        self, runtime: Runtime, message: MessageProxy, actor: Actor[Any, Any], chosen: dict[str, Any]
    ):
        self.runtime = runtime
        self.hooks = runtime.hooks
        self.message = message
        self.actor = actor
        self.id = identity.random_hex(LEASE_ID_LENGTH)
        self.phase = Phase.RECEIVED
        self.thread = threading.get_ident()
        plain = message._message  # Each attribute of the proxy costs a failed look-up.
        deferrals = plain.options.pop(identity.DEFERRALS, 0)
        self._deferrals = deferrals if isinstance(deferrals, int) and deferrals > 0 else 0
        self.job = identity.describe(plain, bool(vars(message).get("redelivered")), brokers.copy_id(message))
        self.about: dict[str, Any] = {"message_id": self.job.message_id, "actor_name": self.job.actor}
        self._ordinals: Counter[object] | None = None

        self.refusal = chosen.get("refusal")
        if option := chosen.get("idempotency_key"):
            try:
                self.idempotency_key = options.idempotency_key(option, message.args, message.kwargs)
            except SettingError as error:
                self.refusal = error
        settings = runtime.settings
        self.policy = rules.Policy(
            chosen.get("max_stalls", settings.max_stalls),
            self.hooks.max_retries(actor, plain),
            chosen.get("record_ttl", settings.record_ttl),
            settings.clock_tolerance,
            "k." + identity.fingerprint(actor.actor_name, self.idempotency_key)
            if self.idempotency_key
            else "",
        )

    @staticmethod
    def of(message: MessageProxy) -> Delivery:
        delivery: Delivery = vars(message)["fence_delivery"]
        return delivery

    @property
    def held(self) -> Claim:
        assert self.claim
        return self.claim

    def enter(self, phase: Phase) -> None:
        if phase not in NEXT[self.phase]:
            raise RuntimeError(f"a delivery cannot go from {self.phase.name} to {phase.name}")
        self.phase = phase

    def emit(self, name: str, entry: Entry | None = None, **fields: Any) -> None:
        if entry:
            fields = {"state": entry.state.label, "token": entry.token, "stalls": entry.stalls, **fields}
        self.runtime.events.emit(name, **self.about, **fields)

    def write(self, rule: Rule, keep_waiting: KeepWaiting | None = None) -> bool:
        """Apply a rule to the claimed record, or with on_store_error="run" to our own copy if it must."""
        try:
            return self.held.update(rule, keep_waiting or self.runtime.by_policy)
        except GaveUp:
            if not self.runtime.runs_without_store:
                raise
        self.held.offline = True
        return self.held.update(rule, self.runtime.by_policy)

    def await_cover(self, keep_waiting: KeepWaiting) -> bool:
        """Wait until the claim is under a live lease. False if it is lost."""
        claim, waited = self.held, 0.0
        while not (claim.offline or claim.lost or claim.covered):
            time.sleep(TICK / 5)
            waited += TICK / 5
            if not keep_waiting(waited):
                raise GaveUp("the lease is not live")
        return claim.offline or not claim.lost

    def derive(self, message: Message[Any], source: str) -> Message[Any]:
        """Give a message that this job enqueues an identity, which is the same if the job does so again."""
        entry = self.held.entry
        self._ordinals = self._ordinals or Counter()
        self._ordinals[source, message.actor_name] += 1
        place = (source, message.actor_name, self._ordinals[source, message.actor_name])
        if source == "GroupCallbacks":
            # Whichever member releases the barrier, the callback is the group's.
            return identity.with_identity(message, self.message.options.get(identity.GROUP), *place)
        return identity.with_identity(
            message, self.job.key, entry.origin, entry.attempt, entry.state.value, *place
        )

    def is_own(self, message: Message[Any]) -> bool:
        return str(message.message_id) == self.job.message_id and message.actor_name == self.job.actor

    def send_copy(self, *, delayed: bool) -> None:
        """Put the job on the broker again, as it was delivered."""
        message = Message.decode(self.job.body) if self.job.body else self.message._message
        longest = min(self.runtime.settings.lease_ttl, LONGEST_DEFERRAL)
        delay = min(FIRST_DEFERRAL << min(self._deferrals, 10), longest) if delayed else 0
        self.runtime.sender.send_copy(
            message,
            self.runtime.until_shutdown,
            deferrals=self._deferrals + delayed,
            delay=delay,
        )
