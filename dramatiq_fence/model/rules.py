"""Every rule about a job, as pure functions from a record to the next. docs/how-it-works.md has the table.

A function that returns None writes nothing.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import Any, NamedTuple

from .identity import Job
from .line import WEEK
from .outcome import NOT_KEPT
from .record import FINISHED, Entry, PastRun, Pointer, State

DIGEST_LENGTH = 12
MAX_SETTLED_RESULT = 1024
#: How many past runs, and how many ids of copies, a record remembers.
MEMORY = 20
#: How many of a job's lost runs can be forgiven for their progress.
MAX_FORGIVEN = 100
#: A retry or a snoozed job that has not begun this many lease TTLs after it was due may have been lost.
OVERDUE_TTLS = 10
STALLED_TEXT = "job stalled more than allowable limit"
STALLED_ERROR = {
    "module": "dramatiq_fence.errors",
    "type": "JobStalled",
    "text": STALLED_TEXT,
    "attributes": {},
}
#: Set in a record's `error` from the moment of a cancel. Version 0.1 keeps that field when it rewrites one.
CANCELLED = "cancelled"
CANCELLED_ERROR = {**STALLED_ERROR, "type": "JobCancelled", "text": "job was cancelled", CANCELLED: True}
#: The fewest milliseconds for which a cancel waits for a job that has no record.
MARKER_TTL = WEEK
_LASTING = Entry._fields.index("lease")


class Policy(NamedTuple):
    max_stalls: int
    #: None where Retries does not go by this number.
    max_retries: int | None
    record_ttl: int
    clock_tolerance: int
    #: The key of the pointer for the job's idempotency key, if it has one.
    idempotency_pointer: str = ""
    #: The key of the line at its concurrency key, if it has one.
    concurrency_pointer: str = ""


class Claimant(NamedTuple):
    #: Random, and new for each delivery.
    id: str
    lease: str
    ttl: int
    worker: str
    now: int


class Action(Enum):
    RUN = auto()
    #: Enqueue a delayed copy, then ack.
    DEFER = auto()
    #: Send the recorded outcome through the follow-ups.
    RESUME_FOLLOW_UPS = auto()
    #: Fail with JobStalled.
    CONDEMN = auto()
    #: Fail with JobCancelled.
    CANCEL = auto()
    ACK = auto()
    #: Nack, so that the dead-letter queue has a copy, and do nothing else.
    DEAD_LETTER = auto()


class Decision(NamedTuple):
    action: Action
    entry: Entry | None = None
    #: Why the record that was found does not count.
    rejected: str = ""


def decide(
    entry: Entry | None,
    job: Job,
    policy: Policy,
    me: Claimant,
    *,
    holder_gone: bool = False,
    in_dead_letters: bool = False,
) -> Decision:
    """What to do with a delivery. `holder_gone`: `takeover_delay` has run out."""
    if not job.copy_id:
        # Without the broker's id, a delivery still knows its own claim.
        job = job._replace(copy_id=me.id + job.sending)
    if entry is None:
        return Decision(Action.RUN, _start(job, policy, me))
    if is_marker(entry):
        start = _start(job, policy, me)._replace(long_snooze=MARKER_TTL)
        return Decision(Action.CANCEL, _cancelled(start, me.now))
    decision = _decide(entry, job, policy, me, holder_gone, in_dead_letters)
    goes_on = decision.action in (Action.RUN, Action.CONDEMN) and decision.rejected in ("", "other-attempt")
    if goes_on and decision.entry and is_cancelled(entry):
        return Decision(Action.CANCEL, _cancelled(decision.entry, me.now))
    return decision


def _decide(
    entry: Entry, job: Job, policy: Policy, me: Claimant, holder_gone: bool, in_dead_letters: bool
) -> Decision:
    if entry.holder == me.id:
        # Our own claim, whose reply was lost, and which a rescuer has touched since.
        action = Action.RESUME_FOLLOW_UPS if entry.state in FINISHED else Action.RUN
        return Decision(action, _held_by(me, job, entry))
    if reason := mismatch(entry, job, policy.clock_tolerance):
        if entry.lease:
            return Decision(Action.DEFER, rejected=reason)
        return Decision(Action.RUN, _start(job, policy, me)._replace(token=entry.token + 1), reason)

    if job.redrives < entry.redrives and not entry.dead_letters:
        return Decision(Action.ACK)  # A late copy from before the re-drive would pass for a later attempt.
    if entry.dead_letters and not (entry.retrying and job.attempt > entry.attempt):
        if is_resend(entry, job):
            return Decision(Action.RUN, _restart(entry, job, policy, me, stalls=0), "failed")
        if in_dead_letters or is_spent_fallback(entry, job):
            return Decision(Action.ACK)
        listed = entry._replace(
            dead_letters=_with(entry.dead_letters, job.nonce), seen=_with(entry.seen, job.copy_id)
        )
        return Decision(Action.DEAD_LETTER, listed)
    if (entry.state is State.FAILED or entry.retrying) and job.attempt > entry.attempt:
        if entry.lease and (entry.body or not holder_gone):
            # Once the retry has the record, nobody can do the rest of the failure's follow-ups.
            return Decision(Action.DEFER)
        return Decision(Action.RUN, _restart(entry, job, policy, me, entry.stalls), "other-attempt")
    if not entry.lease or job.attempt < entry.attempt or is_spent_fallback(entry, job):
        return Decision(Action.ACK)

    if entry.wakes:
        # The copy that wakes the job is on the broker, so no other is needed unless that one is lost.
        wakes_it = job.woken_run == entry.run and (job.wakes or entry.ticket)  # A late call ends no snooze.
        if not wakes_it and me.now < entry.wakes + OVERDUE_TTLS * entry.ttl:
            return Decision(Action.ACK)
        return Decision(Action.RUN, _resume(entry, job, policy, me))
    if not (holder_gone or entry.queued):
        return Decision(Action.DEFER)
    if entry.state in FINISHED:
        return Decision(Action.RESUME_FOLLOW_UPS, _held_by(me, job, entry))
    if entry.state is not State.WAITING:
        limit = _limit_reached(entry, policy)
        forgiven = entry.progressed and not entry.last and entry.forgiven < MAX_FORGIVEN
        story = _story(entry, "interrupted" if entry.state is State.INTERRUPTED else "lost")
        entry = entry._replace(story=story, stalls=entry.stalls + 1, forgiven=entry.forgiven + forgiven)
        if entry.last:
            error = {**STALLED_ERROR, "text": f"{STALLED_TEXT}: {limit}"}
            condemned = entry._replace(state=State.STALLED, error=error, marked_failed=True, ended=me.now)
            return Decision(Action.CONDEMN, _held_by(me, job, _without_slot(condemned)))
    return Decision(Action.RUN, _resume(entry, job, policy, me)._replace(origin=entry.origin))


def is_spent_fallback(entry: Entry, job: Job) -> bool:
    """Whether this is the fallback copy of a wait that another copy has ended, and so answers for the job."""
    if entry.lease and not entry.concurrency_pointer:
        return False  # Version 0.1 has rewritten the record, and its copies keep the mark.
    return 0 < job.fallback < entry.token and job.fallback != entry.fallback


def _limit_reached(entry: Entry, policy: Policy) -> str:
    """Which limit made a run its job's last attempt, if it was that."""
    if policy.max_retries is None or entry.stalls - entry.forgiven >= policy.max_stalls:
        return f"max_stalls={policy.max_stalls}"
    return f"max_retries={policy.max_retries}"


