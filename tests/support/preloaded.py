"""Starts Python programs by forking an interpreter that has imported the big libraries already.

Importing them is most of what a worker costs, and the tests start hundreds. Neither Dramatiq nor the fence
is preloaded: each program imports them under its own environment. Unlike a child of multiprocessing's fork
server, a program ends as an interpreter does, and has no multiprocessing parent.
"""

import gc
import json
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

LIBRARIES = (
    *("argparse", "asyncio", "ctypes", "importlib.metadata", "sqlite3", "uuid"),
    *("multiprocessing.connection", "multiprocessing.sharedctypes", "multiprocessing.synchronize"),
    *("click", "pika", "psycopg", "psycopg_pool", "redis"),
    # Dramatiq imports these two wherever they are installed.
    *("gevent", "watchdog.observers.polling"),
)


class Interpreter:
    """The process that forks. It takes its programs with it when it is closed, or its owner dies."""

    def __init__(self):
        self._lock = threading.Lock()
        self._process = None

    def ask(self, *request):
        with self._lock:
            self._process = self._process or subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve()"],
                cwd=Path(__file__).parents[2],
                env={**os.environ, "PYTHONPATH": ""},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
            try:
                self._process.stdin.write(json.dumps(request).encode() + b"\n")
                self._process.stdin.flush()
                return json.loads(self._process.stdout.readline())
            except BaseException:
                self.close()  # After a test's timeout, the next request would get the answer to this one.
                raise

    def close(self):
        process, self._process = self._process, None
        if process:
            process.communicate()


class Forked:
    """A program that the interpreter has forked, with the part of Popen that the tests use."""

    def __init__(self, interpreter, command, environment, cwd, stdout, stderr):
        self.args, self.returncode = list(map(str, command)), None
        self._interpreter, self._lock = interpreter, threading.Lock()
        environment = {name: os.fspath(value) for name, value in environment.items()}
        self.pid = interpreter.ask("start", self.args, environment, str(cwd), str(stdout), str(stderr))

    def poll(self):
        with self._lock:
            if self.returncode is None:
                self.returncode = self._interpreter.ask("poll", self.pid)
            return self.returncode

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:
            waited = time.monotonic() - began
            if timeout is not None and waited > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(min(0.002 + waited / 4, 0.05))
        return self.returncode

    def send_signal(self, number):
        with self._lock:
            if self.returncode is None:
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)


_interpreter = None


@contextmanager
def forking(interpreter):
    """Within the block, `start` forks from this Interpreter, or with None starts programs afresh."""
    global _interpreter
    before, _interpreter = _interpreter, interpreter
    try:
        yield
    finally:
        _interpreter = before


def _can_be_forked(command):
    # Not dramatiq-gevent, which has to patch the standard library before anything else imports it.
    if "--use-spawn" in command:
        return False
    dramatiq = str(Path(sys.executable).with_name("dramatiq"))
    return str(command[0]) == dramatiq or list(command[:2]) == [sys.executable, "-m"]


def start(command, environment, cwd, stdout, stderr):
    """Start a command in a session of its own, with its output in two files, which may be the same."""
    with open(stdout, "ab") as out, open(stderr, "ab") as errors:
        out.truncate(0)
        if _interpreter and _can_be_forked(command):
            return Forked(_interpreter, command, environment, cwd, stdout, stderr)
        return subprocess.Popen(
            command, env=environment, cwd=cwd, stdout=out, stderr=errors, start_new_session=True
        )


def run(command, *, env=None, cwd):
    """Run a command to its end, as `subprocess.run` does with `capture_output` and `text`."""
    with tempfile.TemporaryDirectory() as folder:
        out, errors = Path(folder, "out"), Path(folder, "errors")
        code = start(command, os.environ if env is None else env, cwd, out, errors).wait()
        return subprocess.CompletedProcess(command, code, out.read_text(), errors.read_text())


def has_stopped(process):
    """Whether SIGSTOP has taken effect on what `start` returned. Only a parent can ask that."""
    if isinstance(process, Forked):
        return process._interpreter.ask("has stopped", process.pid)
    return _child_has_stopped(process.pid)


def _child_has_stopped(pid):
    return bool(os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG))


# The rest runs in the interpreter.


def serve():
    """Answer an Interpreter's requests, each a line of JSON."""
    # A program finds the checkout, and so the tests, only where its folder or PYTHONPATH says so.
    del sys.path[0]
    for name in ("tests", __package__, __name__):
        del sys.modules[name]
    for name in LIBRARIES:
        with suppress(ImportError):
            import_module(name)
    gc.freeze()  # A collection in a child would copy every page.
    children = set()
    for line in sys.stdin:
        verb, *arguments = json.loads(line)
        if verb == "start":
            if not (answer := _fork()):
                return _become(*arguments)
            children.add(answer)
        elif verb == "poll":
            ended, status = os.waitpid(arguments[0], os.WNOHANG)
            children.discard(ended)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        else:
            answer = _child_has_stopped(*arguments)
        with suppress(BrokenPipeError):
            os.write(1, json.dumps(answer).encode() + b"\n")
    for pid in children:
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)


def _fork():
    """Fork into a new session. The parent returns only once there is a process group to signal."""
    read, write = os.pipe()
    if not (pid := os.fork()):
        os.setsid()
    os.close(write)
    os.read(read, 1)
    os.close(read)
    return pid


def _become(command, environment, cwd, stdout, stderr):
    for number, path in enumerate([os.devnull, stdout, stderr]):
        opened = os.open(path, os.O_WRONLY | os.O_APPEND if number else os.O_RDONLY)
        os.dup2(opened, number)
        os.close(opened)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    # As in a new interpreter. The fence tells one command's processes from another's by this key.
    multiprocessing.current_process().authkey = os.urandom(32)
    # From Python 3.14 on, the default would start two more interpreters and import everything again.
    multiprocessing.set_start_method("fork")
    if command[1] == "-m":
        sys.argv = command[2:]
        sys.path.insert(0, cwd)
        runpy.run_module(command[2], run_name="__main__", alter_sys=True)
    else:
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")
