"""Long jobs under Harness."""

import importlib.util
import os
import subprocess
import sys
from datetime import timedelta

import dramatiq
import psycopg
import pytest

from dramatiq_fence.testing import Harness
from tests.support.fleet import ROOT

from . import orms
from .local import App

FAULTS = pytest.mark.parametrize("fault", ["crash", "lose_lease", "deploy"])


@FAULTS
@pytest.mark.parametrize(
    ("point", "resumed_at"),
    [({"after_checkpoint": 1}, 1), ({"after_checkpoint": 2}, 2), ({"after_send": "row 2"}, 1)],
    ids=str,
)
def test_a_fault_strikes_after_a_checkpoint_or_a_send(app, fault, point, resumed_at):
    starts = []

    async def body(run):
        starts.append(run.progress)
        for row in range((run.progress or 0) + 1, 4):
            await run.send(f"row {row}", app.child.message(row))
            run.check()
            await run.checkpoint(row)
            run.check()

    with Harness(app.broker) as harness:
        getattr(harness, fault)(app.job(body, drain_timeout=0), **point)
    assert (starts, app.successes, app.errors) == ([None, resumed_at], [None], [])
    assert sorted(app.children) == [(1,), (2,), (3,)]


def test_snoozes_and_delays_take_no_time(app):
    async def body(run):
        await run.checkpoint((run.progress or 0) + 1)
        if run.progress <= 30:
            run.snooze(timedelta(days=2))
        group = dramatiq.group([app.child.message("member")], broker=app.broker)
        group.add_completion_callback(app.child.message("all done"))
        await run.send("later", group, delay=timedelta(days=1))
        return run.progress

    with Harness(app.broker) as harness:
        harness.deliver_twice(app.job(body, max_retries=0))
    assert (app.successes, app.errors, harness.event_names.count("job_snoozed")) == ([31], [], 30)
    assert app.children == [("member",), ("all done",)]


def test_a_fault_waits_for_its_point_through_snoozes(app):
    async def body(run):
        if run.number < 3:
            run.snooze(60_000)
        await run.send("receipt", app.child.message("receipt"))
        return run.stalls

    with Harness(app.broker) as harness:
        harness.crash(app.job(body), after_send="receipt")
    assert (app.successes, app.children) == ([1], [("receipt",)])


@pytest.mark.parametrize(
    "point", [{"after_checkpoint": 2}, {"after_send": "other"}, {"after_commit": 1}], ids=str
)
def test_a_fault_whose_point_never_comes_fails_the_test(point):
    async def body(run):
        await run.checkpoint(1)
        await run.step("other", lambda: None)

    app = App()
    with Harness(app.broker) as harness, pytest.raises(AssertionError, match="did not happen"):
        harness.crash(app.job(body), **point)


@FAULTS
@pytest.mark.parametrize("commit", [1, 3])
@pytest.mark.parametrize("kind", ["Session", "AsyncSession", "psycopg"])
def test_a_fault_strikes_after_a_commit(shared_postgres_url, kind, fault, commit):
    async def body(run):
        async with orms.opened(kind, shared_postgres_url) as orm:
            for row in range((run.progress or 0) + 1, 4):
                async with run.transaction(orm.db, final=row == 3) as block:
                    await orm.add(str(row))
                    await run.send(f"row {row}", app.child.message(row))
                    block.progress = block.result = row
                run.check()

    orms.require(kind)
    app = App(is_async=kind.startswith("Async"))
    with psycopg.connect(shared_postgres_url, autocommit=True) as db, Harness(app.broker) as harness:
        db.execute(orms.SCHEMA)
        getattr(harness, fault)(app.job(body, drain_timeout=0), after_commit=commit)
        assert db.execute("SELECT name FROM orders ORDER BY id").fetchall() == [("1",), ("2",), ("3",)]
    assert (app.errors, app.successes, len(app.runs)) == ([], [3], 2 if commit == 1 else 1)
    assert sorted(app.children) == [(1,), (2,), (3,)]


@pytest.mark.parametrize("kind", ["Session", "Connection", "AsyncSession", "psycopg"])
def test_a_savepoint_that_rolls_back_takes_its_send_with_it_as_in_production(shared_postgres_url, kind):
    async def body(run):
        async with orms.opened(kind, shared_postgres_url) as orm, run.transaction(orm.db):
            async with orm.rolled_back():
                await run.send("undone", app.child.message("undone"))
            await run.send("kept", app.child.message("kept"))

    orms.require(kind)
    app = App(is_async=kind.startswith("Async"))
    with Harness(app.broker) as harness:
        harness.run(app.job(body))
    assert (app.errors, app.children) == ([], [("kept",)])


@pytest.mark.parametrize("database", ["postgresql", "sqlite3"])
def test_a_projects_own_tests_pass_on_pytest_djangos_database(request, database):
    # Only the subprocess imports the plugin.
    if not importlib.util.find_spec("pytest_django"):
        pytest.skip("pytest-django is not installed")
    port = request.getfixturevalue("postgres_server").port if database == "postgresql" else ""
    env = os.environ | {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "SHOP_ENGINE": database,
        "SHOP_PORT": str(port),
    }
    project = ["--ds=tests.attempt.shop.settings", "tests/attempt/shop/its_own_tests.py"]
    plugins = ["-p", "pytest_django.plugin", "-p", "no:cacheprovider", "-o", "addopts=", "--noconftest"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", *plugins, *project]
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
