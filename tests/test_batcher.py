"""Who makes a call to the store, and what shares it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

from dramatiq_fence.batcher import Batcher, GaveUp
from dramatiq_fence.errors import StoreError
from dramatiq_fence.events import Outage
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


@pytest.fixture
def me():
    return threading.current_thread().name


@pytest.mark.parametrize("lead", [False, True])
def test_only_a_leader_calls_the_store_itself(batcher, session, me, lead):
    session.end(None)
    assert batcher.swap(write("a"), forever, lead=lead) is True
    assert session.calls == [(me if lead else "fence-store", ["a"])]


def test_writes_that_come_during_a_leaders_call_share_the_next_in_their_order(batcher, session):
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(batcher.swap, write("a"), forever, lead=True)
        wait_until(lambda: session.calls)
        posted = batcher.post(write("c"))
        second = pool.submit(batcher.swap, write("b"), forever, lead=True)
        wait_until(lambda: len(batcher._waiting) == 2)
        session.end(None, None)
        assert first.result() is second.result() is posted.reply is True
    assert session.calls[1:] == [("fence-store", ["c", "b"])]


def test_a_leaders_failed_call_is_repeated_for_it(batcher, session, me):
    session.end(StoreError(), StoreError(), None)
    assert batcher.swap(write("a"), forever, lead=True) is True
    assert [thread for thread, _ in session.calls] == [me, "fence-store", "fence-store"]


def test_nobody_leads_while_the_store_fails(batcher, session, me):
    session.end(StoreError())
    with pytest.raises(GaveUp):
        batcher.swap(write("a"), lambda _: len(session.calls) < 2)
    batcher._turn = threading.Lock()  # As between two tries, when the connection is free.
    with pytest.raises(GaveUp):
        batcher.swap(write("b"), lambda _: False, lead=True)
    session.end(None)
    assert me not in [thread for thread, _ in session.calls]


def test_an_interrupt_in_a_leader_loses_no_other_write_and_leaves_no_reply_behind(batcher, session):
    with batcher._turn:
        other = batcher.post(write("a"))
        session.end(KeyboardInterrupt(), None)
        with pytest.raises(KeyboardInterrupt):
            batcher._round_trip()
    wait_until(lambda: other.reply)
    assert session.closes == 1


def test_a_leader_gives_up_if_the_worker_stopped_during_its_call(batcher, session):
    with ThreadPoolExecutor(1) as pool:
        leader = pool.submit(batcher.swap, write("a"), forever, lead=True)
        wait_until(lambda: session.calls)
        batcher.close()
        session.end(None)
        assert isinstance(leader.exception(), GaveUp)
