"""Dramatiq on Redis. The variants are "pipeline", "one actor" and "fence"."""

from pathlib import Path

import dramatiq
from dramatiq.brokers.redis import RedisBroker
from redis import Redis
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from .job import CALLS, GRACE, REPORT, SILENCE, THREADS, Settings, call

STORE = "redis"
COMMAND = ["-m", "dramatiq", f"{__name__}:setup", "--processes", "1", "--threads", str(THREADS)]
READY = "Worker process is ready"


def build(settings):
    if settings.variant == "fence":
        from dramatiq_fence import Fence, current_attempt

        broker = RedisBroker(url=settings.url)
        fast = {"lease_ttl": SILENCE * 1000, "drain_timeout": GRACE * 1000 // 2} if settings.fast else {}
        broker.add_middleware(Fence(settings.fence_url, journal=Path("journal").absolute(), **fast))
    elif settings.fast:
        client = Redis.from_url(settings.url, retry=Retry(ConstantBackoff(1), 120))
        broker = RedisBroker(client=client, heartbeat_timeout=SILENCE * 1000, maintenance_chance=1_000_000)
    else:
        broker = RedisBroker(url=settings.url)

    @dramatiq.actor(broker=broker)
    def one_call(number):
        call(settings, number)

    @dramatiq.actor(broker=broker)
    def all_calls():
        for number in range(1, CALLS + 1):
            call(settings, number)

    @dramatiq.actor(broker=broker)
    def all_calls_as_steps():
        attempt = current_attempt()
        for number in range(1, CALLS + 1):
            attempt.step(f"call {number}", call, settings, number)

    @dramatiq.actor(broker=broker)
    def noop():
        pass

    return broker


def setup():
    dramatiq.set_broker(build(Settings.of_this_worker()))


class Client:
    def __init__(self, settings):
        self._variant = settings.variant
        self._broker = build(settings)

    def _message(self, actor, *args):
        return self._broker.get_actor(actor).message_with_options(args=args, pipe_ignore=True)

    def send_job(self):
        if self._variant == "pipeline":
            calls = [self._message("one_call", number) for number in range(1, CALLS + 1)]
        else:
            calls = [self._message("all_calls_as_steps" if self._variant == "fence" else "all_calls")]
        dramatiq.pipeline([*calls, self._message("one_call", REPORT)], broker=self._broker).run()

    def send_noops(self, count):
        for _ in range(count):
            self._broker.get_actor("noop").send()

    def held(self):
        with self._broker.client.pipeline() as both:
            return sum(both.hlen("dramatiq:default.msgs").hlen("dramatiq:default.DQ.msgs").execute())

    def close(self):
        self._broker.client.connection_pool.disconnect()
