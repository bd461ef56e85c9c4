"""Four faults, staged for each system in the middle of the job or at its end."""

import os
import re
import signal
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from itertools import product
from typing import NamedTuple

from benchmarks.docs import markdown_table
from tests.support.fleet import ROOT
from tests.support.servers import PostgresServer

from .peers import with_celery, with_dbos, with_dramatiq, with_procrastinate
from .peers.job import CALLS, GRACE, REPORT
from .provider import Provider
from .rig import Contender, Rig, conditions

#: Seconds that a call takes, that the store is away, and without a call after which a trial ends.
CALL, OUTAGE, CUT_OFF = 0.5, 20, 150
#: The call during which a worker is killed or told to stop. More than the grace period's work is left.
MIDDLE = 10
LOGS = ROOT / "build" / "compare"

CONTENDERS = [
    Contender("Fence, defaults", with_dramatiq, "fence"),
    Contender("Fence, fast", with_dramatiq, "fence", fast=True),
    Contender("Dramatiq, defaults", with_dramatiq, "pipeline"),
    Contender("Dramatiq, fast", with_dramatiq, "pipeline", fast=True),
    Contender("Dramatiq as one actor, fast", with_dramatiq, "one actor", fast=True),
    Contender("Celery, defaults", with_celery),
    Contender("Celery, fast", with_celery, fast=True),
    Contender("Procrastinate, defaults", with_procrastinate),
    Contender("Procrastinate, fast", with_procrastinate, fast=True),
    Contender("DBOS, defaults", with_dbos),
    Contender("DBOS, fast", with_dbos, fast=True),
]

#: Workers that boot side by side would starve those whose restart is being timed.
_booting = threading.Lock()
_abandoned = threading.Event()


class Result(NamedTuple):
    #: The longest wait for a call after the fault, in seconds. None if the job did not get to its report.
    pause: float | None
    paid_twice: int
    #: The store still had a part of the job as waiting or running when the trial ended.
    held: bool

    @property
    def lost(self):
        return self.pause is None and not self.held


def prove(fact, what):
    if not fact:
        raise RuntimeError(f"The trial does not count: it is not true that {what}.")


