"""Drills of the stall budget: which jobs outlive many crashes, and which one is blamed for them."""

from __future__ import annotations

import math
import time

from .audit import MAX_STALLS
from .deaths import at_defaults
from .drills import Tally
from .rig import LONG, Outcome, Rig, prove
from .runs import count, repeated_steps, runs_by_job

KILLS = 10
NEIGHBOURS = 3
CROWD = 256
#: Seconds from the boot in which the whole crowd has to be running again.
CROWD_WITHIN = 10
STALLED_TEXT = f"job stalled more than allowable limit: max_stalls={MAX_STALLS}"


def killed_after_each_step(rig: Rig, kills: int = KILLS) -> Outcome:
    host = rig.host()
    message = rig.send(rig.message("a", {"steps": kills}, actor="plodder", max_retries=3, time_limit=LONG))
    rig.notes.wait("stepped")
    began = time.time()
    for number in range(1, kills + 1):
        host.kill()
        host.boot()

        def moved_on(number: int = number) -> bool:
            return rig.notes.count("stepped") > number or bool(rig.notes.count("end"))

        if not rig.wait_for(moved_on):
            return Outcome(False, f"after kill {number}, running again {rig.after(math.inf)}")
        if rig.notes.count("start", "a/on_failure/JobStalled"):
            return Outcome(False, f"`JobStalled` after kill {number}")
    tally = Tally(rig, message)
    repeated = repeated_steps(rig.notes.all())
    remark = f"finished {rig.after(tally.runs[-1].stop - began)}, {count(repeated, 'step')} repeated"
    return tally.outcome(runs=kills + 1, holds=not repeated, remark=remark)


def _poison_among_neighbours(rig: Rig) -> Outcome:
    # The jobs are queued first, so that they start together. A neighbour needs longer than the poison.
    names = [f"neighbour-{number}" for number in range(NEIGHBOURS)]
    messages = [rig.send(rig.message(name, {"seconds": 1})) for name in names]
    rig.send(rig.message("poison", {"seconds": 0.5}, actor="poison"))
    host = rig.host()
    first_death = rig.notes.wait("poisoned")
    prove(
        all(rig.notes.count("start", name, pid=first_death["pid"]) for name in names),
        "the poison job took its neighbours down",
    )
    report = "poison/on_failure/JobStalled"

    def supervise() -> bool:
        if not host.worker.running:
            host.boot(wait=False)
        ended = {note["job"].partition("/")[0] for note in rig.notes.of("end") if "/" in note["job"]}
        return ended == {*names, "poison"}

    rig.wait_for(supervise)
    jobs = runs_by_job(rig.notes.all())
    poisoned = f"poison ran {count(len(jobs['poison']), 'time')}"
    if not jobs[report]:
        return Outcome(False, f"{poisoned}, reported {rig.after(math.inf)}")
    tally = Tally(rig, *messages)
    finished = sum(jobs[name][-1].ending == "end" for name in names)
    named = [run.given for run in jobs[report]] == [STALLED_TEXT]
    remark = (
        f"{poisoned}, reported {rig.after(jobs[report][0].start - first_death['at'])}"
        f"{'' if named else ' without its limit'}, {finished} of {NEIGHBOURS} neighbours finished"
    )
    holds = len(jobs["poison"]) == MAX_STALLS + 1 and named and finished == NEIGHBOURS
    return tally.outcome(runs=None, failures=("JobStalled",), holds=holds, remark=remark)


def _crowd_crashes(rig: Rig) -> Outcome:
    options = {"actor": "waiter", "max_retries": 1, "time_limit": LONG}
    messages = [rig.send(rig.message(f"job-{number}", {}, **options)) for number in range(CROWD)]
    host = rig.host(threads=CROWD)
    rig.notes.wait("start", count=CROWD, timeout=60)
    host.kill()
    host.boot()
    booted = time.time()
    # No run ends before the gate opens, so those that have started run side by side.
    rig.wait_for(lambda: rig.notes.count("start") >= 2 * CROWD)
    restarts = rig.notes.of("start")[CROWD:]
    if len(restarts) < CROWD:
        return Outcome(False, f"{len(restarts)} of {CROWD} running again within {rig.patience:.0f} s")
    seconds = restarts[-1]["at"] - booted
    rig.notes.open_gate("end")
    remark = f"all running side by side {rig.after(seconds)}"
    return Tally(rig, *messages).outcome(runs=2, holds=seconds <= CROWD_WITHIN, remark=remark)


BUDGETS = {
    "ten-kills": at_defaults(
        f"{KILLS} kills, each after a new step, with `max_retries=3`",
        "the job finishes, and repeats no step",
        killed_after_each_step,
    ),
    "poison": at_defaults(
        f"A job kills every worker that runs it, at first beside {NEIGHBOURS} others",
        f"`JobStalled` after {MAX_STALLS + 1} runs, naming `max_stalls`; the neighbours finish",
        _poison_among_neighbours,
    ),
    "crowd": at_defaults(
        f"One crash with {CROWD} running jobs and `max_retries=1`",
        f"they run side by side within {CROWD_WITHIN} s of the next boot",
        _crowd_crashes,
    ),
}
