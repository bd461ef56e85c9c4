"""Redis in the forms that production has: TLS, a Unix socket, Sentinel and Cluster."""

import ssl
from contextlib import ExitStack, contextmanager

import redis

from .notes import wait_until
from .programs import find
from .servers import HOST, RedisServer

PASSWORD, SENTINEL_PASSWORD = "s3cret-of-the-data", "s3cret-of-the-sentinel"
SERVICE = "jobs"
QUICK_SYNC = ["--repl-diskless-sync-delay", "0"]


def connect(spec):
    """The client that some JSON describes, so that a worker can be told which to make."""
    options = dict(spec)
    if ports := options.pop("sentinels", None):
        addresses = [(HOST, port) for port in ports]
        manager = redis.Sentinel(addresses, sentinel_kwargs={"password": SENTINEL_PASSWORD})
        return manager.master_for(SERVICE, **options)
    return (redis.RedisCluster if options.pop("cluster", False) else redis.Redis)(host=HOST, **options)


def admin(server, password=None):
    return redis.Redis(HOST, server.port, password=password, decode_responses=True, protocol=2)


class TlsRedis(RedisServer):
    """Speaks only TLS, and asks for a client certificate. One self-signed certificate serves for all."""

    def prepare(self):
        self.certificate, self.key = str(self.folder / "certificate.pem"), str(self.folder / "key.pem")
        request = f"req -x509 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:{HOST}"
        kind = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
        files = ["-keyout", self.key, "-out", self.certificate]
        self.run(find("openssl"), *request.split(), *kind.split(), *files)
        self.args += ["--port", 0, "--tls-port", self.port, "--tls-key-file", self.key]
        self.args += ["--tls-cert-file", self.certificate, "--tls-ca-cert-file", self.certificate]

    @property
    def options(self):
        return {"ssl_ca_certs": self.certificate, "ssl_certfile": self.certificate, "ssl_keyfile": self.key}

    @property
    def url(self):
        return f"rediss://{HOST}:{self.port}/0?" + "&".join(map("=".join, self.options.items()))

    def client(self, **options):
        return redis.Redis(HOST, self.port, ssl=True, **{"ssl_cert_reqs": ssl.CERT_REQUIRED, **options})


class UnixRedis(RedisServer):
    def prepare(self):
        self.path = str(self.folder / "redis.sock")
        self.args += ["--port", 0, "--unixsocket", self.path]

    @property
    def url(self):
        return f"unix://{self.path}?db=2"


class SentinelServer(RedisServer):
    ready_line = "+monitor"

    def __init__(self, primary, down_after):
        super().__init__()
        self.primary, self.down_after = primary, down_after

    def prepare(self):
        (self.folder / "sentinel.conf").write_text(
            f"bind {HOST}\n"
            f"port {self.port}\n"
            f"requirepass {SENTINEL_PASSWORD}\n"
            f"sentinel monitor {SERVICE} {HOST} {self.primary.port} 1\n"
            f"sentinel auth-pass {SERVICE} {PASSWORD}\n"
            f"sentinel down-after-milliseconds {SERVICE} {self.down_after}\n"
            f"sentinel failover-timeout {SERVICE} 5000\n"
        )

    def command(self):
        return [self.executable, "sentinel.conf", "--sentinel"]


class Sentinels:
    """A primary, its replica and a sentinel, all with passwords. Clients also list a dead sentinel."""

    def __init__(self, stack, down_after):
        args = ["--requirepass", PASSWORD, "--masterauth", PASSWORD, *QUICK_SYNC]
        self.primary = stack.enter_context(RedisServer(args=args))
        self.replica = stack.enter_context(RedisServer(args=[*args, "--replicaof", HOST, self.primary.port]))
        wait_until(lambda: "Finished with success" in self.replica.log, what="the replica")
        self.sentinel = stack.enter_context(SentinelServer(self.primary, down_after))
        wait_until(lambda: "+slave" in self.sentinel.log, what="the sentinel to find the replica")
        self.spec = {"sentinels": [self.sentinel.reserve_port(), self.sentinel.port], "password": PASSWORD}

    def fail_over(self):
        """Kill the primary, and wait for the sentinel to promote the replica."""
        self.primary.kill()
        wait_until(lambda: "+switch-master" in self.sentinel.log, 90, "the failover")


@contextmanager
def sentinels(down_after=60_000):
    with ExitStack() as stack:
        yield Sentinels(stack, down_after)


class ClusterNode(RedisServer):
    def prepare(self):
        self.bus_port = self.reserve_port()
        self.args += ["--cluster-enabled", "yes", "--cluster-port", self.bus_port, *QUICK_SYNC]
        self.args += ["--requirepass", PASSWORD, "--masterauth", PASSWORD]

    def ask(self, *command):
        """The reply as it came: redis-py parses some, and differently in each version."""
        with admin(self, PASSWORD) as client:
            client.response_callbacks.clear()
            return client.execute_command(*command)


class Cluster:
    """Three primaries with a password."""

    def __init__(self, stack):
        self._stack = stack
        self.nodes = []
        for first, last in (0, 5460), (5461, 10922), (10923, 16383):
            self.add_node().ask("CLUSTER", "ADDSLOTSRANGE", first, last)
        self.wait_until_all_report("cluster_state:ok")
        self.spec = {"cluster": True, "port": self.nodes[0].port, "password": PASSWORD}

    def add_node(self):
        node = self._stack.enter_context(ClusterNode())
        node.ask("CLUSTER", "SET-CONFIG-EPOCH", len(self.nodes) + 1)
        for other in self.nodes:
            node.ask("CLUSTER", "MEET", HOST, other.port, other.bus_port)
        self.nodes.append(node)
        return node

    def add_replica(self, primary):
        replica, primary_id = self.add_node(), primary.ask("CLUSTER", "MYID")
        self.wait_until_all_report("cluster_state:ok")
        replica.ask("CLUSTER", "REPLICATE", primary_id)
        wait_until(lambda: "Finished with success" in replica.log, what="the replica")
        return replica

    def wait_until_all_report(self, line):
        wait_until(lambda: all(line in node.ask("CLUSTER", "INFO") for node in self.nodes), 60, line)


@contextmanager
def cluster():
    with ExitStack() as stack:
        yield Cluster(stack)
