"""Run fault drills against plain Dramatiq, the usual recipe and the fence, and print a Markdown table.

The exit code is 1 if the fence fails a drill, or if a fault could not be staged.
"""

from __future__ import annotations

import argparse
import multiprocessing
import shlex
import sys
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from threading import Event

from benchmarks.docs import machine, write_section
from tests.support.drills import storm
from tests.support.drills.catalogue import DRILLS
from tests.support.drills.rig import STORES, VARIANTS
from tests.support.drills.trials import STORM, Column, Result, Trial, perform
from tests.support.fleet import ROOT

from . import report

COMMAND = "python -m benchmarks.faults"
#: How many trials may wait beside the busy ones. Each has its servers and workers in memory.
MOST_IDLE = 32


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=COMMAND, description=__doc__)
    add, names = parser.add_argument, [*DRILLS, STORM]
    add("--drill", nargs="+", choices=names, default=names, metavar="NAME", help=f"of: {', '.join(names)}")
    add("--variant", nargs="+", choices=VARIANTS, default=VARIANTS, help="default: all")
    add("--store", nargs="+", choices=STORES, default=["redis"], help="the fence's; default: redis")
    add("--seeds", type=positive, default=1, metavar="N", help="how many storms; default: 1")
    add("--first-seed", type=int, default=1, metavar="N", help="default: 1")
    add("--jobs", type=positive, default=storm.JOBS, metavar="N", help="per storm; default: %(default)s")
    add("--parallel", type=positive, default=1, metavar="N", help="how many are busy at a time; default: 1")
    add("--write-docs", choices=["drills", "storms"], help="the table of docs/faults.md to replace")
    return parser.parse_args(arguments)


def run_all(trials: list[Trial], jobs: int, parallel: int) -> list[Result]:
    """`parallel` trials are busy at a time. One that only waits makes room for the next."""
    results: list[Result] = []
    pending = deque(sorted(trials, key=lambda trial: trial.rank))
    is_idle: dict[Future[Result], Event] = {}
    # Processes, since each trial's proxies are threads that would otherwise share one GIL.
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(parallel + MOST_IDLE, context) as pool:
        while pending or is_idle:
            busy = sum(not event.is_set() for event in is_idle.values())
            if pending and busy < parallel and len(is_idle) < parallel + MOST_IDLE:
                event = manager.Event()
                is_idle[pool.submit(perform, pending.popleft(), jobs, event.set)] = event
            for future in wait(is_idle, 0.2, FIRST_COMPLETED).done:
                del is_idle[future]
                results.append(result := future.result())
                said = report.verdict(result.outcome, result.staged).replace("**", "")
                print(f"[{len(results)}/{len(trials)}] {result.trial.title}: {said}", file=sys.stderr)
                for line in () if result.acceptable else result.outcome.details:
                    print(f"    {line}", file=sys.stderr)
    return results


def main(arguments: list[str]) -> int:
    chosen = parse(arguments)
    drills = list(dict.fromkeys(chosen.drill))
    columns = [Column(variant) for variant in VARIANTS if variant in chosen.variant and variant != "fence"]
    columns += [
        Column("fence", store) for store in STORES if store in chosen.store and "fence" in chosen.variant
    ]
    trials = [
        Trial(drill, column, seed)
        for drill in drills
        for seed in range(chosen.first_seed, chosen.first_seed + (chosen.seeds if drill == STORM else 1))
        for column in columns
        if drill == STORM or not DRILLS[drill].why_not(*column)
    ]
    print(f"Running {len(trials)}, {chosen.parallel} at a time.", file=sys.stderr)
    results = run_all(trials, chosen.jobs, chosen.parallel)
    text = report.tables(drills, columns, results)
    print(text)
    if chosen.write_docs:
        measured = f"```sh\n{COMMAND} {shlex.join(arguments)}\n```\n\n{machine('postgres' in chosen.store)}"
        write_section(ROOT / "docs" / "faults.md", chosen.write_docs, f"{measured}\n\n{text}")
    return 0 if all(result.acceptable for result in results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
