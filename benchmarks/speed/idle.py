"""What an idle worker asks of the store, against what Dramatiq's own consumers ask of the broker."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import redis

from .bench import spread

#: Seconds in which a consumer has backed off to its slowest, and the fence is done with its boot.
WARM_UP = 10
#: Seconds: two default TTLs.
WINDOW = 120


@contextmanager
def _commands(url):
    """Gives a list that has, after the block, what clients sent meanwhile. A script is one command."""
    client, last, seen = redis.Redis.from_url(url, socket_timeout=None), uuid.uuid4().hex, []
    with client.monitor() as monitor:
        # This opens the connection for the last command, so that its greeting is not counted.
        client.ping()
        while monitor.next_command()["command"] != "PING":
            pass
        yield seen
        client.echo(last)
        while last not in (command := monitor.next_command())["command"]:
            if command["client_type"] != "lua":
                seen.append(command["command"])


def _idle_worker(bench, broker_url, store_url):
    """Commands a minute to the broker, and to the store if there is one."""
    variant, fence = ("redis", {"store": store_url}) if store_url else ("plain", {})
    with bench.fleet(variant, fence, jobs=0) as fleet:
        fleet.worker(threads=8, env={}, broker_url=broker_url)
        time.sleep(WARM_UP)
        with _commands(broker_url) as to_broker, _commands(store_url or broker_url) as to_store:
            time.sleep(WINDOW)
    return len(to_broker) * 60 / WINDOW, len(to_store) * 60 / WINDOW if store_url else 0


def idle(bench):
    rounds = range(bench.options.rounds)
    servers = [[bench.private_store("redis") for _ in range(3)] for _ in rounds]
    # All at once, each on servers of its own: they do nothing but wait.
    with ThreadPoolExecutor(2 * len(rounds)) as pool:
        plain = [pool.submit(_idle_worker, bench, broker, None) for broker, _, _ in servers]
        fenced = [pool.submit(_idle_worker, bench, broker, store) for _, broker, store in servers]
        consumers = [future.result()[0] for future in bench.progress(plain, "Idle workers")]
        to_broker, to_store = zip(*(future.result() for future in fenced), strict=True)
    shares = [calls / polls for calls, polls in zip(to_store, consumers, strict=True)]
    return [
        ["", "To the broker, a minute", "To the store, a minute", "Store calls against plain Dramatiq's"],
        ["Plain Dramatiq", spread(consumers, 0), "", ""],
        ["Fence, Redis", spread(to_broker, 0), spread(to_store, 0), spread(shares)],
    ]