def is_suspect(entry: Entry) -> bool:
    """Whether the job's last two runs both stalled. One crash is far more often a host than a poison job."""
    return entry.stalls > 1 and sum(run.end in ("lost", "interrupted") for run in entry.story[-2:]) == 2


def mismatch(entry: Entry, job: Job, clock_tolerance: int) -> str:
    """Why the record is another job's, or "" if it is this one's."""
    if job.derived or (entry.created == job.created and entry.actor == job.actor):
        return ""
    if entry.actor != job.actor or entry.digest not in _digests(job, job.digest):
        return "id-mismatch"
    return "older-than-job" if abs(job.created - entry.created) > clock_tolerance else ""


def _digests(job: Job, digest: str) -> list[str]:
    """Each stored digest that stands for the same arguments as `digest`. The last is that of version 0.1.

    `digest` may be the record's, and a retry's own arguments may have been changed since that was made.
    """
    known = [each[:DIGEST_LENGTH] for each in job.digests]
    return known if digest[:DIGEST_LENGTH] in known else [digest[:DIGEST_LENGTH]]


def is_resend(entry: Entry, job: Job) -> bool:
    """Whether somebody sent a dead-lettered job again: not the broker, and not we."""
    if job.copy_id in entry.seen:
        return False
    # RabbitMQ flags a message that was only prefetched too. So the flag counts unless the sending is known to
    # be new. A record that an earlier release wrote last knows of no sendings.
    knows_sendings = len(job.sending) > 1 and "@" in "".join(entry.seen[-1:])
    if job.redelivered and not (knows_sendings and not any(id.endswith(job.sending) for id in entry.seen)):
        return False
    before_delay, was_delayed, _ = job.nonce.partition(".")
    if was_delayed and any(nonce.rpartition(".")[2] == before_delay for nonce in entry.dead_letters):
        return True
    return not job.nonce or job.nonce in entry.dead_letters


