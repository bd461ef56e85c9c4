"""The names of the values that a job keeps beside its record. docs/formats.md describes them."""

from __future__ import annotations

import json

PROGRESS = "progress"
SEND = "send"
#: Stored for a step that has begun. Its value, as `outcome.pack` makes it, takes its place.
BEGUN = b"."
MAX_NAME_LENGTH = 200


def of_step(name: str) -> str:
    return json.dumps(name)


def of_send(name: str) -> str:
    return SEND + json.dumps(name)


def stored_name(prefix: str, label: str) -> str:
    """The name in the store. Only a step's begins with the prefix: version 0.1 takes all such for steps."""
    return prefix + label if label.startswith('"') else f"!{prefix}{label}"


def by_label(prefix: str, stored: dict[str, bytes]) -> dict[str, bytes]:
    """The values that have this prefix. Other prefixes are those of an earlier job with the same key."""
    names = ((name.removeprefix("!"), data) for name, data in stored.items())
    return {name[len(prefix) :]: data for name, data in names if name.startswith(prefix)}
