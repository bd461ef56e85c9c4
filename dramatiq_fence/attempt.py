"""What an actor can know and do about its own run."""

from __future__ import annotations

import asyncio
import inspect
import os
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast, overload

from .compat.actors import in_direct_call
from .delivery.delivery import CURRENT, Delivery
from .delivery.phases import Phase
from .delivery.steps import Steps, step_value
from .delivery.transaction import Completion, open_transaction
from .lease.guard import Place
from .model.identity import fingerprint

if TYPE_CHECKING:
    from psycopg import AsyncConnection, Connection

P = ParamSpec("P")
T = TypeVar("T")


def current_attempt() -> Attempt | None:
    """The run that this code is part of. None outside an actor, in an unfenced one, and in a direct call."""
    delivery = CURRENT.get()
    if delivery is None or not Phase.ADMITTED <= delivery.phase <= Phase.RUNNING or delivery.ending:
        return None
    if in_direct_call(delivery.actor.actor_name):
        return None
    attempt: Attempt = delivery.attempt or vars(delivery).setdefault("attempt", Attempt(delivery))
    return attempt


class Attempt:
    """One run of a job. It may be handed to other threads and tasks, until the actor returns."""

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._claim = delivery.held
        self._entry = delivery.held.entry
        self._pid = os.getpid()
        self._steps = Steps(delivery.held)

    @property
    def token(self) -> int:
        """Rises with every run of the job. 0 in a run that started without the store."""
        return self._entry.token

    @property
    def stalls(self) -> int:
        """How many runs of the job were lost or interrupted before this one."""
        return self._entry.stalls

    @property
    def is_last(self) -> bool:
        """Whether no run would follow if this one were lost. Such a run is never interrupted."""
        return self._entry.last

    @property
    def key(self) -> str:
        """32 hex digits, the same for every run and retry of the job: an idempotency key for a provider."""
        job = self._delivery.job
        if self._entry.idempotency_pointer:
            return fingerprint("key", self._entry.idempotency_pointer, self._entry.digest)
        return fingerprint("key", job.key, job.actor, "" if job.derived else self._entry.created)

    def check(self) -> None:
        """Raise LeaseLost if the run should stop."""
        self._require_own_process()
        self._claim.check()

    def step(self, name: str, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `fn` and record its value. A later run of the job gets that value, and does not call `fn`."""
        self._require_running()
        with self._steps.taking(name):
            data = self._steps.begin(name)
            if data is None:
                if inspect.iscoroutine(value := fn(*args, **kwargs)):
                    value.close()
                    raise TypeError(f"The step {name!r} is async: use `await attempt.astep(...)`.")
                data = self._steps.record(name, value)
        return cast(T, step_value(name, data))

    async def astep(
        self, name: str, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """As `step`, for an async function."""
        self._require_running()
        with self._steps.taking(name):
            data = await asyncio.to_thread(self._steps.begin, name)
            if data is None:
                value: Any = fn(*args, **kwargs)
                data = await asyncio.to_thread(
                    self._steps.record, name, await value if inspect.isawaitable(value) else value
                )
        return cast(T, step_value(name, data))

    @overload
    def transaction(self, connection: Connection[Any]) -> AbstractContextManager[Completion]: ...
    @overload
    def transaction(self, connection: AsyncConnection[Any]) -> AbstractAsyncContextManager[Completion]: ...
    def transaction(self, connection: Any) -> Any:
        """Commit what the block writes and the job's completion together, or neither."""
        self._require_running()
        return open_transaction(self._delivery, connection)

    def _require_running(self) -> None:
        self._require_own_process()
        if self._claim.guard.place > Place.INSIDE:
            raise RuntimeError("This attempt is over: its actor has ended.")

    def _require_own_process(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("An attempt works only in its worker's process, not in one forked from it.")
