"""What all versions of the job share: their settings, and the calls that they make."""

import json
import os
from http.client import HTTPConnection
from typing import NamedTuple

CALLS = 40
#: The job reports its end to the provider as a call of this number, which costs nothing.
REPORT = CALLS + 1
THREADS = 8
#: With the settings for fast recovery, every system takes a worker for dead after this many seconds.
SILENCE = 10
#: Seconds between a deploy's SIGTERM and its SIGKILL, as in `docker stop`.
GRACE = 10
VARIABLE = "COMPARE_SETTINGS"


class Settings(NamedTuple):
    url: str
    provider_port: int
    fast: bool = False
    #: Which way to write the job, where a module has several.
    variant: str = ""
    #: The fence's store, if it is not the broker's Redis.
    fence_url: str | None = None
    #: A worker that is started again has the same name, and the same folder.
    worker: str = ""

    @classmethod
    def of_this_worker(cls):
        return cls(*json.loads(os.environ[VARIABLE]))


def call(settings, number):
    """Make one call to the mock provider, and return its answer."""
    connection = HTTPConnection("127.0.0.1", settings.provider_port)
    try:
        connection.request("POST", f"/{settings.worker}/{number}")
        return connection.getresponse().read().decode()
    finally:
        connection.close()
