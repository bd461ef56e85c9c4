"""The commands and their options."""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Iterable

import click

from ..ledger import records
from . import changes, reports, text
from .app import App
from .doctor import examine
from .exits import FINDINGS, escaped
from .forecast import forecast
from .reports import Report

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
id_argument = click.argument("job_id", metavar="ID")


def _print(lines: Iterable[str]) -> None:
    # Not click.echo, which flushes each of what may be a million lines.
    sys.stdout.writelines(escaped(line) + "\n" for line in lines)
    sys.stdout.flush()


def _report(as_json: bool, report: Report, lines: Iterable[str]) -> None:
    _print([json.dumps(report)] if as_json else lines)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--path", "-P", "paths", metavar="DIR", multiple=True, default=["."], help="Where to import APP from."
)
@click.option(
    "--timeout",
    metavar="MS",
    type=click.IntRange(1, 3_600_000),
    default=5000,
    show_default=True,
    help="Milliseconds for each call to the store or the broker.",
)
@click.version_option(package_name="dramatiq-fence")
@click.argument("app")
@click.pass_context
def main(context: click.Context, app: str, paths: tuple[str, ...], timeout: int) -> None:
    """Find out why a job ran, or did not.

    APP names the broker as it does for the dramatiq command: tasks, tasks:broker or tasks:setup.

    Exit codes: 0 done, 2 wrong usage or APP, 3 no such record, 4 refused, 5 the store or the broker
    cannot be used, 6 doctor found something.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    context.obj = App(app, paths, timeout / 1000)


@main.command()
@json_option
@click.pass_obj
def status(app: App, as_json: bool) -> None:
    """Show the workers, and count the jobs in progress."""
    with app.session() as session:
        report = app.about | reports.status(session)
    _report(as_json, report, text.status(report))


@main.command()
@id_argument
@click.option("--values", is_flag=True, help="Add the arguments, result, error text and steps' values.")
@json_option
@click.pass_obj
def show(app: App, job_id: str, values: bool, as_json: bool) -> None:
    """Tell a job's story, and what a delivery would do now.

    ID is a message id, or a key from `list --json`.
    """
    with app.session() as session:
        found = reports.find(app, session, job_id)
        report = found.summary | reports.story(session, found, values=values)
    report["deliveries"] = forecast(found, app.site.settings)
    _report(as_json, report, text.job(report))


@main.command("list")
@click.option("--state", "states", multiple=True, type=click.Choice(reports.STATES), help="May be repeated.")
@click.option("--actor", "actors", multiple=True, metavar="NAME", help="May be repeated.")
@click.option("--unsettled", is_flag=True, help="Only jobs in progress. This reads no other record.")
@json_option
@click.pass_obj
def list_jobs(
    app: App, states: tuple[str, ...], actors: tuple[str, ...], unsettled: bool, as_json: bool
) -> None:
    """List jobs, one to a line and in no order."""
    with app.session() as session:
        jobs = reports.unsettled_jobs(session) if unsettled else reports.every_job(session)
        chosen = (
            job
            for job in (found.summary for found in jobs)
            if (not states or job["state"] in states) and (not actors or job["actor_name"] in actors)
        )
        _print(map(json.dumps, chosen) if as_json else text.jobs(chosen))


@main.command()
@id_argument
@json_option
@click.pass_obj
def retry(app: App, job_id: str, as_json: bool) -> None:
    """Send a stalled job again, with its stalls at zero."""
    with app.session() as session:
        found = reports.find(app, session, job_id)
    changes.retry(app, found)
    _report(as_json, found.summary, [f"Sent {job_id} again."])


@main.command()
@id_argument
@click.option("--force", is_flag=True, help="Also if it is unsettled. Nobody rescues the job then.")
@json_option
@click.pass_obj
def forget(app: App, job_id: str, force: bool, as_json: bool) -> None:
    """Delete a job's record, so that a delivery runs it again.

    Its steps and its hold on an idempotency key go too.
    """
    with app.session() as session:
        found = reports.find(app, session, job_id)
        changes.forget(session, found, force=force)
        _report(as_json, found.summary, [f"Forgot {job_id}. Any copy of its message will now run."])
        if records.find(session, job_id)[1].entry:
            click.echo("Another job with this message id still has its record.", err=True)


@main.command()
@click.option("--sql", is_flag=True, help="Print the script, and connect to nothing.")
@json_option
@click.pass_obj
def migrate(app: App, sql: bool, as_json: bool) -> None:
    """Create or upgrade the store's schema."""
    store = app.site.store
    script = store.migration_sql()
    report = {"store": store.location, "sql": script}
    if sql and not as_json:
        click.echo(script or "-- This store has no schema.")
        return
    if not sql:
        with app.session():
            store.migrate()
    verdict = "is up to date" if script else "has no schema, so there is nothing to do"
    _report(as_json, report, [f"The store {store.location} {verdict}."])


@main.command()
@json_option
@click.pass_obj
def doctor(app: App, as_json: bool) -> None:
    """Check the store, the broker and the settings."""
    checks = {name: [finding._asdict() for finding in findings] for name, findings in examine(app).items()}
    report: Report = {**app.about, "checks": checks}
    _report(as_json, report, text.doctor(report))
    if any(checks.values()):
        sys.exit(FINDINGS)
