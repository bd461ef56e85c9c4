"""Lost leases and dead workers, with CLI workers on a real Redis."""

import time

import pytest
from dramatiq.results import ResultFailure

from tests.support.fleet import TTL
from tests.support.notes import wait_until

GATE = [["gate", "go"]]
DIE = [["die"]]
#: For tests in which every death is proven. No lease expires, however busy the machine is.
LONG_TTL = {"lease_ttl": 60_000}


def test_a_job_that_outlasts_many_ttls_runs_once_among_workers_with_other_ttls(fleet):
    fleet.worker(fence={"lease_ttl": 3000})
    fleet.send("a", [["sleep", 7]])
    fleet.notes.wait("start")
    fleet.worker(fence={"lease_ttl": 1000})
    fleet.drain()
    assert fleet.notes.count("start") == fleet.notes.count("on_success") == 1
    assert not fleet.events("job_rescued")


@pytest.mark.parametrize("delay", [None, 50])
@pytest.mark.parametrize("last", [True, False])
def test_a_run_whose_lease_is_expired_behind_its_back_is_adopted_again(fleet, last, delay):
    fleet.worker()
    fleet.worker()
    fleet.send("a", GATE, delay=delay, **({"max_retries": 0} if last else {}))
    start = fleet.notes.wait("start")
    assert fleet.expire_leases() == 2
    assert fleet.redeliver() == 1
    fleet.wait_event("lease_regained", pid=start["pid"])
    # By the fifth deferral, every wait for a takeover would have run out.
    fleet.wait_event("job_deferred", count=6)
    fleet.notes.open_gate("go")
    fleet.drain()

    assert start["last"] is last
    assert fleet.notes.count("start") == fleet.notes.count("on_success") == 1
    assert fleet.notes.count("interrupted") == fleet.notes.count("on_failure") == 0


@pytest.mark.parametrize(
    ("actor", "delay", "gevent"),
    [("job", None, False), ("job", 50, False), ("async_job", None, False), ("job", None, True)],
)
def test_a_run_that_cannot_be_adopted_stops_before_its_replacement_starts(cut_off, actor, delay, gevent):
    fleet, proxy, through_proxy = cut_off
    holder = fleet.worker(fence=through_proxy, gevent=gevent)
    message = fleet.send("a", GATE, [], actor=actor, delay=delay)
    fleet.notes.wait("start")
    other = fleet.worker()
    proxy.silence()
    assert fleet.expire_leases() == 2
    replacement = fleet.notes.wait("start", count=2)
    assert proxy.dropped_bytes
    proxy.heal()
    fleet.drain()

    [interrupted] = fleet.notes.of("interrupted")
    assert interrupted["at"] < replacement["at"]
    assert fleet.result(message) == f"a by {other.pid}"
    assert (fleet.notes.count("on_success"), fleet.notes.count("on_failure")) == (1, 0)
    assert "[ERROR]" not in holder.log


def test_a_late_success_overturns_the_report_of_a_stall(cut_off):
    fleet, proxy, through_proxy = cut_off
    holder = fleet.worker(fence=through_proxy)
    message = fleet.send("a", GATE, max_retries=0)
    fleet.notes.wait("start")
    fleet.worker()
    proxy.cut()
    fleet.wait_event("last_attempt_spared")
    fleet.wait_event("job_stalled")
    with pytest.raises(ResultFailure, match="JobStalled"):
        fleet.result(message)
    fleet.notes.open_gate("go")
    proxy.heal()
    fleet.wait_event("late_result_accepted")
    fleet.drain()

    assert fleet.result(message) == f"a by {holder.pid}"
    fleet.broker.enqueue(fleet.dead_letters()[0])
    fleet.wait_event("job_already_completed", state="completed")
    assert fleet.notes.count("start") == fleet.notes.count("on_success") == 1
    assert fleet.notes.count("interrupted") == 0


def test_a_late_failure_is_refused(cut_off):
    fleet, proxy, through_proxy = cut_off
    fleet.worker(fence=through_proxy)
    message = fleet.send("a", [*GATE, ["raise", "late"]], max_stalls=0)
    fleet.notes.wait("start")
    fleet.worker()
    proxy.cut()
    fleet.wait_event("job_stalled")
    fleet.notes.open_gate("go")
    proxy.heal()
    fleet.wait_event("stale_result_refused")
    fleet.drain()
    assert [note["type"] for note in fleet.notes.of("on_failure")] == ["JobStalled"]
    assert fleet.notes.count("start") == 1
    assert fleet.fence.record(message).state == "stalled"


def test_an_interrupt_that_waits_behind_a_system_call_is_withdrawn(cut_off):
    fleet, proxy, through_proxy = cut_off
    fleet.worker(fence=through_proxy)
    fleet.send("a", [["sleep", 3 * TTL / 1000], ["raise", "real"]], [])
    fleet.notes.wait("start")
    proxy.cut()
    fleet.wait_event("lease_lost")
    time.sleep(TTL / 2000)  # Past the store's expiry too.
    proxy.heal()
    fleet.drain()
    assert fleet.notes.count("interrupted") == 0
    assert [note["message"] for note in fleet.notes.of("on_failure")] == ["real"]
    assert [note["stalls"] for note in fleet.notes.of("start")] == [0, 0]


