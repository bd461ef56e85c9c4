"""Who makes a call to the store, and what shares it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

from dramatiq_fence.errors import StoreError
from dramatiq_fence.ledger.batcher import Batcher, GaveUp
from dramatiq_fence.model.events import Outage
from dramatiq_fence.stores.base import ABSENT, Write

from .support.notes import wait_until


class Session:
    """Each call waits to be told how to end: with None, or with an exception."""

    def __init__(self):
        self.calls, self.endings, self.closes = [], SimpleQueue(), 0

    def swap(self, writes):
        self.calls.append((threading.current_thread().name, [write.key for write in writes]))
        if error := self.endings.get(timeout=30):
            raise error
        return [True] * len(writes)

    def end(self, *endings):
        for ending in endings:
            self.endings.put(ending)

    def close(self):
        self.closes += 1


def write(key):
    return Write(key, ABSENT, "0" * 12, b"")


def forever(waited):
    return True


@pytest.fixture
def session():
    return Session()


@pytest.fixture
def batcher(session):
    batcher = Batcher(session, Outage(lambda *args, **fields: None, ""), 0.01)
    yield batcher
    batcher.close()


def test_the_store_is_called_from_the_batchers_own_thread(batcher, session):
    session.end(None)
    assert batcher.swap(write("a"), forever) is True
    assert session.calls == [("fence-store", ["a"])]


def test_writes_that_come_during_a_call_share_the_next_in_their_order(batcher, session):
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(batcher.swap, write("a"), forever)
        wait_until(lambda: session.calls)
        posted = batcher.post(write("c"))
        second = pool.submit(batcher.swap, write("b"), forever)
        wait_until(lambda: len(batcher._waiting) == 2)
        session.end(None, None)
        assert first.result() is second.result() is posted.reply is True
    assert session.calls[1:] == [("fence-store", ["c", "b"])]


def test_a_failed_call_is_repeated(batcher, session):
    session.end(StoreError(), StoreError(), None)
    assert batcher.swap(write("a"), forever) is True
    assert len(session.calls) == 3


def test_a_caller_can_give_up_on_a_call_that_hangs(batcher, session):
    with pytest.raises(GaveUp):
        batcher.swap(write("a"), lambda _: not session.calls)
    session.end(None)
