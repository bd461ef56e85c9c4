"""The first link: the process's lease, and what it means for a run."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from dramatiq import Actor, Broker, MessageProxy, Middleware, Worker

from ..compat import actors
from ..delivery.delivery import CURRENT, Delivery, Phase
from ..delivery.runtime import Runtime


class LeaseRenewal(Middleware):
    """Holds and renews the lease, interrupts on loss, spares last attempts, rescues dead workers' jobs."""

    def __init__(self, start: Callable[[], Runtime]) -> None:
        self.runtime: Runtime | None = None
        self._start = start
        # Workers that are embedded in one process share its lease.
        self._running: set[Worker] = set()
        self._stopping: set[Worker] = set()
        self._lock = threading.Lock()

    def before_worker_boot(self, broker: Broker, worker: Worker) -> None:
        with self._lock:
            self.runtime = self.runtime or self._start()
            self.runtime.stopping = False
            self._running.add(worker)

    def before_worker_shutdown(self, broker: Broker, worker: Worker) -> None:
        with self._lock:
            if self.runtime and worker in self._running:
                self._running.remove(worker)
                self._stopping.add(worker)
                self.runtime.stopping = not self._running

    def after_worker_shutdown(self, broker: Broker, worker: Worker) -> None:
        with self._lock:
            self._stopping.discard(worker)
            if self.runtime and not (self._running or self._stopping):
                runtime, self.runtime = self.runtime, None
                runtime.close_when_idle()

    def before_process_message(self, broker: Broker, message: MessageProxy) -> None:
        delivery = Delivery.of(message)
        actors.surround(delivery.actor, _guard_actor)
        actors.surround_coroutines(_guard_coroutine)

    def release(self, delivery: Delivery) -> None:
        """The delivery's thread has left the actor and the hooks, however that came about."""
        runtime, claim = delivery.runtime, delivery.claim
        if claim and delivery.phase is not Phase.DONE:
            runtime.left_behind = True
        elif claim and claim.offline and claim.term.id:
            runtime.journal.leave(claim.key, claim.id, claim.entry)
        runtime.watchdog.forget(delivery.id, claim)
        runtime.note_idle()


def _guard_actor(actor: Actor[Any, Any], call: Callable[[], Any]) -> Any:
    delivery = CURRENT.get()
    if not (delivery and delivery.armed and delivery.actor is actor):
        return call()
    delivery.armed = False
    try:
        returned = delivery.held.guard.call(call)
    finally:
        delivery.hooks.disarm(delivery.message)
    if not returned:
        delivery.enter(Phase.INTERRUPTED)
        return None
    return returned[0]


def _guard_coroutine(run: Callable[[Any], Any], coroutine: Any) -> Any:
    delivery = CURRENT.get()
    if (
        delivery
        and delivery.claim
        and delivery.claim.guard.inside
        and delivery.thread == threading.get_ident()
    ):
        return delivery.claim.guard.call_coroutine(run, coroutine)
    return run(coroutine)