def test_with_no_proof_a_killed_workers_job_restarts_within_two_ttls(make_fleet, store_url):
    ttl = 4000
    fleet = make_fleet(fence={"store": store_url, "lease_ttl": ttl, "journal": False})
    holder = fleet.worker(env={})
    fleet.send("a", GATE, [])
    fleet.notes.wait("start")
    fleet.worker(env={})
    killed_at = time.time()
    holder.kill()
    restart = fleet.notes.wait("start", count=2)
    fleet.notes.wait("on_success")

    assert restart["at"] - killed_at < 2 * ttl / 1000
    assert len(fleet.events("job_rescued")) == 1
    assert fleet.notes.count("on_failure") == 0


@pytest.mark.parametrize(
    ("options", "runs"), [({"max_stalls": 2}, 3), ({"max_stalls": 0}, 1), ({"max_retries": 0}, 1)]
)
def test_a_job_that_kills_its_worker_runs_a_bounded_number_of_times(make_fleet, options, runs):
    fleet = make_fleet(fence=LONG_TTL)
    message = fleet.send("poison", DIE, on_retry_exhausted="exhausted", **options)
    fleet.keep_alive_until(lambda: fleet.notes.count("on_failure") and fleet.dead_letters())
    fleet.keep_alive_until(lambda: not fleet.unacked())

    assert [note["last"] for note in fleet.notes.of("start")] == [False] * (runs - 1) + [True]
    [failure], [(limit, number)] = fleet.notes.of("on_failure"), options.items()
    text = f"job stalled more than allowable limit: {limit}={number}"
    assert (failure["type"], failure["message"]) == ("JobStalled", text)
    assert fleet.events("job_stalled", reason=limit)
    assert fleet.notes.count("on_retry_exhausted") == len(fleet.events("job_stalled")) == 1
    assert len(fleet.dead_letters()) == 1
    with pytest.raises(ResultFailure, match="JobStalled"):
        fleet.result(message)


def test_a_poison_job_takes_no_neighbour_to_the_dead_letter_queue(make_fleet):
    fleet = make_fleet(fence={"max_stalls": 2})
    for name in "abc":
        fleet.send(name, [["gate", "never"]], [["gate", "never"]], [["gate", "apart"]])
    fleet.send("poison", [["gate", "4"], *DIE], [["gate", "8"], *DIE], [["gate", "apart"], *DIE])

    def all_ended():
        # The poison job waits until its neighbours run beside it, and the third runs until one is kept out.
        fleet.notes.open_gate(str(fleet.notes.count("start")))
        if fleet.events("job_deferred", reason="kept-apart"):
            fleet.notes.open_gate("apart")
        return (
            len({note["job"] for kind in ("on_success", "on_failure") for note in fleet.notes.of(kind)}) == 4
        )

    fleet.keep_alive_until(all_ended, count=1)
    assert [note["job"] for note in fleet.notes.of("on_failure")] == ["poison"]
    assert [note["stalls"] for note in fleet.notes.of("start", "a")] == [0, 1, 2]
    assert fleet.events("job_deferred", reason="kept-apart")


def test_a_rescued_job_that_is_too_old_is_closed(fleet):
    holder = fleet.worker()
    message = fleet.send("a", GATE, max_age=2000)
    fleet.notes.wait("start")
    holder.kill()
    wait_until(lambda: time.time() * 1000 > message.message_timestamp + 2000)
    fleet.worker()
    wait_until(fleet.dead_letters)
    record = fleet.fence.record(message)
    assert (record.state, record.settled, record.dead_lettered) == ("stopped", True, True)
    assert fleet.notes.count("start") == 1


def test_a_graceful_shutdown_renews_until_the_job_ends_and_then_releases(fleet):
    holder = fleet.worker()
    fleet.send("a", [["sleep", 3 * TTL / 1000]])
    fleet.notes.wait("start")
    other = fleet.worker()
    assert holder.stop() == 0
    fleet.drain()

    assert fleet.notes.count("start") == fleet.notes.count("on_success") == 1
    assert not fleet.events("job_rescued")
    assert [str(other.pid) in lease.owner for lease in fleet.store().leases()] == [True]


def test_a_shutdown_that_times_out_leaves_the_lease_to_expire(fleet):
    holder = fleet.worker(args=["--worker-shutdown-timeout", "100"])
    fleet.send("a", GATE, [])
    fleet.notes.wait("start")
    holder.stop()
    assert len(fleet.store().leases()) == 1
    fleet.worker()
    fleet.notes.wait("on_success")


def test_a_worker_that_has_lost_only_the_store_passes_rescued_jobs_on(cut_off):
    fleet, proxy, through_proxy = cut_off
    proxy.cut()
    fleet.worker(fence=through_proxy)
    fleet.wait_event("store_unavailable")
    fleet.send("a", fence_deferrals=0)
    wait_until(lambda: not fleet.broker.client.llen("dramatiq:default"))
    other = fleet.worker()
    assert fleet.notes.wait("end")["pid"] == other.pid
