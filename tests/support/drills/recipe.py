"""The usual recipe against duplicates: a ConcurrentRateLimiter as a lock, and a marker once it is done."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress

from dramatiq import RateLimitExceeded, Retry
from dramatiq.middleware import CurrentMessage
from dramatiq.rate_limits import ConcurrentRateLimiter
from dramatiq.rate_limits.backends import RedisBackend
from redis import Redis, RedisError

MARKER_TTL = 86_400_000
RETRY_DELAY = 500


class Recipe:
    """Nothing renews the lock, so `lock_ttl` has to be longer than the actors' time limit."""

    def __init__(self, url: str, lock_ttl: int) -> None:
        self._client = Redis.from_url(url, decode_responses=True, socket_timeout=1, socket_connect_timeout=1)
        self._backend = RedisBackend(client=self._client)
        self._lock_ttl = lock_ttl

    def once(self, key: str, work: Callable[[], str]) -> str:
        lock = ConcurrentRateLimiter(self._backend, f"lock:{key}", limit=1, ttl=self._lock_ttl)
        held = ExitStack()
        try:
            try:
                held.enter_context(lock.acquire())
                done = self._client.get(f"done:{key}")
            except (RateLimitExceeded, RedisError):
                # Waiting uses up no retry.
                options = CurrentMessage.get_current_message().options
                options["retries"] = options.get("retries", 0) - 1
                raise Retry(delay=RETRY_DELAY) from None
            if done is not None:
                return str(done)
            result = work()
            # Trouble with Redis does not fail a job that has done its work.
            with suppress(RedisError):
                self._client.set(f"done:{key}", result, px=MARKER_TTL)
            return result
        finally:
            with suppress(RedisError):
                held.close()
