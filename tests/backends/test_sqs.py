"""dramatiq-sqs as the broker, against moto."""

import os
import sys
import uuid
from base64 import b64decode
from types import SimpleNamespace

import pytest
from dramatiq import Message

from tests.delivery.local import working
from tests.support.notes import wait_until
from tests.support.servers import HOST, Server

pytest.importorskip("dramatiq_sqs")
pytest.importorskip("moto")
AWSResponse = pytest.importorskip("botocore.awsrequest").AWSResponse
Config = pytest.importorskip("botocore.config").Config
pytestmark = pytest.mark.xdist_group("sqs")

GATE = [["gate", "go"]]
#: Keeps boto3 from the host's own account, its instance metadata and any proxy.
ISOLATED = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": HOST,
}


class Moto(Server):
    ready_line = "Running on"

    def command(self):
        return [sys.executable, "-m", "moto.server", "-H", HOST, "-p", self.port]


@pytest.fixture(scope="module")
def endpoint():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in ISOLATED.items():
            patch.setenv(name, value)
        with Moto() as server:
            yield f"http://{HOST}:{server.port}"


@pytest.fixture
def on_sqs(make_fleet, endpoint, redis_url):
    def make(**options):
        broker = {"namespace": uuid.uuid4().hex, **options}
        return make_fleet(endpoint, broker=broker, fence={"store": redis_url})

    return make


def size(queue):
    queue.load()
    return sum(int(count) for name, count in queue.attributes.items() if "NumberOfMessages" in name)


def drain(fleet):
    wait_until(lambda: size(fleet.broker.queues["default"]) == 0, what="the queue to be empty")


def test_a_job_that_outlasts_the_visibility_timeout_runs_once_and_keeps_its_retry(on_sqs):
    fleet = on_sqs(visibility_timeout=1)
    fleet.send("a", [*GATE, ["raise", "first"]], [])
    fleet.worker()
    fleet.wait_event("job_deferred", count=3)
    assert fleet.notes.count("start") == 1
    fleet.notes.open_gate("go")
    fleet.notes.wait("on_success")
    drain(fleet)
    assert [fleet.notes.count(kind) for kind in ("start", "on_failure", "on_success")] == [2, 1, 1]


def test_a_killed_workers_job_is_rescued_long_before_sqs_would_deliver_it_again(on_sqs):
    fleet = on_sqs()
    fleet.send("a", GATE, [])
    holder = fleet.worker()
    fleet.notes.wait("start")
    holder.kill()
    fleet.worker()
    fleet.notes.wait("on_success")
    assert len(fleet.events("job_rescued")) == 1
    assert [note["stalls"] for note in fleet.notes.of("start")] == [0, 1]


def test_a_dead_letter_runs_again_when_it_is_replayed(on_sqs):
    fleet = on_sqs()
    fleet.send("a", [["raise", "first"]], [], max_retries=0)
    fleet.worker()
    [letter] = wait_until(fleet.broker.dead_letter_queues["default"].receive_messages)
    fleet.broker.enqueue(Message.decode(b64decode(letter.body)))
    fleet.notes.wait("on_success")
    drain(fleet)
    assert [fleet.notes.count(kind) for kind in ("start", "on_failure", "on_success")] == [2, 1, 1]


def test_a_late_redelivery_of_a_dead_lettered_job_is_not_taken_for_a_replay(on_sqs):
    fleet = on_sqs(visibility_timeout=12)
    fleet.send("a", GATE, [], max_retries=0)
    holder = fleet.worker()
    fleet.notes.wait("start")
    fleet.worker()
    holder.kill()
    fleet.wait_event("job_stalled")
    drain(fleet)  # The dead worker's copy too.
    assert [fleet.notes.count(kind) for kind in ("start", "on_failure", "on_success")] == [1, 1, 0]
    assert size(fleet.broker.dead_letter_queues["default"]) >= 1


@pytest.mark.parametrize("follow_up", ["retry", "next step"])
def test_a_follow_up_waits_while_sqs_answers_503(on_sqs, follow_up):
    fleet = on_sqs(config=Config(retries={"total_max_attempts": 1}))
    refusals = []

    def unavailable(request, **_):
        if fleet.notes.count("start") and len(refusals) < 5:
            refusals.append(request)
            return AWSResponse(request.url, 503, {}, SimpleNamespace(stream=lambda: [b"{}"]))

    fleet.broker.sqs.meta.client.meta.events.register("before-send.sqs.SendMessage", unavailable)
    if follow_up == "retry":
        fleet.send("a", [["raise", "first"]], [])
    else:
        fleet.send("a", pipe_target=fleet.message("next", actor="mark").asdict())
    with working(fleet.broker):
        fleet.notes.wait("on_success" if follow_up == "retry" else "mark")
        drain(fleet)
    assert (len(refusals), fleet.events("follow_up_failed")) == (5, [])


def test_a_stopping_worker_gives_back_what_it_has_prefetched(on_sqs):
    fleet = on_sqs()
    fleet.send("long", GATE)
    stopping = fleet.worker(threads=1)
    fleet.notes.wait("start")
    fleet.send("prefetched")
    queue = fleet.broker.queues["default"]
    wait_until(lambda: size(queue) and queue.attributes["ApproximateNumberOfMessagesNotVisible"] == "2")
    stopping.main.terminate()
    other = fleet.worker()
    assert fleet.notes.wait("end", "prefetched")["pid"] == other.pid
    assert stopping.running
