"""Finds the server programs that tests need. `python -m tests.support.programs` fetches the missing ones."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

SERVERS = Path(__file__).resolve().parents[2] / ".servers"


class MissingProgram(Exception):
    """A server program is not installed, or could not be fetched."""


class Program(NamedTuple):
    executable: str
    #: The conda-forge package, installed into .servers/<name>.
    conda: str | None
    apt: str | None
    #: Where a distribution puts it, as a pattern below the root. None: on the PATH.
    folder: str | None = None


PROGRAMS = {
    "redis": Program("redis-server", "redis-server", "redis-server"),
    "valkey": Program("valkey-server", "valkey-server", "valkey-server"),
    "postgresql": Program("postgres", "postgresql", None),
    "system-postgresql": Program("postgres", None, "postgresql", "usr/lib/postgresql/*/bin"),
    "pgbouncer": Program("pgbouncer", None, "pgbouncer", "usr/sbin"),
    "rabbitmq": Program("rabbitmq-server", "rabbitmq-server", "rabbitmq-server", "usr/lib/rabbitmq/bin"),
}


def find(name):
    """The path of one of PROGRAMS."""
    program = PROGRAMS[name]
    folders = [SERVERS / name / "bin"]
    if program.folder:
        folders += sorted(Path("/").glob(program.folder), reverse=True)
    elif program.apt:  # Without one, it stands for conda-forge's build and no other.
        folders += os.get_exec_path()
    found = shutil.which(program.executable, path=os.pathsep.join(map(str, folders)))
    if found is None:
        raise MissingProgram(f"{name} is not installed: run `python -m tests.support.programs`")
    return Path(found)


def is_installed(name):
    try:
        find(name)
    except MissingProgram:
        return False
    return True


def fetch(name):
    """Install one of PROGRAMS, or raise MissingProgram with the reason that each source gave."""
    program = PROGRAMS[name]
    reasons = []
    for package, install in [(program.conda, _from_conda_forge), (program.apt, _from_apt)]:
        if package:
            try:
                install(name, package)
                return find(name)
            except MissingProgram as error:
                reasons.append(str(error))
    raise MissingProgram("; ".join(reasons))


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


def main():
    complete = True
    for name in PROGRAMS:
        if is_installed(name):
            continue
        print(f"Fetching {name}...", flush=True)
        try:
            fetch(name)
        except MissingProgram as error:
            print(f"Could not get {name}, so its tests cannot run: {error}", flush=True)
            complete = False
    return 1 if os.environ.get("CI") and not complete else 0


if __name__ == "__main__":
    sys.exit(main())