def takeover_delay(entry: Entry, *, missing: bool, dead_for: float, in_reach: float) -> float:
    """Milliseconds until a record may be taken from a lease that has been dead for `dead_for`.

    The holder may be alive. After an outage that hit everybody it gets a TTL to report. If the store's clock
    jumped it finds out at its next renewal. If the lease is missing, it may trust it for a whole TTL yet.
    """
    if entry.last and entry.state is State.RUNNING:
        return max(entry.ttl - dead_for, 2 * entry.ttl - in_reach)
    return max(entry.ttl * (1 if missing else 0.4) - dead_for, entry.ttl - in_reach)


def _start(job: Job, policy: Policy, me: Claimant, stalls: int = 0, forgiven: int = 0) -> Entry:
    counted = stalls - forgiven
    out_of_retries = policy.max_retries is not None and job.attempt + counted >= policy.max_retries
    return Entry(
        State.WAITING if policy.concurrency_pointer else State.RUNNING,
        job.actor,
        job.created,
        job.digest[:DIGEST_LENGTH],
        token=1,
        message_id="" if job.message_id == job.key else job.message_id,
        attempt=job.attempt,
        stalls=stalls,
        idempotency_pointer=policy.idempotency_pointer,
        lease=me.lease,
        run=me.id,
        holder=me.id,
        ttl=me.ttl,
        worker=me.worker,
        started=me.now,
        last=counted >= policy.max_stalls or out_of_retries,
        forgiven=forgiven,
        origin=job.copy_id,
        seen=(job.copy_id,),
        record_ttl=policy.record_ttl,
        concurrency_pointer=policy.concurrency_pointer,
        fallback=job.fallback,
        redrives=job.redrives,
        body=job.body,
    )


def _restart(entry: Entry, job: Job, policy: Policy, me: Claimant, stalls: int) -> Entry:
    return _start(job, policy, me, stalls, min(entry.forgiven, stalls))._replace(
        # A retry carries the arguments as the last run left them. The job is still known by the first ones.
        created=entry.created,
        digest=entry.digest,
        idempotency_pointer=entry.idempotency_pointer or policy.idempotency_pointer,
        token=entry.token + 1,
        story=entry.story,
        steps=entry.steps,
        long_snooze=entry.long_snooze,
        seen=_with(entry.seen, job.copy_id),
    )


