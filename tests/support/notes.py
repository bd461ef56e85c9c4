"""What actors and callbacks did, as lines in one file that every process appends to."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path


def wait_until(condition, timeout=30, what=None, *, every=0.02):
    """Returns the condition's value once it is true."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what or condition}")
        time.sleep(every)
    return value


class Notes:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.path = self.folder / "notes.jsonl"
        # How many bytes have been read, and their notes. One value, since threads share it.
        self._read = 0, []

    def add(self, kind, job=None, **fields):
        line = json.dumps({"kind": kind, "job": job, "pid": os.getpid(), "at": time.time(), **fields})
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        try:
            os.write(descriptor, line.encode() + b"\n")
        finally:
            os.close(descriptor)

    def all(self):
        offset, notes = self._read
        with suppress(FileNotFoundError), open(self.path, "rb") as file:
            file.seek(offset)
            lines = file.read().split(b"\n")[:-1]
            notes = notes + [json.loads(line) for line in lines]
            self._read = offset + sum(map(len, lines)) + len(lines), notes
        return list(notes)

    def of(self, kind, job=None, **fields):
        wanted = fields | ({} if job is None else {"job": job})
        notes = (note for note in self.all() if note["kind"] == kind)
        return [note for note in notes if all(note.get(name) == value for name, value in wanted.items())]

    def count(self, kind, job=None, **fields):
        return len(self.of(kind, job, **fields))

    def wait(self, kind, job=None, *, count=1, timeout=30, **fields):
        """Returns the note that makes it `count`."""
        what = f"{count} of {kind} {job or ''} {fields or ''}"
        return wait_until(lambda: self.of(kind, job, **fields)[count - 1 :], timeout, what)[0]

    def open_gate(self, name):
        (self.folder / f"gate-{name}").touch()

    def gate_is_open(self, name):
        return (self.folder / f"gate-{name}").exists()
