"""The queue table of a broker that keeps one row per message id, and a check before a write to it.

dramatiq-pg and its two forks write a row whatever it holds by then. Each write is one statement inside their
`transaction`, so a check that runs first in that transaction makes it a compare-and-set. The broker's own
methods still do the writing, with their overrides, hooks and retries.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from dramatiq import Broker

PACKAGES = ("dramatiq_pg", "dramatiq_postgres", "iddqueue")
LIVE = ("queued", "consumed")

#: Gets the cursor of the broker's transaction, and returns the one that the broker is to write with.
Check = Callable[[Any], Any]
_check: ContextVar[Check | None] = ContextVar("dramatiq_fence.row_check", default=None)


class Row(NamedTuple):
    state: str
    #: The encoded message. None in a row that holds only a result.
    message: str | None


def row_id(message_id: object) -> str:
    """A message id as PostgreSQL spells it."""
    return str(UUID(str(message_id)))


class Table:
    """The queue table of one broker. `module` is the one that defines the broker's class."""

    def __init__(self, broker: Any, module: Any) -> None:
        self._broker = broker
        self._module = module
        self.package: str = module.__name__.partition(".")[0]

    @classmethod
    def of(cls, broker: Broker) -> Table | None:
        """None for a broker that keeps each enqueue as a message of its own."""
        for kind in reversed(type(broker).__mro__):
            if kind.__name__ == "PostgresBroker" and kind.__module__.partition(".")[0] in PACKAGES:
                return cls(broker, sys.modules[kind.__module__])
        return None

    @property
    def name(self) -> str:
        """Quoted, with the schema and prefix that the broker was given. Empty if it cannot be found."""
        queries = getattr(self._broker, "queries", None) or getattr(self._module, "QUERIES", None)
        found = re.search(r"UPDATE (.+)\n", getattr(queries, "NACK", ""))
        return found[1] if found else ""

    @property
    def can_be_checked(self) -> bool:
        return bool(self.name) and hasattr(self._module, "transaction")

    def admit_checks(self) -> None:
        """Take the place of the package's `transaction`. Outside `checking` that changes nothing."""
        if getattr(self._module.transaction, "func", None) is not _checked:
            self._module.transaction = partial(_checked, self._module.transaction)

    def lock(self, cursor: Any, ids: Iterable[str]) -> dict[str, Row]:
        """Read the rows that exist, and keep others from writing them until the transaction ends."""
        cursor.execute(
            f"SELECT message_id::text, state::text, message::text FROM {self.name}"
            " WHERE message_id = ANY(%s::uuid[]) ORDER BY message_id FOR UPDATE",
            (list(ids),),
        )
        return {key: Row(state, message) for key, state, message in cursor.fetchall()}

    def lock_even_if_missing(self, cursor: Any, key: str) -> Row | None:
        # Two writers that both found no row would both write it.
        cursor.execute("SELECT pg_advisory_xact_lock(hashtext('dramatiq-fence row'), hashtext(%s))", (key,))
        return self.lock(cursor, [key]).get(key)

    def announce(self, queue_name: str, ids: list[str]) -> None:
        """Tell dramatiq-pg's consumers again of those rows that are still in the queue."""
        with self._module.transaction(self._broker.pool) as cursor:
            cursor.execute(
                f"SELECT pg_notify(%s, jsonb_build_object('message_id', message_id)::text) FROM {self.name}"
                " WHERE message_id = ANY(%s::uuid[]) AND queue_name = %s AND state::text = ANY(%s)",
                (f"dramatiq.{queue_name}.enqueue", ids, queue_name, list(LIVE)),
            )


@contextmanager
def checking(check: Check | None) -> Iterator[None]:
    """Have each transaction that the broker opens in this block begin with the check."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


@contextmanager
def _checked(transaction: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
    with transaction(*args, **kwargs) as cursor:
        check = _check.get()
        yield check(cursor) if check else cursor
