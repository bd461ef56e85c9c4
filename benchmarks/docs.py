"""Putting measured tables into the docs."""

import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

from tests.support.servers import PostgresServer, RedisServer


def markdown_table(rows):
    head, *body = rows
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [head, ["---"] * len(head), *body])


def _version_of(program):
    output = subprocess.run([program, "--version"], capture_output=True, text=True, check=True).stdout
    return re.search(r"\d+(\.\d+)+", output)[0]


def machine(with_postgres):
    cpuinfo = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else []
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    software = [
        f"Python {platform.python_version()}",
        f"Dramatiq {version('dramatiq')}",
        f"redis-py {version('redis')}",
        f"Redis {_version_of(RedisServer().executable)}",
    ]
    if with_postgres:
        software.append(f"PostgreSQL {_version_of(PostgresServer().bin / 'postgres')}")
    return (
        f"Measured on {os.cpu_count()} cores ({models[0] if models else platform.machine()}), "
        f"{memory:.0f} GiB, {platform.system()}, with {', '.join(software)}."
    )


def write_section(page, name, text):
    """Replace what stands between the comments `<!-- name -->` and `<!-- /name -->`."""
    before, begin, rest = page.read_text().partition(f"<!-- {name} -->")
    _, end, after = rest.partition(f"<!-- /{name} -->")
    if not (begin and end):
        raise ValueError(f"{page} has no section {name!r}")
    page.write_text(f"{before}{begin}\n\n{text}\n\n{end}{after}")
