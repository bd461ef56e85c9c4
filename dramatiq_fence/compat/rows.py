"""Makes a broker that keeps one row per message id keep each copy of a job, as the other brokers do.

A message is written to the row of its id only if that loses nothing. Otherwise it gets a spare row, under
another id, and has its own id again when it is fetched. docs/brokers.md has the rules.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4

from dramatiq import Broker, Message, MessageProxy

from ..model import identity
from ..model.events import Finding
from .row_table import Row, Table, checking, row_id

#: On a dead letter, and new each time. Only a message that has been one can be a resend.
LETTER = "fence_letter"
#: On a message in a spare row: its own id and actor.
HOME = "fence_home"
#: Nobody has this actor, so a worker that knows no spare rows does not run one as a new job.
SPARE_ACTOR = "dramatiq_fence.spare_row"
OURS = frozenset({identity.NONCE, identity.DERIVED})


class Copy(NamedTuple):
    """What tells one enqueue of a message id from another."""

    job: tuple[object, ...]
    attempt: int
    nonce: object
    #: Which sleep it ends. A sleeping job takes no other copy, and a spent fallback copy is dropped.
    ends: tuple[object, ...]

    @classmethod
    def of(cls, message: Message[Any]) -> Copy:
        options = message.options
        job = (identity.job_key(message), message.actor_name, message.message_timestamp, options.get(LETTER))
        ends = (options.get(identity.WAKES), options.get(identity.FALLBACK))
        return cls(job, identity.attempt_of(message), options.get(identity.NONCE), ends)

    @classmethod
    def in_row(cls, row: Row) -> Copy | None:
        try:
            return cls.of(from_spare(Message.decode((row.message or "").encode())))
        except Exception:
            return None


@dataclass
class Fetched:
    """Where a message in hand came from."""

    row_id: str
    copy: Copy
    is_spare: bool
    #: What its delivery has enqueued under the same message id.
    written: list[Copy] = field(default_factory=list)


class _RowTaken(Exception):
    """The row holds something that must not be overwritten."""


class Rows:
    """Stands before the enqueues of a worker. With any other broker it calls through."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        table = Table.of(broker)
        self.table = table if table and table.can_be_checked else None
        if self.table:
            self.table.admit_checks()
        #: By the `id` of their messages, which cannot be hashed.
        self.fetched: dict[int, Fetched] = {}

    def receive(self, message: MessageProxy) -> None:
        """Note which copy has been fetched, before any hook changes it."""
        stored = message._message
        plain = message._message = from_spare(stored)
        self.fetched[id(message)] = Fetched(row_id(stored.message_id), Copy.of(plain), plain is not stored)
        weakref.finalize(message, self.fetched.pop, id(message), None)
        # The broker flags nothing, so whatever has not been a dead letter may be a redelivery.
        vars(message)["redelivered"] = LETTER not in plain.options

    def enqueue(
        self,
        enqueue: Callable[..., Message[Any]],
        sender: MessageProxy | None,
        message: Message[Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Message[Any]:
        """Enqueue without losing what the row holds. `sender` is the message of the delivery that sends."""
        if not self.table:
            return enqueue(message, *args, **kwargs)
        fetched, check = self.fetched.get(id(sender)), None
        if not OURS.isdisjoint(message.options):
            check = partial(self._check, self.table, message, fetched)
        try:
            with checking(check):
                sent = enqueue(message, *args, **kwargs)
        except _RowTaken:
            with checking(None):
                return from_spare(enqueue(to_spare(message, str(uuid4())), *args, **kwargs))
        if fetched and sender is not None and message.message_id == sender.message_id:
            fetched.written.append(Copy.of(message))
        return sent

    def _check(self, table: Table, message: Message[Any], sender: Fetched | None, cursor: Any) -> Any:
        row = table.lock_even_if_missing(cursor, row_id(message.message_id))
        if row and not self._may_replace(row, message, sender):
            raise _RowTaken
        return cursor

    def _may_replace(self, row: Row, message: Message[Any], sender: Fetched | None) -> bool:
        if row.state == "done":
            return True
        if row.state == "cancelled":
            # iddqueue drops the write. Our copy has to arrive and be skipped, or its record is never settled.
            skips_it = getattr(self._broker, "queue_control", False)
            return not (skips_it and identity.DEFERRALS in message.options)
        old, new = Copy.in_row(row), Copy.of(message)
        # The copy with which a delivery puts its job back must not replace the retry that it has sent.
        is_put_back = identity.DEFERRALS in message.options
        if sender and (old == sender.copy or (old in sender.written and not is_put_back)):
            return True
        if old is None or old.job != new.job:
            return False
        # Not an earlier attempt either: that copy may be on its way to finish a failure's follow-ups.
        return (old.attempt, old.ends) == (new.attempt, new.ends) or row.state == "rejected"


def to_spare(message: Message[Any], spare_id: str) -> Message[Any]:
    home = {HOME: [str(message.message_id), message.actor_name]}
    return message.copy(message_id=spare_id, actor_name=SPARE_ACTOR, options=home)


def from_spare(message: Message[Any]) -> Message[Any]:
    match message.options.get(HOME):
        case [str(message_id), str(actor_name)] if message.actor_name == SPARE_ACTOR:
            message = message.copy(message_id=message_id, actor_name=actor_name)
            del message.options[HOME]
    return message


def mark_as_letter(broker: Broker, message: Message[Any]) -> None:
    """Have the next delivery of the message count as a resend, where the broker gives no id to a copy."""
    if Table.of(broker):
        message.options[LETTER] = identity.random_hex(12)


def is_taken_back(message: MessageProxy) -> bool:
    """Whether the broker itself has skipped the message, and puts it back in its queue when it is acked."""
    return bool(vars(message).get("_pg_paused"))


def is_result_of_cancelled(error: Exception) -> bool:
    """Whether iddqueue has refused a result because its row is cancelled, which it stays."""
    return type(error) is Exception and str(error).startswith("Can't store result of message")


def findings(broker: Broker) -> list[Finding]:
    table = Table.of(broker)
    if not table or table.can_be_checked:
        return []
    problem = (
        f"This release of {table.package} keeps one row per message id, and the fence cannot check its "
        "writes: after a fault, a copy of a job can overwrite its retry, and a failed job can run again."
    )
    return [Finding(problem, "Upgrade dramatiq-fence, or use a release that docs/brokers.md names.")]
