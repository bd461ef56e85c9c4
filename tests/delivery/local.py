"""A real Dramatiq worker inside the test's own process."""

from contextlib import ExitStack, contextmanager

import dramatiq
from dramatiq.brokers.stub import StubBroker

from tests.support.notes import wait_until

#: Seconds after which something that takes milliseconds is taken never to happen.
PATIENCE = 10


def eventually(condition, what):
    return wait_until(condition, PATIENCE, what, every=0.001)


@contextmanager
def working(broker, *, threads=1, prefetch=None):
    """Run a worker for the length of the block."""
    worker = dramatiq.Worker(broker, worker_threads=threads, worker_timeout=5)
    worker.queue_prefetch = prefetch or worker.queue_prefetch
    worker.start()
    try:
        # A thread that is told to stop before it has begun never stops.
        children = [*worker.workers, *worker.consumers.values()]
        eventually(lambda: all(child.running for child in children), "the worker's threads to begin")
        yield worker
    finally:
        worker.stop(timeout=PATIENCE * 1000)


def unacked(broker):
    """Count the messages that are queued, delayed or with the worker, all at one instant."""
    if not isinstance(broker, StubBroker):
        with broker.client.pipeline() as both:
            for queue in ("default", "default.DQ"):
                both.hlen(f"{broker.namespace}:{queue}.msgs")
            return sum(both.execute())
    with ExitStack() as stack:
        for queue in broker.queues.values():
            stack.enter_context(queue.mutex)
        return sum(queue.unfinished_tasks for queue in broker.queues.values())


def drain(broker):
    eventually(lambda: unacked(broker) == 0, "every message to be acked")


def work_off(broker, **settings):
    """Run a worker until the broker is empty."""
    with working(broker, **settings):
        drain(broker)
