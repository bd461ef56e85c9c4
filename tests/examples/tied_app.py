"""An actor that starts a program with `run_tied`, as it stands in docs/how-to/child-processes.md."""

import json
import os

import dramatiq

from tests.support import app
from tests.support.fleet import ROOT
from tests.support.notes import Notes

[RECIPE] = [
    block.removeprefix("python")
    for block in (ROOT / "docs/how-to/child-processes.md").read_text().split("```")
    if "def run_tied" in block
]
exec(RECIPE.partition("@dramatiq.actor")[0], recipe := {})
run_tied = recipe["run_tied"]


def declare(broker, notes):
    @dramatiq.actor(broker=broker)
    def convert(name, script):
        if notes.count("start", name):
            return
        notes.add("start", name)
        try:
            run_tied("sh", "-c", script)
        except BaseException as error:
            notes.add("raised", name, type=type(error).__name__)
            raise


def build(config):
    broker = app.build(config)
    declare(broker, Notes(config["folder"]))
    return broker


def setup():
    dramatiq.set_broker(build(json.loads(os.environ[app.CONFIG])))
