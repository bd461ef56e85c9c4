"""Taking the messages that a stopping worker has not begun out of its memory.

`Worker.stop` stops the consumers only after the last job has ended. Until then they go on fetching.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from queue import PriorityQueue
from typing import Any

from dramatiq import Consumer, MessageProxy
from dramatiq.common import iter_queue


def can_drain(inner: Consumer, *, has_channel: bool) -> bool:
    """Whether the consumer can stop fetching, and give messages back, without being closed."""
    if has_channel:
        return {"channel", "connection", "known_tags"} <= vars(inner).keys()
    return hasattr(inner, "prefetch") and type(inner).requeue is not Consumer.requeue


def give_back(
    queue: PriorityQueue[Any],
    is_ours: Callable[[MessageProxy], bool],
    requeue: Callable[[list[MessageProxy]], None],
) -> None:
    """Take our messages off one of the worker's queues and requeue them. If that fails, they stay on it."""
    items = list(iter_queue(queue))
    kept = items
    try:
        if ours := [_message(item) for item in items if is_ours(_message(item))]:
            others = [item for item in items if not is_ours(_message(item))]
            requeue(ours)
            kept = others
    finally:
        for item in kept:
            queue.put(item)
        for _ in items:
            queue.task_done()


def _message(item: Any) -> MessageProxy:
    message: MessageProxy = item[1] if isinstance(item, tuple) else item.message  # A pair in Dramatiq 1.
    return message


def reject(inner: Any, message: Any) -> None:
    """Give a message back to RabbitMQ now. Dramatiq's `requeue` leaves that to the closing of the channel."""
    if message._tag in inner.known_tags:
        inner.known_tags.discard(message._tag)
        inner.connection.add_callback_threadsafe(
            partial(inner.channel.basic_nack, message._tag, requeue=True)
        )


def idle(inner: Any, *, has_channel: bool) -> MessageProxy | None:
    """Let the consumer keep its connection alive, and fetch nothing. It may have a message in its buffer."""
    if not has_channel:
        inner.prefetch = 0
        return next(inner)  # type: ignore[no-any-return]
    if inner.channel.consumer_tags:
        inner.channel.cancel()
    if not inner.channel.is_open:
        raise ConnectionError("RabbitMQ has closed the channel")
    inner.connection.sleep(0.1)
    return None
