"""Drills in which a worker is told to stop while its jobs run on."""

from __future__ import annotations

import math
import time
from itertools import pairwise

from .deaths import at_defaults
from .drills import Tally
from .holdings import DELAYED, PREFETCHED, RUNNING, THREADS, fill_hands, withdraw_delayed
from .long_jobs import FOREVER
from .rig import LONG, PROMPTLY, Outcome, Rig, prove
from .runs import count, repeated_steps, runs_by_job

DEPLOYS = 20
PAYMENTS = 30
#: Milliseconds.
DRAIN_TIMEOUT = 200
#: Seconds from SIGTERM to SIGKILL.
GRACE = 10
#: Seconds from SIGKILL in which a run that was blocked has to start again.
AFTER_THE_KILL = 10


def _told_to_stop(rig: Rig) -> Outcome:
    holder = rig.host(threads=THREADS)
    holdings, messages = fill_hands(rig)
    rig.host()
    told = time.time()
    holder.worker.main.terminate()
    unbegun = {*PREFETCHED, DELAYED}
    let_go = time.time() - told if rig.wait_for(lambda: not holdings.held() & unbegun) else math.inf
    prove(holder.worker.running, "the jobs kept the worker alive")
    remark = f"messages put back {rig.after(let_go)}"
    if let_go == math.inf:
        return Outcome(False, remark)

    time.sleep(max(0, told + PROMPTLY - time.time()))
    payments = [rig.send(rig.message(f"payment-{number}", {})).args[0] for number in range(PAYMENTS)]
    taken: set[str] = set()
    silences, lost = [], set()

    def look() -> bool:
        held = holdings.held()
        taken.update(held - set(RUNNING))
        lost.update(set(RUNNING) - held)
        silences.append(holdings.silent_for())
        return time.time() - told > 1.2 * rig.ttl

    # The broker takes a worker for dead after a TTL of silence.
    rig.wait_for(look)
    prove(holder.worker.running, "the jobs kept the worker alive")
    kept_delayed = DELAYED in holdings.elsewhere()
    withdraw_delayed(rig)
    rig.notes.open_gate("go")
    tally = Tally(rig, *messages)
    jobs = runs_by_job(rig.notes.all())
    elsewhere = sum(
        [run.pid != holder.worker.pid for run in jobs[name]] == [True] for name in (*PREFETCHED, *payments)
    )
    remark += f", {len(taken)} taken since, {elsewhere} of {len(PREFETCHED) + PAYMENTS} ran elsewhere"
    remark += f", silent to the broker for {max(silences):.1f} s at most"
    alive = max(silences) < rig.ttl and not lost
    passed_on = kept_delayed and not taken and elsewhere == len(PREFETCHED) + PAYMENTS
    return tally.outcome(holds=let_go <= PROMPTLY and alive and passed_on, remark=remark)


def deploy_after_deploy(rig: Rig, deploys: int = DEPLOYS) -> Outcome:
    old = rig.host(journal="journal-0")
    options = {"drain_timeout": DRAIN_TIMEOUT, "max_retries": 3, "time_limit": LONG}
    names = ("stepper", "async_stepper")
    messages = [rig.send(rig.message(name, {}, actor=name, **options)) for name in names]

    def is_stepping() -> bool:
        return all(rig.notes.count("step", name, pid=old.worker.pid) for name in names)

    prove(rig.wait_for(is_stepping), "the jobs were running")
    for number in range(1, deploys + 1):
        new = rig.host(journal=f"journal-{number}")
        killed, old = old.terminate(GRACE), new
        resumed = time.time() if rig.wait_for(is_stepping) else math.inf
        if killed or resumed == math.inf:
            ending = "SIGKILL" if killed else "an exit"
            again = rig.after(resumed - (killed or 0))
            return Outcome(False, f"deploy {number} ended in {ending}, running again {again}")
    rig.notes.open_gate("end")
    tally = Tally(rig, *messages)
    jobs = runs_by_job(rig.notes.all())
    gaps = [rerun.start - run.stop for name in names for run, rerun in pairwise(jobs[name])]
    spent = {
        "repeated step": repeated_steps(rig.notes.all()),
        "stall": sum(jobs[name][-1].stalls for name in names),
        "failed attempt": sum(jobs[name][-1].attempt for name in names),
        "overlap": sum(gap <= 0 for gap in gaps),
    }
    remark = [f"each running again {rig.after(max(gaps))} at most"]
    remark += [count(number, what) for what, number in spent.items() if number] or ["nothing spent"]
    holds = max(gaps) <= PROMPTLY and not any(spent.values())
    return tally.outcome(runs=deploys + 1, holds=holds, remark=", ".join(remark))


def _blocked_until_the_kill(rig: Rig) -> Outcome:
    old = rig.host(journal="journal-lost")
    rig.notes.open_gate("go")
    plan = {"nap": FOREVER}
    message = rig.send(rig.message("a", plan, actor="hanger", drain_timeout=DRAIN_TIMEOUT, time_limit=LONG))
    rig.notes.wait("hanging")
    rig.host()
    killed = old.terminate(GRACE)
    prove(killed and not rig.notes.count("interrupted"), "the run was blocked until SIGKILL")
    if not rig.wait_for(lambda: rig.notes.count("start", "a") > 1):
        return Outcome(False, f"running again {rig.after(math.inf)}")
    seconds = rig.notes.of("start", "a")[1]["at"] - killed
    remark = f"running again {rig.after(seconds)}" if seconds > 0 else "overlapping"
    return Tally(rig, message).outcome(runs=2, holds=0 < seconds <= AFTER_THE_KILL, remark=remark)


DEPLOY_DRILLS = {
    "sigterm": at_defaults(
        f"SIGTERM while two jobs run on for 1.2 TTLs, and {PAYMENTS} more are sent",
        "within 2 s it holds only what it runs; it takes no more, and is alive to the broker",
        _told_to_stop,
        slow=True,
    ),
    "deploys": at_defaults(
        f"{DEPLOYS} deploys in a row, under a sync and an async job with `drain_timeout`",
        "each goes on within 2 s of its hand-over; no step repeated, no stall or retry spent",
        deploy_after_deploy,
    ),
    "deploy-blocked": at_defaults(
        f"A run with `drain_timeout` is blocked until SIGKILL, {GRACE} s after SIGTERM; the host is lost",
        f"runs again within {AFTER_THE_KILL} s of the kill, and not before it",
        _blocked_until_the_kill,
    ),
}
