"""Scripted jobs for worker processes, as in tests/support/app.py, with the verbs of long jobs.

A run follows the script whose place in the list is the number of runs before it, or else the last one.
"""

import asyncio
import json
import os
import signal
import time

import dramatiq

from tests.backends import app as any_broker
from tests.support import app
from tests.support.death import die
from tests.support.notes import Notes

from . import orms
from .runs import Run, without_a_loop


def die_at_enqueue(broker, notes, moment, of):
    """Kill the first worker that enqueues for the actor `of`, "before" or "after" the broker has it."""
    enqueue = broker.enqueue

    def dying(message, **options):
        if message.actor_name != of or notes.count("died"):
            return enqueue(message, **options)
        if moment == "after":
            enqueue(message, **options)
        notes.add("died")
        os.kill(os.getpid(), signal.SIGKILL)  # Not `die`: while it waits, other threads could send.

    broker.enqueue = dying


def build(config):
    notes = Notes(config["folder"])
    broker = (any_broker if config["broker_url"].startswith("http") else app).build(config)
    child = broker.get_actor("mark").message
    if config.get("die_at_enqueue"):
        die_at_enqueue(broker, notes, config["die_at_enqueue"], config.get("of", "mark"))

    async def act(run, verb, value=None):
        if verb == "checkpoint":
            await run.checkpoint(value)
        elif verb == "send":
            await run.send(value, child(value))
        elif verb == "send slow":
            await run.send(value, long_job.message(value, [["wait"]], []))
        elif verb == "group":
            group = dramatiq.group(map(child, value), broker=broker)
            group.add_completion_callback(child("all done"))
            await run.send("group", group)
        elif verb == "snooze":
            run.snooze(value)
        elif verb == "order":
            orms.require(value["kind"])
            opened = orms.opened(value["kind"], config["fence"]["store"])
            async with opened as orm, run.transaction(orm.db, final=value["final"]) as block:
                await orm.add("order")
                await run.send("receipt", child("receipt"))
                block.progress = "ordered"
        elif verb == "wait":
            notes.add("waiting")
            while True:
                await asyncio.sleep(0.01) if run.is_async else time.sleep(0.01)
        elif verb == "decline":
            raise app.Declined("for good")
        elif verb == "die":
            notes.add("died")
            die()
        else:
            raise ValueError(verb)

    async def follow(is_async, name, scripts):
        run = Run(is_async, notes.count("start", name) + 1)
        # The released version has no `progress`.
        notes.add("start", name, progress=getattr(run.attempt, "progress", "unknown"), stalls=run.stalls)
        for step in scripts[min(run.number, len(scripts)) - 1]:
            await act(run, *step)

    options = {"on_success": "succeeded", "on_failure": "failed", "throws": (app.Declined,)}

    @dramatiq.actor(broker=broker, **options)
    def long_job(name, *scripts):
        without_a_loop(follow(False, name, scripts))

    @dramatiq.actor(broker=broker, **options)
    async def async_long_job(name, *scripts):
        await follow(True, name, scripts)

    return broker


def setup():
    dramatiq.set_broker(build(json.loads(os.environ[app.CONFIG])))
