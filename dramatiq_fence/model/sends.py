"""What `attempt.send` stores: the messages as they will be enqueued, and whether they have been."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from dramatiq import Message

#: The first byte. After it each message has a line with its delay, or "-", and its length, and then itself.
PENDING, SENT = b"p", b"s"

Outgoing = tuple[Message[Any], int | None]


def encode(messages: Iterable[Outgoing]) -> bytes:
    parts = [PENDING]
    for message, delay in messages:
        data = message.encode()
        parts += [b"%b %d\n" % (b"-" if delay is None else b"%d" % delay, len(data)), data]
    return b"".join(parts)


def decode(data: bytes) -> Iterator[Outgoing]:
    at = 1
    while at < len(data):
        start = data.index(b"\n", at) + 1
        delay, size = data[at:start].split()
        at = start + int(size)
        yield Message.decode(data[start:at]), None if delay == b"-" else int(delay)
