"""Celery on Redis: a chain of one task for each call, acknowledged late."""

from celery import Celery, chain, signals
from redis import Redis

from .job import REPORT, SILENCE, THREADS, Settings, call

STORE = "redis"
COMMAND = ["-m", __name__]
READY = "The worker has booted."


def build(settings):
    app = Celery("compare", broker=settings.url, set_as_current=False)
    app.conf.update(task_acks_late=True, task_reject_on_worker_lost=True)
    if settings.fast:
        app.conf.broker_transport_options = {
            "visibility_timeout": SILENCE,
            "unacked_restore_interval": 1,
            "unacked_restore_throttle": 1,
        }
        app.conf.task_publish_retry_policy = {"max_retries": 120, "interval_step": 0.5, "interval_max": 1}

    @app.task(name="one_call", shared=False)
    def one_call(number):
        call(settings, number)

    @app.task(name="noop", shared=False)
    def noop():
        pass

    return app


class Client:
    def __init__(self, settings):
        self._app = build(settings)
        self._redis = Redis.from_url(settings.url)

    def send_job(self):
        one_call = self._app.tasks["one_call"]
        chain([one_call.si(number) for number in range(1, REPORT + 1)], app=self._app).delay()

    def send_noops(self, count):
        for _ in range(count):
            self._app.tasks["noop"].delay()

    def held(self):
        with self._redis.pipeline() as both:
            return sum(both.llen("celery").hlen("unacked").execute())

    def close(self):
        self._app.close()
        self._redis.close()


def work(settings):
    app = build(settings)
    app.set_default()
    signals.worker_ready.connect(lambda **_: print(READY, flush=True), weak=False)
    app.worker_main(["worker", f"--concurrency={THREADS}", f"--hostname={settings.worker}@localhost"])


if __name__ == "__main__":
    work(Settings.of_this_worker())
