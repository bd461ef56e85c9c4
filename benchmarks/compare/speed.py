"""No-op throughput and time per step, with each system's defaults."""

import statistics
import sys
import time

from benchmarks.docs import markdown_table
from tests.support.notes import wait_until
from tests.support.servers import PostgresServer

from .peers import with_celery, with_dbos, with_dramatiq, with_procrastinate
from .peers.job import CALLS, REPORT
from .provider import Provider
from .rig import Contender, Rig, conditions

#: Seconds for all rounds. One that would end later is not begun.
BUDGET = 170
BASELINE = Contender("Dramatiq, Redis", with_dramatiq, "pipeline")
#: Each with its number of no-op jobs, which it works off in a second or two.
BACKLOGS = {
    BASELINE: 4000,
    Contender("Dramatiq as one actor, Redis", with_dramatiq, "one actor"): 0,
    Contender("Fence, Redis", with_dramatiq, "fence"): 4000,
    Contender("Fence, PostgreSQL store", with_dramatiq, "fence", fence_on_postgres=True): 2000,
    Contender("Celery, Redis", with_celery): 1500,
    Contender("Procrastinate, PostgreSQL", with_procrastinate): 600,
    Contender("DBOS, PostgreSQL", with_dbos): 500,
}


def jobs_per_second(client, backlog):
    """While the backlog falls from nine tenths to one tenth, which leaves the worker's boot out."""

    def when_down_to(share):
        def look():
            left = client.held()
            return left <= share * backlog and (left, time.monotonic())

        return wait_until(look, 60, "the backlog to shrink", every=0.025)

    (many, began), (few, ended) = when_down_to(0.9), when_down_to(0.1)
    when_down_to(0)
    if many - few < backlog / 4:
        raise RuntimeError("The backlog was gone before it could be timed.")
    return (many - few) / (ended - began)


def milliseconds_per_step(client, provider):
    client.send_job()
    wait_until(lambda: provider.reported, 60, "the job's report", every=0.1)
    if [call.number for call in provider.calls] != list(range(1, REPORT + 1)):
        raise RuntimeError(f"The job made the calls {provider.paid}.")
    return (provider.calls[CALLS - 1].began - provider.calls[0].began) / (CALLS - 1) * 1000


def run(postgres, contender):
    with Provider(0) as provider, Rig(contender, postgres, provider) as rig:
        if backlog := BACKLOGS[contender]:
            rig.client.send_noops(backlog)
            rig.start("first")
        else:
            rig.boot("first")
        rate = jobs_per_second(rig.client, backlog) if backlog else None
        return rate, milliseconds_per_step(rig.client, provider)


def spread(values, form):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def measure(options):
    chosen = [each for each in BACKLOGS if each is BASELINE or options.only.lower() in each.name.lower()]
    rounds, began, longest = [], time.monotonic(), 0
    with PostgresServer() as postgres:
        while len(rounds) < options.rounds and (now := time.monotonic()) - began + longest < BUDGET:
            print(f"Round {len(rounds) + 1} of {options.rounds}", file=sys.stderr, flush=True)
            rounds.append({each: run(postgres, each) for each in chosen[:: -1 if len(rounds) % 2 else 1]})
            longest = max(longest, time.monotonic() - now)

    rows = [["", "No-op jobs a second", "Ratio to Dramatiq", "Milliseconds per step"]]
    for contender in chosen:
        rates, steps = zip(*(each[contender] for each in rounds), strict=True)
        throughput = ["-", "-"]
        if BACKLOGS[contender]:
            ratios = [each[contender][0] / each[BASELINE][0] for each in rounds]
            throughput = [f"{statistics.median(rates):.0f}", spread(ratios, ".2f")]
        rows.append([contender.name, *throughput, spread(steps, ".1f")])
    return f"{markdown_table(rows)}\n\nMedians and ranges. Rounds: {len(rounds)}. {conditions()}"
