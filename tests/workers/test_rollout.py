"""Putting the fence on a busy fleet one worker at a time, and taking it off again."""

GATE = [["gate", "go"]]
KINDS = {
    "plain": ([[["sleep", 0.02]]], {}),
    "delayed": ([], {"delay": 500}),
    "retried": ([[["raise", "once"]], []], {}),
}


def test_nothing_is_lost_while_the_fence_goes_on_and_comes_off(fleet):
    workers, names = [fleet.worker(fence=None) for _ in range(2)], set()
    for change, fence in enumerate([{}, {}, None, None]):
        for number in range(15):
            for kind, (scripts, options) in KINDS.items():
                names.add(name := f"{kind} {change} {number}")
                fleet.send(name, *scripts, **options)
        assert fleet.unacked()
        assert workers.pop(0).stop() == 0
        workers.append(fleet.worker(fence=fence))
    fleet.drain()

    assert sorted(note["job"] for note in fleet.notes.of("on_success")) == sorted(names)
    assert {"token" in note for note in fleet.notes.of("start")} == {True, False}
    assert not fleet.store().holders() and not fleet.store().leases()


def test_a_deferred_copy_runs_on_a_worker_without_the_fence(fleet):
    holder = fleet.worker(threads=1)
    fleet.send("a", GATE, [])
    fleet.notes.wait("start")
    holder.freeze()
    other = fleet.worker()
    assert fleet.redeliver() == 1
    fleet.wait_event("job_deferred")
    assert other.stop() == 0
    holder.kill()
    fleet.worker(fence=None)
    fleet.notes.wait("on_success")
    assert "token" not in fleet.notes.of("start")[1]
