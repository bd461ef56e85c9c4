"""How a test's job kills its own worker.

Jobs begin before a worker process tells the `dramatiq` command that it has booted. If it dies in between,
the command waits 30 seconds for that word before it logs anything or exits.
"""

import logging
import os
import signal

from .notes import wait_until

READY = "Worker process is ready"


class _Boot(logging.Handler):
    ended = False

    def emit(self, record):
        self.ended = self.ended or READY in str(record.msg)


_boot = _Boot()
logging.getLogger("dramatiq").addHandler(_boot)


def die():
    wait_until(lambda: _boot.ended, what="the worker to boot")
    os.kill(os.getpid(), signal.SIGKILL)
