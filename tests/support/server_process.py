"""What all test servers share: a port, a folder, and a process that does not outlive its owner."""

import os
import pwd
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

HOST = "127.0.0.1"

# Below the ports of outgoing connections, one of which could take a stopped server's port.
PORTS = range(16_000, 32_000)

# Its input closes when the owner dies, however it dies.
WATCHDOG = 'read _; kill -s "$1" -- "-$2"; sleep 2; kill -s KILL -- "-$2"; rm -rf "$3"'


@contextmanager
def reserved_port():
    """A free TCP port. Holding the UDP port of that number keeps other test processes off it."""
    for port in random.SystemRandom().sample(PORTS, 200):
        with socket.socket(type=socket.SOCK_DGRAM) as reservation:
            try:
                reservation.bind((HOST, port))
                with socket.socket() as probe:
                    probe.bind((HOST, port))
            except OSError:
                continue
            yield port
            return
    raise RuntimeError("found no free port")


class Server:
    """A server of one's own: `with RedisServer() as server`.

    A subclass gives `url`, `command` and `ready_line`, and may give `prepare` and `environment`.
    """

    #: What the server logs once it listens. Probing the port instead could reach somebody else's server.
    ready_line = None
    stop_signal = signal.SIGTERM
    kill_signal = signal.SIGKILL
    refuses_root = False
    patience = 60

    port = None
    folder = None
    process = None

    def command(self):
        raise NotImplementedError

    def prepare(self):
        """Fill `folder`. Called once, before the first start."""

    def environment(self):
        return dict(os.environ)

    def reserve_port(self):
        """A port that stays this server's until `close`."""
        return self._resources.enter_context(reserved_port())

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exc_info):
        self.close()

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def log(self):
        """The output since the last start."""
        return (self.folder / "server.log").read_text(errors="replace")

    def start(self):
        if self.running:
            return self
        self.kill()
        if self.folder is None:
            self._set_up()
        with open(self.folder / "server.log", "wb") as log:
            self.process = subprocess.Popen(
                list(map(str, self.command())), stdout=log, start_new_session=True, **self._process_options()
            )
        signal_name = self.kill_signal.name.removeprefix("SIG")
        self._watchdog = subprocess.Popen(
            ["sh", "-c", WATCHDOG, "watchdog", signal_name, str(self.process.pid), self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._wait_until_ready()
        return self

    def stop(self):
        """Shut down cleanly. The port and the folder stay."""
        self._end(self.stop_signal)

    def kill(self):
        """Crash. The port and the folder stay."""
        self._end(self.kill_signal)

    def restart(self):
        self.stop()
        return self.start()

    def close(self):
        """End the server and delete its data."""
        self.kill()
        if self.folder is not None:
            self._resources.close()
            self.folder = None

    def run(self, *command):
        """Run a helper program as the server's user, in its folder."""
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, **self._process_options())
        if done.returncode:
            raise RuntimeError(f"{command[0]} failed:\n{done.stdout}")
        return done.stdout

    @property
    def _user(self):
        return pwd.getpwnam("nobody") if self.refuses_root and os.geteuid() == 0 else None

    def _process_options(self):
        options = {
            "cwd": self.folder,
            "env": self.environment(),
            "stdin": subprocess.DEVNULL,
            "stderr": subprocess.STDOUT,
        }
        if user := self._user:
            options.update(user=user.pw_uid, group=user.pw_gid, extra_groups=[])
        return options

    def _set_up(self):
        self._resources = ExitStack()
        self.folder = Path(tempfile.mkdtemp(prefix=f"fence-{type(self).__name__.lower()}-"))
        self._resources.callback(shutil.rmtree, self.folder, ignore_errors=True)
        if user := self._user:
            os.chown(self.folder, user.pw_uid, user.pw_gid)
        self.port = self.reserve_port()
        self.prepare()

    def _wait_until_ready(self):
        deadline = time.monotonic() + self.patience
        while self.ready_line not in self.log:
            if not self.running or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"{type(self).__name__} did not start:\n{self.log}")
            time.sleep(0.005)

    def _end(self, how):
        if self.process is None:
            return
        if self.running:
            self.process.send_signal(how)
            # A test may have frozen it.
            self.process.send_signal(signal.SIGCONT)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(self.patience)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.process = None
        self._watchdog.kill()
        self._watchdog.wait()
        self._watchdog.stdin.close()
