"""The parts that a worker process runs, put together."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from dramatiq import Broker, Middleware

from ..compat import brokers
from ..compat.hooks import Hooks
from ..errors import SettingError
from ..lease.lease import Lease, Term, call_timeout, retry_pause, steady_clock
from ..lease.renewer import Renewer
from ..lease.rescue import Absences, Rescuer
from ..lease.sender import Enqueue, Sender
from ..lease.watchdog import Watchdog, in_thread
from ..ledger import journal
from ..ledger.batcher import Batcher, GaveUp
from ..ledger.records import Ledger
from ..model.events import Events, Outage, logger
from ..model.options import Settings
from ..stores import default_store
from ..stores.base import Session, Store
from ..stores.memory import MemoryStore
from .finisher import Finisher

#: Seconds that a worker which is shutting down waits for the store or the broker.
SHUTDOWN_PATIENCE = 2
BOOT_PATIENCE = 2
LOOKUP_TIMEOUT = 5
CONSEQUENCE = {
    "wait": "No job starts until the store answers.",
    "run": "Jobs run unfenced until the store answers.",
}


class Site:
    """A fence on its broker: all that is known without a worker."""

    def __init__(
        self, fence: Middleware, broker: Broker, store: Store | None, settings: Settings, events: Events
    ):
        brokers.check(broker)
        self.fence = fence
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


class Runtime:
    def __init__(
        self,
        site: Site,
        enqueue: Enqueue,
        *,
        clock: Callable[[], float] = steady_clock,
        spawn: Callable[[Callable[[], None]], None] = in_thread,
        batcher: type[Batcher] = Batcher,
    ) -> None:
        self.site, self.settings, self.events = site, site.settings, site.events
        ttl = self.settings.lease_ttl
        self.stopping = False
        #: A claim was left as it stood. The lease has to run out, so that it is rescued.
        self.left_behind = False
        self.timeout = min(max(ttl / 2000, 1), 10)
        self._hooks = Hooks(site.broker, site.fence)
        self._journal_sent_under: Term | None = None
        self._closed = threading.Event()
        self._close_when_idle = False
        self._renewer: Renewer | None = None
        self._keeper: threading.Thread | None = None
        self._news: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

        self.outage = Outage(self._announce, CONSEQUENCE[self.settings.on_store_error])
        self.batcher = batcher(
            site.store.session(site.namespace, self.timeout), self.outage, retry_pause(ttl)
        )
        self.ledger = Ledger(self.batcher)
        lease_session = site.store.session(site.namespace, call_timeout(ttl), urgent=True)
        self.lease = Lease(lease_session, ttl, self.outage, self._announce, clock)
        self.lease.on_attempt = self._after_renewal
        self.watchdog = Watchdog(self.lease, self._announce, spawn)
        self.finisher = Finisher(spawn)
        self.journal = journal.Journal(site.journal_folder, site.namespace, self.ledger, self.events)
        self.sender = Sender(site.broker, enqueue, retry_pause(ttl))
        self.absences = Absences(self.lease)
        self.rescuer = Rescuer(self.ledger, self.lease, self.absences, self.journal, self.sender, self.events)

    @property
    def hooks(self) -> Hooks:
        if self._hooks.middleware != self.site.broker.middleware:
            self._hooks = Hooks(self.site.broker, self.site.fence)
        return self._hooks

    def until_shutdown(self, waited: float) -> bool:
        return not self.stopping or waited < SHUTDOWN_PATIENCE

    def by_policy(self, waited: float) -> bool:
        """The keep_waiting that on_store_error asks for."""
        if self.settings.on_store_error == "run" and (self.outage.failing or waited > self.timeout):
            return False
        return self.until_shutdown(waited)

    @property
    def runs_without_store(self) -> bool:
        return self.settings.on_store_error == "run"

    def send_journal(self, term: Term) -> None:
        """Once per lease: the store may have come back empty, and then a claim would meet no record."""
        if self._journal_sent_under is not term:
            self.journal.send_on(self.by_policy)
            self._journal_sent_under = term

    def start(self) -> None:
        if self.settings.renewal == "process":
            self._renewer = Renewer(self.site.store, self.site.namespace, self.lease.ttl)
            self.lease.renewed_elsewhere = self._renewer.last_renewal
        self._keeper = self._thread("lease", self.lease.run)
        self._thread("events", self._tell_news)
        self._thread("watchdog", self.watchdog.run)
        self._thread("finisher", self.finisher.run)
        self._thread("rescue", self.rescuer.run)
        self._thread("upkeep", self._keep_up)
        self.lease.tried.wait(BOOT_PATIENCE)
        if refusal := self.lease.refusal:
            raise SettingError(f"store: {refusal}")

    def _thread(self, name: str, work: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=work, name=f"fence-{name}", daemon=True)
        thread.start()
        return thread

    def _after_renewal(self, milliseconds: float | None) -> None:
        if self._renewer:
            self._renewer.report(self.lease.term.id)
        if milliseconds is not None:
            self.watchdog.wake()
            self._tell(partial(self.events.renewed, milliseconds))

    def _announce(self, name: str, **fields: Any) -> None:
        self._tell(partial(self.events.emit, name, **fields))

    def _tell(self, news: Callable[[], None]) -> None:
        # A slow listener or log handler must not hold up a renewal or an interrupt.
        if self._keeper:
            self._news.put(news)
        else:
            news()

    def _tell_news(self) -> None:
        while news := self._news.get():
            news()

    def _keep_up(self) -> None:
        def keep_waiting(_: float) -> bool:
            return not self._closed.is_set()

        def warn(findings: list[Any]) -> None:
            for finding in findings:
                logger.warning("%s %s", *finding)

        warn(brokers.findings(self.site.broker))
        with suppress(GaveUp):
            warn(self.ledger.call(lambda session: session.check(), keep_waiting))
            while not self._closed.wait(2 * self.lease.ttl / 1000):
                while self.ledger.call(lambda session: session.prune(), keep_waiting):
                    self._closed.wait(0.01)

    def close_when_idle(self) -> None:
        """Renew for as long as any run goes on, past Dramatiq's shutdown timeout too."""
        self._close_when_idle = True
        self.note_idle()

    def note_idle(self) -> None:
        if self._close_when_idle and self.watchdog.idle:
            self.close()

    def close(self) -> None:
        if self.left_behind and self.lease.live_term():
            with suppress(GaveUp):  # The store is back since a delivery gave up on it.
                self.journal.send_on(self.until_shutdown)
        self._closed.set()
        self.rescuer.close()
        self.watchdog.close()
        self.finisher.close()
        self.lease.close(release=not self.left_behind)
        if self._keeper:
            self._keeper.join(SHUTDOWN_PATIENCE)
        if self._renewer:
            self._renewer.close()
        self.batcher.close()
        self._news.put(None)
