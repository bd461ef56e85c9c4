"""Workers started with the `dramatiq` command, and a sender's view of the same application."""

import json
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from dramatiq import Message

from dramatiq_fence import Fence

from . import preloaded
from .app import CONFIG
from .death import READY
from .notes import Notes, wait_until

ROOT = Path(__file__).parents[2]
#: The lease TTL in tests.
TTL = 2000
#: Dramatiq's own waits, shortened: for a message on an empty queue, and before a consumer reconnects.
QUICK = {"dramatiq_worker_timeout": "100", "dramatiq_restart_delay": "200"}


class WorkerProcess:
    """One `dramatiq` command, with its children in a process group of their own."""

    def __init__(self, command, environment, log_path, processes, cwd=ROOT):
        self._log_path = log_path
        self._processes = processes
        self.main = preloaded.start(command, environment, cwd, log_path, log_path)

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    @property
    def pids(self):
        """Of the processes that run, or ran, jobs."""
        lines = [line for line in self.log.splitlines() if READY in line]
        return [int(line.split("[PID ")[1].split("]")[0]) for line in lines]

    @property
    def pid(self):
        return self.pids[-1]

    @property
    def running(self):
        return self.main.poll() is None

    def wait_ready(self):
        wait_until(lambda: len(self.pids) >= self._processes or not self.running, 60, "a worker to boot")
        return self

    def signal_all(self, number):
        # Until it is waited for, the main process keeps its id from being given to another.
        if self.main.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.main.pid, number)

    def kill(self):
        self.signal_all(signal.SIGKILL)
        self.main.wait()

    def freeze(self):
        self.signal_all(signal.SIGSTOP)

    def thaw(self):
        self.signal_all(signal.SIGCONT)

    def stop(self, timeout=30):
        """SIGTERM. Returns the exit code."""
        self.main.terminate()
        return self.main.wait(timeout)


class Fleet:
    """`app` is a module with `build(config)`, and a `setup()` that builds from the environment.

    `fence` holds the arguments of Fence, or is None for none. Other keywords go into the config as they are.
    """

    def __init__(self, folder, broker_url, *, fence, app="tests.support.app", **config):
        self.folder = Path(folder)
        self.notes = Notes(folder)
        self.workers = []
        self._app = app
        if fence is not None:
            fence = {"journal": str(self.folder / "journal"), **fence}
        self.config = {"folder": str(folder), "broker_url": broker_url, "fence": fence, **config}
        self.broker = import_module(app).build({"results_url": broker_url, **self.config})
        self.fence = next((each for each in self.broker.middleware if isinstance(each, Fence)), None)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for worker in self.workers:
            worker.kill()
        self.broker.close()

    def environment(self, *, fence=(), env=QUICK, **config):
        """`fence` changes some arguments of Fence, or is None to leave it out. Keywords change the config."""
        config = {**self.config, **config}
        config.setdefault("results_url", config["broker_url"])
        config["fence"] = None if fence is None or config["fence"] is None else config["fence"] | dict(fence)
        return {**os.environ, **env, CONFIG: json.dumps(config)}

    def worker(self, *, threads=4, processes=1, gevent=False, args=(), wait=True, **settings):
        """Start one. `settings` are as for `environment`."""
        program = Path(sys.executable).with_name("dramatiq-gevent" if gevent else "dramatiq")
        command = [program, f"{self._app}:setup", "-p", str(processes), "-t", str(threads), *args]
        log_path = self.folder / f"worker-{len(self.workers)}.log"
        worker = WorkerProcess(command, self.environment(**settings), log_path, processes)
        self.workers.append(worker)
        return worker.wait_ready() if wait else worker

    def keep_alive_until(self, condition, count=2):
        """Start workers in place of those that die, as a supervisor would."""

        def check():
            while sum(worker.running for worker in self.workers) < count:
                self.worker()
            return condition()

        wait_until(check, 90, condition)

    def worker_of(self, note):
        return next(worker for worker in self.workers if note["pid"] in worker.pids)

    def message(self, name, *scripts, actor="job", **options):
        return self.broker.get_actor(actor).message_with_options(args=(name, *scripts), **options)

    def send(self, name, *scripts, delay=None, **options):
        """Returns the message as it was before the broker saw it."""
        message = self.message(name, *scripts, **options)
        self.broker.enqueue(message, delay=delay)
        return message

    def result(self, message):
        return message.get_result(backend=self.broker.get_results_backend())

    def events(self, name, **fields):
        return self.notes.of("event", name=name, **fields)

    def wait_event(self, name, **fields):
        return self.notes.wait("event", name=name, **fields)

    def store(self):
        """A session of the fence's store."""
        site = self.fence._settle_on(self.broker)
        return site.store.session(site.namespace, 5)

    def expire_leases(self):
        """Behind their holders' backs. Returns how many there were."""
        session = self.store()
        leases = [lease for lease in session.leases() if lease.left > 0]
        for lease in leases:
            session.release_lease(lease.id)
        session.close()
        return len(leases)

    # The rest needs a Redis broker.

    def redeliver(self):
        """Do what the broker does for a worker that it takes for dead. Returns the number of messages."""
        client, moved = self.broker.client, 0
        for key in client.scan_iter(f"{self.broker.namespace}:__acks__.*.default"):
            for copy_id in client.spop(key, 10_000):
                moved += 1
                client.rpush(f"{self.broker.namespace}:default", copy_id)
        return moved

    def dead_letters(self):
        return [Message.decode(data) for data in self.broker.client.hvals("dramatiq:default.XQ.msgs")]

    def unacked(self):
        """How many messages the broker has, queued, delayed or with a worker."""
        with self.broker.client.pipeline() as both:
            return sum(both.hlen("dramatiq:default.msgs").hlen("dramatiq:default.DQ.msgs").execute())

    def drain(self, timeout=30):
        wait_until(lambda: self.unacked() == 0, timeout, "the broker to be empty")
