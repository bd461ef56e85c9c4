"""The drills of outages. Each stages one fault, proves that it happened, and counts what the actors wrote."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dramatiq import Message, pipeline

from tests.support.notes import wait_until

from .rig import PATIENCE, TTL, Host, Outcome, Rig, prove
from .runs import Run, count, runs_by_job

#: The job's first run waits until the gate opens. Later runs do not.
GATED = {"gate": True}
NO_PARTITION = "one worker cannot be cut off from a local file"


class Tally:
    """Waits until the jobs have had every chance to succeed, and counts."""

    def __init__(self, rig: Rig, *messages: Message[Any]) -> None:
        names = [message.args[0] for message in messages]
        follow_ups = {f"{name}/on_success": name for name in names}
        follow_ups |= {f"{m.args[0]}/next": m.args[0] for m in messages if m.options.get("pipe_target")}
        rig.settle(lambda: follow_ups.keys() <= {note["job"] for note in rig.notes.of("end")})
        jobs = runs_by_job(rig.notes.all())

        self.jobs = len(names)
        self.runs: list[Run] = [run for name in names for run in jobs[name]]
        self.failures = [
            name.rpartition("/")[2] for name in jobs if "/on_failure/" in name for _ in jobs[name]
        ]
        self.missing = sum(not jobs[name] for name in follow_ups)
        self.doubled = sum(len(jobs[name]) > 1 for name in follow_ups)
        # What stands has to be the result of the newest run.
        newest = {name: jobs[name][-1].id for name in names if jobs[name]}
        results = {message.args[0]: rig.result(message) for message in messages}
        self.unstored = sum(result is None for result in results.values())
        self.wrong = sum(result not in (None, newest.get(name)) for name, result in results.items())
        self.misled = sum(
            len(jobs[name]) == 1 and jobs[name][0].given != newest.get(parent)
            for name, parent in follow_ups.items()
        )

    def outcome(
        self, *, runs: int | None = 1, failures: tuple[str, ...] = (), holds: bool = True, remark: str = ""
    ) -> Outcome:
        """The drill expects `failures`, and `runs` per job unless None. `holds` is its own condition."""
        unexpected = [*self.failures]
        for failure in failures:
            with suppress(ValueError):
                unexpected.remove(failure)
        missing = self.missing + sum(failure not in self.failures for failure in failures)
        faults = [
            text.format(count(number, noun))
            for number, noun, text in [
                (len(unexpected), "false failure", "{}"),
                (missing, "follow-up", "{} missing"),
                (self.doubled, "follow-up", "{} doubled"),
                (self.misled, "follow-up", "{} from a stale run"),
                (self.unstored, "result", "{} missing"),
                (self.wrong, "result", "{} overwritten"),
            ]
            if number
        ]
        ran = count(len(self.runs), "run") + (f" of {self.jobs} jobs" if self.jobs > 1 else "")
        parts = [ran, remark, *(faults or ["follow-ups once"])]
        held = holds and not faults and (runs is None or len(self.runs) == runs * self.jobs)
        return Outcome(held, ", ".join(filter(None, parts)))


def _eventually(condition: Callable[[], object], seconds: float) -> bool:
    with suppress(TimeoutError):
        return bool(wait_until(condition, seconds))
    return False


def _one_job_running(rig: Rig, plan: dict[str, Any] = GATED, **options: Any) -> Message[Any]:
    message = rig.send(rig.message("a", plan, **options))
    rig.notes.wait("start", "a")
    return message


def _ends_in_an_outage(rig: Rig, *, killed: bool = False) -> Outcome:
    holder = rig.host()
    piped = pipeline([rig.message("piped", GATED), rig.message("piped/next", {}, on_success=None)])
    messages = [
        rig.send(rig.message("plain", GATED)),
        rig.send(rig.message("delayed", GATED), delay=100),
        rig.send(piped.messages[0]),
    ]
    rig.notes.wait("start", count=3)
    redelivered = rig.watch_for_redelivery()
    other = rig.host()
    with rig.outage():
        began = time.monotonic()
        rig.notes.open_gate("go")
        rig.notes.wait("end", count=3)
        time.sleep(TTL / 2)
        if killed:
            holder.kill()
            holder.boot()
        time.sleep(max(0, began + 1.5 * TTL - time.monotonic()))
        prove(holder.refused and other.refused, "both workers were cut off")
        other.heal()
    time.sleep(TTL / 5)
    prove(_eventually(redelivered, 10), "the broker delivered the jobs again")
    holder.heal()
    return Tally(rig, *messages).outcome()


def _killed_in_an_outage(rig: Rig) -> Outcome:
    return _ends_in_an_outage(rig, killed=True)


def _raises_in_an_outage(rig: Rig) -> Outcome:
    host = rig.host()
    message = _one_job_running(rig, {**GATED, "fails": 1})
    # The store stays in reach. Otherwise the fence would wait for it, and never meet the broker's outage.
    with rig.outage(("broker",)):
        rig.notes.open_gate("go")
        rig.notes.wait("raise")
        time.sleep(TTL / 2)
        prove(host.refused, "the worker was cut off")
    host.heal()
    tally = Tally(rig, message)
    retries = sum(run.attempt == 1 for run in tally.runs)
    remark = {0: "no retry", 1: "1 retry"}.get(retries, f"{retries} retries")
    return tally.outcome(runs=2, failures=("0",), holds=retries == 1, remark=remark)


def _holder_and_other(rig: Rig, **options: Any) -> tuple[Host, Message[Any], Callable[[], bool]]:
    holder = rig.host()
    message = _one_job_running(rig, **options)
    redelivered = rig.watch_for_redelivery()
    rig.host()
    return holder, message, redelivered


def _partitioned(rig: Rig) -> Outcome:
    holder, message, redelivered = _holder_and_other(rig)
    holder.silence()
    began = time.time()
    _eventually(lambda: rig.notes.count("end", "a"), PATIENCE)
    prove(holder.dropped_bytes and redelivered(), "the worker was partitioned")
    rig.notes.open_gate("go")
    holder.heal()
    tally = Tally(rig, message)
    first, *later = tally.runs
    if not later:
        return tally.outcome(runs=2, remark="no replacement")
    apart = first.stop < later[0].start
    remark = f"{'no overlap' if apart else 'overlapping'}, replaced after {later[0].start - began:.0f} s"
    # The recipe stops a run by its time limit, and that is a true failure.
    failures = tuple({"TimeLimitExceeded"}.intersection(tally.failures))
    return tally.outcome(runs=2, failures=failures, holds=apart, remark=remark)


def _partitioned_on_the_last_attempt(rig: Rig) -> Outcome:
    holder, message, redelivered = _holder_and_other(rig, max_retries=0)
    holder.silence()
    reported = _eventually(lambda: rig.notes.count("end", "a/on_failure/JobStalled"), 7 * TTL)
    prove(holder.dropped_bytes and redelivered(), "the worker was partitioned")
    prove(reported or rig.variant != "fence", "the job was reported stalled")
    rig.notes.open_gate("go")
    wait_until(lambda: runs_by_job(rig.notes.all())["a"][0].ending, what="the first run to end")
    holder.heal()
    tally = Tally(rig, message)
    spared = not tally.runs[0].interrupted
    remark = ("not interrupted" if spared else "interrupted") + (", 1 stall report" if reported else "")
    return tally.outcome(failures=("JobStalled",) if reported else (), holds=spared, remark=remark)


def _short_outage(rig: Rig) -> Outcome:
    holder, message, _ = _holder_and_other(rig)
    with rig.outage():
        # Longer than the time between two renewals, so that one of them fails.
        time.sleep(0.35 * rig.ttl)
        prove(holder.refused, "the worker was cut off")
    for host in rig.hosts:
        host.heal()
    time.sleep(0.65 * rig.ttl)
    rig.notes.open_gate("go")
    tally = Tally(rig, message)
    spared = not tally.runs[0].interrupted
    return tally.outcome(holds=spared, remark="not interrupted" if spared else "interrupted")


def _frozen(rig: Rig) -> Outcome:
    holder, message, redelivered = _holder_and_other(rig)
    rig.freeze_between_writes(holder)
    _eventually(lambda: rig.notes.count("end", "a/on_success"), PATIENCE)
    rig.notes.open_gate("go")
    prove(redelivered(), "the broker took the worker for dead")
    thawed = time.time()
    holder.worker.thaw()
    wait_until(lambda: runs_by_job(rig.notes.all())["a"][0].ending, what="the frozen run to end")
    tally = Tally(rig, message)
    prove(tally.runs[0].stop > thawed, "the run was frozen")
    return tally.outcome(runs=2)


def _gil_held(rig: Rig) -> Outcome:
    rig.host(renewal="process")
    message = _one_job_running(rig, {**GATED, "gil": 3 * TTL})
    rig.host(renewal="process")
    rig.notes.open_gate("go")
    prove(rig.notes.wait("gil")["seconds"] >= 3 * TTL, "the GIL was held for three TTLs")
    return Tally(rig, message).outcome()


def _store_down_at_the_start(rig: Rig) -> Outcome:
    host, time_limit = rig.host(), 1.5
    with rig.outage(("store",)):
        message = rig.send(rig.message("a", {"seconds": 0.1}, time_limit=round(time_limit * 1000)))
        fetched = _eventually(lambda: not rig.fleet.broker.client.llen("dramatiq:default"), 10)
        # Dramatiq 1 looks at time limits once a second.
        time.sleep(time_limit + 1.5)
        prove(fetched and (host.refused or rig.store == "sqlite"), "the job met a store that was down")
        back = time.time()
    host.heal()
    tally = Tally(rig, message)
    waited = all(run.start > back for run in tally.runs)
    return tally.outcome(holds=waited, remark="after the outage" if waited else "during the outage")


class Drill(NamedTuple):
    title: str
    must_hold: str
    stage: Callable[[Rig], Outcome]
    #: Why it cannot be staged, by variant or by the fence's store.
    impossible: dict[str, str]
    ttl: float = TTL
    #: Whether Dramatiq has its default settings. The lock and marker is not run then.
    defaults: bool = False
    #: Whether the fence too has to sit out a TTL.
    slow: bool = False

    def why_not(self, variant: str, store: str) -> str:
        if self.defaults and variant == "recipe":
            return "not run"
        return self.impossible.get(store if variant == "fence" else variant, "")

    def run(
        self, folder: Path, variant: str, store: str, on_idle: Callable[[], None] = lambda: None
    ) -> Outcome:
        with Rig(folder, variant, store, self.ttl, defaults=self.defaults, on_idle=on_idle) as rig:
            return self.stage(rig)


OUTAGES = {
    "outage": Drill(
        "Redis is away for 1.5 TTLs as a plain, a delayed and a piped job end; another worker is back first",
        "one run each, no failure, follow-ups once, results stored",
        _ends_in_an_outage,
        {},
    ),
    "outage-kill": Drill(
        "The same, and the worker is killed before Redis returns",
        "the same, from the journal",
        _killed_in_an_outage,
        {},
    ),
    "raise": Drill(
        "A job raises while the broker is away", "its retry happens, once", _raises_in_an_outage, {}
    ),
    "partition": Drill(
        "One worker is partitioned, with attempts left",
        "stopped before the replacement starts",
        _partitioned,
        {"sqlite": NO_PARTITION},
    ),
    "last-attempt": Drill(
        "One worker is partitioned on a last attempt, until it is reported stalled",
        "not interrupted; ends as a success",
        _partitioned_on_the_last_attempt,
        {"sqlite": NO_PARTITION},
    ),
    "blip": Drill("An outage of 0.35 TTLs", "nothing is interrupted", _short_outage, {}, ttl=3 * TTL),
    "freeze": Drill(
        "SIGSTOP until a replacement has finished, then SIGCONT",
        "the replacement's result stands; one `on_success`",
        _frozen,
        {},
    ),
    "gil": Drill("The GIL is held for three TTLs", "one run", _gil_held, {}),
    "store-down": Drill(
        "The store is down before a job starts, for longer than its `time_limit`",
        "runs once afterwards",
        _store_down_at_the_start,
        {"plain": "it has no store"},
    ),
}
