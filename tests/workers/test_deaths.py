"""Workers that die, or only seem to. At the default TTL, what ends within a test has not waited for it."""

import os
import signal
import time

import pytest

from tests.support.fleet import TTL
from tests.support.notes import wait_until

GATE = [["gate", "go"]]
DEFAULT_TTL = {"lease_ttl": 60_000}


def fetched(fleet):
    """How many messages the broker has down as some worker's."""
    client = fleet.broker.client
    return sum(client.scard(key) for key in client.scan_iter("dramatiq:__acks__.*"))


def load(fleet, **settings):
    """Start a worker, and give it a job to run, one to hold prefetched and one to hold delayed."""
    worker = fleet.worker(threads=1, **settings)
    fleet.send("running", GATE, [])
    fleet.notes.wait("start")
    fleet.send("prefetched")
    fleet.send("delayed", delay=1500)
    wait_until(lambda: fetched(fleet) == 3)
    return worker


@pytest.mark.parametrize("proof", [True, False])
def test_all_that_a_dead_worker_had_in_hand_comes_back(make_fleet, proof):
    fleet = make_fleet(fence=DEFAULT_TTL if proof else {"journal": False}, broker={"maintenance_chance": 0})
    load(fleet).kill()
    fleet.worker()
    fleet.drain()
    assert sorted(note["job"] for note in fleet.notes.of("on_success")) == [
        "delayed",
        "prefetched",
        "running",
    ]
    wait_until(lambda: len(fleet.store().leases()) == 1)
    assert len(fleet.events("worker_died")) == proof


def test_a_worker_that_has_only_lost_the_store_keeps_what_it_has_fetched(cut_off):
    fleet, proxy, through_proxy = cut_off
    fleet.worker(fence=through_proxy)
    fleet.send("unfenced", GATE, fenced=False)
    fleet.notes.wait("start")
    fleet.worker()
    proxy.cut()
    wait_until(lambda: any(lease.left < -2 * TTL - 1000 for lease in fleet.store().leases()))
    assert (fleet.notes.count("start"), fetched(fleet), fleet.events("worker_died")) == (1, 1, [])


def test_a_forked_child_does_not_hide_its_workers_death(make_fleet):
    fleet = make_fleet(fence=DEFAULT_TTL)
    fleet.worker()
    fleet.send("a", [["fork", 40], ["die"]], [])
    fleet.notes.wait("start")
    fleet.worker()
    fleet.notes.wait("on_success")
    fleet.wait_event("worker_died")


def test_a_process_that_its_command_is_about_to_stop_queues_the_job_for_another(make_fleet):
    fleet = make_fleet(fence=DEFAULT_TTL)
    command = fleet.worker(processes=2)
    fleet.send("a", GATE)
    os.kill(fleet.notes.wait("start")["pid"], signal.SIGKILL)
    command.main.wait(30)
    assert (fleet.notes.count("start"), len(fleet.events("job_rescued"))) == (1, 1)
    successor = fleet.worker()
    assert fleet.notes.wait("start", count=2)["pid"] == successor.pid


def test_a_job_that_the_lookout_has_no_actor_for_is_rescued_by_a_worker_that_has(make_fleet):
    fleet = make_fleet(fence={"journal": False}, broker={"maintenance_chance": 0})
    fleet.worker(without_actor="job", args=["--queues", "none"])
    wait_until(lambda: fleet.store().get("w.watch"))
    holder = fleet.worker()
    fleet.send("a", GATE, [])
    fleet.notes.wait("start")
    other = fleet.worker()
    holder.kill()
    assert fleet.wait_event("job_rescued")["pid"] == other.pid


@pytest.mark.parametrize("actor", ["job", "async_job"])
@pytest.mark.parametrize("hang", [GATE, [["step", "pay", "go"]]], ids=["outside a step", "in a step"])
def test_a_run_without_progress_is_stopped_and_counts_as_a_stall(make_fleet, actor, hang):
    fleet = make_fleet(fence=DEFAULT_TTL)
    worker = fleet.worker()
    fleet.send("a", hang, [], actor=actor, progress_timeout=1000)
    fleet.notes.wait("on_success")
    fleet.notes.open_gate("go")
    assert [note["stalls"] for note in fleet.notes.of("start")] == [0, 1]
    assert (len(fleet.events("job_hung")), fleet.notes.count("interrupted"), worker.running) == (1, 1, True)


def test_a_hung_last_attempt_is_stopped_too_and_fails(fleet):
    fleet.worker()
    fleet.send("a", GATE, max_retries=0, progress_timeout=500)
    assert fleet.notes.wait("on_failure")["type"] == "JobStalled"
    assert fleet.notes.count("start") == fleet.notes.count("interrupted") == 1


def test_steps_checks_and_waits_for_the_store_are_no_hang(cut_off):
    fleet, proxy, through_proxy = cut_off
    fleet.worker(fence=through_proxy | DEFAULT_TTL | {"progress_timeout": 1500})
    busy = [["sleep", 0.8], ["check"], ["sleep", 0.8], ["step", "one"], ["sleep", 0.8]]
    fleet.send("a", [*busy, ["step", "two", "go"]])
    fleet.notes.wait("paying", step="two")
    proxy.cut()
    fleet.notes.open_gate("go")
    time.sleep(2)
    proxy.heal()
    fleet.notes.wait("on_success")
    assert (fleet.notes.count("start"), fleet.events("job_hung")) == (1, [])


def test_a_pause_of_the_whole_process_is_no_hang(make_fleet):
    fleet = make_fleet(fence=DEFAULT_TTL)
    worker = fleet.worker()
    fleet.send("a", GATE, progress_timeout=2500)
    fleet.notes.wait("start")
    time.sleep(0.3)
    worker.freeze()
    time.sleep(3)
    worker.thaw()
    time.sleep(0.3)
    fleet.notes.open_gate("go")
    fleet.notes.wait("on_success")
    assert not fleet.events("job_hung")


def test_a_step_that_hangs_in_another_thread_ends_the_worker_too(fleet):
    worker = fleet.worker()
    fleet.send("a", [["step in a thread", "pay", "never"]], actor="async_job", progress_timeout=500)
    assert worker.main.wait(30) == 70


def test_a_worker_whose_hung_run_cannot_be_stopped_sees_to_its_other_runs_and_exits(make_fleet):
    fleet = make_fleet(fence=DEFAULT_TTL)
    worker = fleet.worker()
    fleet.send("finishes", GATE)
    fleet.send("is handed over", [["gate", "never"]], [], drain_timeout=0)
    fleet.send("hangs", [["sleep", 600]], [], progress_timeout=500)
    fleet.wait_event("job_handed_over")
    assert worker.running
    fleet.notes.open_gate("go")
    assert worker.main.wait(30) == 70
    fleet.worker()
    fleet.drain()
    stalls = {note["job"]: note["stalls"] for note in fleet.notes.of("start")}
    assert (stalls, fleet.notes.count("start")) == ({"finishes": 0, "is handed over": 0, "hangs": 1}, 5)
