"""Seeing a recorded outcome through the other middleware, and settling the record."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from dramatiq import Message

from ..compat import brokers
from ..compat.hooks import Hook, Role
from ..lease.sender import Outbox
from ..ledger.batcher import GaveUp
from ..model import identity, rules
from ..model.outcome import Ending, recorded_ending
from ..model.record import Pointer, State
from .delivery import Delivery, Phase

#: Milliseconds before a retry that Retries could not decide on: its own shortest default.
FALLBACK_RETRY_DELAY = 15_000


class FollowUps:
    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._runtime = delivery.runtime
        self._message = delivery.message
        self._entry = delivery.held.entry
        self._replayed = delivery.ending is None
        self._ending: Ending = delivery.ending or recorded_ending(self._entry)
        self._outbox = Outbox(self._runtime.sender)
        self._retry: tuple[Message[Any], int | None] | None = None
        self._barriers: list[Hook] = []

    @property
    def exception(self) -> BaseException | None:
        return self._ending.exception

    def run(self, extra: Callable[[], None] | None = None) -> None:
        """`extra` is one more follow-up. The delivery is DONE or STALE afterwards."""
        delivery = self._delivery
        if not delivery.opened:
            delivery.opened = True
            delivery.hooks.open(self._message, may_veto=False)
            delivery.hooks.disarm(self._message)
        self._message.failed = self._entry.marked_failed
        try:
            self._call_hooks()
            if extra:
                self._as_follow_up("fence", extra)
            self._outbox.flush(self._still_ours, self._failed)
            self._count_barriers()
            self._send_retry()
            self._store_failure()
        except GaveUp:
            if not delivery.held.lost:
                raise
        settled = not self._entry.lease or self._settle()
        delivery.dead = settled and self._message.failed
        delivery.enter(Phase.DONE if settled else Phase.STALE)

    def _still_ours(self, waited: float) -> bool:
        # A write that was held up must not land on top of what a later holder has done since.
        keep_waiting = self._runtime.until_shutdown
        if not self._runtime.runs_without_store and not self._delivery.await_cover(keep_waiting):
            return False
        return keep_waiting(waited)

    def _call_hooks(self) -> None:
        result, exception, skipped = self._ending
        if exception is None:
            self._each_hook({} if skipped else {"result": result})
        elif not self._replayed:
            self._each_hook({"exception": exception})
        else:
            self._message.stuff_exception(exception)
            try:
                raise exception
            except BaseException:  # Hooks read the traceback of the exception that is being handled.
                self._each_hook({"exception": exception})

    def _each_hook(self, outcome: dict[str, Any]) -> None:
        hooks = self._delivery.hooks
        self._delivery.opened = False
        for hook in hooks.after_process if outcome else hooks.after_skip:
            if hook.role is Role.BARRIER and "result" in outcome and hook.counts(self._message):
                self._barriers.append(hook)
            elif hook.role is Role.RETRIES and self._is_final():
                self._message.fail()
            else:
                self._call(hook, outcome)

    def _is_final(self) -> bool:
        # Retries retries whatever it is shown, and may not know a stand-in for an exception in `throws`.
        return self._replayed and self._ending.exception is not None and self._entry.state is not State.FAILED

    def _call(self, hook: Hook, outcome: dict[str, Any]) -> None:
        call: Callable[[], object] = partial(hook.call, self._runtime.site.broker, self._message, **outcome)
        if hook.role is Role.RESULTS:
            call = partial(self._outbox.attempt, call)
        if not self._as_follow_up(hook.name, call) and hook.role is Role.RETRIES and not self._retry:
            # Dramatiq would ack the job, and lose it.
            if self._replayed:
                retry = self._message.copy(options={"retries": self._entry.attempt + 1})
                self._retry = retry, FALLBACK_RETRY_DELAY
            else:
                self._message.fail()

    def _as_follow_up(self, source: str, call: Callable[[], object]) -> bool:
        self._delivery.enqueue = partial(self._enqueue, source)
        try:
            call()
        except Exception as error:
            self._failed(error, source)
            return False
        finally:
            self._delivery.enqueue = None
        return True

    def _failed(self, error: Exception, source: str = "the outbox") -> None:
        detail = f"{type(error).__name__} in {source}. It is not tried again."
        self._delivery.emit("follow_up_failed", self._entry, reason="error", detail=detail, exception=error)

    def _enqueue(self, source: str, message: Message[Any], *, delay: int | None = None) -> Message[Any]:
        delivery = self._delivery
        if self.exception and delivery.is_own(message) and identity.attempt_of(message) > self._entry.attempt:
            # The retry goes last: once it is claimed, nobody can do this attempt's other follow-ups.
            if not self._is_final():
                self._retry = message.copy(), delay
            return message
        copy = delivery.derive(message, source)
        sent: Message[Any] | None = self._outbox.attempt(
            partial(self._runtime.sender.enqueue, copy, delay=delay)
        )
        return sent or copy

    def _count_barriers(self) -> None:
        if not self._barriers:
            return
        if self._entry.counted:
            detail = "Its worker was lost while it counted a barrier. The group's callback may never be sent."
            self._delivery.emit("follow_up_failed", self._entry, reason="barrier-in-doubt", detail=detail)
            return
        # A count cannot be repeated, so it waits until its back end answers, and is noted before it is made.
        for hook in self._barriers:
            probe = partial(hook.middleware.rate_limiter_backend.add, "dramatiq-fence-probe", 0, 1000)
            self._as_follow_up("a barrier's back end", partial(self._outbox.attempt, probe))
        self._outbox.flush(self._still_ours, self._failed)
        if self._delivery.write(partial(rules.begin_count, delivery=self._delivery.id)):
            for hook in self._barriers:
                self._call(hook, {"result": self._ending.result})
            # Even if the claim is lost by now: nobody else would send what the barrier released.
            self._outbox.flush(self._runtime.until_shutdown, self._failed)

    def _send_retry(self) -> None:
        if not self._retry:
            return
        retry, delay = self._retry
        try:
            self._runtime.sender.insist(
                partial(self._runtime.sender.send_ours, retry, delay), self._still_ours
            )
        except GaveUp:
            raise
        except Exception as error:
            self._failed(error, "the retry")
            self._retry = None
            self._message.fail()

    def _store_failure(self) -> None:
        # Results would do it after the nack, when nobody repeats it and it could overwrite a late success.
        if self._message.failed:
            for hook in self._delivery.hooks.after_nack:
                if hook.role is Role.RESULTS:
                    if not self._still_ours(0):
                        raise GaveUp("the follow-ups are no longer ours")
                    self._call(hook, {})
            self._outbox.flush(self._still_ours, self._failed)

    def _settle(self) -> bool:
        delivery, runtime, job = self._delivery, self._runtime, self._delivery.job
        dead = self._message.failed
        outlive = brokers.dead_letter_ttl(runtime.site.broker) if dead else 0
        if self._retry:
            outlive = max(outlive, int(self._retry[1] or 0) + 10 * runtime.settings.lease_ttl)
        if not (delivery.held.offline or delivery.held.lost):
            self._expire_pointers(self._entry.record_ttl + outlive)
        buried = job.nonce if dead else None
        rule = partial(
            rules.settle,
            delivery=delivery.id,
            dead_letter=buried,
            retrying=bool(self._retry),
            outlive=outlive,
        )
        delivery.held.closed = True
        return delivery.write(rule)

    def _expire_pointers(self, keep: int) -> None:
        ledger, job, shared = self._runtime.ledger, self._delivery.job, self._entry.idempotency_pointer
        ledger.alias(job, keep)
        if not shared:
            return
        try:
            seen = ledger.read(shared, self._runtime.by_policy)
            if seen.pointer is None or seen.pointer.key == job.key:
                ledger.point(
                    shared, seen, Pointer(job.key, self._entry.digest), keep, self._runtime.by_policy
                )
        except GaveUp:
            if not self._runtime.runs_without_store:
                raise
