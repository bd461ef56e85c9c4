"""The kinds of connection that `attempt.transaction` takes. Each is known by its class, and none imported.

Each goes through its own library's transaction. The fence's statements use the psycopg connection below it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from ..compat.brokers import lineage
from ..errors import SettingError
from ..model.events import logger

TAKES = (
    "attempt.transaction takes a psycopg 3 connection, a Django connection, or a SQLAlchemy session or "
    "connection"
)
OUTER = (
    "attempt.transaction needs a connection with no transaction open, as it has to make the commit itself. "
    "Commit first, or move it out of the outer block."
)


class Database:
    """A psycopg connection, and the base of the other kinds. `testing` is true under the Harness."""

    def __init__(self, db: Any, testing: bool) -> None:
        self.db = db
        self.testing = testing
        self.is_async = any(name.startswith("Async") for _, name in lineage(db))

    def check(self) -> None:
        """Raise SettingError unless the commit at the end of the block would be a real one."""
        if self.db.info.transaction_status.name in ("INTRANS", "INERROR", "ACTIVE") and not self.testing:
            raise SettingError(OUTER)
        if any("sqlalchemy" in str(getattr(each, "__module__", "")) for each in self._notice_handlers()):
            logger.warning(
                "attempt.transaction was given the driver's connection of a SQLAlchemy engine, so it does "
                "not flush or commit what a session holds. Give it the session."
            )

    def _notice_handlers(self) -> Any:
        return getattr(self.db, "_notice_handlers", ())  # SQLAlchemy adds one to each of its connections.

    def transaction(self, on_commit: Callable[[], None]) -> Any:
        """The library's own context manager. `on_commit` is for one that runs the user's code as it ends."""
        return self.db.transaction()

    def flush(self) -> Any:
        """Send what the block has left in memory. False if the transaction is to be rolled back."""
        return True

    def driver(self) -> Any:
        """The psycopg connection that the open transaction is on."""
        return self.db

    def savepoint_mark(self) -> Callable[[], bool]:
        """For the Harness: a function that says whether what is written now has escaped a rollback."""
        return lambda: True


class _Django(Database):
    def check(self) -> None:
        if not self.testing:
            _require_psycopg(self.db.Database.__name__)
        if _in_transaction(self.db):
            raise SettingError(OUTER)

    def transaction(self, on_commit: Callable[[], None]) -> Any:
        from django.db.transaction import Atomic

        class Block(Atomic):  # type: ignore[misc]
            def __enter__(block) -> None:
                super().__enter__()
                self.db.on_commit(on_commit)  # Ahead of the block's own, which may raise.

        return Block(self.db.alias, savepoint=True, durable=False)

    def flush(self) -> bool:
        return not self.db.needs_rollback

    def driver(self) -> Any:
        return self.db.connection

    def savepoint_mark(self) -> Callable[[], bool]:
        self.db.on_commit(mark := lambda: None)
        return lambda: any(entry[1] is mark for entry in self.db.run_on_commit)


class _SQLAlchemy(Database):
    """A Session or a Connection. For their async forms, `flush` and `driver` return awaitables."""

    def __init__(self, db: Any, testing: bool) -> None:
        super().__init__(db, testing)
        self._sync = getattr(db, "sync_session", None) or getattr(db, "sync_connection", None) or db
        self._is_session = ("sqlalchemy", "Session") in lineage(self._sync)

    def check(self) -> None:
        bind = self._sync.get_bind() if self._is_session else self._sync
        if not self.testing:
            _require_psycopg(bind.dialect.driver)
        # A session can be bound to a connection whose transaction is somebody else's, as it is in tests.
        joins = ("sqlalchemy", "Connection") in lineage(bind) and bind.in_transaction() and not self.testing
        if joins or self._sync.in_transaction():
            raise SettingError(OUTER)

    def transaction(self, on_commit: Callable[[], None]) -> Any:
        return self.db.begin()

    def flush(self) -> Any:
        return self.db.run_sync(self._flush) if self.is_async else self._flush(self.db)

    def _flush(self, db: Any) -> bool:
        if not db.in_transaction():
            raise RuntimeError(
                "The block of attempt.transaction called commit() or rollback() itself, so the job's own "
                "record was no part of that. Leave the commit to the block, and raise to roll back."
            )
        if self._is_session:
            db.flush()
        return True

    def driver(self) -> Any:
        return self.db.run_sync(self._driver) if self.is_async else self._driver(self.db)

    def _driver(self, db: Any) -> Any:
        driver = (db.connection() if self._is_session else db).connection.driver_connection
        if driver.autocommit:
            raise SettingError("attempt.transaction cannot use the isolation level AUTOCOMMIT.")
        return driver


def database_of(db: Any, *, testing: bool) -> Database:
    kinds = lineage(db)
    if kinds & {("sqlalchemy", "scoped_session"), ("sqlalchemy", "async_scoped_session")}:
        return database_of(db(), testing=testing)
    if kinds & {
        ("sqlalchemy", name) for name in ("Session", "Connection", "AsyncSession", "AsyncConnection")
    }:
        return _SQLAlchemy(db, testing)
    if kinds & {("django", "ConnectionProxy"), ("django", "BaseDatabaseWrapper")}:
        own = sys.modules["django.db"].connections[db.alias]
        if ("django", "BaseDatabaseWrapper") in kinds and db is not own:
            raise SettingError("attempt.transaction needs a Django connection of the thread that it is in.")
        return _Django(own, testing)
    # The ORM would know nothing of a transaction on the connection below its own.
    if wrapper := next((each for each in _django_connections() if db and each.connection is db), None):
        return _Django(wrapper, testing)
    if kinds & {("psycopg", "Connection"), ("psycopg", "AsyncConnection")}:
        return Database(db, testing)
    for package, _ in kinds:
        if package in ("psycopg2", "asyncpg"):
            _require_psycopg(package)
    raise SettingError(f"{TAKES}, not {type(db).__name__}.")


def _require_psycopg(driver: str) -> None:
    if driver != "psycopg":
        raise SettingError(
            f"attempt.transaction needs PostgreSQL through the driver psycopg 3, not {driver}."
        )


def _django_connections() -> list[Any]:
    """This thread's, of those that Django has opened."""
    module, conf = sys.modules.get("django.db"), sys.modules.get("django.conf")
    if not (module and conf and conf.settings.configured):
        return []
    return list(module.connections.all(initialized_only=True))


def _in_transaction(wrapper: Any) -> bool:
    """Whether a Django connection has a transaction open, other than the one around a test."""
    if wrapper.in_atomic_block:
        return not all(getattr(block, "_from_testcase", False) for block in wrapper.atomic_blocks)
    return wrapper.connection is not None and not wrapper.autocommit


def in_django_transaction() -> bool:
    return any(map(_in_transaction, _django_connections()))
