"""Which messages one worker process has fetched, as the Redis broker sees it."""

from __future__ import annotations

import time
from contextlib import suppress

from dramatiq import Message

from tests.support.notes import wait_until

from .drills import GATED
from .rig import LONG, Rig, prove

QUEUES = ("default", "default.DQ")
#: The threads of a worker whose hands `fill_hands` fills. It prefetches as many messages again.
THREADS = 2
RUNNING, PREFETCHED, DELAYED = ("a", "b"), ("prefetched-1", "prefetched-2"), "delayed"


class Holdings:
    """Follows the one worker process that has messages now. Jobs go by their names."""

    def __init__(self, rig: Rig) -> None:
        self._client = rig.fleet.broker.client
        keys = self._client.keys("dramatiq:__acks__.*.default")
        prove(len(keys) == 1, "one worker has fetched the jobs")
        self._worker = keys[0].decode().split(".")[1]
        self._own = [f"dramatiq:__acks__.{self._worker}.{queue}".encode() for queue in QUEUES]

    def held(self) -> set[str]:
        return self._names(self._own)

    def elsewhere(self) -> set[str]:
        """The jobs of which a copy is in a queue, or with another worker."""
        others = [key for key in self._client.keys("dramatiq:__acks__.*") if key not in self._own]
        return self._names(others, QUEUES)

    def silent_for(self) -> float:
        """Seconds since the broker last heard from the worker."""
        return time.time() - (self._client.zscore("dramatiq:__heartbeats__", self._worker) or 0) / 1000

    def _names(self, sets: list[bytes], queues: tuple[str, ...] = ()) -> set[str]:
        with self._client.pipeline() as at_once:
            for queue in QUEUES:
                at_once.hgetall(f"dramatiq:{queue}.msgs")
            for key in sets:
                at_once.smembers(key)
            for queue in queues:
                at_once.lrange(f"dramatiq:{queue}", 0, -1)
            ready, delayed, *places = at_once.execute()
        bodies = ready | delayed
        firsts = (Message.decode(bodies[copy]).args[0] for ids in places for copy in ids if copy in bodies)
        # A callback's first argument is a message.
        return {first for first in firsts if isinstance(first, str)}


def fill_hands(rig: Rig) -> tuple[Holdings, list[Message]]:
    """Give the only worker that fetches two running, two prefetched and one delayed job.

    Returns the running ones. The first run of each lasts until the gate "go" opens.
    """
    running = [rig.send(rig.message(name, GATED, time_limit=LONG)) for name in RUNNING]
    rig.notes.wait("start", count=len(RUNNING))
    holdings = Holdings(rig)
    for name in PREFETCHED:
        rig.send(rig.message(name, {}))
    rig.send(rig.message(DELAYED, {}), delay=LONG)
    with suppress(TimeoutError):
        wait_until(lambda: holdings.held() == {*RUNNING, *PREFETCHED, DELAYED}, 10)
    prove(holdings.held() == {*RUNNING, *PREFETCHED, DELAYED}, "the worker had its hands full")
    return holdings, running


def withdraw_delayed(rig: Rig) -> None:
    """The delayed job is due in an hour, and the broker would not be empty until then."""
    rig.fleet.broker.client.delete("dramatiq:default.DQ.msgs")
