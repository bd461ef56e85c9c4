"""Two CLI workers under load, while their store fails over, restarts or turns read-only."""

from collections import Counter

import psycopg
import pytest

from tests.support import topologies
from tests.support.notes import wait_until
from tests.support.servers import PgBouncer, PostgresServer

JOBS = 300
#: Long enough that a busy machine costs no lease. The tests that are about losing one wait for that.
PATIENT = {"lease_ttl": 8000}


def start_load(fleet):
    """Returns in the thick of it. One job is held mid-run until `finish_load`."""
    for worker in [fleet.worker(wait=False) for _ in range(2)]:
        worker.wait_ready()
    fleet.send("held", [["gate", "finish"]])
    fleet.notes.wait("start")
    # All are queued before any ends, so the fault meets a full queue however slow the sender is.
    for number in range(JOBS - 1):
        fleet.send(f"job-{number}", [["gate", "load"], ["sleep", 0.05]])
    fleet.notes.open_gate("load")
    fleet.notes.wait("end", count=20)


def wait_for_the_outage(fleet):
    fleet.wait_event("store_unavailable")
    assert fleet.notes.count("end") < JOBS - 1


def finish_load(fleet):
    """Checks that no job is lost or failed. Returns those that ran to their end more than once."""
    fleet.notes.open_gate("finish")
    wait_until(lambda: len({note["job"] for note in fleet.notes.of("on_success")}) == JOBS, 90, "every job")
    fleet.drain(60)
    assert fleet.notes.count("on_failure") == 0
    assert fleet.dead_letters() == []
    assert all(worker.running for worker in fleet.workers)
    ends = Counter(note["job"] for note in fleet.notes.of("end"))
    assert len(ends) == JOBS
    return [job for job, count in ends.items() if count > 1]


@pytest.mark.parametrize("role", ["store", "broker-and-store"])
def test_a_sentinel_failover_loses_no_job(make_fleet, role):
    with topologies.sentinels(down_after=2000) as servers:
        if role == "store":
            fleet = make_fleet(fence={"store": servers.spec, **PATIENT})
        else:
            fleet = make_fleet(servers.spec, fence=PATIENT)
        start_load(fleet)
        servers.fail_over()
        wait_for_the_outage(fleet)
        # Only a job whose writes were on their way to the replica may run twice.
        assert len(finish_load(fleet)) <= 8
        with topologies.admin(servers.replica, topologies.PASSWORD) as promoted:
            assert len(promoted.keys("fence:1:*")) >= JOBS
    assert not any("s3cret" in worker.log for worker in fleet.workers)


@pytest.mark.parametrize(
    ("how", "pooled", "says"),
    [
        ("stop", False, "database system was shut down"),
        ("kill", False, "automatic recovery in progress"),
        ("kill", True, "automatic recovery in progress"),
    ],
    ids=["clean", "crash", "crash-behind-pgbouncer"],
)
def test_a_postgresql_restart_loses_no_job_and_repeats_none(make_fleet, how, pooled, says):
    with PostgresServer() as server, PgBouncer(server) if pooled else server as front:
        fleet = make_fleet(fence={"store": front.url, "lease_ttl": 3000})
        start_load(fleet)
        getattr(server, how)()
        wait_for_the_outage(fleet)
        fleet.wait_event("lease_lost", count=2)
        server.start()
        assert says in server.log
        assert finish_load(fleet) == []
        assert fleet.notes.count("on_success") == JOBS


def test_a_database_that_turns_read_only_and_back_loses_no_job_and_repeats_none(make_fleet):
    with PostgresServer() as server, psycopg.connect(server.url, autocommit=True) as admin:

        def set_read_only(value):
            admin.execute(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
            admin.execute("SELECT pg_reload_conf()")

        fleet = make_fleet(fence={"store": server.url, **PATIENT})
        start_load(fleet)
        set_read_only("on")
        wait_for_the_outage(fleet)
        assert "read-only" in fleet.events("store_unavailable")[0]["detail"]
        set_read_only("off")
        assert finish_load(fleet) == []
        assert fleet.notes.count("on_success") == JOBS
