"""Reading and checking the arguments of Fence, and the options of actors and messages."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from ..errors import SettingError
from .events import Listener

Duration = int | float | str | timedelta

MIN_LEASE_TTL = 1000
MAX_DURATION = 100 * 365 * 86_400_000
WORDS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    lease_ttl: int
    max_stalls: int
    record_ttl: int
    fenced: bool
    clock_tolerance: int
    on_store_error: str
    renewal: str
    #: True stands for the default folder.
    journal: Path | bool
    namespace: str | None


def _shown(value: object) -> str:
    # A value in the wrong argument may be a URL with a password in it.
    return (
        repr(value)[:40]
        if isinstance(value, int | float | timedelta) or str(value).isalnum()
        else "that value"
    )


def _number(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        return float(value)
    except (ValueError, OverflowError):
        return None


def duration(name: str, value: object) -> int:
    number = value / timedelta(milliseconds=1) if isinstance(value, timedelta) else _number(value)
    if number is None or not 0 <= number <= MAX_DURATION:
        raise SettingError(
            f"{name} is a number of milliseconds, such as 60000, or a timedelta, from zero to 100 years: "
            f"not {_shown(value)}."
        )
    return round(number)


def lease_ttl(value: object) -> int:
    ttl = duration("lease_ttl", value)
    if ttl < MIN_LEASE_TTL:
        hint = f" For {ttl} seconds, pass {ttl * 1000}." if ttl and not isinstance(value, timedelta) else ""
        raise SettingError(f"lease_ttl is in milliseconds and at least {MIN_LEASE_TTL}, not {ttl}.{hint}")
    return ttl


def count(name: str, value: object) -> int:
    number = _number(value)
    if number is None or number < 0 or not number.is_integer():
        raise SettingError(f"{name} is a whole number, 0 or more: not {_shown(value)}.")
    return int(number)


def flag(name: str, value: object) -> bool:
    word = WORDS.get(str(value).strip().lower())
    if word is None:
        raise SettingError(f"{name} is True or False: not {_shown(value)}.")
    return word


def choice(name: str, value: object, *choices: str) -> str:
    word = str(value).strip().lower()
    if word not in choices:
        raise SettingError(f"{name} is {' or '.join(map(repr, choices))}: not {_shown(value)}.")
    return word


def journal(value: object) -> Path | bool:
    if value is None or isinstance(value, bool):
        return value is not False
    if isinstance(value, str) and value.strip().lower() in ("true", "false"):
        return flag("journal", value)
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise SettingError("journal is the path of a folder, or False for none.")
    return Path(value.strip() if isinstance(value, str) else value).expanduser().absolute()


def namespace(value: object) -> str | None:
    if value is not None and not (isinstance(value, str) and value.strip()):
        raise SettingError("namespace is a name for the application, or None to derive one from the broker.")
    return value.strip() if isinstance(value, str) else None


def listeners(value: object) -> list[Listener]:
    items: list[Any] = [] if value is None else list(value) if isinstance(value, Iterable) else [value]
    if not all(map(callable, items)):
        raise SettingError("listeners is a list of callables, each of which takes an Event.")
    return items


def _key_of_message(name: str, value: object) -> str | bool:
    if value is not False and not (isinstance(value, str) and value):
        raise SettingError(f"{name} on a message is a string that is not empty, or False for none.")
    return value


def _key_of_actor(name: str, value: object) -> object:
    if value is not False and not callable(value):
        raise SettingError(
            f"{name} on an actor is a function of the actor's arguments that returns a string."
        )
    return value


Readers = Mapping[str, Callable[[str, object], Any]]
_COMMON: Readers = {"fenced": flag, "max_stalls": count, "record_ttl": duration}
OF_MESSAGE: Readers = {**_COMMON, "idempotency_key": _key_of_message}
OF_ACTOR: Readers = {**_COMMON, "idempotency_key": _key_of_actor}


def read(options: Mapping[str, Any], readers: Readers) -> dict[str, Any]:
    """Those of our options that are set. Zero and False are values."""
    if readers.keys().isdisjoint(options):
        return {}
    return {
        name: reader(name, options[name]) for name, reader in readers.items() if options.get(name) is not None
    }


def idempotency_key(option: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """The key that a resolved option gives these arguments, or ""."""
    if not callable(option):
        return option if isinstance(option, str) else ""
    try:
        key = option(*args, **kwargs)
    except Exception as error:
        raise SettingError(f"The actor's idempotency_key function raised {type(error).__name__}.") from error
    if key is not None and not (isinstance(key, str) and key):
        raise SettingError(
            "The actor's idempotency_key function has to return a string that is not empty, or None."
        )
    return key or ""
