"""Telling the operator how far a long command has got."""

from __future__ import annotations

import sys
import time

from .exits import escaped


class Progress:
    """A line on standard error. A terminal sees it change, and a log gets a new one every few seconds."""

    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._interval = 0.2 if self._terminal else 2.0
        self._due = time.monotonic() + self._interval
        self._width = 0

    def show(self, text: str) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + self._interval
            line = escaped(text).ljust(self._width)
            self._width = len(line) * self._terminal
            print(f"\r{line}" if self._terminal else f"{line}\n", end="", file=sys.stderr, flush=True)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._width:
            print(f"\r{' ' * self._width}\r", end="", file=sys.stderr, flush=True)
