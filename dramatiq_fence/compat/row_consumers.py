"""The consumer of a broker with one row per message id. It replies only for the copy that it fetched."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from dramatiq import Consumer, MessageProxy

from ..model import identity
from .locks import Mutex
from .row_table import LIVE, Table, checking
from .rows import LETTER, Copy, Fetched, Rows, to_spare

IsFenced = Callable[[MessageProxy], bool]


def checked(consumer: Consumer, rows: Rows, is_fenced: IsFenced) -> Consumer:
    """The consumer itself, unless its broker keeps one row per message id."""
    return _RowConsumer(consumer, rows, rows.table, is_fenced) if rows.table else consumer


class _RowConsumer(Consumer):
    def __init__(self, inner: Any, rows: Rows, table: Table, is_fenced: IsFenced) -> None:
        self._inner = inner
        self._rows = rows
        self._table = table
        self._is_fenced = is_fenced
        #: dramatiq-pg and iddqueue hold an advisory lock for each message, on the consumer's own connection.
        self._has_locks = hasattr(inner, "unlock_q")
        #: The rows that dramatiq-pg has finished with, and has not been told of again.
        self._released: deque[str] = deque()
        self._in_use, self._next_in_line = Mutex(), Mutex()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    @property
    def prefetch(self) -> int:
        return int(self._inner.prefetch)

    @prefetch.setter
    def prefetch(self, count: int) -> None:
        self._inner.prefetch = count

    def __next__(self) -> MessageProxy | None:
        with self._next_in_line:  # With one lock, this thread would take it again before a waiting one woke.
            pass
        with self._in_use:
            self._announce_released()
            message: MessageProxy | None = next(self._inner)
        if message is not None:
            self._rows.receive(message)
        return message

    def ack(self, message: MessageProxy) -> None:
        self._reply(self._inner.ack, message)

    def nack(self, message: MessageProxy) -> None:
        if self._is_fenced(message):
            message.options[LETTER] = identity.random_hex(12)
        self._reply(self._inner.nack, message)

    def _reply(self, reply: Callable[[MessageProxy], None], message: MessageProxy) -> None:
        fetched = self._rows.fetched[id(message)]

        def check(cursor: Any) -> Any:
            return cursor if self._unchanged(cursor, [fetched]) else _Cursor(lambda *_: None)

        with checking(check):
            reply(_as_stored(message, fetched))
        self._release(fetched)

    def requeue(self, messages: Iterable[MessageProxy]) -> None:
        pairs = [(message, self._rows.fetched[id(message)]) for message in messages]
        if not pairs:
            return
        stored = [_as_stored(*pair) for pair in pairs]

        def check(cursor: Any) -> Any:
            # dramatiq-pg would queue a dead letter too, which would then pass for a resend.
            return _Cursor(partial(_only_for, self._unchanged(cursor, [each for _, each in pairs]), cursor))

        with self._next_in_line, self._in_use:
            with checking(check):
                self._inner.requeue(stored)
            # The brokers expect the process to end next. Until then, nobody else could fetch these.
            for message, (_, fetched) in zip(stored, pairs, strict=True):
                held = self._inner.in_processing & {message.message_id, fetched.row_id}
                self._inner.in_processing -= held
                if held and self._has_locks:
                    self._inner.unlock_q.put_nowait(message)
                self._release(fetched)
            if self._has_locks:
                self._inner.purge_locks()
            self._announce_released()

    def _unchanged(self, cursor: Any, fetched: list[Fetched]) -> list[str]:
        """Lock the rows, and return the ids of those that still wait with the copy that was fetched."""
        rows = self._table.lock(cursor, [each.row_id for each in fetched])
        copies = {key: Copy.in_row(row) for key, row in rows.items() if row.state in LIVE}
        return [each.row_id for each in fetched if copies.get(each.row_id) == each.copy]

    def _release(self, fetched: Fetched) -> None:
        if self._table.package == "dramatiq_pg":
            self._released.append(fetched.row_id)

    def _announce_released(self) -> None:
        """dramatiq-pg drops the news of a row that is locked, and looks for it only minutes later."""
        if ids := [self._released.popleft() for _ in range(len(self._released))]:
            self._inner.purge_locks()
            self._table.announce(self._inner.queue_name, ids)

    def close(self) -> None:
        connection = getattr(self._inner, "_consume_conn", None)
        if connection and self._has_locks:
            connection.close()  # dramatiq-pg would put it back in the pool, with its locks.
        self._inner.close()


class _Cursor:
    """Stands for a cursor in a method of the broker that executes one statement and reads nothing."""

    def __init__(self, execute: Callable[..., None]) -> None:
        self.execute = execute


def _only_for(ids: list[str], cursor: Any, statement: str, parameters: tuple[Any]) -> None:
    if ids:
        cursor.execute(statement, (type(parameters[0])(ids),))


def _as_stored(message: MessageProxy, fetched: Fetched) -> MessageProxy:
    """The message as the broker knows it."""
    if not fetched.is_spare:
        return message
    stored = MessageProxy(message._message)
    vars(stored).update(vars(message), _message=to_spare(message._message, fetched.row_id))
    vars(stored).pop("_pg_cancelled", None)  # It is the job's own row that iddqueue has cancelled.
    return stored
