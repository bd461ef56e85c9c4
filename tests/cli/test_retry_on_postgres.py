"""retry on the brokers that keep one row per message id."""

import pytest

from dramatiq_fence.compat import dead_letters, rows
from dramatiq_fence.model import identity
from tests.backends.postgres_brokers import PACKAGES, Queue
from tests.support.fleet import QUICK
from tests.support.notes import wait_until

from .conftest import Cli, drop_body


@pytest.fixture(params=PACKAGES)
def queue(request, postgres_url):
    return Queue(request.param, postgres_url)


@pytest.fixture
def fleet(queue, make_fleet):
    return make_fleet(queue.url, fence={"store": queue.url}, package=queue.package, app="tests.backends.app")


def test_the_message_comes_from_the_rejected_row_and_goes_back_into_it(fleet, queue):
    message = fleet.send("a", [["raise", "down"]], [], max_retries=0)
    fleet.worker(env=QUICK | {"dramatiq_worker_timeout": "1000"})  # With less, dramatiq-pg would spin.
    wait_until(queue.letters)
    drop_body(fleet, message)
    assert Cli(fleet).json("retry", "--state", "failed", "--yes", env=QUICK)["sent"] == 1
    fleet.notes.wait("on_success")
    assert queue.letters() == []


def test_a_slow_commands_copy_does_not_overwrite_the_retry_of_a_faster_ones(fleet, queue):
    message = fleet.message("a")
    fleet.broker.enqueue(message.copy(options={"retries": 1}))
    rows.mark_as_letter(fleet.broker, late := identity.with_nonce(message))
    dead_letters.send(fleet.broker, late)
    assert sorted(map(identity.attempt_of, queue.waiting())) == [0, 1]
