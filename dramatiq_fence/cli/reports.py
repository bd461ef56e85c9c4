"""Reading the store. Each report is the command's JSON."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from dramatiq import Message

from ..ledger import records
from ..ledger.records import Seen
from ..model import identity, outcome
from ..model.labels import BEGUN
from ..model.record import Entry, PastRun, State
from ..model.watch import read_owner
from ..stores.base import ABSENT, Session
from .app import App
from .exits import NotFound

Report = dict[str, Any]

UNREADABLE = "unreadable"
STATES = [*(state.label for state in State), UNREADABLE]


def is_live(left: int | None) -> bool:
    return left is not None and left > 0


class Found(NamedTuple):
    key: str
    seen: Seen
    #: Milliseconds left on the lease that it is held under.
    left: int | None

    @property
    def standing(self) -> str:
        if self.seen.entry and self.seen.entry.wakes:
            return "snoozed"
        if not self.seen.lease:
            return "settled"
        if not is_live(self.left):
            return "awaiting_rescue"
        return "queued" if self.seen.entry and self.seen.entry.queued else "held"

    @property
    def summary(self) -> Report:
        entry = self.seen.entry
        return {
            "message_id": entry.message_id or self.key if entry else None,
            "key": self.key,
            "actor_name": entry.actor if entry else None,
            "state": entry.state.label if entry else UNREADABLE,
            "standing": self.standing,
            "dead_lettered": bool(entry.dead_letters) if entry else None,
            "attempt": entry.attempt if entry else None,
            "token": entry.token if entry else None,
            "stalls": entry.stalls if entry else None,
        }


def find(app: App, session: Session, job_id: str) -> Found:
    key, seen = records.find(session, job_id)
    if seen.version == ABSENT and re.fullmatch("[0-9a-f]{32}", job_id):
        key, seen = job_id, Seen.of(session.get(job_id))
    if seen.version == ABSENT:
        raise NotFound(
            f"There is no record of {job_id!r} in the namespace {app.site.namespace} of "
            f"{app.site.store.location}. The job has not started, is not fenced, or its record has expired. "
            "A delivery would run it."
        )
    return Found(key, seen, session.lease_left(seen.lease) if seen.lease else None)


def every_job(session: Session) -> Iterator[Found]:
    lease_left = lru_cache(maxsize=10_000)(session.lease_left)
    for key, row in session.scan():
        if identity.is_job_key(key):
            yield Found(key, Seen.of(row), lease_left(row.lease) if row.lease else None)


def unsettled_jobs(session: Session) -> Iterator[Found]:
    """From the store's index, so that the cost does not grow with history."""
    leases: dict[str, int | None] = {lease.id: lease.left for lease in session.leases()}
    # Only `holders` knows of a lease that is missing, and it may answer with a random part.
    while missing := {lease: left for lease, left in session.holders().items() if lease not in leases}:
        leases |= missing
    for lease, left in leases.items():
        for key in session.held(lease):
            if (seen := Seen.of(session.get(key))).lease == lease:
                yield Found(key, seen, left)


def status(session: Session) -> Report:
    jobs = Counter((found.seen.lease, found.standing) for found in unsettled_jobs(session))
    totals = dict.fromkeys(("held", "queued", "awaiting_rescue"), 0)
    for (_, standing), count in jobs.items():
        totals[standing] += count
    workers = []
    for lease in session.leases():
        count = jobs[lease.id, "held"] + jobs[lease.id, "awaiting_rescue"]
        if is_live(lease.left) or count:
            owner = read_owner(lease.owner)
            about = {"host": owner.get("host"), "pid": owner.get("pid"), "lease_ttl": owner.get("ttl")}
            workers.append({**about, "lease_left": lease.left, "jobs": count})
    workers.sort(key=lambda worker: (str(worker["host"]), str(worker["pid"])))
    return {"workers": workers, "jobs": totals}


def story(session: Session, found: Found, *, values: bool) -> Report:
    entry = found.seen.entry
    steps = _steps(session, found.key, entry) if entry else {}
    error = (entry.error if entry else None) or {}
    report = {
        "lease_left": found.left,
        "error": error.get("type"),
        "sleeps_until": (entry and entry.wakes) or None,
        "waits_for": _key_holder(session, found) if entry and entry.state is State.WAITING else None,
        "runs": [run._asdict() for run in _runs(entry)] if entry else [],
        "steps": [{"name": name, "recorded": data != BEGUN} for name, data in steps.items()],
    }
    if values:
        message = kept_message(entry) if entry else None
        report["values"] = {
            "args": _plain(message.args) if message else None,
            "kwargs": _plain(message.kwargs) if message else None,
            "result": _unpacked(entry.result) if entry else None,
            "error": error.get("text"),
            "steps": {name: _unpacked(data) for name, data in steps.items() if data != BEGUN},
        }
    return report


def _key_holder(session: Session, found: Found) -> str | None:
    """The message id of another job that has this one's idempotency key."""
    name = found.seen.entry.idempotency_pointer if found.seen.entry else ""
    pointer = Seen.of(session.get(name)).pointer if name else None
    if not pointer or pointer.key == found.key:
        return None
    holder = Seen.of(session.get(pointer.key)).entry
    return (holder and holder.message_id) or pointer.key


def kept_message(entry: Entry) -> Message[Any] | None:
    try:
        return Message.decode(entry.body)
    except Exception:
        return None


def _runs(entry: Entry) -> list[PastRun]:
    runs = list(entry.story)
    # A run enters the story when it has ended. A claim that is waiting never ran.
    if entry.worker and entry.state is not State.WAITING and entry.token not in [run.token for run in runs]:
        runs.append(PastRun(entry.token, entry.attempt, entry.worker, entry.started, entry.state.label))
    return runs


def _steps(session: Session, key: str, entry: Entry) -> dict[str, bytes]:
    stored = session.steps(key) if entry.steps else {}
    # Other prefixes are those of an earlier job with this key.
    ours = sorted(name for name in stored if name.startswith(entry.steps))
    return {json.loads(name.removeprefix(entry.steps)): stored[name] for name in ours}


def _unpacked(data: bytes) -> Any:
    value = outcome.unpack(data)
    return None if isinstance(value, outcome.ResultNotKept) else _plain(value)


def _plain(value: object) -> Any:
    """The application's encoder may take more than JSON does."""
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=repr))
    except (TypeError, ValueError):
        return repr(value)
