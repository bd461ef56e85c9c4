"""The actors of tests/support/app.py, on brokers and stores that a URL alone cannot name."""

import json
import os
from dataclasses import asdict

import dramatiq
from dramatiq.middleware import AsyncIO, CurrentMessage, Middleware
from dramatiq.results import Results
from dramatiq.results.backends import StubBackend

from dramatiq_fence import Fence
from tests.support import app, topologies
from tests.support.notes import Notes


class NoteAcks(Middleware):
    def __init__(self, notes):
        self._notes = notes

    def after_ack(self, broker, message):
        if message.actor_name == "job":
            self._notes.add("ack", message.args[0])


def make_broker(config):
    url, options = config["broker_url"], config.get("broker", {})
    middleware = app.standard_middleware()
    if isinstance(url, dict):
        from dramatiq.brokers.redis import RedisBroker

        return RedisBroker(client=topologies.connect(url), middleware=middleware)
    if url.startswith("postgresql"):
        from dramatiq_postgres import PostgresBroker

        return PostgresBroker(url=url, results=False, middleware=middleware, **options)
    if url.startswith("http"):
        from dramatiq_sqs import SQSBroker

        account = {"aws_access_key_id": "test", "aws_secret_access_key": "test", "region_name": "us-east-1"}
        return SQSBroker(endpoint_url=url, dead_letter=True, middleware=middleware, **account, **options)
    return app.make_broker(config)


def build(config):
    """In place of the broker's URL or the store's, `config` may have what `topologies.connect` takes."""
    notes, broker = Notes(config["folder"]), make_broker(config)
    for middleware in AsyncIO(), CurrentMessage(), Results(backend=StubBackend()), NoteAcks(notes):
        broker.add_middleware(middleware)
    if config["fence"] is not None:
        settings = dict(config["fence"])
        if isinstance(settings.get("store"), dict):
            settings["store"] = topologies.connect(settings["store"])
        broker.add_middleware(
            Fence(listeners=[lambda event: notes.add("event", **asdict(event))], **settings)
        )
    app.declare_actors(broker, notes)
    return broker


def setup():
    dramatiq.set_broker(build(json.loads(os.environ[app.CONFIG])))
