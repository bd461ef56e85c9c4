"""The test application, with follow-ups of a middleware's own and a way to halt just before settling."""

import json
import os
import threading

import dramatiq

from dramatiq_fence import current_attempt
from tests.support import app
from tests.support.notes import Notes


class Receipts(dramatiq.Middleware):
    """Sends two follow-ups for a message that asks for them, which only their order tells apart."""

    def after_process_message(self, broker, message, *, result=None, exception=None):
        for _ in range(message.options.get("receipts", 0)):
            broker.get_actor("mark").send("receipt")


class Halt(dramatiq.Middleware):
    """Stands first in the list, so that its after-hook comes when the follow-ups have been sent."""

    def __init__(self, notes, halts):
        self.notes, self.halts = notes, halts

    def after_enqueue(self, broker, message, delay):
        self.notes.add("enqueued", actor=message.actor_name)

    def after_process_message(self, broker, message, *, result=None, exception=None):
        if self.halts and message.options.get("halt"):
            self.notes.add("halted", message.args[0])
            threading.Event().wait()


def build(config):
    notes, broker = Notes(config["folder"]), app.build(config)
    broker.add_middleware(Receipts())
    broker.add_middleware(Halt(notes, config.get("halts")), before=type(broker.middleware[0]))

    @dramatiq.actor(broker=broker)
    def keyed(name):
        notes.add("key", name, key=current_attempt().key)
        if config.get("halts"):
            threading.Event().wait()

    return broker


def setup():
    dramatiq.set_broker(build(json.loads(os.environ[app.CONFIG])))
