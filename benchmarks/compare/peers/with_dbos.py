"""DBOS: a queued workflow with one step for each call. It has no Conductor key, and exports no telemetry."""

import os
import signal
import threading

import psycopg
from dbos import DBOS, DBOSClient, run_dbos_database_migrations

from .job import GRACE, REPORT, Settings, call

STORE = "postgres"
COMMAND = ["-m", __name__]
READY = "The worker has booted."
NAME = QUEUE = "compare"


class Client:
    def __init__(self, settings):
        run_dbos_database_migrations(settings.url)
        self._client = DBOSClient(system_database_url=settings.url, application_name=NAME)
        self._database = psycopg.connect(settings.url, autocommit=True)

    def send_job(self):
        self._client.enqueue({"queue_name": QUEUE, "workflow_name": "all_calls"})

    def send_noops(self, count):
        for _ in range(count):
            self._client.enqueue({"queue_name": QUEUE, "workflow_name": "noop"})
        self._database.execute("ANALYZE")  # As autovacuum would have, in a database that is not new.

    def held(self):
        query = "SELECT count(*) FROM dbos.workflow_status WHERE status IN ('ENQUEUED', 'PENDING')"
        return self._database.execute(query).fetchone()[0]

    def close(self):
        self._client.destroy()
        self._database.close()


def work(settings):
    DBOS(
        config={
            "name": NAME,
            "system_database_url": settings.url,
            "executor_id": settings.worker,
            "application_version": "1",
            "enable_otlp": False,
        }
    )

    @DBOS.step()
    def one_call(number):
        return call(settings, number)

    @DBOS.workflow(name="all_calls")
    def all_calls():
        for number in range(1, REPORT + 1):
            one_call(number)

    @DBOS.workflow(name="noop")
    def noop():
        pass

    told_to_stop = threading.Event()
    if settings.fast:
        signal.signal(signal.SIGTERM, lambda *_: told_to_stop.set())
    DBOS.launch()
    DBOS.register_queue(QUEUE, **({"polling_interval_sec": 0.1} if settings.fast else {}))
    print(READY, flush=True)
    told_to_stop.wait()
    DBOS.destroy(workflow_completion_timeout_sec=GRACE // 2)
    os._exit(0)  # An unfinished workflow's thread would keep the process until SIGKILL, and do no work.


if __name__ == "__main__":
    work(Settings.of_this_worker())
