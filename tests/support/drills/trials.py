"""One drill, or one seed of the storm, for one column of the table."""

from __future__ import annotations

import shutil
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from . import storm
from .catalogue import DRILLS
from .rig import NotStaged, Outcome
from .runs import count

STORM = "storm"
STORE_NAMES = {"redis": "Redis", "postgres": "PostgreSQL", "sqlite": "SQLite"}


class Column(NamedTuple):
    variant: str
    store: str = "redis"

    @property
    def title(self) -> str:
        others = {"plain": "Plain Dramatiq", "recipe": "Lock and marker"}
        return others.get(self.variant, f"Fence on {STORE_NAMES[self.store]}")


class Trial(NamedTuple):
    drill: str
    column: Column
    seed: int = 0

    @property
    def title(self) -> str:
        return f"{self.drill}{f' {self.seed}' if self.drill == STORM else ''}, {self.column.title}"

    @property
    def rank(self) -> int:
        """Trials that mostly wait go first, so that they are over before those with a short TTL begin."""
        if self.drill == STORM:
            return 3
        drill = DRILLS[self.drill]
        return 2 if not drill.defaults else 0 if drill.slow or self.column.variant == "plain" else 1


class Result(NamedTuple):
    trial: Trial
    outcome: Outcome
    #: False if the fault was not proven, or the drill itself broke.
    staged: bool = True
    damage: storm.Damage | None = None

    @property
    def acceptable(self) -> bool:
        return self.staged and (self.outcome.held or self.trial.column.variant != "fence")


def sum_up(storms: list[storm.Damage]) -> Outcome:
    found = Counter(finding.kind for damage in storms for finding in damage.findings)
    explained = sum(damage.explained.total() for damage in storms)
    size = f"{count(sum(d.jobs for d in storms), 'job')}, {count(sum(d.faults for d in storms), 'fault')}"
    findings = [count(number, kind) for kind, number in found.most_common()] or ["none lost"]
    details = tuple(line for damage in storms for line in damage.details)
    tail = f"{count(explained, 'incident')} explained{'' if found else ', none unexplained'}"
    return Outcome(not found, ", ".join([size, *findings, tail]), details)


def perform(trial: Trial, jobs: int, on_idle: Callable[[], None]) -> Result:
    """The notes and the workers' logs are kept if the result is not acceptable."""
    folder = Path(tempfile.mkdtemp(prefix=f"fence-{trial.drill}-"))
    try:
        if trial.drill == STORM:
            damage = storm.run(folder, *trial.column, trial.seed, jobs)
            result = Result(trial, sum_up([damage]), damage=damage)
        else:
            result = Result(trial, DRILLS[trial.drill].run(folder, *trial.column, on_idle))
    except NotStaged as error:
        result = Result(trial, Outcome(False, str(error)), staged=False)
    except Exception as error:
        details = tuple(traceback.format_exc().splitlines())
        result = Result(trial, Outcome(False, type(error).__name__, details), staged=False)
    if result.acceptable:
        shutil.rmtree(folder, ignore_errors=True)
        return result
    details = (*result.outcome.details, f"The notes and logs are in {folder}")
    return result._replace(outcome=result.outcome._replace(details=details))
