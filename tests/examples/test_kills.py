"""The examples under random kills and deploys. FENCE_EXAMPLE_KILLS sets the kills, and -s shows counts."""

import subprocess
import sys
from collections import Counter, defaultdict

import psycopg
import pytest

from examples.backfill.table import add_prices
from tests.support.fleet import ROOT

from .storm import KILLS, Storm

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="Proof of death needs Linux."),
    pytest.mark.timeout(180 + 3 * KILLS),
]


@pytest.fixture
def database(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        yield connection


def distinct(calls, field, *, by):
    """How many values of `field` the provider saw for each value of `by`."""
    return Counter(subject for subject, _ in {(call[by], call[field]) for call in calls})


def test_the_shop_has_one_key_one_order_and_one_receipt_job_per_payment(
    tmp_path, environment, provider, database
):
    def pay():
        carts.append(f"cart-{len(carts)}")
        storm.send("take_payment", carts[-1], 4200)

    carts = []
    environment["DJANGO_SETTINGS_MODULE"] = "examples.shop.settings"
    migrate = [sys.executable, "-m", "django", "migrate", "--run-syncdb", "-v0"]
    subprocess.run(migrate, env=environment, cwd=ROOT, check=True)
    modules = "django_dramatiq.setup", "examples.shop.tasks"
    with Storm(tmp_path, environment, provider, "shop", *modules) as storm:
        storm.blow(pay)
        charges, mails = provider.calls_to("/charges"), provider.calls_to("/mails")
        orders = database.execute("SELECT id, cart, charge FROM shop_order").fetchall()
        keys = distinct(charges, "idempotency_key", by="cart")
        receipt_jobs = {(run.subject, run.message_id) for run in storm.runs("send_receipt")}
        storm.report(
            f"{len(carts)} payments, {keys.total()} keys in {len(charges)} calls, "
            f"{len(orders)} orders, {len(receipt_jobs)} receipt jobs."
        )
        assert keys == Counter(carts)
        assert Counter(cart for _, cart, _ in orders) == Counter(carts)
        assert {order[1:] for order in orders} == {(call["cart"], call["id"]) for call in charges}
        assert sorted(order_id for order_id, _ in receipt_jobs) == sorted(order[0] for order in orders)
        assert distinct(mails, "idempotency_key", by="cart") == Counter(carts)


def test_the_agent_repeats_no_call_but_one_that_a_kill_cut_short(tmp_path, environment, provider):
    def ask():
        questions.append(f"question {len(questions)}")
        storm.send("research", questions[-1])

    questions = []
    with Storm(tmp_path, environment, provider, "agent", "examples.agent.tasks") as storm:
        storm.blow(ask)
        calls = [call for call in provider.calls if call["path"] != "/mails"]
        # A kill can cut short only the last call that its worker made for a job that was still running.
        last = {(call["caller"], call["question"]): call for call in calls}
        struck = {(run.pid, run.subject) for run in storm.struck() if run.actor == "research"}
        cut_short = {last[run]["id"] for run in struck & last.keys()}
        paid = defaultdict(list)
        for call in calls:
            if call["path"] != "/batches/poll":
                paid[call["question"], call["path"]].append(call["id"])
        repeated = [id for ids in paid.values() for id in ids[:-1]]
        unexplained = [call for call in calls if call["id"] in set(repeated) - cut_short]
        polls = provider.calls_to("/batches/poll")
        storm.report(
            f"{len(questions)} questions, {len(polls)} polls, {len(paid)} paid calls and {len(repeated)} "
            f"repeats, {len(unexplained)} of them not after a call that a kill cut short."
        )
        assert not unexplained
        assert len(paid) == 3 * len(questions)
        assert len(polls) >= provider.polls_needed * len(questions)
        # Every answer of the provider differs, so a recorded step that was made again would show here.
        assert distinct(provider.calls_to("/batches"), "prompt", by="question") == Counter(questions)
        assert distinct(polls, "batch", by="question") == Counter(questions)
        assert distinct(provider.calls_to("/mails"), "idempotency_key", by="question") == Counter(questions)


def test_the_backfill_touches_each_row_once(tmp_path, environment, provider, database):
    def add_range():
        ranges.append(add_prices(database, 3000))
        storm.send("to_cents", *ranges[-1])

    ranges = []
    with Storm(tmp_path, environment, provider, "backfill", "examples.backfill.tasks") as storm:
        storm.blow(add_range)
        sql = "SELECT round(log(100, amount / 7))::int, count(*) FROM backfill_prices GROUP BY 1"
        rows_by_touches = dict(database.execute(sql))
        storm.report(f"{len(ranges)} jobs. Rows, by how often they were touched: {rows_by_touches}.")
        assert rows_by_touches == {1: 3000 * len(ranges)}
