"""A project that sets the fence up in its settings and nowhere else."""

import json
import os
from dataclasses import asdict

from dramatiq_fence import Fence
from tests.support.app import CONFIG
from tests.support.notes import Notes

config = json.loads(os.environ[CONFIG])


def note(event):
    Notes(config["folder"]).add("event", **asdict(event))


INSTALLED_APPS = ["django_dramatiq", "tests.neighbours.django_project"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": os.path.join(config["folder"], "django.db"),
        "OPTIONS": {"transaction_mode": "IMMEDIATE", "timeout": 30},
    }
}
DRAMATIQ_BROKER = {
    "BROKER": "dramatiq.brokers.redis.RedisBroker",
    "OPTIONS": {"url": config["broker_url"]},
    "MIDDLEWARE": [
        "dramatiq.middleware.TimeLimit",
        "dramatiq.middleware.Callbacks",
        "dramatiq.middleware.Retries",
        "django_dramatiq.middleware.DbConnectionsMiddleware",
        config.get("admin", "django_dramatiq.middleware.AdminMiddleware"),
        Fence(listeners=[note], **config["fence"]) if config["fence"] else "dramatiq_fence.Fence",
    ],
}
DRAMATIQ_RESULT_BACKEND = {
    "BACKEND": "dramatiq.results.backends.redis.RedisBackend",
    "BACKEND_OPTIONS": {"url": config["broker_url"]},
}
