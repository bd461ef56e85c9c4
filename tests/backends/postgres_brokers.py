"""The three brokers that keep one row per message id, each on an empty database."""

import json
from importlib import import_module

import psycopg
import pytest
from dramatiq import Message

from tests.support.notes import wait_until

PACKAGES = ["dramatiq_pg", "dramatiq_postgres", "iddqueue"]


class Queue:
    """The broker's table, as an operator sees it."""

    def __init__(self, package, url, schema="dramatiq", prefix=""):
        pytest.importorskip(package)  # dramatiq-pg needs Dramatiq 1, and the other two need Dramatiq 2.
        self.package, self.url = package, url
        self.table = f'"{schema}"."{prefix}queue"'
        self.run(import_module(f"{package}.schema").generate_init_sql(schema, prefix))

    def run(self, statement, parameters=None):
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else None

    def messages(self, *states):
        query = f"SELECT message FROM {self.table} WHERE state::text = ANY(%s) ORDER BY mtime"
        return [Message.decode(json.dumps(row[0]).encode()) for row in self.run(query, [list(states)])]

    def waiting(self):
        return self.messages("queued", "consumed")

    def letters(self):
        return self.messages("rejected")

    def drain(self):
        wait_until(lambda: not self.waiting(), what="the queue to be empty", every=0.1)

    def let_go(self):
        """Do to the fetched messages what the loss of their consumers' connections does."""
        if self.package == "dramatiq_postgres":  # As its reaper does, when a worker's heartbeat is late.
            self.run(f"UPDATE {self.table} SET state = 'queued', worker_id = NULL WHERE state = 'consumed'")
            return
        assert self.run(
            "SELECT pg_terminate_backend(pid, 5000) FROM (SELECT DISTINCT pid FROM pg_locks"
            " WHERE objsubid = 1 AND locktype = 'advisory' AND database = (SELECT oid FROM pg_database"
            " WHERE datname = current_database())) AS holders"
        )
