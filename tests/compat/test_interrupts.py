"""What an interrupt leaves behind in the interpreter. Each case runs in a process, since it may hang."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.fleet import ROOT
from tests.support.programs import find

SETTING = """
import faulthandler, sys, threading, time
from dramatiq_fence.compat import interrupts

faulthandler.dump_traceback_later(20, exit=True)

class Blocked(threading.Thread):
    '''Waits in a system call, where no interrupt can land.'''

    def __init__(self):
        super().__init__(daemon=True)
        self.gate, self.target, self.interrupted = threading.Lock(), None, False
        self.gate.acquire()
        self.start()
        while not self.target:
            time.sleep(0.01)

    def run(self):
        try:
            # Nothing between these two gives up the GIL.
            self.target = interrupts.Thread()
            self.gate.acquire()
            time.sleep(0)
        except KeyError:
            self.interrupted = True

    def interrupt(self):
        self.target.send(lambda: True, KeyError)

    def was_interrupted(self):
        self.gate.release()
        self.join()
        return self.interrupted

def run_a_profiled_thread():
    threading.setprofile(lambda *event: None)
    (thread := threading.Thread(target=lambda: None)).start()
    thread.join()
"""

CASES = {
    "withdrawn": """
(job := Blocked()).interrupt()
job.target.withdraw()
run_a_profiled_thread()
assert not job.was_interrupted()
""",
    "withdrawn by a profiled thread": """
job = Blocked()
sys.setprofile(lambda *event: None)
job.interrupt()
job.target.withdraw()
assert not job.was_interrupted()
""",
    "withdrawn by its own thread": """
interrupts.Thread().withdraw()
run_a_profiled_thread()
""",
    "still waiting": """
(job := Blocked()).interrupt()
run_a_profiled_thread()
assert job.was_interrupted()
""",
    "withdrawn beside one that stands": """
kept, spared = Blocked(), Blocked()
kept.interrupt()
spared.interrupt()
spared.target.withdraw()
run_a_profiled_thread()
assert kept.was_interrupted() and not spared.was_interrupted()
""",
}


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """Dramatiq and what it imports, without the extensions that were compiled for this interpreter."""
    folder = tmp_path_factory.mktemp("libraries")
    for name in ("dramatiq", "prometheus_client"):
        if spec := importlib.util.find_spec(name):
            (folder / name).symlink_to(Path(spec.origin).parent)
    return folder


@pytest.mark.parametrize("python", ["this", "python3.11"])
@pytest.mark.parametrize("case", CASES)
def test_an_interrupt_hangs_no_profiled_thread(libraries, python, case):
    done = subprocess.run(
        [sys.executable if python == "this" else find(python), "-c", SETTING + CASES[case]],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [ROOT, libraries]))},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