def _resume(entry: Entry, job: Job, policy: Policy, me: Claimant) -> Entry:
    """The next run of the same attempt, which keeps its place at its concurrency key."""
    ticket = entry.ticket if entry.concurrency_pointer == policy.concurrency_pointer else 0
    return _restart(entry, job, policy, me, entry.stalls)._replace(ticket=ticket)


def _held_by(me: Claimant, job: Job, entry: Entry) -> Entry:
    seen = _with(entry.seen, job.copy_id)
    return entry._replace(holder=me.id, lease=me.lease, ttl=me.ttl, queued=False, seen=seen)


def _with(items: tuple[str, ...], item: str) -> tuple[str, ...]:
    # The first stays: it is the sender's own copy, the one that has no nonce.
    return items if item in items else (*items[:1], *items[1:][2 - MEMORY :], item)


def _story(entry: Entry, end: str) -> tuple[PastRun, ...]:
    earlier = tuple(run for run in entry.story[1 - MEMORY :] if run.token != entry.token)
    return (*earlier, PastRun(entry.token, entry.attempt, entry.worker, entry.started, end))


def owns_run(entry: Entry | None, delivery: str) -> bool:
    """Whether no newer run has been granted. A run that was reported stalled still owns its job."""
    return entry is not None and entry.run == delivery


def adopt(entry: Entry, delivery: str, lease: str) -> Entry | None:
    """Put a record that nobody took over under the holder's present lease."""
    if entry.holder != delivery:
        return None
    return entry if entry.lease == lease and not entry.queued else entry._replace(lease=lease, queued=False)


def rescue(entry: Entry, lease: str, ttl: int) -> Entry:
    """The rescuer answers for the copy that it is about to enqueue."""
    return release(entry)._replace(lease=lease, ttl=max(entry.ttl, ttl))


def release(entry: Entry) -> Entry:
    """Let any copy claim the job of a dead holder at once."""
    return (entry if entry.state in FINISHED else _without_slot(entry))._replace(queued=True)


def _without_slot(entry: Entry) -> Entry:
    """Supersede a run whose slot goes to another job, so that it can no longer record, commit or go on."""
    return entry._replace(run="", holder="") if entry.concurrency_pointer else entry


def keeps_slot(entry: Entry, run: str) -> bool:
    """Whether the slot that was granted to a run is still its own."""
    return entry.run == entry.holder == run and not entry.queued


def begin(entry: Entry, delivery: str, ticket: int, now: int) -> Entry | None:
    """A job with a concurrency key is claimed as waiting, and runs from here on."""
    if entry.holder != delivery:
        return None
    return (
        entry._replace(state=State.RUNNING, ticket=ticket, started=now)
        if entry.state is State.WAITING
        else entry
    )


def take_ticket(entry: Entry, delivery: str, ticket: int) -> Entry | None:
    """Before a waiter's fallback copy is sent. That has to meet the record, even after a long shutdown."""
    expecting = expect_waker(entry, delivery, WEEK)
    return expecting and expecting._replace(ticket=ticket)


def wait(entry: Entry, delivery: str, wakes: int, outlive: int) -> Entry | None:
    """Leave a job in line. It keeps its body, from which it is sent the copy that wakes it."""
    if entry.holder != delivery or entry.state is not State.WAITING:
        return None
    record_ttl = entry.record_ttl + max(outlive, WEEK)
    return entry._replace(queued=True, wakes=wakes, fallback=entry.token, record_ttl=record_ttl)


def is_cancelled(entry: Entry) -> bool:
    """Whether somebody has cancelled the job. It may not have ended yet."""
    return entry.error is not None and CANCELLED in entry.error


