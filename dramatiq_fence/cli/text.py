"""The reports as lines for people. Every line is escaped on its way out."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timezone

from .exits import escaped
from .reports import UNREADABLE, Report

JOB_LINE = "{:36}  {:11}  {:15}  {:>5}  {:>6}  {}"


def _cell(value: object) -> str:
    return "-" if value is None else escaped(value)


def _words(name: str) -> str:
    return name.replace("_", " ")


def _table(*rows: Sequence[object]) -> Iterator[str]:
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def _section(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    if rows:
        yield ""
        yield from _table(heads, *rows)


def _lease(left: int | None) -> str:
    if left is None:
        return "gone"
    return f"{left / 1000:.1f} s left" if left > 0 else f"expired {-left / 1000:.1f} s ago"


def _time(milliseconds: float) -> str:
    try:
        return f"{datetime.fromtimestamp(milliseconds / 1000, timezone.utc):%Y-%m-%d %H:%M:%S}"
    except (OverflowError, OSError, TypeError, ValueError):
        return str(milliseconds)


def _place(report: Report) -> str:
    return f"Store {report['store']}, namespace {report['namespace']}"


def status(report: Report) -> Iterator[str]:
    yield _place(report)
    rows = [
        (each["host"], each["pid"], _lease(each["lease_left"]), each["jobs"]) for each in report["workers"]
    ]
    yield from _section(("HOST", "PID", "LEASE", "JOBS"), rows) if rows else ("", "No worker has a lease.")
    yield ""
    yield "Jobs: {held} running, {queued} queued again, {awaiting_rescue} awaiting rescue".format(
        **report["jobs"]
    )


def job(report: Report) -> Iterator[str]:
    state = [report["state"], _words(report["standing"]), *["dead-lettered"] * bool(report["dead_lettered"])]
    facts = {
        "Job": report["message_id"] or report["key"],
        "Actor": report["actor_name"],
        "State": ", ".join(state),
        "Lease": None if report["standing"] in ("settled", "snoozed") else _lease(report["lease_left"]),
        "Sleeps until": report["sleeps_until"] and f"{_time(report['sleeps_until'])} UTC",
        "Error": report["error"],
        "Waits for": report["waits_for"],
        "Retries": report["attempt"],
        "Stalls": report["stalls"],
    }
    yield from _table(*[fact for fact in facts.items() if fact[1] is not None])
    if report["state"] == UNREADABLE:
        yield from ("", "The record is damaged, or from a later release. Workers that cannot read it either")
        yield "defer the job while it is held, and run it otherwise."
    elif report["state"] == "completed" and not report["runs"]:
        yield from ("", "It completed without incident, so where and when it ran was not kept.")
    yield from _section(
        ("RUN", "ATTEMPT", "WORKER", "STARTED (UTC)", "END"),
        [(r["token"], r["attempt"], r["worker"], _time(r["started"]), r["end"]) for r in report["runs"]],
    )
    yield from _section(
        ("STEP", "STATE"),
        [(s["name"], "recorded" if s["recorded"] else "begun, not recorded") for s in report["steps"]],
    )
    yield from _section(
        ("DELIVERY", "WOULD", "WHY"),
        [(_words(kind), _words(each["action"]), each["why"]) for kind, each in report["deliveries"].items()],
    )
    values = report.get("values", {})
    yield from _section(("VALUE", ""), [(n, json.dumps(v, ensure_ascii=False)) for n, v in values.items()])


def jobs(summaries: Iterable[Report]) -> Iterator[str]:
    """In columns of fixed widths, so that no row waits for the next."""
    for number, each in enumerate(summaries):
        if number == 0:
            yield JOB_LINE.format("ID", "STATE", "STANDING", "RUNS", "STALLS", "ACTOR")
        cells = (each["message_id"] or each["key"], each["state"], _words(each["standing"]))
        yield JOB_LINE.format(*map(_cell, (*cells, each["token"], each["stalls"], each["actor_name"])))


def doctor(report: Report) -> Iterator[str]:
    yield from (_place(report), "")
    rows = []
    for name, findings in report["checks"].items():
        rows += [] if findings else [(name, "ok", "")]
        for finding in findings:
            rows += [(name, "FAIL", finding["problem"]), ("", "fix", finding["fix"])]
    yield from _table(*rows)
