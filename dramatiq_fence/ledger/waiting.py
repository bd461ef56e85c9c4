"""How long a worker waits for a store or a broker that is away."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..model.events import Outage
from .batcher import GaveUp

#: Seconds that a worker which is shutting down goes on waiting.
WAIT_AT_SHUTDOWN = 2


class WaitPolicy:
    """Its methods are asked, with the seconds waited so far, whether to keep waiting."""

    def __init__(self, on_store_error: str, outage: Outage, call_timeout: float) -> None:
        self.runs_without_store = on_store_error == "run"
        self.stopping = False
        self._outage = outage
        self._call_timeout = call_timeout

    def patient(self) -> WaitPolicy:
        """The policy for jobs that never run without the store."""
        return _Patient(self)

    def until_shutdown(self, waited: float) -> bool:
        return not self.stopping or waited < WAIT_AT_SHUTDOWN

    def for_store(self, waited: float) -> bool:
        """As long as on_store_error asks for."""
        if self.runs_without_store and (self._outage.failing or waited > self._call_timeout):
            return False
        return self.until_shutdown(waited)

    @contextmanager
    def if_the_store_answers(self) -> Iterator[None]:
        """Around calls that a job can do without, if on_store_error="run" has given them up."""
        try:
            yield
        except GaveUp:
            if not self.runs_without_store:
                raise


class _Patient(WaitPolicy):
    def __init__(self, policy: WaitPolicy) -> None:
        self.runs_without_store = False
        self._policy = policy

    def until_shutdown(self, waited: float) -> bool:
        return self._policy.until_shutdown(waited)
