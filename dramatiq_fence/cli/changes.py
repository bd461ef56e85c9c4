"""The two commands that change something: retry and forget."""

from __future__ import annotations

from ..compat import rows
from ..ledger.records import Seen
from ..model import identity
from ..model.record import State
from ..model.rules import Action
from ..stores.base import VERSION_LENGTH, Session, Write
from .app import App
from .exits import Refused, Unavailable
from .forecast import decide
from .reports import Found, kept_message

UNSETTLED = (
    "The job is not settled, and a worker will see to it. Without its record nobody rescues it: it waits "
    "for the broker to deliver it again, and then runs from the start, even if it had finished. "
    "To forget it all the same, add --force."
)


def _refuse_if_held(found: Found) -> None:
    if found.standing == "held":
        raise Refused("A worker with a live lease holds the job. Wait for it to end, or stop that worker.")


def retry(app: App, found: Found) -> None:
    """Writes nothing to the store: the worker that gets the message treats it as a resent dead letter."""
    _refuse_if_held(found)
    entry = found.seen.entry
    if found.standing != "settled":
        raise Refused("The job is not settled, and a worker will see to it. It needs no retry.")
    if entry is None or entry.state is not State.STALLED:
        hint = (
            "Send its dead letter again" if entry and entry.dead_letters else "To run it, send a new message"
        )
        raise Refused(f"The job is {found.summary['state']}, and only a stalled one can be retried. {hint}.")
    message = kept_message(entry)
    if message is None:
        raise Refused("The job's message was not kept, or cannot be decoded. Send its dead letter again.")
    # With these it would be a copy of ours: never a resend, and hidden from other middleware.
    for option in (identity.NONCE, identity.DEFERRALS, "redis_message_id"):
        message.options.pop(option, None)
    rows.mark_as_letter(app.site.broker, message)
    job = identity.describe(message)
    if job.key != found.key or decide(found, job, app.site.settings).action is not Action.RUN:
        raise Refused("A worker would not take the kept message for a retry of this job.")
    try:
        app.on_broker(lambda: app.site.broker.enqueue(message))
    except Unavailable as error:
        raise Unavailable(f"The job may not have been sent. {error.message}") from error


def forget(session: Session, found: Found, *, force: bool) -> None:
    # A dead lease is never revived, and re-adopting changes the version. So this check cannot go stale.
    _refuse_if_held(found)
    if found.standing != "settled" and not force:
        raise Refused(UNSETTLED)
    entry = found.seen.entry
    keys = [identity.alias_key(entry.message_id or found.key), entry.idempotency_pointer] if entry else []
    # Read before the record goes: a run that starts right after writes them anew, and those have to stay.
    pointers = {key: Seen.of(session.get(key)) for key in keys if key}
    if session.swap([_deletion(found.key, found.seen)])[0] is not True:
        raise Refused("The record changed just now, and was not forgotten. Look at it again.")
    for key, seen in pointers.items():
        if seen.pointer and seen.pointer.key == found.key:
            session.swap([_deletion(key, seen)])


def _deletion(key: str, seen: Seen) -> Write:
    return Write(key, seen.version, identity.random_hex(VERSION_LENGTH), b"", keep=0, has_steps=True)
