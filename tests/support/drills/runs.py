"""The actors' notes, put together into runs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass
class Run:
    id: str
    job: str
    pid: int
    start: float
    attempt: int = 0
    #: The result or the error's text that it was handed, if it is a follow-up.
    given: str | None = None
    #: What current_attempt() said. Both are 0 without the fence.
    token: int = 0
    stalls: int = 0
    #: "end", "raise", the name of what interrupted it, or "" if it never said.
    ending: str = ""
    stop: float = math.inf

    @property
    def interrupted(self) -> bool:
        return self.ending not in ("", "end", "raise")


def runs_by_job(notes: Iterable[dict[str, Any]]) -> defaultdict[str, list[Run]]:
    """Each job's runs, in the order in which they were granted. A frozen worker may note its start late."""
    runs: dict[str, Run] = {}
    for note in notes:
        if note["kind"] == "start":
            fields = {name: note[name] for name in ("job", "pid", "attempt", "given", "token", "stalls")}
            runs[note["run"]] = Run(note["run"], start=note["at"], **fields)
        elif run := runs.get(note.get("run", "")):
            run.ending, run.stop = note.get("by", note["kind"]), note["at"]
    jobs = defaultdict(list)
    for run in sorted(runs.values(), key=lambda run: (run.token, run.start)):
        jobs[run.job].append(run)
    return jobs


def repeated_steps(notes: Iterable[dict[str, Any]]) -> int:
    steps = [(note["job"], note["number"]) for note in notes if note["kind"] == "step"]
    return len(steps) - len(set(steps))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
