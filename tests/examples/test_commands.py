"""Each example starts with the command in examples/README.md, and prints what that page says."""

import re
import subprocess
import sys

import pytest

from tests.support.fleet import QUICK, ROOT


def start(name, environment):
    command = [sys.executable, "-m", f"examples.{name}"]
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("name", ["shop", "agent", "backfill"])
def test_one_command_runs_the_example(name, environment):
    readme = (ROOT / "examples/README.md").read_text()
    [promised] = re.findall(rf"^\| `python -m examples.{name}` .* `(.*)` \|$", readme, re.M)
    done = start(name, environment | QUICK)
    assert (done.returncode, done.stdout.strip()) == (0, promised), done.stderr


def test_a_missing_url_is_named(environment):
    done = start("agent", environment | {"REDIS_URL": ""})
    assert (done.returncode, done.stderr) == (1, "Set REDIS_URL. See examples/README.md.\n")
