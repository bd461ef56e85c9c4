"""A fence on its broker."""

from __future__ import annotations

import os
from pathlib import Path

from dramatiq import Broker

from ..compat import brokers
from ..ledger import journal
from ..model.events import Events
from ..model.options import Settings
from ..stores import default_store
from ..stores.base import Session, Store
from ..stores.memory import MemoryStore

LOOKUP_TIMEOUT = 5


class Installation:
    """All that is known of a fence without a worker: its broker, its store and its settings."""

    #: The Harness has put a store in memory in place of the fence's own.
    testing = False

    def __init__(self, broker: Broker, store: Store | None, settings: Settings, events: Events) -> None:
        brokers.check(broker)
        self.broker = broker
        self.settings = settings
        self.events = events
        self.namespace = brokers.namespace(broker, settings.namespace)
        self.use(store or default_store(broker))

    def use(self, store: Store) -> None:
        self.store = store
        self._lookups: dict[int, Session] = {}

    def lookups(self) -> Session:
        """A session for reading records. Per process: a child must not speak on its parent's connection."""
        if os.getpid() not in self._lookups:
            self._lookups[os.getpid()] = self.store.session(self.namespace, LOOKUP_TIMEOUT)
        return self._lookups[os.getpid()]

    @property
    def journal_folder(self) -> Path | None:
        if isinstance(self.settings.journal, Path):
            return self.settings.journal
        if self.settings.journal and not isinstance(self.store, MemoryStore):
            return journal.default_folder(self.store.location, self.namespace)
        return None
