"""Recording a job's completion in the actor's own PostgreSQL transaction."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

from ..compat.brokers import lineage
from ..errors import SettingError, StoreError
from ..ledger.batcher import TICK, GaveUp
from ..ledger.records import Seen, entry_write
from ..model import outcome, rules
from ..model.record import State
from .delivery import Delivery

UNDEFINED_TABLE = "42P01"
OTHER_DATABASE = "attempt.transaction needs a connection to the database that the fence's store is in."

Statement = tuple[Any, Any]


@dataclass
class Completion:
    #: The job's result if its actor returns None, or never gets to return. It commits with the block.
    result: Any = None


def open_transaction(delivery: Delivery, connection: Any) -> Any:
    if ("dramatiq_fence", "PostgresStore") not in lineage(delivery.installation.store):
        raise SettingError(
            f"attempt.transaction needs the PostgreSQL store, not {delivery.installation.store!r}."
        )
    kinds = lineage(connection)
    if kinds.isdisjoint({("psycopg", "Connection"), ("psycopg", "AsyncConnection")}):
        raise SettingError(
            f"attempt.transaction takes a psycopg 3 connection, not {type(connection).__name__}."
        )
    if connection.info.transaction_status.name in ("INTRANS", "INERROR", "ACTIVE"):
        raise SettingError("attempt.transaction needs a connection with no transaction open. Commit first.")
    if delivery.held.offline:
        raise StoreError("attempt.transaction cannot be used in a run that started without the store.")
    if delivery.held.entry.state is State.COMPLETED:
        raise RuntimeError("attempt.transaction completes the job, so it can commit only once.")
    commit = _Commit(delivery)
    return (
        _async(commit, connection) if ("psycopg", "AsyncConnection") in kinds else _sync(commit, connection)
    )


class _Commit:
    """Gives the statements to execute. Each is repeated, made anew, until it finds the record."""

    def __init__(self, delivery: Delivery) -> None:
        self._store: Any = delivery.installation.store
        self._namespace = delivery.installation.namespace
        self._claim = delivery.held
        self.guard = delivery.held.guard
        self.completion = Completion()
        self._written: Seen | None = None
        # If the process freezes before its COMMIT, the server ends the transaction and frees the record.
        self.time_limit = (
            f"SET LOCAL idle_in_transaction_session_timeout = {min(self._claim.lease.ttl, 2**31 - 1)}",
            None,
        )

    def find_record(self) -> Statement:
        statement: Statement = self._store.version_statement(self._namespace, self._claim.key)
        return statement

    def catch_up(self, version: str) -> None:
        """After a statement missed the record, which we believed to have `version`."""
        try:
            with self._claim.pace.waiting_for_store():
                self._claim.refresh(self._claim.waits.until_shutdown)
                if self._claim.seen.entry is None:
                    self._claim.adopt(self._claim.waits.until_shutdown)
        except GaveUp:
            raise self.guard.interrupt() from None
        if not rules.owns_run(self._claim.seen.entry, self._claim.id):
            raise self.guard.interrupt()
        if self._claim.seen.version == version:
            raise SettingError(OTHER_DATABASE)

    def completions(self) -> Iterator[Statement]:
        claim = self._claim
        done = claim.entry._replace(state=State.COMPLETED, result=outcome.pack(self.completion.result))
        while True:
            seen, self._term = claim.seen, self._claim.lease.term
            if rules.awaits_report(seen.entry, done):
                time.sleep(TICK)
                self.catch_up("")
            elif entry := claim.next_entry(lambda entry: rules.finish(entry, done), seen, self._term):
                write = entry_write(claim.key, seen.version, entry)
                self._written = Seen(write.version, entry, None, entry.lease)
                yield self._store.swap_statement(self._namespace, write)
                self._written = None
                self.catch_up(seen.version)
            else:
                raise self.guard.interrupt()

    def committed(self) -> None:
        if self._written:
            self._claim.note(self._written, self._term)
            self.guard.spare()

    @contextmanager
    def looking_for_record(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if getattr(error, "sqlstate", None) == UNDEFINED_TABLE:
                raise SettingError(OTHER_DATABASE) from None
            raise


def _cursor(connection: Any) -> Any:
    """A cursor whose rows are tuples. They are fetched: in pipeline mode, `rowcount` is -1 until a sync."""
    return connection.cursor(row_factory=lambda _: tuple)


@contextmanager
def _sync(commit: _Commit, connection: Any) -> Iterator[Completion]:
    # A transaction of its own, so that the block's first statement can still set an isolation level.
    with commit.looking_for_record(), connection.transaction():
        connection.execute(*commit.find_record(), prepare=False)
    with ExitStack() as until_committed:
        with connection.transaction():
            yield commit.completion
            until_committed.enter_context(commit.guard.shield())
            connection.execute(*commit.time_limit, prepare=False)
            for statement in commit.completions():
                if _cursor(connection).execute(*statement, prepare=False).fetchall():
                    break
        commit.committed()


@asynccontextmanager
async def _async(commit: _Commit, connection: Any) -> AsyncIterator[Completion]:
    with commit.looking_for_record():
        async with connection.transaction():
            await connection.execute(*commit.find_record(), prepare=False)
    with ExitStack() as until_committed:
        async with connection.transaction():
            yield commit.completion
            until_committed.enter_context(commit.guard.shield())
            await connection.execute(*commit.time_limit, prepare=False)
            statements = commit.completions()
            while statement := await asyncio.to_thread(next, statements, None):
                if await (await _cursor(connection).execute(*statement, prepare=False)).fetchall():
                    break
        commit.committed()
