"""Procrastinate: one job for each call, which defers the next, and a periodic task for stalled jobs."""

import asyncio
import logging

import psycopg
from procrastinate import App, PsycopgConnector, SyncPsycopgConnector

from .job import GRACE, REPORT, SILENCE, THREADS, Settings, call

STORE = "postgres"
COMMAND = ["-c", f"import {__name__} as peer; peer.work()"]
READY = "The worker has booted."
FAST = {
    "update_heartbeat_interval": SILENCE / 3,
    "stalled_worker_timeout": SILENCE,
    "fetch_job_polling_interval": 1,
    "shutdown_graceful_timeout": GRACE / 2,
}


def build(settings, connector):
    app = App(connector=connector(conninfo=settings.url))

    @app.task(name="one_call", retry=5)
    async def one_call(number):
        await asyncio.to_thread(call, settings, number)
        if number < REPORT:
            await one_call.defer_async(number=number + 1)

    @app.task(name="noop")
    async def noop():
        pass

    # The manual's schedule is every ten minutes. A sixth field counts seconds.
    @app.periodic(cron="* * * * * */2" if settings.fast else "*/10 * * * *")
    @app.task(name="sweep", queueing_lock="sweep")
    async def sweep(timestamp):
        silence = {"seconds_since_heartbeat": SILENCE} if settings.fast else {}
        for stalled in await app.job_manager.get_stalled_jobs(**silence):
            await app.job_manager.retry_job(stalled)

    return app


class Client:
    def __init__(self, settings):
        self._app = build(settings, SyncPsycopgConnector).open()
        self._app.schema_manager.apply_schema()
        self._database = psycopg.connect(settings.url, autocommit=True)

    def send_job(self):
        self._app.tasks["one_call"].defer(number=1)

    def send_noops(self, count):
        self._app.tasks["noop"].batch_defer(*[{}] * count)
        self._database.execute("ANALYZE")  # As autovacuum would have, in a database that is not new.

    def held(self):
        query = (
            "SELECT count(*) FROM procrastinate_jobs WHERE status IN ('todo', 'doing') AND task_name <> %s"
        )
        return self._database.execute(query, ["sweep"]).fetchone()[0]

    def close(self):
        self._app.close()
        self._database.close()


def work():
    settings = Settings.of_this_worker()
    logging.basicConfig()
    app = build(settings, PsycopgConnector)

    async def run():
        async with app.open_async():
            print(READY, flush=True)
            await app.run_worker_async(concurrency=THREADS, **(FAST if settings.fast else {}))

    asyncio.run(run())
