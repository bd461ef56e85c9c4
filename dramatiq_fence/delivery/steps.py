"""The steps of one run: calls whose values are recorded beside the job's record."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from ..lease.claim import Claim
from ..ledger.batcher import GaveUp, KeepWaiting, WriteRefused
from ..model import outcome
from ..model.events import logger

#: Stored for a step that has begun. Its value, as `outcome.pack` makes it, takes its place.
BEGUN = b"."
MAX_NAME_LENGTH = 200


def step_label(name: str) -> str:
    """The name as it is stored, after the record's prefix."""
    return json.dumps(name)


class Steps:
    """Reads and records steps for the run that holds `claim`. Any of the run's threads may call it."""

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._guard = claim.guard
        self._lock = threading.Lock()
        self._names: set[str] = set()
        self._recorded: dict[str, bytes] = {}
        self._loaded = False

    @contextmanager
    def taking(self, name: str) -> Iterator[None]:
        """Reserve the name, and hold LeaseLost back until the step has ended."""
        if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH):
            raise ValueError(f"A step's name is a string of 1 to {MAX_NAME_LENGTH} characters.")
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

    def begin(self, name: str) -> bytes | None:
        """Return the recorded value, or None if the function is to be called."""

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
        self._claim.check()
        return None

    def record(self, name: str, value: object) -> bytes:
        try:
            data, problem = outcome.pack(value), None
        except Exception as error:
            # Recorded all the same, or each retry would pay for the call again.
            data, problem = _not_kept_mark(value), error
        # The caller may be cancelled while this waits for the store, and try the step again.
        self._recorded[step_label(name)] = data
        with self._store_errors():
            try:
                self._put(name, data, self._keep_waiting)
            except WriteRefused as refusal:
                text = "The value of the step %r of the job %r is not recorded, so a later run will fail: %r"
                logger.warning(
                    text, name, self._claim.entry.message_id[:200] or self._claim.key, str(refusal)
                )
                self._put(name, _not_kept_mark(value), self._keep_waiting)
            self._claim.note_progress(self._keep_waiting)
        self._claim.on_step(name)
        if problem:
            raise _not_kept(name, data) from problem
        return data

    def _keep_waiting(self, waited: float) -> bool:
        # Giving up interrupts the run, so a last attempt waits on through a shutdown.
        waits = self._claim.waits
        return waits.for_store(waited) or (self._guard.spared and not waits.runs_without_store)

    def _put(self, name: str, data: bytes, keep_waiting: KeepWaiting) -> None:
        if not self._claim.offline and not self._claim.put_step(step_label(name), data, keep_waiting):
            raise self._guard.interrupt()

    @contextmanager
    def _store_errors(self) -> Iterator[None]:
        try:
            with self._claim.pace.waiting_for_store():
                yield
        except GaveUp:
            if not self._claim.waits.runs_without_store:
                raise self._guard.interrupt() from None


def _not_kept_mark(value: object) -> bytes:
    """What is stored for a value that cannot be: NOT_KEPT, and the type of the part that is in the way."""
    for _ in range(10):
        parts = (
            value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        )
        bad = (part for part in islice(parts, 1000) if outcome.pack_result(part) == outcome.NOT_KEPT)
        value = next(bad, value)
    return outcome.NOT_KEPT + b" " + ascii(type(value).__name__)[1:-1].encode()


def _not_kept(name: str, data: bytes) -> TypeError:
    kind = data[2:].decode(errors="replace") if data.startswith(outcome.NOT_KEPT) else ""
    return TypeError(
        f"The step {name!r} ran, but its value cannot be recorded{kind and f', because of a {kind}'}. Have "
        "its function return something that Dramatiq's encoder takes, such as str(amount) or a model's id, "
        f"and no more than the store does: at most {outcome.MAX_SIZE >> 20} MiB. "
        "This job does not call the function again."
    )


def step_value(name: str, data: bytes) -> Any:
    """Decode a step's value. The first run gets the decoded value too, so that every run sees the same."""
    value = outcome.unpack(data)
    if isinstance(value, outcome.ResultNotKept):
        raise _not_kept(name, data)
    return value
