"""The results as Markdown."""

from __future__ import annotations

from collections import Counter

from benchmarks.docs import markdown_table
from tests.support.drills.catalogue import DRILLS
from tests.support.drills.rig import Outcome
from tests.support.drills.runs import count
from tests.support.drills.trials import STORM, Column, Result, sum_up


def verdict(outcome: Outcome, staged: bool = True) -> str:
    return f"{'holds' if outcome.held else '**fails**' if staged else '**not staged**'}: {outcome.counted}"


def _cell(drill: str, column: Column, results: list[Result]) -> str:
    its = [result for result in results if result.trial[:2] == (drill, column)]
    if not its:
        return f"does not apply: {DRILLS[drill].why_not(*column)}"
    if broken := [result for result in its if not result.staged]:
        return verdict(broken[0].outcome, staged=False)
    return verdict(sum_up([r.damage for r in its if r.damage]) if drill == STORM else its[0].outcome)


def _table(head: str, drills: list[str], columns: list[Column], results: list[Result]) -> str:
    seeds = len({result.trial.seed for result in results if result.trial.drill == STORM})
    about = {name: drill[:2] for name, drill in DRILLS.items()}
    about[STORM] = (
        f"Kills, freezes, cuts, silences, restarts and a rolling deploy, over {count(seeds, 'seed')}",
        "none lost, no false failure, follow-ups once, every rerun explained",
    )
    rows = (
        [f"`{drill}`: {about[drill][0]}", about[drill][1], *(_cell(drill, c, results) for c in columns)]
        for drill in drills
    )
    return markdown_table([[head, "Must hold", *(column.title for column in columns)], *rows])


def tables(drills: list[str], columns: list[Column], results: list[Result]) -> str:
    at_defaults = [drill for drill in drills if drill != STORM and DRILLS[drill].defaults]
    groups = [
        ("Drill at the default TTL of 60 s", at_defaults, [c for c in columns if c.variant != "recipe"]),
        ("Drill", [drill for drill in drills if drill not in at_defaults], columns),
    ]
    text = "\n\n".join(_table(*group, results) for group in groups if all(group))

    explained: dict[Column, Counter[str]] = {column: Counter() for column in columns}
    for result in results:
        explained[result.trial.column].update(result.damage.explained if result.damage else {})
    if limits := sorted({limit for counts in explained.values() for limit in counts}):
        rows = ([limit, *(f"{explained[column][limit]:,}" for column in columns)] for limit in limits)
        text += "\n\n" + markdown_table(
            [["Explained in the storm", *(column.title for column in columns)], *rows]
        )
    return text
