"""The pointer from an idempotency key to the job that has it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..lease.claim import Claim
from ..ledger.batcher import GaveUp
from ..model import rules
from ..model.identity import Job
from ..model.record import Entry, Pointer
from ..model.rules import KeyVerdict


def take_key(claim: Claim, job: Job) -> tuple[KeyVerdict, Entry | None]:
    """Take the job's idempotency key, or find the record of the job that has it."""
    ledger, wait, name = claim.ledger, claim.waits.for_store, claim.entry.idempotency_pointer
    job = job._replace(digest=claim.entry.digest)
    with _if_the_store_answers(claim):
        while name and not claim.offline:
            seen = ledger.read(name, wait)
            other = seen.pointer.key if seen.pointer and seen.pointer.key != job.key else ""
            owner = ledger.read(other, wait).entry if other else None
            verdict = rules.judge_key(seen.pointer, owner, job, name)
            if verdict is not KeyVerdict.TAKE or ledger.point(
                name, seen, Pointer(job.key, job.digest), None, wait
            ):
                return verdict, owner
    return KeyVerdict.TAKE, None


def expire_key(claim: Claim, after: int) -> None:
    """Have the job's idempotency key come free after these milliseconds."""
    ledger, wait, name = claim.ledger, claim.waits.for_store, claim.entry.idempotency_pointer
    if name:
        with _if_the_store_answers(claim):
            seen = ledger.read(name, wait)
            if seen.pointer is None or seen.pointer.key == claim.key:
                ledger.point(name, seen, Pointer(claim.key, claim.entry.digest), after, wait)


@contextmanager
def _if_the_store_answers(claim: Claim) -> Iterator[None]:
    try:
        yield
    except GaveUp:
        if not claim.waits.runs_without_store:
            raise
