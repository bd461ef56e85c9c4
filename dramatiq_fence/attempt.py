"""What an actor can know and do about its own run."""

from __future__ import annotations

import asyncio
import inspect
import json
import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast, overload

from .delivery.delivery import CURRENT, Delivery, Phase
from .delivery.transaction import Completion, open_transaction
from .ledger.batcher import GaveUp
from .model import outcome
from .model.identity import fingerprint

if TYPE_CHECKING:
    from psycopg import AsyncConnection, Connection

P = ParamSpec("P")
T = TypeVar("T")

#: Stored for a step that has begun. Its value, as `outcome.pack` makes it, takes its place.
BEGUN = b"."
MAX_NAME_LENGTH = 200


def step_label(name: str) -> str:
    """The name as it is stored, after the record's prefix."""
    return json.dumps(name)


def current_attempt() -> Attempt | None:
    """The run that this code is part of. None outside an actor, and in one that is not fenced."""
    delivery = CURRENT.get()
    if delivery is None or delivery.phase is not Phase.RUNNING:
        return None
    attempt: Attempt = vars(delivery).get("attempt") or vars(delivery).setdefault(
        "attempt", Attempt(delivery)
    )
    return attempt


class Attempt:
    """One run of a job. It may be handed to other threads and tasks, until the actor returns."""

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._claim = delivery.held
        self._entry = delivery.held.entry
        self._guard = delivery.held.guard
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._names: set[str] = set()
        self._recorded: dict[str, bytes] = {}
        self._loaded = False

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
        guard = self._guard
        self._require_own_process()
        if not guard.spared and (not self._delivery.runtime.watchdog.await_cover(self._claim) or guard.hit):
            raise guard.interrupt()

    def step(self, name: str, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `fn` and record its value. A later run of the job gets that value, and does not call `fn`."""
        with self._step(name):
            data = self._begin(name)
            if data is None:
                if inspect.iscoroutine(value := fn(*args, **kwargs)):
                    value.close()
                    raise TypeError(f"The step {name!r} is async: use `await attempt.astep(...)`.")
                data = self._record(name, value)
        return cast(T, _value(name, data))

    async def astep(
        self, name: str, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """As `step`, for an async function."""
        with self._step(name):
            data = await asyncio.to_thread(self._begin, name)
            if data is None:
                value: Any = fn(*args, **kwargs)
                data = await asyncio.to_thread(
                    self._record, name, await value if inspect.isawaitable(value) else value
                )
        return cast(T, _value(name, data))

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
        if self._guard.left:
            raise RuntimeError("This attempt is over: its actor has ended.")

    def _require_own_process(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("An attempt works only in its worker's process, not in one forked from it.")

    @contextmanager
    def _step(self, name: str) -> Iterator[None]:
        if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH):
            raise ValueError(f"A step's name is a string of 1 to {MAX_NAME_LENGTH} characters.")
        self._require_running()
        with self._guard.shield():
            with self._lock:
                if name in self._names:
                    raise ValueError(
                        f"The step {name!r} was used before in this run. In a loop, add the index."
                    )
                self._names.add(name)
            try:
                yield
            except BaseException:
                self._names.discard(name)  # Nothing was recorded, so the actor may try it again.
                raise

    def _begin(self, name: str) -> bytes | None:
        """The recorded value, or None if the function is to be called."""

        def keep_waiting(waited: float) -> bool:
            return not self._guard.stopping and self._keep_waiting(waited)

        with self._store_errors():
            if not self._loaded:
                for label, stored in self._claim.recorded_steps(keep_waiting).items():
                    if stored != BEGUN:
                        self._recorded.setdefault(label, stored)
                self._loaded = True
            if (data := self._recorded.get(step_label(name))) is not None:
                return data
            self._put(name, BEGUN, keep_waiting)
        self.check()
        return None

    def _record(self, name: str, value: object) -> bytes:
        try:
            data, problem = outcome.pack(value), None
        except Exception as error:
            # Recorded all the same, or each retry would pay for the call again.
            data, problem = outcome.NOT_KEPT, error
        # The caller may be cancelled while this waits for the store, and try the step again.
        self._recorded[step_label(name)] = data
        with self._store_errors():
            self._put(name, data, self._keep_waiting)
        if problem:
            raise _not_kept(name) from problem
        return data

    def _keep_waiting(self, waited: float) -> bool:
        # Giving up interrupts the run, so a last attempt waits on through a shutdown.
        runtime = self._delivery.runtime
        return runtime.by_policy(waited) or (self._guard.spared and not runtime.runs_without_store)

    def _put(self, name: str, data: bytes, keep_waiting: Callable[[float], bool]) -> None:
        if not self._claim.offline and not self._claim.put_step(step_label(name), data, keep_waiting):
            raise self._guard.interrupt()

    @contextmanager
    def _store_errors(self) -> Iterator[None]:
        try:
            yield
        except GaveUp:
            if not self._delivery.runtime.runs_without_store:
                raise self._guard.interrupt() from None


def _not_kept(name: str) -> TypeError:
    return TypeError(
        f"The step {name!r} ran, but its value cannot be recorded. It has to be something that Dramatiq's "
        f"encoder takes, of at most {outcome.MAX_SIZE >> 20} MiB."
    )


def _value(name: str, data: bytes) -> Any:
    # The first run gets the decoded value too, so that every run sees the same.
    value = outcome.unpack(data)
    if isinstance(value, outcome.ResultNotKept):
        raise _not_kept(name)
    return value
