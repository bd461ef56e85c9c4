"""The results as Markdown, and their place in the docs."""

from __future__ import annotations

import os
import platform
import re
import subprocess
from collections import Counter
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from tests.support.fleet import ROOT
from tests.support.servers import PostgresServer, RedisServer

from .drills import DRILLS
from .rig import Outcome
from .runs import count
from .trials import STORM, Column, Result, sum_up

PAGE = ROOT / "docs" / "faults.md"
BEGIN, END = "<!-- results: begin -->", "<!-- results: end -->"


def verdict(outcome: Outcome, staged: bool = True) -> str:
    return f"{'holds' if outcome.held else '**fails**' if staged else '**not staged**'}: {outcome.counted}"


def _markdown(head: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def _cell(drill: str, column: Column, results: list[Result]) -> str:
    its = [result for result in results if result.trial[:2] == (drill, column)]
    if not its:
        return f"does not apply: {DRILLS[drill].why_not(*column)}"
    if broken := [result for result in its if not result.staged]:
        return verdict(broken[0].outcome, staged=False)
    return verdict(sum_up([r.damage for r in its if r.damage]) if drill == STORM else its[0].outcome)


def tables(drills: list[str], columns: list[Column], results: list[Result]) -> str:
    seeds = len({result.trial.seed for result in results if result.trial.drill == STORM})
    about = {name: drill[:2] for name, drill in DRILLS.items()}
    about[STORM] = (
        f"Kills, freezes, cuts, silences and restarts, over {count(seeds, 'seed')}",
        "none lost, no false failure, follow-ups once, every rerun explained",
    )
    rows = (
        [f"`{drill}`: {about[drill][0]}", about[drill][1], *(_cell(drill, c, results) for c in columns)]
        for drill in drills
    )
    text = _markdown(["Drill", "Must hold", *(column.title for column in columns)], rows)

    explained: dict[Column, Counter[str]] = {column: Counter() for column in columns}
    for result in results:
        explained[result.trial.column].update(result.damage.explained if result.damage else {})
    if limits := sorted({limit for counts in explained.values() for limit in counts}):
        rows = ([limit, *(f"{explained[column][limit]:,}" for column in columns)] for limit in limits)
        text += "\n\n" + _markdown(["Explained in the storm", *(column.title for column in columns)], rows)
    return text


def _version_of(program: Path) -> str:
    said = subprocess.run([program, "--version"], capture_output=True, text=True, check=True).stdout
    return re.findall(r"\d+(?:\.\d+)+", said)[0]


def machine(columns: list[Column]) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else []
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    software = [
        f"Python {platform.python_version()}",
        f"Dramatiq {version('dramatiq')}",
        f"redis-py {version('redis')}",
        f"Redis {_version_of(RedisServer().executable)}",
    ]
    if any(column.store == "postgres" for column in columns):
        software.append(f"PostgreSQL {_version_of(PostgresServer().bin / 'postgres')}")
    return (
        f"Measured on {count(os.cpu_count() or 1, 'core')} ({models[0] if models else platform.machine()}), "
        f"{memory:.0f} GiB, {platform.system()}, with {', '.join(software)}."
    )


def write_docs(command: str, measured_on: str, text: str, page: Path = PAGE) -> None:
    before, begin, rest = page.read_text().partition(BEGIN)
    _, end, after = rest.partition(END)
    if not (begin and end):
        raise ValueError(f"{page} lacks the comments {BEGIN} and {END}")
    page.write_text(f"{before}{BEGIN}\n\n```sh\n{command}\n```\n\n{measured_on}\n\n{text}\n\n{END}{after}")
