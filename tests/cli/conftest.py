import json
import subprocess
import sys

import pytest

from tests.support.fleet import ROOT


def command(*args, code=0, env=None, cwd=ROOT):
    """Run dramatiq-fence as a user does."""
    env = env and {**env, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "-m", "dramatiq_fence", *args], env=env, cwd=cwd, capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr
    assert done.returncode == code, done.stdout + done.stderr
    return done


class Cli:
    """The command on a fleet's application. Keywords are as for `Fleet.environment`."""

    def __init__(self, fleet):
        self._fleet = fleet

    def __call__(self, *args, code=0, options=(), **settings):
        env = self._fleet.environment(**settings)
        return command(*options, "tests.support.app:setup", *args, code=code, env=env)

    def json(self, *args, **settings):
        return json.loads(self(*args, "--json", **settings).stdout)

    def list(self, *args):
        return [json.loads(line) for line in self("list", *args, "--json").stdout.splitlines()]

    def would(self, message):
        deliveries = self.json("show", message.message_id)["deliveries"]
        return {kind: each["action"] for kind, each in deliveries.items()}


@pytest.fixture
def cli(fleet):
    return Cli(fleet)


@pytest.fixture
def on_each_store(make_fleet, store_url):
    fleet = make_fleet(fence={"store": store_url})
    return fleet, Cli(fleet)
