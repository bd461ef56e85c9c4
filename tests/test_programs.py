"""How the tests find and fetch their servers, on machines that have more or less."""

import pytest

from tests.support import programs


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Installs a shell script on the PATH of a machine that has nothing else."""
    only_on_path = {name: each._replace(folders=("PATH",)) for name, each in programs.PROGRAMS.items()}
    monkeypatch.setattr(programs, "PROGRAMS", only_on_path)
    monkeypatch.setattr(programs, "SERVERS", tmp_path / ".servers")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.delenv("FENCE_TEST_REDIS", raising=False)

    def install(name, script):
        (path := tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    return install


def test_a_system_package_is_installed_only_on_request(machine, monkeypatch, capsys):
    installed = []
    monkeypatch.setattr(programs, "_from_apt", lambda name, package: installed.append(package))
    assert (programs.main([]), installed) == (0, [])
    assert "FETCH=--apt" in capsys.readouterr().out
    programs.main(["--apt"])
    assert "pgbouncer" in installed


def test_a_missing_program_fails_in_ci(machine, monkeypatch):
    monkeypatch.setenv("CI", "true")
    assert programs.main([]) == 1


@pytest.mark.parametrize(
    ("version", "build", "taken"),
    [("6.0.16", "", False), ("7.0.15", "", True), ("7.0.15", "oldest", True), ("8.8.0", "oldest", False)],
)
def test_the_machines_redis_is_taken_only_in_a_version_that_fits(machine, monkeypatch, version, build, taken):
    machine("redis-server", f"echo Redis server v={version} sha=00000000:0")
    monkeypatch.setenv("FENCE_TEST_REDIS", build)
    assert programs.is_installed("redis") is taken