def ended_by_cancel(entry: Entry) -> bool:
    return entry.state is State.STOPPED and is_cancelled(entry)


def cancel(entry: Entry) -> Entry | None:
    """Mark a job that could still run. Whoever holds its record, or claims it next, ends it."""
    may_be_retried = (
        entry.state is State.FAILED and (entry.retrying or entry.lease) and not entry.dead_letters
    )
    if entry.state in FINISHED and not may_be_retried:
        return None
    return entry._replace(error={**(entry.error or CANCELLED_ERROR), CANCELLED: True})


def marker(keep: int) -> Entry:
    """What stands in for the record of a job that was cancelled before it had one."""
    return Entry(State.STOPPED, "", 0, "", 0, record_ttl=keep, error=CANCELLED_ERROR)


def is_marker(entry: Entry) -> bool:
    return not entry.actor and is_cancelled(entry)


def _cancelled(entry: Entry, now: int) -> Entry:
    return entry._replace(
        state=State.STOPPED, error=CANCELLED_ERROR, marked_failed=True, skipped=False, result=b"", ended=now
    )


def give_up(entry: Entry, delivery: str, state: State) -> Entry | None:
    """Hand the job to the next copy. An outcome that was recorded meanwhile stands."""
    if entry.holder != delivery:
        return None
    return entry._replace(state=state if entry.state is State.RUNNING else entry.state, queued=True)


def hand_over(entry: Entry, delivery: str) -> Entry | None:
    """Give up a run for its worker's shutdown. The next run follows as if this one had never begun."""
    waiting = give_up(entry, delivery, State.WAITING)
    if waiting and entry.state is State.RUNNING:
        return waiting._replace(story=_story(entry, "handed over"))
    return waiting


def expect_waker(entry: Entry, delivery: str, delay: int) -> Entry | None:
    """Before the copy that ends a long snooze is sent. After a crash the job may finish without that copy."""
    return entry._replace(long_snooze=max(entry.long_snooze, delay)) if entry.holder == delivery else None


def snooze(entry: Entry, delivery: str, wakes: int, outlive: int) -> Entry | None:
    """End a run until `wakes`. The record keeps a lease's id: version 0.1 would drop a job that had none."""
    if entry.holder != delivery or entry.state is not State.RUNNING:
        return None
    asleep = entry._replace(
        state=State.WAITING, queued=True, wakes=wakes, ticket=0, seen=entry.seen[:1], body=b""
    )
    return asleep._replace(record_ttl=entry.record_ttl + outlive)


def note_progress(entry: Entry, delivery: str) -> Entry | None:
    running = owns_run(entry, delivery) and entry.state is State.RUNNING
    return entry._replace(progressed=True) if running else None


def awaits_report(entry: Entry | None, done: Entry) -> bool:
    """Whether a late success has to wait, so that the report of the stall does not come after it."""
    if entry is None or entry.run != done.run:
        return False
    return entry.state is State.STALLED and bool(entry.lease) and done.state is State.COMPLETED


def finish(entry: Entry, done: Entry) -> Entry | None:
    """Record the outcome that `done` has. It is fenced by run, not by time."""
    if entry.run != done.run or awaits_report(entry, done):
        return None
    if entry.state is State.STALLED:
        if done.state is not State.COMPLETED:
            return None
        entry = entry._replace(
            lease=done.lease, ttl=done.ttl, origin=done.origin, record_ttl=done.record_ttl, dead_letters=()
        )
    elif entry.state is not State.RUNNING:
        # Recorded already, from the journal or in the job's own transaction.
        if entry.holder != done.holder:
            return None
        return entry._replace(result=done.result or entry.result) if done.state is entry.state else entry
    if is_cancelled(entry):  # The cancel came first, and its caller has been told so.
        done = _cancelled(done, done.ended)
    incident = entry.story or done.state is not State.COMPLETED
    return entry._replace(
        state=done.state,
        holder=done.holder,
        idempotency_pointer=done.idempotency_pointer,
        error=done.error,
        skipped=done.skipped,
        marked_failed=done.marked_failed,
        result=done.result,
        ended=done.ended,
        story=_story(entry, done.state.label) if incident else (),
    )


