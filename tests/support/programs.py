"""Finds the programs that tests need. `python -m tests.support.programs` fetches the missing ones.

`FENCE_TEST_REDIS=oldest` has every test use the oldest supported Redis.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

SERVERS = Path(__file__).resolve().parents[2] / ".servers"
PYENV = Path(os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv")).absolute()


class MissingProgram(Exception):
    """A program is not installed, or could not be fetched."""


class Program(NamedTuple):
    executable: str
    #: The conda-forge package, installed into .servers/<name>.
    conda: str | None
    #: Debian's package.
    apt: str | None
    #: Where else to look: "PATH", or an absolute pattern of folders.
    folders: tuple[str, ...] = ("PATH",)
    #: The first major and minor version that will do, and the last.
    versions: tuple[tuple[int, int], tuple[int, int]] | None = None


PROGRAMS = {
    "redis": Program("redis-server", "redis-server", "redis-server", versions=((7, 0), (999, 0))),
    "oldest-redis": Program("redis-server", "redis-server=7.0", None, versions=((7, 0), (7, 0))),
    "valkey": Program("valkey-server", "valkey-server", "valkey-server"),
    "postgresql": Program("postgres", "postgresql", None, ()),
    "system-postgresql": Program("postgres", None, "postgresql", ("/usr/lib/postgresql/*/bin",)),
    "pgbouncer": Program("pgbouncer", None, "pgbouncer", ("/usr/sbin", "PATH")),
    # Not from the PATH: what Debian puts there switches to the user and the folders of the system's node.
    "rabbitmq": Program("rabbitmq-server", "rabbitmq-server", "rabbitmq-server", ("/usr/lib/rabbitmq/bin",)),
    "openssl": Program("openssl", "openssl", "openssl"),
    "python3.11": Program(
        "python3.11", "python=3.11", None, (f"{PYENV}/versions/3.11.*/bin", "PATH"), ((3, 11), (3, 11))
    ),
}


def _chosen(name):
    build = os.environ.get("FENCE_TEST_REDIS") or "newest"
    if build not in ("newest", "oldest"):
        raise ValueError(f"FENCE_TEST_REDIS is 'newest' or 'oldest', not {build!r}")
    return "oldest-redis" if (name, build) == ("redis", "oldest") else name


def _folders(name):
    yield SERVERS / name / "bin"
    for pattern in PROGRAMS[name].folders:
        yield from os.get_exec_path() if pattern == "PATH" else sorted(Path("/").glob(pattern[1:]))[::-1]


@cache
def _version(path):
    """The major and minor version. (0, 0) for what does not run, such as a pyenv shim of another version."""
    done = subprocess.run([path, "--version"], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    match = re.search(r"(\d+)\.(\d+)", done.stdout)
    return (int(match[1]), int(match[2])) if match and not done.returncode else (0, 0)


def find(name):
    """The path of one of PROGRAMS."""
    name = _chosen(name)
    program, problem = PROGRAMS[name], "is not installed"
    for folder in _folders(name):
        if found := shutil.which(program.executable, path=str(folder)):
            if not program.versions or program.versions[0] <= _version(found) <= program.versions[1]:
                return Path(found)
            problem = f"is not installed in a version that the tests take ({found} is another)"
    ways = ["run `make servers` with micromamba, mamba or conda on the PATH"] if program.conda else []
    ways += [f"install the system package {program.apt}"] if program.apt else []
    raise MissingProgram(f"{name} {problem}: {', or '.join(ways)}")


def is_installed(name):
    try:
        find(name)
    except MissingProgram:
        return False
    return True


def fetch(name, *, apt=False):
    """Install one of PROGRAMS, or raise MissingProgram with the reason that each source gave."""
    program = PROGRAMS[name]
    reasons = []
    for package, install in [(program.conda, _from_conda_forge), (program.apt, _from_apt if apt else _ask)]:
        if package:
            try:
                install(name, package)
                return find(name)
            except MissingProgram as error:
                reasons.append(str(error))
    raise MissingProgram("; ".join(reasons))


def _ask(name, package):
    raise MissingProgram(f"the system package {package} is installed only by `make servers FETCH=--apt`")


def _from_conda_forge(name, package):
    client = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)
    if client is None:
        raise MissingProgram("none of micromamba, mamba and conda is on the PATH")
    _run(client, "create", "-y", "-p", SERVERS / name, "--override-channels", "-c", "conda-forge", package)


def _from_apt(name, package):
    if not shutil.which("apt-get"):
        raise MissingProgram("there is no apt-get")
    if os.geteuid() != 0:
        raise MissingProgram(f"`apt-get install {package}` needs root")
    _run("apt-get", "update")
    with _services_stay_stopped():
        _run("apt-get", "install", "-y", "--no-install-recommends", "--no-upgrade", package)


@contextmanager
def _services_stay_stopped():
    """Debian's packages start their service, unless this script exits with 101."""
    policy = Path("/usr/sbin/policy-rc.d")
    if policy.exists():
        if subprocess.run([policy, "postgresql", "start"], capture_output=True).returncode != 101:
            raise MissingProgram(f"{policy} would let apt start a service")
        yield
        return
    policy.write_text("#!/bin/sh\nexit 101\n")
    try:
        policy.chmod(0o755)
        yield
    finally:
        policy.unlink()


def _run(*command):
    done = subprocess.run(
        command,
        env={**os.environ, "DEBIAN_FRONTEND": "noninteractive"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        last_lines = " ".join(done.stdout.strip().splitlines()[-3:])
        raise MissingProgram(f"{command[0]} {command[1]} failed: {last_lines}")


def main(argv=None):
    parser = argparse.ArgumentParser(description="Fetch the programs that tests need into .servers/.")
    parser.add_argument("--apt", action="store_true", help="also install system packages, which needs root")
    parser.add_argument(
        "--newest", action="store_true", help="fetch Redis and RabbitMQ even if this machine has its own"
    )
    arguments = parser.parse_args(argv)
    complete = True
    for name in [_chosen(name) for name in PROGRAMS if name != "oldest-redis"]:
        replace = arguments.newest and name in ("redis", "rabbitmq")
        if is_installed(name) and (not replace or SERVERS in find(name).parents):
            continue
        print(f"Fetching {name}...", flush=True)
        try:
            fetch(name, apt=arguments.apt)
        except MissingProgram as error:
            print(f"Could not get {name}: {error}", flush=True)
            complete = False
    if not complete:
        print("The tests that need a missing program are skipped. With CI set, they fail.", flush=True)
    return 1 if os.environ.get("CI") and not complete else 0


if __name__ == "__main__":
    sys.exit(main())
