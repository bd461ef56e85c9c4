"""What a worker asks of the store when idle, and the memory that both take."""

import time
import uuid
from pathlib import Path

import redis

from tests.support.notes import wait_until

from .bench import fill_queue, finish, waiting

TTL = 3000
TTLS = 4


def calls(bench):
    rows = [["Running jobs", "Store calls per TTL", "Renewal, ms (median)"]]
    for running in bench.progress([0, 1, 1000], "Calls per TTL"):
        url = bench.private_store("redis")
        with bench.fleet("redis", {"store": url, "lease_ttl": TTL}, jobs=0) as fleet:
            fleet.worker(threads=1000, env={"dramatiq_worker_timeout": "5000"})
            for number in range(running):
                fleet.broker.get_actor("wait").send(number)
            wait_until(lambda running=running: fleet.notes.count("start") == running, 120)
            time.sleep(TTL / 1000)
            client = redis.Redis.from_url(url)
            client.config_resetstat()
            time.sleep(TTLS * TTL / 1000)
            stats = client.info("commandstats")
            fleet.notes.open_gate("end")
            [figures] = finish(fleet)
        made = sum(stats.get(f"cmdstat_{name}", {}).get("calls", 0) for name in ("evalsha", "eval", "mget"))
        renewals = sorted(figures["renewal_ms"])
        rows.append([f"{running:,}", f"{made / TTLS:.1f}", f"{renewals[len(renewals) // 2]:.2f}"])
    return rows


def _resident_megabytes(pid):
    [line] = [
        line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith("VmRSS")
    ]
    return int(line.split()[1]) / 1024


def memory(bench):
    jobs = bench.options.jobs or 500_000
    url = bench.private_store("redis")
    client = redis.Redis.from_url(url)
    empty = client.info("memory")["used_memory"]
    rows = [["Jobs done", "Worker's resident memory, MiB", "Redis bytes per settled job"]]
    # A default broker's namespace is as long, and it is in every key.
    with bench.fleet(
        "redis", {"store": url, "namespace": uuid.uuid4().hex[: len("dramatiq.0")]}, jobs=jobs
    ) as fleet:
        fill_queue(fleet, jobs)
        worker = fleet.worker(threads=64, env={})
        for share in bench.progress([0.1, 0.2, 0.4, 0.6, 0.8, 1], "Memory"):
            wait_until(lambda share=share: jobs - waiting(fleet) >= share * jobs, 3600, every=0.1)
            per_job = (client.info("memory")["used_memory"] - empty) / client.dbsize()
            rows.append(
                [f"{round(share * jobs):,}", f"{_resident_megabytes(worker.pid):.1f}", f"{per_job:.0f}"]
            )
        finish(fleet)
    return rows
