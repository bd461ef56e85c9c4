"""Drills in which a worker with full hands dies or falls silent: how soon does all that it had come back?"""

from __future__ import annotations

import math
import os
import signal
import time
from collections.abc import Callable
from contextlib import nullcontext

from dramatiq import Message

from .drills import GATED, NO_PARTITION, Drill, Tally
from .holdings import DELAYED, PREFETCHED, RUNNING, THREADS, Holdings, fill_hands, withdraw_delayed
from .rig import AT_ONCE, DEFAULT_TTL, LONG, PROMPTLY, Host, Outcome, Rig, prove
from .runs import count, runs_by_job

SHARED = "journal-shared"


class Comeback:
    """Waits until the jobs of a worker are back, and says how many seconds after `since` that was."""

    def __init__(
        self, rig: Rig, holdings: Holdings, since: float, meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        self._rig = rig
        holder = rig.notes.of("start", RUNNING[0])[0]["pid"]
        back = dict.fromkeys([*RUNNING, *PREFETCHED, DELAYED], math.inf)
        started = dict.fromkeys([*RUNNING, *PREFETCHED], math.inf)

        def look() -> bool:
            meanwhile()
            for name in holdings.elsewhere() & back.keys():
                back[name] = min(back[name], time.time() - since)
            for note in rig.notes.of("start"):
                if (name := note["job"]) in started and note["pid"] != holder:
                    started[name] = min(started[name], note["at"] - since)
                    back[name] = min(back[name], started[name])
            return max(*back.values(), *started.values()) < math.inf

        self.complete = rig.wait_for(look)
        self.first = min(back.values())
        self.queued = max(back[name] for name in RUNNING)
        self.running = max(started[name] for name in RUNNING)
        self.rest = max(back[name] for name in (*PREFETCHED, DELAYED))

    def outcome(self, messages: list[Message], within: float, *, holds: bool = True) -> Outcome:
        rig = self._rig
        if self.first == math.inf:
            return Outcome(False, f"queued again {rig.after(math.inf)}")
        remark = (
            f"queued {rig.after(self.queued)}, running {rig.after(self.running)}, "
            f"prefetched and delayed back {rig.after(self.rest)}"
        )
        if not self.complete:
            return Outcome(False, remark)
        withdraw_delayed(rig)
        tally = Tally(rig, *messages)
        if extra := sum(rig.notes.count("start", name) - 1 for name in PREFETCHED):
            remark += f", {count(extra, 'prefetched job')} repeated"
        in_time = max(self.queued, self.rest) <= within and self.running <= within + AT_ONCE
        return tally.outcome(runs=2, holds=holds and in_time and not extra, remark=remark)

    def prompt_outcome(self, messages: list[Message]) -> Outcome:
        return self.outcome(messages, PROMPTLY, holds=self.running <= max(0, self.queued) + AT_ONCE)


def _killed_beside_a_sibling(rig: Rig) -> Outcome:
    holder = rig.host(threads=THREADS, journal=SHARED)
    holdings, messages = fill_hands(rig)
    rig.host(journal=SHARED)
    killed = time.time()
    holder.kill()
    return Comeback(rig, holdings, killed).prompt_outcome(messages)


def _one_of_two_processes_killed(rig: Rig) -> Outcome:
    worker = rig.host(threads=THREADS, processes=2, journal=SHARED).worker
    holder, sibling = worker.pids
    # The sibling is held still, so that every message goes to the process that will die.
    with rig.sqlite_locked() if rig.store == "sqlite" else nullcontext():
        os.kill(sibling, signal.SIGSTOP)
    holdings, messages = fill_hands(rig)
    os.kill(sibling, signal.SIGCONT)
    rig.host(journal="journal-elsewhere")
    killed = time.time()
    os.kill(holder, signal.SIGKILL)
    comeback = Comeback(rig, holdings, killed)
    prove(rig.wait_for(lambda: not worker.running) and worker.main.returncode, "the command stopped itself")
    return comeback.prompt_outcome(messages)


def _killed_and_started_again(rig: Rig) -> Outcome:
    host = rig.host(threads=THREADS)
    holdings, messages = fill_hands(rig)
    host.kill()
    host.boot()
    return Comeback(rig, holdings, time.time()).prompt_outcome(messages)


def _killed_with_an_outcome_in_the_journal(rig: Rig) -> Outcome:
    host = rig.host()
    message = rig.send(rig.message("a", GATED, time_limit=LONG))
    rig.notes.wait("start")
    holdings = Holdings(rig)
    with rig.outage():
        rig.notes.open_gate("go")
        rig.notes.wait("end")
        time.sleep(1)
        host.kill()
    prove(host.refused or rig.store == "sqlite", "the worker was cut off")
    prove(holdings.held() == {"a"} and not rig.result(message), "the outcome had not got out")
    host.heal()
    host.boot()
    booted = time.time()
    if not rig.wait_for(lambda: rig.result(message)):
        return Outcome(False, f"result stored {rig.after(math.inf)}")
    stored = time.time() - booted
    remark = f"result stored {rig.after(stored)}"
    return Tally(rig, message).outcome(holds=stored <= PROMPTLY + AT_ONCE, remark=remark)


def _silent_beside_a_sibling(rig: Rig, strike: Callable[[Host], None]) -> tuple[Host, Outcome]:
    spawned = time.time()
    holder = rig.host(threads=THREADS, journal=SHARED)
    holdings, messages = fill_hands(rig)
    rig.host(journal=SHARED)
    struck = time.time()
    strike(holder)
    comeback = Comeback(rig, holdings, struck)
    prove(holder.worker.running, "the worker was alive all along")
    # The lease was opened after the worker was spawned, and renewed at most a third of a TTL ago.
    expires = max(spawned - struck, -rig.ttl / 3) + rig.ttl
    outcome = comeback.outcome(messages, 2 * rig.ttl, holds=comeback.first >= expires)
    if comeback.first < expires:
        outcome = outcome._replace(counted=f"taken over {rig.after(comeback.first)}, {outcome.counted}")
    return holder, outcome


def _frozen_beside_a_sibling(rig: Rig) -> Outcome:
    return _silent_beside_a_sibling(rig, rig.freeze_between_writes)[1]


def _partitioned_beside_a_sibling(rig: Rig) -> Outcome:
    holder, outcome = _silent_beside_a_sibling(rig, Host.silence)
    prove(holder.dropped_bytes, "the worker was partitioned")
    jobs = runs_by_job(rig.notes.all())
    if any(rerun.start <= jobs[name][0].stop for name in RUNNING for rerun in jobs[name][1:]):
        return Outcome(False, f"overlapping, {outcome.counted}")
    return outcome


def _host_lost(rig: Rig, *, recycled: bool = False) -> Outcome:
    holder = rig.host(threads=THREADS, journal="journal-lost")
    holdings, messages = fill_hands(rig)
    other = rig.host()
    booted = killed = time.time()
    holder.kill()

    def recycle() -> None:
        nonlocal booted
        if recycled and time.time() - booted > rig.ttl / 3:
            other.worker.stop()
            other.boot()
            booted = time.time()

    comeback = Comeback(rig, holdings, killed, recycle)
    prove(not recycled or len(other.workers) > 1, "the other worker was recycled")
    return comeback.outcome(messages, 1.5 * rig.ttl)


def _host_lost_among_short_lives(rig: Rig) -> Outcome:
    return _host_lost(rig, recycled=True)


def at_defaults(
    title: str, must_hold: str, stage: Callable[[Rig], Outcome], *, slow: bool = False, **impossible: str
) -> Drill:
    return Drill(title, must_hold, stage, impossible, DEFAULT_TTL, defaults=True, slow=slow)


DEATHS = {
    "sibling": at_defaults(
        "`kill -9`, with another `dramatiq` command on the host",
        "all that it had is queued within 2 s, and runs at once",
        _killed_beside_a_sibling,
    ),
    "sibling-process": at_defaults(
        "`kill -9` of one process of `-p 2`, whose parent then stops the other",
        "all that it had is queued within 2 s, and runs at once",
        _one_of_two_processes_killed,
    ),
    "successor": at_defaults(
        "`kill -9`, and the worker is started again with its journal folder",
        "all that it had is queued within 2 s of the boot, and runs at once",
        _killed_and_started_again,
    ),
    "successor-journal": at_defaults(
        "A job ends in an outage, then `kill -9`, and the worker is started again",
        "one run; its result is stored as soon after the boot as a rerun would start",
        _killed_with_an_outcome_in_the_journal,
    ),
    "sibling-freeze": at_defaults(
        "SIGSTOP, with a sibling on the host",
        "nothing is taken before the lease expires, and all within 2 TTLs",
        _frozen_beside_a_sibling,
        slow=True,
    ),
    "sibling-partition": at_defaults(
        "A partition, with a sibling on the host that stays in touch",
        "nothing is taken before the lease expires, and all within 2 TTLs; no overlap",
        _partitioned_beside_a_sibling,
        slow=True,
        sqlite=NO_PARTITION,
    ),
    "host-lost": at_defaults(
        "`kill -9`, and nobody else has the journal folder",
        "all that it had is queued within 1.5 TTLs",
        _host_lost,
        slow=True,
    ),
    "host-lost-recycled": at_defaults(
        "The host is lost, and the only other worker is restarted every third of a TTL",
        "all that it had is queued within 1.5 TTLs",
        _host_lost_among_short_lives,
        slow=True,
    ),
}
