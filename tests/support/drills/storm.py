"""The storm: seeded faults of every kind, while jobs of every kind are sent."""

from __future__ import annotations

import gc
import json
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dramatiq import Message, pipeline

from dramatiq_fence.model.identity import FALLBACK

from .audit import Audit, Finding, Job
from .rig import BOTH, TTL, Host, Rig, prove
from .runs import Run, runs_by_job
from .timeline import Fault, Timeline

#: Each host's threads. The first can do all the work, so that no backlog keeps a rescued job waiting.
THREADS = (56, 16, 16, 16)
JOBS = 2000
SECONDS = 20
OF_A_WORKER = ("kill", "kill", "freeze", "freeze", "restart")
OF_A_LINK = ("cut", "silence")
#: The kinds of job, and their weights.
MIX = {"bare": 55, "callbacks": 12, "delayed": 10, "piped": 6, "flaky": 5, "at-most-once": 10, "hopeless": 2}
MIX |= {"draining": 5, "keyed": 8}
#: The concurrency keys, and their limits.
KEYS = {f"tenant:{number}": 1 for number in range(6)} | {"provider": 3}
#: Seconds from one host's deploy to the next one's.
ROLLOUT_STEP = 1.0


class Planned(NamedTuple):
    kind: str
    host: int | None
    at: float
    seconds: float
    links: tuple[str, ...]


class Damage(NamedTuple):
    jobs: int
    faults: int
    explained: Counter[str]
    findings: list[Finding]
    #: For each job with a finding, its runs. Then the faults.
    details: tuple[str, ...]


def schedule(seed: int, seconds: float, store: str) -> list[list[Planned]]:
    """Lanes of faults that follow each other. Lanes overlap, so a worker may be killed while cut off."""
    chance = random.Random(f"faults {seed}")
    of_a_server = ("redis",) if store == "redis" else ("redis", "store")

    def lane(kinds: tuple[str, ...], host: int | None) -> Iterator[Planned]:
        longest_calm = 0.35 if host else 0.8
        at = chance.uniform(0.05, longest_calm) * seconds
        while at < seconds - 1:
            # Either well inside the TTL, which excuses nothing, or past it.
            length = TTL * (chance.uniform(0.05, 0.2) if chance.random() < 0.25 else chance.uniform(1, 3.5))
            length = min(length, seconds + 2 * TTL - at)
            links = chance.choice([BOTH, BOTH, ("broker",), ("store",)])
            yield Planned(chance.choice(kinds), host, at, length, ("broker",) if store == "sqlite" else links)
            at += length + chance.uniform(0.05, longest_calm) * seconds

    def with_deploy(its: list[Planned], host: int, rollout: float) -> list[Planned]:
        # A short grace period ends in SIGKILL, perhaps in the middle of a hand-over.
        grace = TTL * chance.uniform(0.5, 2)
        deploy = Planned("deploy", host, rollout + (host - 1) * ROLLOUT_STEP, grace, ())
        return sorted([*its, deploy], key=lambda fault: fault.at)

    while True:
        rollout = chance.uniform(0.25, 0.7) * seconds
        # Host 0 is left alone: a takeover from a live worker needs another that has stayed in touch.
        lanes = []
        for host in range(1, len(THREADS)):
            lanes += [with_deploy(list(lane(OF_A_WORKER, host)), host, rollout), list(lane(OF_A_LINK, host))]
        lanes.append(list(lane(of_a_server, None)))
        faults = [fault for each in lanes for fault in each]
        if {f.kind for f in faults if _is_felt(f, faults)} == {
            *OF_A_WORKER,
            *OF_A_LINK,
            *of_a_server,
            "deploy",
        }:
            return lanes


def _is_felt(fault: Planned, faults: list[Planned]) -> bool:
    """Whether it outlasts a lease and, if it breaks a link, has a running worker at the other end."""
    earlier = (f for f in faults if f.host == fault.host and f.kind not in OF_A_LINK and f.at < fault.at + 1)
    return fault.seconds >= TTL and not (fault.kind in OF_A_LINK and any(earlier))