def send_on(entry: Entry, run: str, done: Entry) -> Entry | None:
    """Record an outcome or a hand-over from the journal. A run that went on without the store has settled."""
    if not done.lease or done.wakes:
        if entry.holder != run:
            return None
        return (is_cancelled(entry) and cancel(done)) or done
    if done.state is State.WAITING:
        return hand_over(entry, run) if entry.state is State.RUNNING else None
    return finish(entry, done) if entry.state in (State.RUNNING, State.STALLED) else None


def begin_count(entry: Entry, delivery: str) -> Entry | None:
    return entry._replace(counted=True) if entry.holder == delivery else None


def settle(
    entry: Entry, delivery: str, *, dead_letter: str | None = None, retrying: bool = False, outlive: int = 0
) -> Entry | None:
    """The follow-ups are done. `dead_letter`: the nonce of the copy that is about to be dead-lettered."""
    if entry.holder != delivery:
        return None
    if is_cancelled(entry):
        dead_letter = None  # Also if the cancel came after the last failure: a letter could be sent again.
    keep_result = entry.idempotency_pointer or len(entry.result) <= MAX_SETTLED_RESULT
    lasting: Any = entry[:_LASTING]
    result = entry.result if keep_result else NOT_KEPT
    kept_for = entry.record_ttl + max(outlive, entry.long_snooze)
    times = {"started": entry.started, "ended": entry.ended}
    settled = Entry(*lasting, record_ttl=kept_for, result=result, **times)  # type: ignore[misc,arg-type]
    if entry.state is State.COMPLETED and dead_letter is None:
        return settled
    # A stalled job keeps its run, for a late success. A dead letter keeps its body, for an operator's retry.
    stalled = entry.state is State.STALLED
    return settled._replace(
        run=entry.run if stalled else "",
        worker=entry.worker,
        body=entry.body if stalled or dead_letter is not None else b"",
        seen=entry.seen,
        error=entry.error,
        retrying=retrying,
        forgiven=entry.forgiven if retrying else 0,
        long_snooze=entry.long_snooze,
        fallback=entry.fallback,
        redrives=entry.redrives,
        dead_letters=() if dead_letter is None else (dead_letter,),
    )


class KeyVerdict(Enum):
    TAKE = auto()
    WAIT = auto()
    REUSE = auto()
    CONFLICT = auto()


def key_pointer(job: Job, entry: Entry) -> Pointer:
    """The pointer from an idempotency key to this job, with the digest that version 0.1 compares."""
    return Pointer(job.key, _digests(job, entry.digest)[-1])


def judge_key(pointer: Pointer | None, owner: Entry | None, job: Job, pointer_key: str) -> KeyVerdict:
    """What a send does about its idempotency key. `owner` is the record that the key's pointer leads to."""
    if pointer is None or pointer.key == job.key or owner is None or owner.idempotency_pointer != pointer_key:
        return KeyVerdict.TAKE
    completed = owner.state is State.COMPLETED and not owner.dead_letters
    if not (completed or owner.lease or owner.retrying):
        return KeyVerdict.TAKE
    if is_cancelled(owner) and owner.state is not State.RUNNING:
        return KeyVerdict.TAKE
    ours = _digests(job, job.digest)
    # Where arguments have two digests, the pointer may have the one and the owner's record the other.
    if not (pointer.digest[:DIGEST_LENGTH] in ours or (job.digests and owner.digest in ours)):
        return KeyVerdict.CONFLICT
    # An unsettled completion may still get its result: the job's own transaction records it early.
    return KeyVerdict.REUSE if completed and not owner.lease else KeyVerdict.WAIT
