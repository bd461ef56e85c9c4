"""Judging a storm: whatever differs from a quiet run needs a fault and a documented limit to explain it."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from itertools import combinations, zip_longest
from typing import NamedTuple

from .app import MAX_RETRIES
from .rig import TTL
from .runs import Run, count
from .timeline import Timeline

MAX_STALLS = 3
#: Seconds before a fault in which an outcome may have reached neither the store nor the journal.
JUST_BEFORE = 0.3
#: Seconds after a fault in which a worker may not have reconnected, or stopped its stale runs.
JUST_AFTER = TTL / 2
#: A lease is trusted for 0.9 TTLs and renewed every third, and a failed renewal is repeated after 0.1.
SHORTEST_LAPSE = (0.9 - 1 / 3 - 0.1) * TTL
#: Without proof of death, nobody takes a job over before they have been in touch with the store for a TTL.
SHORTEST_TAKEOVER = TTL

KILLED = "killed while it ran"
KILLED_AS_IT_ENDED = "killed as it ended"
INTERRUPTED = "interrupted after a lost lease"
HANDED_OVER = "handed over by a worker that was told to stop"
STAYED_AWAY = "ended on a host that stayed cut off or frozen"
OVERLAP = "frozen, and overlapped until it woke"
STALLED = "last attempt lost, and reported stalled"
STALLED_UNSTARTED = "last attempt lost as it began, and reported stalled"


@dataclass
class Job:
    """What was sent, or what has to follow from it."""

    name: str
    sent: float = 0
    #: How many of its attempts raise.
    fails: int = 0
    max_retries: int = MAX_RETRIES
    on_success: bool = False
    stores_result: bool = False
    next: Job | None = None
    #: Seconds.
    drain_timeout: float | None = None
    #: Its concurrency key, and the limit there.
    key: str = ""
    limit: int = 1


class Finding(NamedTuple):
    kind: str
    job: str
    why: str


class Audit:
    """`results` has, by job, the id of the run whose result is stored, or the stored exception's type."""

    def __init__(
        self, jobs: list[Job], runs: dict[str, list[Run]], results: dict[str, str | None], timeline: Timeline
    ) -> None:
        self.findings: list[Finding] = []
        self.explained: Counter[str] = Counter()
        self._runs = {name: its_runs for name, its_runs in runs.items() if its_runs}
        self._results = results
        self._timeline = timeline
        self._unexpected = set(self._runs)
        for job in jobs:
            self._check(job)
        for key, limit in {(job.key, job.limit) for job in jobs if job.key}:
            self._check_limit(
                [run for job in jobs if job.key == key for run in runs.get(job.name, ())], limit
            )
        for name in sorted(self._unexpected):
            kind = "false failure" if "/on_failure/" in name else "stray follow-up"
            self._find(kind, name, "nothing that its job did calls for it")

    def _find(self, kind: str, job: str, why: str) -> None:
        self.findings.append(Finding(kind, job, why))

    def _check(self, job: Job, parent: Run | None = None) -> None:
        runs = self._runs.get(job.name, [])
        self._unexpected.discard(job.name)
        report = self._runs.get(f"{job.name}/on_failure/JobStalled")
        if not runs and not report:
            self._find("missing follow-up" if "/" in job.name else "lost job", job.name, "it never ran")
            return
        if parent and any(run.given != parent.id for run in runs):
            self._find("wrong result", job.name, "it was handed the result of a superseded run")
        self._check_overlaps(runs)

        attempt, losses = 0, 0
        while True:
            its_runs = [run for run in runs if run.attempt == attempt]
            losses += self._check_reruns(job, its_runs, losses)
            newest = its_runs[-1] if its_runs else None
            failure = Job(f"{job.name}/on_failure/{attempt}", job.sent)
            # A failure that came after the report of a stall is refused.
            failed = newest and newest.ending == "raise" and (failure.name in self._runs or not report)
            if failed:
                self._check(failure)
            if not failed or attempt == job.max_retries:
                break
            attempt += 1
        if any(run.attempt > attempt for run in runs):
            self._find("unexplained rerun", job.name, f"attempt {attempt} was not to be retried")

        if failed:
            self._check_result(job, "Planned")
        elif report:
            self._check(Job(report[0].job, job.sent))
            self._check_stall(job, attempt, newest, report[0].start)
        elif newest and newest.ending == "end":
            self._check_success(job, newest)
        else:
            self._find("lost job", job.name, f"attempt {attempt} never ended, and nothing was reported")

    def _check_success(self, job: Job, run: Run) -> None:
        self._check_result(job, run.id)
        if job.on_success:
            self._check(Job(f"{job.name}/on_success", job.sent), run)
        if job.next:
            self._check(job.next, run)

    def _check_result(self, job: Job, expected: str) -> None:
        if job.stores_result and (found := self._results.get(job.name)) != expected:
            self._find("wrong result" if found else "missing result", job.name, f"{found}, not {expected}")

    def _check_reruns(self, job: Job, runs: list[Run], losses: int) -> int:
        """Of one attempt. Returns how many runs were lost and replaced. A hand-over loses none."""
        kind = "doubled follow-up" if "/" in job.name else "unexplained rerun"
        lost = 0
        for run, rerun in zip_longest(runs, runs[1:]):
            last = _is_last(job, run.attempt, max(losses + lost, run.stalls))
            if last and (rerun or (run.ending == "LeaseLost" and not job.key)):
                self._find(kind, job.name, f"run {run.id} was a last attempt, yet did not stand")
            elif rerun and self._handed_over(job, run, rerun):
                self.explained[HANDED_OVER] += 1
                continue
            elif rerun and (limit := self._why_lost(run, rerun.start, self._taken_sooner(job, run, rerun))):
                self.explained[limit] += 1
            elif rerun:
                self._find(kind, job.name, f"no fault explains the loss of run {run.id}")
            lost += bool(rerun)
        return lost

    def _handed_over(self, job: Job, run: Run, rerun: Run) -> bool:
        """Whether the run left once its worker's SIGTERM was `drain_timeout` ago, and at no cost."""
        if job.drain_timeout is None or run.ending != "LeaseLost":
            return False
        due = self._timeline.stops.get(run.pid, math.inf) + job.drain_timeout
        # Only a run in between, which was lost before it noted a start, may have spent a stall.
        unnoted = min(
            rerun.token - run.token - 1, self._timeline.losses(run.stop, rerun.start, SHORTEST_LAPSE)
        )
        return due <= run.stop < rerun.start and rerun.stalls - run.stalls <= max(0, unnoted)

    def _taken_sooner(self, job: Job, run: Run, rerun: Run) -> bool:
        """Whether the run may have lost its job well before the rerun, as to a run that noted nothing."""
        if job.key:  # It is superseded when its slot is freed, and may then wait for its turn.
            return True
        return rerun.stalls > run.stalls + 1 and self._losses(job, rerun.start) >= rerun.stalls

    def _losses(self, job: Job, until: float) -> int:
        return self._timeline.losses(job.sent, until, SHORTEST_LAPSE)

    def _why_lost(self, run: Run, replaced: float, maybe_sooner: bool) -> str:
        """The limit that lets this run be taken from its worker at that time, or ""."""
        if not run.ending:
            return KILLED if run.pid in self._timeline.kills else ""
        if self._killed_as_it_ended(run):
            return KILLED_AS_IT_ENDED
        for away in self._timeline.absences(run.pid):
            if run.interrupted:
                lapsed = away.start + SHORTEST_LAPSE
                if lapsed <= away.end and lapsed <= run.stop <= away.end + JUST_AFTER:
                    return INTERRUPTED
            elif (
                away.start - JUST_BEFORE <= run.stop
                and (replaced <= away.end + JUST_AFTER or maybe_sooner)
                and run.start <= away.end + JUST_AFTER
                and self._timeline.store_was_up(away.start, min(replaced, away.end + JUST_AFTER))
                >= SHORTEST_TAKEOVER
            ):
                return STAYED_AWAY
        return ""

    def _check_stall(self, job: Job, attempt: int, run: Run | None, reported: float) -> None:
        needed = 1 + max(0, min(MAX_STALLS, job.max_retries - attempt))
        # A last run that was lost before it noted a start leaves no trace but the fault.
        last = run if run and _is_last(job, attempt, run.stalls) else None
        if self._losses(job, reported) < needed:
            self._find("false failure", job.name, f"JobStalled takes {count(needed, 'lost worker')}")
        elif run and not self._why_lost(run, reported, maybe_sooner=True):
            self._find("false failure", job.name, f"JobStalled, but no fault took run {run.id} away")
        elif not last and not (
            self._timeline.lost_one_host(job.sent, reported - TTL, SHORTEST_TAKEOVER)
            or self._timeline.proved_a_death(job.sent, reported)
        ):
            self._find("false failure", job.name, "JobStalled, but no fault took a last attempt away")
        else:
            self.explained[STALLED if last else STALLED_UNSTARTED] += 1

        # A late success overturns the report, unless it died with its worker.
        followed = f"{job.name}/on_success" in self._runs
        if last and last.ending == "end" and (followed or not (job.key or self._killed_as_it_ended(last))):
            self._check_success(job, last)
        else:
            self._check_result(job, "JobStalled")

    def _killed_as_it_ended(self, run: Run) -> bool:
        return self._timeline.kills.get(run.pid, math.inf) - run.stop < JUST_BEFORE

    def _check_overlaps(self, runs: list[Run]) -> None:
        for stale, newer in combinations(runs, 2):
            stop = min(self._stop(stale), self._stop(newer))
            if stop <= max(stale.start, newer.start):
                continue
            if self._was_frozen(stale, newer):
                self.explained[OVERLAP] += 1
            else:
                self._find("unexplained overlap", stale.job, f"runs {stale.id} and {newer.id}")

    def _was_frozen(self, stale: Run, newer: Run) -> bool:
        """Whether a freeze of the one run's worker explains all of its overlap with the other."""
        stop, freezes = min(self._stop(stale), self._stop(newer)), self._timeline.freezes(stale.pid)
        return any(span.start < newer.start and stop <= span.end + JUST_AFTER for span in freezes)

    def _check_limit(self, runs: list[Run], limit: int) -> None:
        for run in runs:
            inside = [other for other in runs if other.start < run.start < self._stop(other)]
            # A worker that was frozen between a grant and its note starts late, beside its replacements.
            awake = [each for each in inside if not (self._was_frozen(each, run) or self._woke_into(run))]
            if len(awake) >= limit:
                self._find("over the limit", run.job, f"run {run.id} joined {[each.job for each in awake]}")
            elif len(inside) >= limit:
                self.explained[OVERLAP] += 1

    def _woke_into(self, run: Run) -> bool:
        freezes = [span for span in self._timeline.freezes(run.pid) if span.end - span.start > SHORTEST_LAPSE]
        return any(span.start < run.start and self._stop(run) <= span.end + JUST_AFTER for span in freezes)

    def _stop(self, run: Run) -> float:
        return min(run.stop, self._timeline.kills.get(run.pid, math.inf))


def _is_last(job: Job, attempt: int, stalls: int) -> bool:
    return stalls >= MAX_STALLS or attempt + stalls >= job.max_retries
