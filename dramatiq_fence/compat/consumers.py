"""A layer over the broker's consumers: Dramatiq acks whatever it has processed, and no hook can say no."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Protocol

from dramatiq import Broker, Consumer, MessageProxy
from dramatiq.errors import ConnectionClosed

from ..model.events import logger
from . import brokers
from .acks import Acks, fetched_key


class Gate(Protocol):
    def passes_on(self, message: MessageProxy) -> bool:
        """Whether it has put a message that was just fetched back on the broker."""

    def may_ack(self, message: MessageProxy) -> bool: ...

    def is_stopping(self) -> bool: ...


class Consumers:
    """Takes the place of `broker.consume`."""

    def __init__(self, broker: Broker, gate: Gate) -> None:
        self.broker: Any = broker
        self.gate = gate
        self._consume = broker.consume
        #: Per queue, the Redis ids of the messages that worker threads have, or will get.
        self.in_hand: defaultdict[str, set[str]] = defaultdict(set)
        self.unsent_acks: defaultdict[str, deque[str]] = defaultdict(deque)
        self._broken: set[str] = set()
        self._by_thread = threading.local()

    def __call__(self, queue_name: str, *args: Any, **kwargs: Any) -> Consumer:
        # A consumer thread asks for a second consumer only after a fault, or a pause.
        if getattr(self._by_thread, "queue_name", None) == queue_name and brokers.is_redis(self.broker):
            self._broken.add(queue_name)
        self._by_thread.queue_name = queue_name
        in_worker = type(threading.current_thread()).__name__.endswith("ConsumerThread")
        self._by_thread.delayed = in_worker and queue_name in self.broker.delay_queues
        return _Consumer(self, queue_name, self._consume(queue_name, *args, **kwargs))

    @property
    def moves_delayed_messages(self) -> bool:
        """Whether this is the consumer thread of a delay queue."""
        return getattr(self._by_thread, "delayed", False)

    def recover(self, queue_name: str) -> None:
        """Put back what the last consumer forgot: its delayed messages, and a fetch whose reply was lost.

        Redis has them down as this process's, so nobody else gets them for as long as it lives.
        """
        if queue_name not in self._broken:
            return
        broker, in_hand = self.broker, set(self.in_hand[queue_name])
        fetched = broker.client.smembers(fetched_key(broker, queue_name))
        forgotten = list({raw.decode() if isinstance(raw, bytes) else raw for raw in fetched} - in_hand)
        for start in range(0, len(forgotten), 1000):
            broker.do_requeue(queue_name, *forgotten[start : start + 1000])
        self._broken.discard(queue_name)
        if forgotten:
            logger.info("Put %d forgotten messages back on the queue %r.", len(forgotten), queue_name)


def is_orphaned(message: MessageProxy) -> bool:
    """Whether RabbitMQ has taken the message back, so that its own redelivery may have overtaken it."""
    consumer = vars(message).get("fence_consumer")
    return bool(consumer and consumer._tags_restart and consumer.closed)


def can_ack_later(message: MessageProxy) -> bool:
    """Whether its queue is busy, so that its ack would wait for the next fetch in any case."""
    consumer = vars(message).get("fence_consumer")
    return bool(consumer and consumer._acks and consumer._acks.busy and not consumer.closed)


def hold_ack(message: MessageProxy) -> None:
    """Make nothing of the worker's ack, until `ack_later`."""
    vars(message)["fence_held"] = True
    vars(message)["fence_consumer"]._acks.make_room(message)


def ack_later(message: MessageProxy) -> None:
    """It does not block, if the message may be acked."""
    consumer = vars(message)["fence_consumer"]
    consumer._finish(consumer._acks.add, message)


class _Consumer(Consumer):
    closed = False

    def __init__(self, consumers: Consumers, queue_name: str, inner: Consumer) -> None:
        self._consumers = consumers
        self._queue_name = queue_name
        self._inner = inner
        self._in_hand = consumers.in_hand[queue_name]
        self._tags_restart = brokers.is_rabbitmq(consumers.broker)
        self._acks = Acks(inner, consumers.unsent_acks[queue_name]) if Acks.suit(inner) else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __next__(self) -> MessageProxy | None:
        if self._acks:
            self._reach(self._acks.before_next)
        self._reach(self._consumers.recover, self._queue_name)
        message = next(self._inner)
        if message is None:
            return None
        vars(message)["fence_consumer"] = self
        options = message._message.options
        if options.get("eta") is None:
            if self._consumers.gate.passes_on(message):
                self.ack(message)
                return None
            if "redis_message_id" in options:
                self._in_hand.add(options["redis_message_id"])
        return message

    def ack(self, message: MessageProxy) -> None:
        marks = vars(message)
        if "fence_held" not in marks:
            batched = self._acks and self._acks.busy and "fence_done" in marks
            self._finish(self._acks.add if self._acks and batched else self._inner.ack, message)

    def nack(self, message: MessageProxy) -> None:
        self._finish(self._inner.nack, message)

    def _finish(self, reply: Callable[[MessageProxy], None], message: MessageProxy) -> None:
        if self._tags_restart and vars(message).get("fence_consumer", self) is not self:
            # Its channel is gone, so RabbitMQ delivers it again. On this channel its tag is another job's.
            return
        stopping = self._consumers.gate.is_stopping
        if self._consumers.gate.may_ack(message):
            try:
                self._reach(reply, message)
            except ConnectionClosed:
                # Dramatiq would repeat it until the outage ends. A fenced job can be delivered again.
                if not (stopping() and "fence_done" in vars(message)):
                    raise
        elif stopping():
            with suppress(Exception):
                self._inner.requeue([message])
        self._in_hand.discard(message._message.options.get("redis_message_id", ""))

    def requeue(self, messages: Iterable[MessageProxy]) -> None:
        self._reach(self._inner.requeue, list(messages))

    def close(self) -> None:
        self.closed = True
        if self._acks:
            with suppress(Exception):  # They go with the next consumer, or the messages are delivered again.
                self._acks.flush()
                self._acks.put_back_unread()
        self._inner.close()

    def _reach(self, call: Callable[..., None], *arguments: object) -> None:
        # A driver's own error would end the consumer's thread, or leave a message unacked for good.
        try:
            call(*arguments)
        except Exception as error:
            if isinstance(error, ConnectionClosed) or not brokers.is_passing(error):
                raise
            raise ConnectionClosed(error) from None
