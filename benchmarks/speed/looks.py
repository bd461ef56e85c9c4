"""How often a fleet looks for orphans. Each simulated worker is a lease, a held row and a lookout."""

import statistics
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from dramatiq_fence.lease.lease import RENEWALS_PER_TTL, Lease
from dramatiq_fence.lease.lookout import Lookout
from dramatiq_fence.ledger.batcher import Batcher
from dramatiq_fence.ledger.records import Ledger
from dramatiq_fence.model.events import Outage
from dramatiq_fence.model.identity import random_hex
from dramatiq_fence.stores import open_store
from dramatiq_fence.stores.base import ABSENT, VERSION_LENGTH, Write

from .bench import STORES

SIZES = [1, 10, 1000]
TTL = 60_000
#: Seconds over which the workers boot, and then for how long their calls are counted.
BOOT = 10
WINDOW = 60
LOOKS = ("expired_leases", "holders")


class TimedSession:
    """Lets threads share a session, and notes when each call began and how long it took."""

    def __init__(self, session):
        self._session, self._lock = session, threading.Lock()
        self.calls = defaultdict(list)

    def __getattr__(self, name):
        def call(*args, **kwargs):
            with self._lock:
                began = time.monotonic()
                reply = getattr(self._session, name)(*args, **kwargs)
                self.calls[name].append((began, time.monotonic() - began))
            return reply

        return call

    def durations(self, names, start, end):
        return [took for name in names for began, took in self.calls[name] if start <= began < end]


def _ignore(*args, **kwargs):
    pass


def _simulate_worker(session, ledger, outage, boots_at, until):
    time.sleep(max(0, boots_at - time.monotonic()))
    lease = Lease(session, TTL, outage, _ignore)
    lookout = Lookout(ledger, lease, outage)
    lease.renew()
    session.swap([Write(lease.term.id, ABSENT, random_hex(VERSION_LENGTH), b"job", lease.term.id)])
    renews_at, looks_at = time.monotonic() + TTL / 1000 / RENEWALS_PER_TTL, 0
    while (due := min(renews_at, looks_at)) < until:
        time.sleep(max(0, due - time.monotonic()))
        if due == renews_at:
            renews_at = lease.renew()[0] + time.monotonic()
        else:
            # The pause is that of the rescuer's loop.
            looks_at = lookout.look(lambda _: True).pause / 1000 + 0.01 + time.monotonic()


def _simulate_fleet(url, size):
    session, outage = TimedSession(open_store(url).session("looks", 10)), Outage(_ignore, "")
    began = time.monotonic()
    start, end = began + BOOT + 2, began + BOOT + 2 + WINDOW
    with closing(Batcher(session, outage, 1)) as batcher, ThreadPoolExecutor(size) as pool:
        boots = (began + BOOT * number / size for number in range(size))
        for worker in [
            pool.submit(_simulate_worker, session, Ledger(batcher), outage, at, end) for at in boots
        ]:
            worker.result()
        if sum(lease.left > 0 for lease in session.leases()) != size or outage.count:
            raise AssertionError("the simulated fleet did not stay alive")
    looks, reads, writes, renewals = (
        session.durations(names, start, end) for names in (LOOKS, ["get"], ["swap"], ["renew_lease"])
    )
    rates = (f"{len(calls) * 60 / WINDOW:,.0f}" for calls in (looks, writes, reads, renewals))
    return [*rates, f"{statistics.median(looks) * 1000:.2f}"]


def looks(bench):
    rows = [
        ["Store", "Leases", "Looks", "Writes of the watch", "Reads of the watch", "Renewals", "One look, ms"]
    ]
    for store in bench.progress(bench.options.stores, "Looks for orphans"):
        urls = [bench.private_store(store) for _ in SIZES]
        with ThreadPoolExecutor(len(SIZES)) as pool:
            for size, figures in zip(SIZES, pool.map(_simulate_fleet, urls, SIZES), strict=True):
                rows.append([STORES[store], f"{size:,}", *figures])
    return rows
