"""What lets an example start with one command: it runs the provider and a worker beside the example."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

from .provider import Provider


def require_servers():
    if missing := [name for name in ("DATABASE_URL", "REDIS_URL") if not os.environ.get(name)]:
        sys.exit(f"Set {' and '.join(missing)}. See examples/README.md.")


@contextmanager
def running(*modules):
    """Run the provider and `dramatiq MODULES`. Yields the provider, and a function that waits."""

    def wait_until(condition):
        while not condition():
            if worker.poll() is not None:
                sys.exit("The worker has stopped. Its log is above.")
            time.sleep(0.1)

    with Provider() as provider:
        command = [sys.executable, "-m", "dramatiq", *modules, "--processes", "1"]
        with subprocess.Popen(command, env={**os.environ, "PROVIDER_URL": provider.url}) as worker:
            try:
                yield provider, wait_until
            finally:
                worker.terminate()
