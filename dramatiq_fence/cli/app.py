"""The application that APP names: its fence, its store and its broker."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cached_property

from dramatiq.cli import import_broker

from ..compat.brokers import lineage
from ..delivery.installation import Installation
from ..errors import StoreError
from ..fence import Fence
from ..stores.base import Session
from ..stores.memory import MemoryStore
from .exits import BadApp, Unavailable, cause


@dataclass
class App:
    name: str
    paths: Sequence[str]
    #: Seconds for each call to the store or the broker.
    timeout: float

    @cached_property
    def site(self) -> Installation:
        """Imported on first use, so that a command's --help needs no application."""
        sys.path[:0] = map(os.path.abspath, self.paths)
        try:
            with redirect_stdout(sys.stderr):  # What it prints would end up in the JSON, or in psql.
                _, broker = import_broker(self.name)
            fence = next((each for each in broker.middleware if isinstance(each, Fence)), None)
            site = fence._settle_on(broker) if fence else None
        except (Exception, SystemExit) as error:
            raise BadApp(f"Cannot load {self.name!r}. {cause(error)}") from error
        if site is None:
            raise BadApp(f"The broker of {self.name!r} has no Fence. Name the module that adds it.")
        if isinstance(site.store, MemoryStore):
            raise BadApp(f"The store of {self.name!r} is in memory, where no other process can read it.")
        # It sets itself up in workers only. Anywhere else it raises on a message that has been retried.
        broker.middleware[:] = [
            each for each in broker.middleware if ("dramatiq", "Prometheus") not in lineage(each)
        ]
        return site

    @property
    def about(self) -> dict[str, str]:
        return {"store": self.site.store.location, "namespace": self.site.namespace}

    def connect(self) -> closing[Session]:
        return closing(self.site.store.session(self.site.namespace, self.timeout))

    @contextmanager
    def session(self) -> Iterator[Session]:
        """A fault of the store inside the block ends the command."""
        try:
            with self.connect() as session:
                yield session
        except StoreError as error:
            raise Unavailable(f"The store {self.site.store.location} cannot be used. {error}") from error

    def on_broker(self, call: Callable[[], object]) -> None:
        """In a thread that can be left behind: the application's connections may have no timeout."""
        done: Future[None] = Future()

        def work() -> None:
            try:
                call()
                self.site.broker.close()  # RabbitMQ may drop what was sent on a connection that just ends.
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        thread = threading.Thread(target=work, daemon=True)
        with redirect_stdout(sys.stderr):
            thread.start()
            thread.join(self.timeout)
        if not done.done():
            raise Unavailable(f"The broker did not answer in {self.timeout:g} s.")
        if error := done.exception():
            raise Unavailable(f"The broker cannot be used. {cause(error)}")
