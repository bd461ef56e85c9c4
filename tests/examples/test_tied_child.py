"""The how-to's recipe ends an actor's child process, and the child's own children, with the run."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.notes import wait_until

from .tied_app import run_tied

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The recipe is for Linux.")


def birth_of(pid):
    """When a process began, which tells it from a later one with its pid. None if it has ended."""
    with suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return None if state == "Z" else fields[18]


class Program:
    """A shell and its child, which both run for a minute."""

    def __init__(self, folder):
        self._path = folder / "pids"
        self.script = f"sleep 60 & echo $$ $! > {self._path}; wait"
        self._births = {}

    def wait_started(self):
        pids = wait_until(lambda: self._path.exists() and self._path.read_text().split())
        self._births = {pid: birth_of(pid) for pid in map(int, pids)}
        assert len(self.living()) == 2

    def living(self):
        return [pid for pid, birth in self._births.items() if birth and birth == birth_of(pid)]


@pytest.fixture
def program(tmp_path):
    yield (program := Program(tmp_path))
    for pid in program.living():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@pytest.fixture
def fleet(make_fleet):
    return make_fleet(app="tests.examples.tied_app")


def test_the_program_ends_with_lease_lost(fleet, program):
    worker = fleet.worker()
    fleet.send("a", program.script, actor="convert", progress_timeout=3000)
    program.wait_started()
    assert fleet.notes.wait("raised")["type"] == "LeaseLost"
    wait_until(lambda: not program.living(), 10, "the program to end")
    fleet.drain()
    assert worker.running


@pytest.mark.parametrize("victim", ["the worker process", "the whole command"])
def test_the_program_ends_with_a_killed_worker(fleet, program, victim):
    worker = fleet.worker()
    fleet.send("a", program.script, actor="convert")
    program.wait_started()
    if victim == "the worker process":
        os.kill(worker.pid, signal.SIGKILL)
    else:
        worker.kill()
    wait_until(lambda: not program.living(), 10, "the program to end")
    assert not fleet.notes.count("raised")


def test_the_program_gets_its_arguments_and_its_failure_is_raised(tmp_path):
    run_tied("touch", tmp_path / "two words")
    assert (tmp_path / "two words").exists()
    with pytest.raises(subprocess.CalledProcessError, match="status 3"):
        run_tied("sh", "-c", "exit 3")
