"""Gets one session's statements to PostgreSQL: connects, migrates, and turns every fault into StoreError."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary

from psycopg import OperationalError

from ..errors import IncompatibleStore, StoreError
from .postgres_source import Connection, Source
from .postgres_wire import Refused, Rows, Statement, Wire, integer
from .sql import Schema

_NO_SUCH_TABLE = ("42P01", "3F000")
_NO_PRIVILEGE = "42501"
#: A serialization failure, in a database whose default isolation level is above read committed.
_TRY_AGAIN = "40001"
_MOST_TRIES = 20


class Client:
    def __init__(self, source: Source, schema: Schema, timeout: float, *, may_borrow: bool) -> None:
        self._source = source
        self._schema = schema
        self._timeout = timeout
        self._lender = source.lender if may_borrow else None
        self._own: Connection | None = None
        #: The connections on which the schema has been checked.
        self._wires: WeakKeyDictionary[Connection, Wire] = WeakKeyDictionary()

        text = {name: query.encode() for name, query in schema.queries.items()}
        self._statements = {name: Statement(query) for name, query in text.items()} | {
            "settings": Statement.prepared(text["settings"]),
            "get": Statement.prepared(text["get"]),
            "swap": Statement.prepared(text["swap"], formats=[0, 0, 0, 0, 0, 0, 1]),
            "put_step": Statement.prepared(text["put_step"], formats=[0, 0, 0, 0, 1]),
        }

    def run(self, name: str, *params: bytes) -> Rows:
        """Run a query of sql/queries.sql as a transaction of its own. Each is safe to repeat."""
        try:
            return self._run(self._statements[name], params)
        except IncompatibleStore:
            raise
        except Exception as error:
            # Not only psycopg's errors: a pool runs the user's own callbacks.
            reason = " ".join(str(error).split()) or type(error).__name__
            raise StoreError(f"PostgreSQL: {reason}") from error

    def close(self) -> None:
        connection, self._own = self._own, None
        if connection is not None:
            connection.pgconn.finish()

    def _run(self, statement: Statement, params: Sequence[bytes], *, again: bool = False) -> Rows:
        connection = self._acquire()
        wire = self._wires.get(connection)
        try:
            return self._run_on(wire or self._adopt(connection), statement, params)
        except BaseException as error:
            # Also after a plain refusal: a server that turned read-only has a successor to connect to.
            connection.pgconn.finish()
            self._own = None
            # A connection that was closed while it lay idle says nothing about the server.
            if again or wire is None or not isinstance(error, OperationalError):
                raise
        finally:
            if self._lender is not None:
                self._lender.putconn(connection)
        return self._run(statement, params, again=True)

    def _acquire(self) -> Connection:
        if self._lender is not None:
            borrowed: Connection = self._lender.getconn(self._timeout)
            return borrowed
        if self._own is None:
            self._own = self._source.connect(self._timeout)
        return self._own

    def _adopt(self, connection: Connection) -> Wire:
        wire = Wire(connection.pgconn, self._timeout, self._statements["settings"])
        self._migrate_if_behind(wire)
        self._wires[connection] = wire
        return wire

    def _run_on(self, wire: Wire, statement: Statement, params: Sequence[bytes]) -> Rows:
        for _ in range(_MOST_TRIES - 1):
            try:
                return wire.run(statement, params)
            except Refused as error:
                if error.sqlstate in _NO_SUCH_TABLE:
                    self._migrate_if_behind(wire)
                    break
                if error.sqlstate != _TRY_AGAIN:
                    raise
        return wire.run(statement, params)

    def _migrate_if_behind(self, wire: Wire) -> None:
        if self._is_current(wire):
            return
        try:
            wire.run(Statement(self._schema.script.encode()))
        except Refused as error:
            # Another worker, or an operator, may have just done it.
            with suppress(Refused):
                if self._is_current(wire):
                    return
            if error.sqlstate != _NO_PRIVILEGE:
                raise
            raise StoreError(
                f"this role cannot create or upgrade the schema {self._schema.name!r} ({error}). "
                "Have a role that can run the output of `dramatiq-fence APP migrate --sql`."
            ) from error

    def _is_current(self, wire: Wire) -> bool:
        try:
            version = integer(wire.run(self._statements["schema_version"])[0][0])
        except Refused as error:
            if error.sqlstate not in _NO_SUCH_TABLE:
                raise
            return False
        if version > self._schema.version:
            raise IncompatibleStore(
                f"The PostgreSQL schema {self._schema.name!r} is at version {version}, and this release of "
                f"dramatiq-fence knows up to {self._schema.version}. Upgrade dramatiq-fence."
            )
        return version == self._schema.version
