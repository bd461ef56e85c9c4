"""An application on flask-melodramatiq, whose broker loses its connection on the first `on_success`.

Importing that package changes `dramatiq.actor` for the whole process, so this runs as a program.
It prints what happened. Its argument is "fenced" or "plain".
"""

import json
import sys

import dramatiq
import flask
import flask_melodramatiq
from dramatiq.brokers.stub import StubBroker

from dramatiq_fence import Fence
from tests.support.app import standard_middleware

from .local import work_off

happened = []


class FlakyBroker(StubBroker):
    def enqueue(self, message, *, delay=None):
        if message.actor_name == "succeeded" and "connection error" not in happened:
            happened.append("connection error")
            raise dramatiq.errors.ConnectionClosed("reset by peer")
        return super().enqueue(message, delay=delay)


def main(fenced):
    lazy_class = flask_melodramatiq.create_broker_class(f"{__name__}:FlakyBroker")
    broker = lazy_class(middleware=standard_middleware())
    if fenced:
        broker.add_middleware(Fence("memory://", journal=False))

    @broker.actor(on_success="succeeded")
    def job():
        happened.append(f"job in {flask.current_app.name}")

    @broker.actor
    def succeeded(message, result):
        happened.append("on_success")

    broker.init_app(flask.Flask("shop"))
    job.send()
    work_off(broker)
    print(json.dumps(happened))


if __name__ == "__main__":
    main(fenced=sys.argv[1] == "fenced")
