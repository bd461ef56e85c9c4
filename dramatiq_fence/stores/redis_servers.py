"""Reaching Redis in its forms (one server, Sentinel, Cluster) over connections of our own."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from redis import Redis, RedisCluster, Sentinel
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.connection import Connection, SSLConnection, UnixDomainSocketConnection, parse_url
from redis.retry import Retry
from redis.sentinel import SentinelConnectionPool

from ..errors import SettingError
from .urls import split_url

Command = tuple[Any, ...]

#: What is taken over from a client, beside its TLS settings: where the server is and who we are to it.
SETTINGS = {"host", "port", "path", "db", "username", "password", "credential_provider", "client_name"}
SCHEMES = {"redis": "redis", "rediss": "rediss", "valkey": "redis", "valkeys": "rediss", "unix": "unix"}
# A socket's timeout covers a whole sendall, so a large value goes out in pieces.
PIECE = 1 << 20


class Wire(Protocol):
    def send(self, commands: Sequence[Command]) -> list[Any]:
        """The raw RESP2 replies, from one round trip per node."""

    def scan(self, pattern: str) -> Iterator[list[bytes]]: ...

    def memory_info(self) -> list[dict[str, Any]]: ...

    def close(self) -> None: ...


def _settings(kwargs: dict[str, Any], connection_class: type | None) -> dict[str, Any]:
    tls = bool(kwargs.get("ssl")) or issubclass(connection_class or Connection, SSLConnection)
    wanted = [name for name in kwargs if name in SETTINGS or (tls and name.startswith("ssl_"))]
    return {name: kwargs[name] for name in wanted if kwargs[name] is not None} | (
        {"ssl": True} if tls else {}
    )


def _pool_settings(pool: Any) -> dict[str, Any]:
    return _settings(pool.connection_kwargs, pool.connection_class)


@dataclass(frozen=True)
class Server:
    """How to reach a server, as plain data."""

    settings: dict[str, Any] = field(repr=False)
    #: The addresses of some nodes of a Cluster.
    nodes: list[tuple[str, int]] = field(default_factory=list)
    #: With Sentinel: the service's name, and the settings for each sentinel.
    service: str = ""
    sentinels: list[dict[str, Any]] = field(default_factory=list, repr=False)
    min_other_sentinels: int = 0

    @classmethod
    def of(cls, source: object) -> Server:
        if isinstance(source, str):
            return cls._of_url(source)
        if isinstance(source, RedisCluster):
            nodes = [(node.host, node.port) for node in source.get_nodes()]
            kwargs = source.get_connection_kwargs()
            settings = _settings(kwargs, kwargs.get("connection_class"))
            if remap := source.nodes_manager.address_remap:
                settings["address_remap"] = remap
            return cls({k: v for k, v in settings.items() if k not in ("host", "port")}, nodes)
        if not isinstance(source, Redis):
            kind = f"{type(source).__module__}.{type(source).__name__}"
            raise SettingError(f"store: expected a URL, a redis.Redis or a redis.RedisCluster, not {kind}.")
        pool = source.connection_pool
        if isinstance(pool, SentinelConnectionPool):
            manager = pool.sentinel_manager
            sentinels = [_pool_settings(client.connection_pool) for client in manager.sentinels]
            return cls(_pool_settings(pool), [], pool.service_name, sentinels, manager.min_other_sentinels)
        if not any(base.__module__.startswith("redis.") for base in pool.connection_class.__mro__) or (
            pool.connection_class.__module__.startswith("fakeredis")
        ):
            raise SettingError('store: this Redis client talks to no real server. Pass store="memory://".')
        return cls(_pool_settings(pool))

    @classmethod
    def _of_url(cls, url: str) -> Server:
        scheme, rest = split_url(url)
        if scheme not in SCHEMES:
            raise SettingError(f"store: a Redis URL starts with one of {', '.join(SCHEMES)}, then ://.")
        try:
            kwargs = dict(parse_url(f"{SCHEMES[scheme]}://{rest}"))
        except ValueError:
            kwargs = {}  # The parser's own message can quote a part of the password.
        authority = rest.partition("/")[0].partition("?")[0].partition("#")[0]
        if not kwargs or (scheme != "unix" and "@" in rest.partition("?")[0] and "@" not in authority):
            raise SettingError(
                "store: the Redis URL cannot be read. Write redis://user:password@host:port/db, "
                "and percent-encode any of / ? # @ in the password."
            )
        return cls(_settings(kwargs, kwargs.get("connection_class")))

    @property
    def clustered(self) -> bool:
        return bool(self.nodes)

    @property
    def location(self) -> str:
        settings = self.settings
        if self.nodes:
            return "redis+cluster://{}:{}".format(*min(self.nodes))
        address = f"{settings.get('host', 'localhost')}:{settings.get('port', 6379)}"
        scheme = "redis+sentinel" if self.service else "unix" if "path" in settings else "redis"
        return f"{scheme}://{self.service or settings.get('path', address)}/{settings.get('db', 0)}"

    def recipe(self) -> Any:
        try:
            return json.loads(json.dumps(vars(self)))
        except TypeError:
            raise SettingError(
                'renewal="process" cannot hand this Redis client\'s settings to another process, as they '
                "hold objects such as a credential provider. Give the store as a URL."
            ) from None

    def connect(self, timeout: float) -> Wire:
        # The caller repeats a failed call. A retry in here would only hide the fault past its timeout.
        ours = {
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "retry": Retry(NoBackoff(), 0),
            "protocol": 2,
        }
        if self.nodes:
            return _Cluster(self.nodes, self.settings | ours)
        return _Single(self.settings | ours | (self._ask_sentinels(ours) if self.service else {}))

    def _ask_sentinels(self, ours: dict[str, Any]) -> dict[str, Any]:
        manager = Sentinel([], self.min_other_sentinels)
        clients = [Redis(**settings | ours) for settings in self.sentinels]
        manager.sentinels = list(clients)
        try:
            host, port = manager.discover_master(self.service)
        except Exception as error:
            # redis-py's message lists each sentinel's client, which some versions print whole.
            raise ConnectionError(f"no sentinel names a primary for {self.service!r}") from type(error)()
        finally:
            for client in clients:
                client.close()
        # The one that answered is asked first next time.
        self.sentinels.insert(0, self.sentinels.pop(clients.index(manager.sentinels[0])))
        return {"host": host, "port": port}


class _Single:
    """One bare connection: a client's layers cost more CPU than all else that the fence does for a job."""

    def __init__(self, settings: dict[str, Any]) -> None:
        tls = settings.pop("ssl", False)
        kind: Any = UnixDomainSocketConnection if "path" in settings else SSLConnection if tls else Connection
        self._connection: Any = kind(**settings)

    def send(self, commands: Sequence[Command]) -> list[Any]:
        connection = self._connection
        packed = b"".join([part for command in commands for part in connection.pack_command(*command)])
        view = memoryview(packed)
        connection.send_packed_command([view[at : at + PIECE] for at in range(0, len(view), PIECE)], False)
        return [connection.read_response() for _ in commands]

    def scan(self, pattern: str) -> Iterator[list[bytes]]:
        cursor = None
        while cursor != b"0":
            [(cursor, names)] = self.send([("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000)])
            yield names

    def memory_info(self) -> list[dict[str, Any]]:
        [text] = self.send([("INFO", "memory")])
        return [dict(line.split(":", 1) for line in text.decode().splitlines() if ":" in line)]

    def close(self) -> None:
        self._connection.disconnect()


class _Cluster:
    def __init__(self, nodes: list[tuple[str, int]], settings: dict[str, Any]) -> None:
        self._client: Any = RedisCluster(
            startup_nodes=[ClusterNode(host, port) for host, port in nodes],
            require_full_coverage=False,
            **settings,
        )

    def send(self, commands: Sequence[Command]) -> list[Any]:
        client = self._client
        # Without its callbacks the client hands replies over as they came.
        for node in client.get_nodes():
            client.get_redis_connection(node).response_callbacks.pop("HSCAN", None)
        pipeline = client.pipeline()
        for command in commands:
            pipeline.execute_command(*command)
        # Left to raise by itself, the pipeline would quote the command, with the job's arguments in it.
        replies: list[Any] = pipeline.execute(raise_on_error=False)
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies

    def scan(self, pattern: str) -> Iterator[list[bytes]]:
        for node in self._client.get_primaries():
            cursor = None
            while cursor != 0:
                cursor, names = self._client.get_redis_connection(node).scan(cursor or 0, pattern, 1000)
                yield names

    def memory_info(self) -> list[dict[str, Any]]:
        return [
            self._client.get_redis_connection(node).info("memory") for node in self._client.get_primaries()
        ]

    def close(self) -> None:
        with suppress(Exception):
            self._client.close()
