"""The digest of a message's arguments, which tells a repeat of a job from another job."""

from __future__ import annotations

import copyreg
import json
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from hashlib import blake2b
from types import FunctionType
from typing import Any

from dramatiq import PickleEncoder, get_encoder

_as_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def digests(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, ...]:
    """The digest that equal arguments share and then, if it is another, the one that version 0.1 has."""
    try:
        return (_hash(_as_json((args, kwargs)).encode()).hex(),)
    except Exception:
        as_encoded = _hash(_encode(args, kwargs)).hex()
    # Arguments that contain themselves, or cannot be taken apart, are known only by their encoding.
    with suppress(Exception):
        walk = _Walk()
        by_value = _hash(b"".join(map(walk.digest, (len(args), *args, *sorted(kwargs.items())))))
        if walk.has_many_encodings:
            return by_value.hex(), as_encoded
    return (as_encoded,)


def _hash(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()


def _encode(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    try:
        return get_encoder().encode({"args": args, "kwargs": dict(sorted(kwargs.items()))})
    except Exception:
        return repr((args, kwargs)).encode(errors="backslashreplace")


class _Walk:
    """Hashes values whatever the order of their dicts and sets, and whichever of their parts are shared."""

    def __init__(self) -> None:
        #: Equal arguments could be encoded otherwise: in another order, or with equal parts as one object.
        self.has_many_encodings = False
        self._pickles = isinstance(get_encoder(), PickleEncoder)
        #: By id. The value is kept, so that no other gets its id.
        self._done: dict[int, tuple[object, bytes]] = {}
        self._met: set[bytes] = set()

    def digest(self, value: Any) -> bytes:
        if value is None or type(value) in (bool, int, float):
            return _hash(repr(value).encode())
        if id(value) not in self._done:
            self._done[id(value)] = value, _hash(self._content(value))
        digest = self._done[id(value)][1]
        if digest in self._met:
            self.has_many_encodings = True
        self._met.add(digest)
        return digest

    def _content(self, value: Any) -> bytes:
        kind = type(value)
        if isinstance(value, type | FunctionType):
            return f"{value.__module__} {value.__qualname__}".encode()
        if kind is str:
            content = value.encode(errors="surrogatepass")
        elif kind is bytes:
            content = value
        elif kind in (list, tuple):
            content = self._in_order(value)
        elif kind is dict:
            content = self._in_any_order(value.items())
        elif isinstance(value, set | frozenset):
            content = self.digest(getattr(value, "__dict__", None)) + self._in_any_order(value)
        else:
            content = self._as_pickle_sees(value) if self._pickles else _encode((value,), {})
        return f"{kind.__qualname__}:".encode() + bytes(content)

    def _as_pickle_sees(self, value: Any) -> bytes:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced.encode()
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        unordered = isinstance(value, dict) and not isinstance(value, OrderedDict)
        parts = (
            self._in_order((make, arguments, state)),
            self._in_order(items or ()),
            (self._in_any_order if unordered else self._in_order)(pairs or ()),
        )
        return b"".join(map(_hash, parts))

    def _in_order(self, values: Iterable[object]) -> bytes:
        return b"".join(map(self.digest, values))

    def _in_any_order(self, values: Iterable[object]) -> bytes:
        parts = sorted(map(self.digest, values))
        if len(parts) > 1:
            self.has_many_encodings = True
        return b"".join(parts)
