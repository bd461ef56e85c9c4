"""Reading and changing the lines at concurrency keys, with their pages and the board."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial

from ..model import board, line
from ..model.identity import page_key, random_hex
from ..model.line import Line, Waiter
from ..stores.base import ABSENT, ANY, VERSION_LENGTH, Row, Session, Write
from .batcher import Batcher, GaveUp, KeepWaiting

#: Seconds for which a reading of the store's clock is carried forward on our own.
CLOCK_LIFE = 10
#: The most seconds that a thread waits for the process's other threads at one key, before it races them.
TURN = 0.5

#: From a line and the store's clock to the next line.
Rule = Callable[[Line, int], Line]


def read(session: Session, pointer: str) -> Line | None:
    row = session.get(pointer)
    return row and Line.decode(row.data)


def waiters(session: Session, pointer: str, found: Line) -> Iterator[Waiter]:
    """All who wait in a line, oldest first."""
    yield from (call.waiter for call in found.called)
    yield from found.front
    for start in found.pages:
        yield from _read_page(page_key(pointer, start), session)
    yield from found.back


def busiest(session: Session) -> list[str]:
    """The rows of the lines that have waiters, longest first, as the workers last reported them."""
    row = session.get(board.KEY)
    return list(board.decode(row.data)) if row else []


def _read_page(key: str, session: Session) -> tuple[Waiter, ...]:
    row = session.get(key)
    return line.decode_page(row.data) if row else ()


@dataclass
class _Known:
    """What this process last knew of a line. Both fields only save failed writes."""

    turn: threading.RLock = field(default_factory=threading.RLock)
    row: tuple[str, Line | None] = (ABSENT, None)


class Lines:
    """Applies rules to lines by compare-and-set, for all the threads of a worker."""

    def __init__(self, batcher: Batcher, clock: Callable[[], float]) -> None:
        self._batcher = batcher
        self._clock = clock
        self._known = lru_cache(maxsize=1024)(lambda pointer: _Known())
        #: A reading of the store's clock, and ours just after it.
        self._reading = 0, -math.inf
        self._news: dict[str, tuple[int, int]] = {}
        self._waiting_in_all = 0

    def _now(self, keep_waiting: KeepWaiting, *, fresh: bool = False) -> int:
        if fresh or self._clock() - self._reading[1] > CLOCK_LIFE:
            now, _ = self._batcher.call(lambda session: session.expired_leases(), keep_waiting)
            self._reading = now, self._clock()
        now, at = self._reading
        return now + int((self._clock() - at) * 1000)

    def change(self, pointer: str, by: str, rule: Rule, keep_waiting: KeepWaiting) -> Line:
        """Apply a rule, and call whoever has room after that in the name of `by`. Returns the new line."""
        known = self._known(pointer)
        try:
            known.turn.acquire(timeout=TURN)
            return self._change(pointer, known, by, rule, keep_waiting)
        finally:
            try:  # noqa: SIM105 - an interrupt could land on the way into `suppress`.
                known.turn.release()
            except RuntimeError:  # It has raced the others.
                pass

    def _change(self, pointer: str, known: _Known, by: str, rule: Rule, keep_waiting: KeepWaiting) -> Line:
        swap, started = partial(self._batcher.swap, keep_waiting=keep_waiting), time.monotonic()
        while True:
            version, before = known.row
            # With no line to go on from, nothing but the clock keeps the next token above the last.
            now = self._now(keep_waiting, fresh=before is None)
            after = before or line.new(now)
            if len(after.back) >= line.PAGE:
                # Whoever writes this page writes the same waiters, since their tickets are settled.
                page = after.back[: line.PAGE]
                swap(_write(page_key(pointer, page[0].ticket), ANY, line.encode_page(page), line.WEEK))
                after = line.page_out(after)
            after, spent = line.call_next(rule(after, now), by, now), []
            while after.paged and not after.front:
                spent.append(key := page_key(pointer, after.pages.start))
                page = self._batcher.call(partial(_read_page, key), keep_waiting)
                after = line.call_next(line.page_in(after, page), by, now)
            write = _write(pointer, version, after.encode(), after.keep(now))
            if (reply := swap(write)) is True:
                break
            known.row = (reply.version, Line.decode(reply.data)) if reply else (ABSENT, None)
            if known.row[0] == version:  # The row is locked.
                time.sleep(0.001)
                if time.monotonic() - started > TURN and not keep_waiting(time.monotonic() - started):
                    raise GaveUp("the line is locked")
        known.row = write.version, after
        for key in spent:
            self._batcher.post(_write(key, ANY, b"", 0))
        if after.waiting or (before and before.waiting):
            self._news[pointer] = after.waiting, now
        return after

    def report(self, keep_waiting: KeepWaiting) -> int | None:
        """Put this process's counts on the board. Returns the fleet's waiters, if it knows of any."""
        if not (self._news or self._waiting_in_all):
            return None
        news = {pointer: self._news.pop(pointer) for pointer in list(self._news)}
        now = self._now(keep_waiting)
        row: Row | bool | None = self._batcher.call(lambda session: session.get(board.KEY), keep_waiting)
        while not isinstance(row, bool):
            merged = board.merge(board.decode(row.data) if row else {}, news, now)
            write = _write(board.KEY, row.version if row else ABSENT, board.encode(merged), board.LIFE)
            row = not news or self._batcher.swap(write, keep_waiting)
        self._waiting_in_all = sum(count for count, _ in merged.values())
        return self._waiting_in_all


def _write(key: str, expected: str, data: bytes, keep: int) -> Write:
    return Write(key, expected, random_hex(VERSION_LENGTH), data, keep=keep)
