"""One system set up for one trial: its store, its client and its workers."""

import json
import os
import sys
import tempfile
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from urllib.parse import urlsplit

from benchmarks.docs import machine
from tests.support.fleet import ROOT, WorkerProcess
from tests.support.notes import wait_until
from tests.support.proxy import Proxy
from tests.support.servers import RedisServer

from .peers.job import VARIABLE, Settings


class Contender(NamedTuple):
    name: str
    peer: ModuleType
    variant: str = ""
    fast: bool = False
    fence_on_postgres: bool = False


def conditions():
    peers = ", ".join(f"{name} {version(name)}" for name in ("Celery", "Kombu", "Procrastinate", "DBOS"))
    return f"{machine(with_postgres=True)} The peers: {peers}."


class Rig(ExitStack):
    """Gets a Redis server or a database of its own. With `proxied`, workers reach that through `proxy`."""

    def __init__(self, contender, postgres, provider, *, proxied=False):
        super().__init__()
        self._contender, self._postgres, self._provider = contender, postgres, provider
        self._proxied = proxied
        #: The latest worker of each name.
        self.workers = {}
        self._started = 0

    def __enter__(self):
        try:
            self._set_up(self._contender)
        except BaseException:
            self.close()
            raise
        return self

    def _set_up(self, contender):
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="fence-compare-")))
        on_redis = contender.peer.STORE == "redis"
        url = self.enter_context(RedisServer()).url if on_redis else self._new_database()
        fence_url = self._new_database() if contender.fence_on_postgres else None
        self._settings = Settings(url, self._provider.port, contender.fast, contender.variant, fence_url)
        self.client = self.enter_context(closing(contender.peer.Client(self._settings)))
        if self._proxied:
            self.proxy = self.enter_context(Proxy(urlsplit(url).port))
            self._settings = self._settings._replace(url=self.proxy.url(url))

    def _new_database(self):
        url = self._postgres.new_database()
        self.callback(self._postgres.drop_database, url)
        return url

    def start(self, name):
        """Start a worker. Its name stands for its host: it decides its folder and its identity."""
        (home := self._folder / name).mkdir(exist_ok=True)
        # Nothing else is inherited, so no variable can point a peer at another server or turn telemetry on.
        environment = {
            "PATH": os.environ.get("PATH", os.defpath),
            "HOME": str(home),
            "PYTHONPATH": str(ROOT),
            VARIABLE: json.dumps(self._settings._replace(worker=name)),
        }
        self._started += 1
        command, log = [sys.executable, *self._contender.peer.COMMAND], self._folder / f"{self._started}.log"
        worker = self.workers[name] = WorkerProcess(command, environment, log, 1, cwd=home)
        self.callback(worker.kill)
        return worker

    def boot(self, name):
        """Start a worker, and wait until it is ready."""
        worker = self.start(name)
        wait_until(lambda: self._contender.peer.READY in worker.log or not worker.running, 90, "a boot")
        if not worker.running:
            raise RuntimeError(f"A worker of {self._contender.name} did not boot:\n{worker.log}")

    def save_logs(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        logs = sorted(self._folder.glob("*.log"))
        path.write_text("".join(f"== {log.name}\n{log.read_text(errors='replace')}" for log in logs))
