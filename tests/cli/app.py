"""The test application, with an actor whose arguments name its steps."""

import json
import os

import dramatiq

from dramatiq_fence import current_attempt
from tests.support import app
from tests.support.notes import Notes


def build(config):
    notes, broker = Notes(config["folder"]), app.build(config)

    def pay(name, step):
        """The first time, "quote" returns what no encoder takes, and "flaky" fails."""
        first = not notes.count("paid", name, step=step)
        notes.add("paid", name, step=step)
        if first and step == "flaky":
            raise RuntimeError("down")
        return object() if first and step == "quote" else step

    @dramatiq.actor(broker=broker, min_backoff=10, max_backoff=20)
    def in_steps(name, *steps):
        notes.add("start", name)
        for step in steps:
            current_attempt().step(step, pay, name, step)
            current_attempt().checkpoint({"after": step})

    return broker


def setup():
    dramatiq.set_broker(build(json.loads(os.environ[app.CONFIG])))
