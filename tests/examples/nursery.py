"""Forks a `dramatiq` command for each line of its input, so that a new worker costs no imports.

A line of JSON with a log's path and arguments gets a pid, and a pid gets that command's exit code or null.
It loads libraries only. Each worker imports its application itself, and so has a broker id of its own.
"""

import gc
import json
import multiprocessing
import os
import sys
from importlib import import_module

from dramatiq import cli

LIBRARIES = ["dramatiq.brokers.redis", "dramatiq_fence.stores.postgres", "http.server", "urllib.request"]
DJANGO = [
    "django.core.management",
    "django.db.backends.postgresql.base",
    "django.db.backends.postgresql.compiler",
    "django.urls",
    "django.utils.log",
    "django_dramatiq.apps",
]


def run_command(log_path, arguments):
    os.setsid()
    # As in a new interpreter. The fence tells one command's processes from another's by this key.
    multiprocessing.current_process().authkey = os.urandom(32)
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.exit(cli.main(cli.make_argument_parser().parse_args(arguments)))


def main():
    for name in LIBRARIES + (DJANGO if "DJANGO_SETTINGS_MODULE" in os.environ else []):
        import_module(name)
    gc.freeze()  # A collection in a child would copy every page that it shares with this process.
    multiprocessing.set_start_method("fork")
    commands, exit_codes = {}, {}
    for line in sys.stdin:
        request = json.loads(line)
        if isinstance(request, int):
            if request in commands and commands[request].exitcode is not None:
                exit_codes[request] = commands[request].exitcode
                commands.pop(request).close()  # Or hundreds of kills would use up the file descriptors.
            answer = None if request in commands else exit_codes[request]
        else:
            command = multiprocessing.Process(target=run_command, args=request)
            command.start()
            commands[answer := command.pid] = command
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