class Storm:
    def __init__(self, rig: Rig, seed: int, jobs: int, seconds: float) -> None:
        self._rig, self._seed, self._size, self._seconds = rig, seed, jobs, seconds
        self._chance = random.Random(f"jobs {seed}")
        self._jobs: list[Job] = []
        self._with_results: list[Message[Any]] = []
        self._faults: list[Fault] = []
        # A send that a restart cut short would have to be repeated, and might make a duplicate of its own.
        self._redis_is_up = threading.Lock()
        self._over = threading.Event()
        self._began = 0.0
        self._pauses: list[str] = []

    def run(self) -> Damage:
        rig = self._rig
        for host in [rig.host(threads=threads, wait=False) for threads in THREADS]:
            host.wait_ready()
        lanes = schedule(self._seed, self._seconds, rig.store)
        self._began = time.time()
        with ThreadPoolExecutor(len(lanes) + 1) as pool:
            try:
                pool.submit(self._note_pauses)
                futures = [pool.submit(self._follow, lane) for lane in lanes]
                self._send_all()
                for future in futures:
                    future.result()
            finally:
                self._over.set()
        rig.settle()
        return self._judge()

    def _note_pauses(self) -> None:
        """They excuse nothing. They tell whoever reads a failure that the machine was too busy."""
        before = time.time() - self._began
        while not self._over.wait(0.05):
            now = time.time() - self._began
            if now - before > 0.3:
                self._pauses.append(f"{before:.2f} to {now:.2f} s: the proxies did not get to run")
            before = now

    def _wait_until(self, at: float) -> bool:
        return not self._over.wait(max(0, self._began + at - time.time()))

    def _send_all(self) -> None:
        for number in range(self._size):
            self._wait_until(self._seconds * number / self._size)
            [kind] = self._chance.choices(list(MIX), list(MIX.values()))
            with self._redis_is_up:
                self._send(kind, f"{kind}-{number}")

    def _send(self, kind: str, name: str) -> None:
        job = Job(name, time.time(), on_success=kind != "bare", stores_result=kind != "bare")
        if kind == "flaky":
            job.fails = self._chance.randint(1, 2)
        elif kind == "at-most-once":
            job.max_retries = 0
        elif kind == "hopeless":
            job.fails, job.max_retries = 2, 1
        elif kind == "draining":
            job.drain_timeout = self._chance.randint(100, 500) / 1000
            # On its last attempt a job has to stay where it is.
            job.max_retries = self._chance.choice([0, 1, job.max_retries, job.max_retries])
        elif kind == "keyed":
            job.key = self._chance.choice(list(KEYS))
            job.limit, job.fails = KEYS[job.key], int(self._chance.random() < 0.1)
        message = self._message(job)
        if kind == "piped":
            job.next = Job(f"{name}/next", job.sent)
            job.next.next = Job(f"{name}/next/next", job.sent, stores_result=True)
            steps = [message, self._message(job.next), self._message(job.next.next)]
            message = pipeline(steps).messages[0]
        self._rig.send(message, self._chance.randint(50, 3000) if kind == "delayed" else None)
        self._jobs.append(job)

    def _message(self, job: Job) -> Message[Any]:
        [longest] = self._chance.choices([0.02, 0.5, 3 * TTL], [76, 20, 4])
        plan = {"seconds": self._chance.uniform(0, longest), "fails": job.fails}
        options = {"concurrency_key": job.key, "concurrency_limit": job.limit} if job.key else {}
        if job.drain_timeout is not None:
            # A worker takes up to a second to notice SIGTERM, and the job has to outlast that.
            plan["seconds"] = self._chance.uniform(1, 3) * TTL
            options["drain_timeout"] = round(job.drain_timeout * 1000)
        message = self._rig.message(
            job.name,
            {**plan, "returns": bool(job.stores_result or job.next)},
            max_retries=job.max_retries,
            store_results=job.stores_result,
            on_success="succeeded" if job.on_success else None,
            **options,
        )
        if job.stores_result:
            self._with_results.append(message)
        return message

    def _follow(self, lane: list[Planned]) -> None:
        for fault in lane:
            if self._wait_until(fault.at):
                host = None if fault.host is None else self._rig.hosts[fault.host]
                self._faults.append(self._strike(host, fault) if host else self._take_down(fault))

    def _strike(self, host: Host, fault: Planned) -> Fault:
        start, worker = time.time(), host.worker
        if fault.kind in OF_A_LINK:
            (host.cut if fault.kind == "cut" else host.silence)(fault.links)
            self._over.wait(fault.seconds)
            host.heal(fault.links)
            return Fault(fault.kind, host.number, start, time.time(), "store" in fault.links)
        if fault.kind == "freeze":
            host.freeze()
            self._over.wait(fault.seconds)
            if self._rig.holds_sqlite_lock(worker.pid):
                self._faults.append(Fault("frozen-writer", None, start, time.time()))
            worker.thaw()
        elif fault.kind == "kill":
            host.kill()
            self._over.wait(fault.seconds)
            return self._replace_killed(host, start)
        elif fault.kind == "deploy":
            if killed := host.terminate(grace=fault.seconds):
                self._faults.append(self._replace_killed(host, killed))
            else:
                host.boot()
        else:
            worker.stop(timeout=60)
            host.boot()
        return Fault(fault.kind, host.number, start, time.time(), pid=worker.pid)

    def _replace_killed(self, host: Host, killed: float) -> Fault:
        pid = host.worker.pid
        # On SQLite every worker has the same journal folder. Elsewhere only the replacement has it.
        provable = killed if self._rig.store == "sqlite" else time.time()
        host.boot()
        return Fault("kill", host.number, killed, time.time(), pid=pid, provable=provable)

    def _take_down(self, fault: Planned) -> Fault:
        rig = self._rig
        server = rig.redis if fault.kind == "redis" else rig.store_server
        if server is None:
            with rig.sqlite_locked():
                start = time.time()
                self._over.wait(fault.seconds)
            return Fault(fault.kind, None, start, time.time())
        with self._redis_is_up if server is rig.redis else threading.Lock():
            start, process = time.time(), server.process
            server.kill()
            prove(process.returncode is not None, "the server was down")
            self._over.wait(fault.seconds)
            server.start()
            if server is rig.redis:
                rig.fleet.broker.client.connection_pool.disconnect()
        return Fault(fault.kind, None, start, time.time(), server is rig.store_server)

    def _judge(self) -> Damage:
        rig, faults = self._rig, sorted(self._faults, key=lambda fault: fault.start)
        runs = runs_by_job(rig.notes.all())
        every_run = [run for its_runs in runs.values() for run in its_runs]
        prove(any(host.refused for host in rig.hosts), "a link was cut")
        prove(any(host.dropped_bytes for host in rig.hosts), "a link was silenced")
        prove(any(r.start < f.start < r.stop for f in faults for r in every_run), "a fault met a running job")

        hosts = {pid: host.number for host in rig.hosts for worker in host.workers for pid in worker.pids}
        results = {message.args[0]: rig.result(message) for message in self._with_results}
        (rig.folder / "faults.json").write_text(json.dumps([fault._asdict() for fault in faults], indent=1))
        audit = Audit(self._jobs, runs, results, Timeline(faults, hosts, reconnect=TTL / 4))
        findings = audit.findings
        findings += self._left_on_the_broker()
        findings += [Finding("crash", "", "a worker exited") for host in rig.hosts if not host.worker.running]

        details = []
        for finding in findings[:20]:
            details.append(f"{finding.kind} {finding.job}: {finding.why}")
            details += [f"  {self._show(run, hosts)}" for run in runs[finding.job]]
        for kind, host, start, end, hides_store, *_ in faults if findings else ():
            where = ("" if host is None else f" of host {host}") + ("" if hides_store else ", store in reach")
            details.append(f"{start - self._began:.2f} to {end - self._began:.2f} s: {kind}{where}")
        details += self._pauses if findings else []
        # A deploy and its SIGKILL are one fault.
        deployed = {fault.pid for fault in faults if fault.kind == "deploy"}
        planned = sum(
            f.kind != "frozen-writer" and not (f.kind == "kill" and f.pid in deployed) for f in faults
        )
        return Damage(len(self._jobs), planned, audit.explained, findings, tuple(details))

    def _left_on_the_broker(self) -> list[Finding]:
        """A waiter's fallback copy may be due minutes after its job has run. Then it has to go, unrun."""
        rig, noted = self._rig, len(self._rig.notes.all())
        due = [m.options.get("eta", 0) / 1000 for m in self._messages() if FALLBACK in m.options]
        if (pause := max(due, default=0) - time.time()) > -TTL:
            print(f"A fallback copy is due in {pause:.0f} s.", file=sys.stderr)
            with suppress(TimeoutError):
                rig.fleet.drain(pause + 3 * TTL)
        late = [Finding("late run", "", str(note)) for note in rig.notes.all()[noted:]]
        return late + [Finding("stuck message", "", f"{m} {m.options}") for m in self._messages()]

    def _messages(self) -> list[Message[Any]]:
        client, queues = self._rig.fleet.broker.client, ("default", "default.DQ")
        return [Message.decode(data) for queue in queues for data in client.hvals(f"dramatiq:{queue}.msgs")]

    def _show(self, run: Run, hosts: dict[int, int]) -> str:
        return (
            f"{run.start - self._began:.2f} to {run.stop - self._began:.2f} s: run {run.id}, attempt "
            f"{run.attempt}, token {run.token}, stalls {run.stalls}, "
            f"on host {hosts[run.pid]}: {run.ending or 'no ending'}"
        )


def run(
    folder: Path, variant: str, store: str, seed: int, jobs: int = JOBS, seconds: float = SECONDS
) -> Damage:
    # The proxies are threads of this process. On a busy machine a collection can stop them for seconds,
    # which is an outage that no schedule knows of.
    gc.disable()
    try:
        with Rig(folder, variant, store) as rig:
            return Storm(rig, seed, jobs, seconds).run()
    finally:
        gc.enable()