def wait(condition, seconds, every=0.02):
    """Whether the condition came true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if _abandoned.wait(every):
            raise RuntimeError("The run was abandoned.")
        if time.monotonic() > deadline:
            return False
    return True


# Each fault begins while the provider holds a call, and returns the moment from which pauses count.


def kill(rig, provider):
    worker, moment = rig.workers[provider.held.worker], time.monotonic()
    worker.kill()
    prove(worker.main.returncode == -signal.SIGKILL, "SIGKILL ended the worker")
    prove(not provider.held.ended, "its call was unanswered")
    provider.held.ended = moment
    return moment


def kill_and_restart(rig, provider):
    moment = kill(rig, provider)
    rig.start(provider.held.worker)
    return moment


def deploy(rig, provider):
    worker, moment = rig.workers[provider.held.worker], time.monotonic()
    prove(worker.running and not provider.held.ended, "the worker was in a call")
    worker.main.terminate()
    provider.release.set()
    wait(lambda: not worker.running, GRACE)
    worker.kill()
    prove(not provider.reported, "the old worker ended before the job did")
    rig.start(provider.held.worker)
    return moment


def outage(rig, provider):
    rig.proxy.cut()
    provider.release.set()
    wait(lambda: False, OUTAGE, every=0.1)
    prove(rig.proxy.resets and rig.proxy.refused, "the worker lost its connections and was refused new ones")
    prove(not provider.reported, "the outage held the job's end up")
    rig.proxy.heal()
    return time.monotonic()


FAULTS = {
    "`kill -9` and a restart": kill_and_restart,
    "`kill -9` and no restart": kill,
    "A deploy": deploy,
    "A store outage as the job ends": outage,
}


def longest_pause(calls, since):
    longest, busy_until = 0, since
    for call in calls:
        longest = max(longest, call.began - busy_until)
        busy_until = max(busy_until, call.ended or call.began)
    return longest


def watch(rig, provider, fault, since):
    """Wait until the job has been reported and the store holds no more of it, or until the cut-off."""

    def is_over():
        for name, worker in list(rig.workers.items()):
            if fault is outage and not worker.running:
                rig.start(name)  # As a supervisor would.
        idle_for = time.monotonic() - max(since, provider.calls[-1].began)
        return (provider.reported and not rig.client.held()) or idle_for > CUT_OFF

    prove(wait(is_over, 4 * CUT_OFF, every=0.25), "the job came to rest")
    prove(any(worker.running for worker in rig.workers.values()), "a worker was there to take the job")
    paid = provider.paid
    prove(not provider.reported or set(paid) == set(range(1, REPORT)), "the job made every call")
    pause = longest_pause(provider.calls, since) if provider.reported else None
    return Result(pause, len(paid) - len(set(paid)), bool(rig.client.held()))


def trial(postgres, contender, title, number):
    fault = FAULTS[title]
    with ExitStack() as stack:
        provider = stack.enter_context(Provider(CALL, hold=CALLS if fault is outage else MIDDLE))
        with _booting:
            prove(not _abandoned.is_set(), "the run goes on")
            rig = stack.enter_context(Rig(contender, postgres, provider, proxied=fault is outage))
            log = re.sub(r"\W+", "-", f"{contender.name} {fault.__name__} {number}").lower()
            stack.callback(rig.save_logs, LOGS / f"{log}.log")
            for name in ("first", "second") if fault is kill else ("first",):
                rig.boot(name)
            rig.client.send_job()
            wait(lambda: False, 1)
        prove(wait(lambda: provider.held, 120), "the job got as far as its fault")
        prove(provider.paid == list(range(1, provider.held.number + 1)), "all was well until the fault")
        return watch(rig, provider, fault, fault(rig, provider))


def table(results):
    def seconds(result):
        if result.pause is None:
            return "lost" if result.lost else f"not within {CUT_OFF}"
        return f"{result.pause:.{int(result.pause < 10)}f}" + " (still held)" * result.held

    rows = [["", "Seconds until work resumes", "Calls paid twice", "Jobs lost"]]
    for contender, trials in results.items():
        trials = sorted(trials, key=lambda each: float("inf") if each.pause is None else each.pause)
        cells = [seconds(each) for each in trials]
        unfinished = all(each.pause is None for each in trials)
        paid_twice = ("-" if each.pause is None and each.held else str(each.paid_twice) for each in trials)
        rows.append(
            [
                contender.name,
                cells[0] if unfinished and len(set(cells)) == 1 else ", ".join(cells),
                ", ".join(paid_twice),
                f"{sum(each.lost for each in trials)} of {len(trials)}",
            ]
        )
    return markdown_table(rows)


def measure(options):
    cases = [
        (contender, title, number)
        for number, title, contender in product(range(1, options.rounds + 1), FAULTS, CONTENDERS)
        if options.only.lower() in f"{contender.name}: {title}".lower()
    ]
    if not cases:
        sys.exit(f"No trial has {options.only!r} in its name, which reads like 'Celery, fast: A deploy'.")
    results, loads = {}, []
    for contender, title, _ in cases:
        results.setdefault(title, {})[contender] = []
    with (
        PostgresServer(args=["-c", f"max_connections={100 + 50 * options.parallel}"]) as postgres,
        ThreadPoolExecutor(options.parallel) as pool,
    ):
        futures = {pool.submit(trial, postgres, *case): case for case in cases}
        try:
            for count, future in enumerate(as_completed(futures), 1):
                contender, title, _ = futures[future]
                outcome = future.exception() or future.result()
                print(f"{count} of {len(cases)}. {contender.name}: {title}: {outcome}", file=sys.stderr)
                results[title][contender].append(outcome)
                loads.append(os.getloadavg()[0])
        finally:
            _abandoned.set()
    if failed := sum(bool(future.exception()) for future in futures):
        sys.exit(f"{failed} trials could not be staged. The workers' logs are in {LOGS}.")
    tables = [f"### {title}\n\n{table(each)}" for title, each in results.items()]
    load = f"Up to {options.parallel} trials ran at once. The load average was {statistics.mean(loads):.0f}."
    return "\n\n".join([*tables, f"{conditions()} {load}"])
