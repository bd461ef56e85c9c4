"""Raising an exception in a thread, a greenlet or an asyncio task."""

from __future__ import annotations

import asyncio
import ctypes
import sys
import threading
from collections.abc import Callable
from typing import Protocol

from dramatiq.middleware import raise_thread_exception


class Target(Protocol):
    def send(self, may_land: Callable[[], bool], exception: type[BaseException]) -> None:
        """Where delivery is a callback, it asks `may_land` at the last moment."""

    def is_here(self) -> bool:
        """Whether the caller is the target."""

    def withdraw(self) -> None:
        return None


class Thread(Target):
    def __init__(self) -> None:
        self._id = threading.get_ident()

    def send(self, may_land: Callable[[], bool], exception: type[BaseException]) -> None:
        raise_thread_exception(self._id, exception)

    def is_here(self) -> bool:
        return self._id == threading.get_ident()

    def withdraw(self) -> None:
        if sys.implementation.name == "cpython":
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._id), None)


class Greenlet(Target):
    def __init__(self) -> None:
        import gevent

        self._greenlet, self._loop = gevent.getcurrent(), gevent.get_hub().loop
        self._current = gevent.getcurrent

    def send(self, may_land: Callable[[], bool], exception: type[BaseException]) -> None:
        self._loop.run_callback(lambda: may_land() and self._greenlet.throw(exception))

    def is_here(self) -> bool:
        return self._current() is self._greenlet


class Task(Target):
    def __init__(self) -> None:
        task = asyncio.current_task()
        assert task
        self._task = task

    def send(self, may_land: Callable[[], bool], exception: type[BaseException]) -> None:
        self._task.get_loop().call_soon_threadsafe(lambda: may_land() and self._task.cancel())

    def is_here(self) -> bool:
        try:
            return asyncio.current_task() is self._task
        except RuntimeError:
            return False


def here() -> Target:
    monkey = sys.modules.get("gevent.monkey")
    return Greenlet() if monkey and monkey.is_module_patched("threading") else Thread()
