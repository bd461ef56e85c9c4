"""A Django project's tests. test_harness.py runs them with pytest-django, in a process of their own."""

import logging

import pytest
from django.db import connection, transaction

from dramatiq_fence.testing import Harness
from tests.attempt.local import App

from .models import Order


@pytest.fixture(
    params=[
        pytest.param("in a transaction", marks=pytest.mark.django_db),
        pytest.param("in none", marks=pytest.mark.django_db(transaction=True)),
    ]
)
def app():
    return App()


def orders():
    return list(Order.objects.order_by("id").values_list("name", flat=True))


@pytest.mark.parametrize("fault", ["crash", "lose_lease", "deploy"])
@pytest.mark.parametrize(
    "point",
    [
        {"after_step": "charge"},
        {"after_checkpoint": 1},
        {"after_send": "welcome"},
        {"after_send": "receipt"},
        {"after_commit": 1},
        {"after_commit": 3},
    ],
    ids=str,
)
def test_every_effect_happens_once(app, fault, point, caplog):
    charges = []

    async def body(run):
        await run.step("charge", lambda: charges.append(run.key))
        await run.send("welcome", app.child.message("welcome"))
        if run.progress is None:
            await run.checkpoint(0)
            run.snooze(60_000)
        while run.progress < 2:
            async with run.transaction(connection, final=False) as chunk:
                chunk.progress += 1
                Order.objects.create(name=f"chunk {chunk.progress}")
        async with run.transaction(connection):
            Order.objects.create(name="order")
            await run.send("receipt", app.child.message("receipt"))

    with Harness(app.broker) as harness:
        getattr(harness, fault)(app.job(body, drain_timeout=0), **point)
    assert (app.errors, app.successes, len(charges)) == ([], [None], 1)
    assert (orders(), sorted(app.children)) == (["chunk 1", "chunk 2", "order"], [("receipt",), ("welcome",)])
    # The test's own transaction is no reason to warn about the step.
    warnings = [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
    assert not [text for text in warnings if "'charge'" in text]


def test_what_rolls_back_is_not_sent(app):
    async def body(run):
        async with run.transaction(connection):
            Order.objects.get_or_create(name=f"run {run.number}")
            await run.send("receipt", app.child.message(run.number))
            with transaction.atomic():
                await run.send("undone", app.child.message("undone"))
                transaction.set_rollback(True)
            if run.first:
                raise RuntimeError("inside")

    with Harness(app.broker) as harness:
        harness.run(app.job(body))
    assert (app.errors, orders(), app.children) == (["RuntimeError: inside"], ["run 2"], [(2,)])


def test_on_commit_fires_as_it_does_in_production(app):
    fired = []

    async def body(run):
        async with run.transaction(connection):
            transaction.on_commit(lambda: fired.append(run.number))
            if run.first:
                raise RuntimeError("inside")

    with Harness(app.broker) as harness:
        harness.run(app.job(body))
    assert fired == [2]


def test_the_actors_own_outer_transaction_is_refused_as_it_is_in_production(app):
    async def body(run):
        with transaction.atomic():
            async with run.transaction(connection):
                return "the block ran"

    with Harness(app.broker) as harness:
        harness.run(app.job(body, max_retries=0))
    [error] = app.errors
    assert "attempt.transaction" in error
