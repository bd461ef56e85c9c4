"""Where an interrupt can land, with real threads."""

import sys
import threading
from contextlib import suppress

from dramatiq_fence import LeaseLost
from dramatiq_fence.compat.threads import outlast_interrupts
from dramatiq_fence.lease.guard import Guard


def call(guard, actor):
    """The actor's result, in a list that is empty if the run was interrupted."""
    ending = outlast_interrupts(guard.call, actor)
    return [ending.repeat()] if ending else []


def test_no_interrupt_lands_outside_the_actor_however_it_races():
    guard, done, escaped, ends = Guard(False), threading.Event(), [], {0: 0, 1: 0}

    def interrupt():
        while not done.is_set():
            guard.stop()

    def actor():
        return sum(number for number in range(200))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    (thread := threading.Thread(target=interrupt, daemon=True)).start()
    try:
        while min(ends.values()) < 200:
            try:
                guard = Guard(False)
                ends[len(call(guard, actor))] += 1
                actor()
            except LeaseLost as error:
                escaped.append(error)
    finally:
        done.set()
        thread.join(10)
        sys.setswitchinterval(interval)
    assert not escaped


def test_whatever_a_run_raises_after_its_interrupt_is_swallowed_but_a_result_counts():
    def catching(guard, then):
        def actor():
            try:
                guard.stop()
                while True:
                    pass
            except LeaseLost:
                return then()

        return call(guard, actor)

    assert catching(Guard(False), lambda: 1 / 0) == []
    assert catching(Guard(False), lambda: "done") == ["done"]


def test_an_interrupt_waits_for_the_end_of_a_shield():
    guard, reached = Guard(False), []

    def actor():
        with guard.shield():
            guard.stop()
            reached.append("the end of the step")
        reached.append("what follows")

    assert (call(guard, actor), reached) == ([], ["the end of the step"])


def test_the_actor_is_interrupted_though_its_helper_thread_was_first():
    guard, reached = Guard(False), []

    def helper():
        with suppress(LeaseLost), guard.shield():
            guard.stop()

    def actor():
        (thread := threading.Thread(target=helper)).start()
        thread.join()
        guard.stop()  # The watchdog's next tick.
        reached.append(sum(number for number in range(100)))

    assert (call(guard, actor), reached) == ([], [])
