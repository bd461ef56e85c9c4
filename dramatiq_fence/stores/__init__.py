"""The stores, and choosing one by URL. Those that need a driver are imported only when asked for."""

from __future__ import annotations

import os
from importlib import import_module
from typing import Any

from ..compat.brokers import is_redis, lineage
from ..errors import SettingError
from .base import Store
from .memory import MemoryStore
from .sqlite import SQLiteStore, path_in_url
from .urls import refuse_unknown_parameters, split_url

CHOICES = (
    "redis://host:6379/0, rediss://..., unix:///path/redis.sock, postgresql://user@host/database, "
    "sqlite:///relative.db, sqlite:////absolute.db or memory://"
)
#: What to pass for the servers that other libraries have a scheme for, by a word in that scheme.
CLIENTS = {
    "sentinel": "a client in place of the URL: redis.Sentinel([(host, port)]).master_for(service)",
    "cluster": "a client in place of the URL: redis.RedisCluster(host, port)",
}
#: The module of each such store, which is also the name of its extra.
OPTIONAL = {"RedisStore": "redis", "PostgresStore": "postgres"}


def store_class(name: str) -> Any:
    if name not in OPTIONAL:
        return {"MemoryStore": MemoryStore, "SQLiteStore": SQLiteStore}[name]
    extra = OPTIONAL[name]
    try:
        return getattr(import_module(f".{extra}", __name__), name)
    except ImportError as error:
        raise ImportError(
            f"store: {name} needs the {extra} extra: pip install 'dramatiq-fence[{extra}]' ({error})"
        ) from error


def _optional(name: str, source: object) -> Store:
    store: Store = store_class(name)(source)
    return store


def default_store(broker: Any) -> Store:
    """The store of a fence that was given none."""
    if is_redis(broker):
        return open_store(broker.client)
    if ("dramatiq", "StubBroker") in lineage(broker):
        return MemoryStore()
    raise SettingError(f"Fence needs a store with a {type(broker).__name__}. Pass one of {CHOICES}.")


def open_store(store: object) -> Store:
    """The store that the `store` argument names."""
    if isinstance(store, Store):
        return store
    if isinstance(store, os.PathLike):
        return SQLiteStore(store)
    if not isinstance(store, str):
        # A client or a pool is known by its package, so that telling them apart imports neither.
        packages = {base.__module__.partition(".")[0] for base in type(store).__mro__}
        if not packages & {"redis", "psycopg_pool"}:
            raise SettingError(
                f"store: expected a store or a URL, not {type(store).__name__}. Use {CHOICES}."
            )
        return _optional("RedisStore" if "redis" in packages else "PostgresStore", store)
    scheme, rest = split_url(store)
    if scheme == "memory":
        refuse_unknown_parameters(scheme, rest, ())
        return MemoryStore()
    if scheme == "sqlite":
        return SQLiteStore(path_in_url(rest))
    if scheme in ("redis", "rediss", "valkey", "valkeys", "unix"):
        return _optional("RedisStore", store)
    if scheme.partition("+")[0] in ("postgres", "postgresql"):
        return _optional("PostgresStore", store)
    problem = f"{scheme}:// is not a known kind of URL" if scheme else "the text is not a URL"
    instead = next((client for word, client in CLIENTS.items() if word in scheme), CHOICES)
    raise SettingError(f"store: {problem}. Use {instead}.")
