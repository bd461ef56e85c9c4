"""How soon a killed worker's job runs again."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from threading import Lock
from typing import NamedTuple

from .bench import LABELS, STORES

#: Seconds after which a job that has not restarted is reported as such.
PATIENCE = 600
SIBLING, SUCCESSOR, HOST_LOST = "a sibling on the host", "a successor on the host", "the host is lost"
#: Workers that boot side by side would starve each other, and those whose restart is being timed.
_booting = Lock()


class Case(NamedTuple):
    variant: str
    survivor: str
    lease_ttl: int | None = None

    @property
    def label(self):
        settings = f"`lease_ttl={self.lease_ttl}`" if self.lease_ttl else "default settings"
        return f"{LABELS[self.variant]}, {settings}"


def _await_renewal(fleet, worker):
    with closing(fleet.store()) as session:

        def left():
            return max(each.left for each in session.leases() if json.loads(each.owner)["pid"] == worker.pid)

        before = left()
        while (now := left()) <= before:
            before = now
            time.sleep(max(0.002, now / 1e6))


def seconds_to_restart(bench, variant, fence, survivor=HOST_LOST, after_renewal=0):
    """Where the lease's expiry decides, the kill falls `after_renewal` seconds after a renewal."""
    with bench.fleet(variant, fence) as fleet:
        # Dramatiq's pause on an empty queue would hide a TTL of a second.
        settings = {} if "lease_ttl" in fence else {"env": {}}
        if survivor == HOST_LOST:
            settings["fence"] = {"journal": str(fleet.folder / "another-host")}
        with _booting:
            holder = fleet.worker(env={})
            fleet.broker.get_actor("wait").send("a")
            fleet.notes.wait("start")
            if survivor != SUCCESSOR:
                fleet.worker(**settings)
        if variant in STORES and survivor == HOST_LOST:
            _await_renewal(fleet, holder)
        time.sleep(after_renewal)
        killed_at = time.time()
        holder.kill()
        if survivor == SUCCESSOR:
            fleet.worker(**settings)
        with suppress(TimeoutError):
            seconds = fleet.notes.wait("start", count=2, timeout=PATIENCE)["at"] - killed_at
            fleet.notes.open_gate("end")
            fleet.workers[-1].stop()
            return seconds
    return None


def recovery(bench):
    rounds = bench.options.rounds

    def trial(case, number):
        fence = {"lease_ttl": case.lease_ttl} if case.lease_ttl else {}
        # The kills fall at different points between two renewals, or between two looks of an idle consumer.
        period = (case.lease_ttl or 60_000) / 3000 if case.survivor == HOST_LOST else 1
        after = period * number / rounds + (3 if case.survivor == SIBLING else 0)
        return seconds_to_restart(bench, case.variant, fence, case.survivor, after)

    seconds = {}
    for case in bench.progress([Case("redis", SIBLING), Case("redis", SUCCESSOR)], "Proven deaths"):
        seconds[case] = [trial(case, number) for number in range(rounds)]
    # All at once: they do nothing but wait.
    slow = [Case("redis", HOST_LOST), Case("redis", HOST_LOST, 10_000), Case("plain", HOST_LOST)]
    with ThreadPoolExecutor(len(slow) * rounds) as pool:
        futures = {case: [pool.submit(trial, case, number) for number in range(rounds)] for case in slow}
        for case in bench.progress(slow, "Lost hosts"):
            seconds[case] = [future.result() for future in futures[case]]

    rows = [["", "After the kill", "Seconds from kill -9 to restart, each trial"]]
    for case, values in seconds.items():
        ordered = sorted(values, key=lambda value: value or PATIENCE)
        cells = (f"{value:.{int(value < 10)}f}" if value else f"over {PATIENCE}" for value in ordered)
        rows.append([case.label, case.survivor, ", ".join(cells)])
    return rows
