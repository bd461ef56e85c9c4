"""The examples in the docs run, and their links lead somewhere."""

import re
import subprocess
import sys

import pytest

from dramatiq_fence.delivery.phases import NEXT
from dramatiq_fence.model.events import LEVELS
from tests.support.fleet import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A page that shows only the line for a broker gets one. No example may reach a server.
PREAMBLE = """
import socket
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.brokers.stub import StubBroker
from dramatiq_fence import Fence

socket.getaddrinfo = socket.socket.connect = None
broker, __name__ = StubBroker(), "example"
SQSBroker = lambda **settings: StubBroker()  # The real one looks for credentials as it is made.
PostgresBroker = SQSBroker
"""


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    code = PREAMBLE + "\n".join(examples(page))
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        headings = [
            re.sub(r"[^\w -]", "", line).strip().lower() for line in re.findall(r"^#+ .*", text, re.M)
        ]
        assert not anchor or anchor.replace("-", " ") in [line.replace("-", " ") for line in headings], (
            path,
            anchor,
        )


def test_the_runbook_has_every_event():
    listed = re.findall(
        r"^\| `(\w+)` \| (?:debug|info|warning|error) ", (ROOT / "docs/events.md").read_text(), re.M
    )
    assert sorted(listed) == sorted(LEVELS)


def test_the_state_diagram_is_the_codes():
    drawn = re.findall(r"(\w+) --> (\w+)", (ROOT / "docs/how-it-works.md").read_text())
    assert sorted(drawn) == sorted((old.name, new.name) for old, ways in NEXT.items() for new in ways)


def test_the_demo_counts_one_charge_with_the_fence_and_two_without():
    done = subprocess.run([sys.executable, "-m", "benchmarks.demo"], cwd=ROOT, capture_output=True, text=True)
    charges = re.findall(r"(with|without) the fence +\d+ +(\d+)", done.stdout)
    assert charges == [("without", "2"), ("with", "1")] * 3, done.stderr
