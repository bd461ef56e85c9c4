"""An application that moves money in the job's own transaction."""

import json
import os
import time
from contextlib import nullcontext

import dramatiq
import psycopg

from dramatiq_fence import current_attempt
from tests.support import app
from tests.support.death import die
from tests.support.notes import Notes

ACCOUNTS = 20
SCHEMA = f"""
    CREATE TABLE accounts (id int PRIMARY KEY, balance int NOT NULL DEFAULT 0);
    INSERT INTO accounts SELECT generate_series(0, {ACCOUNTS - 1});
"""
MOVE = "UPDATE accounts SET balance = balance + %s WHERE id = %s"


def pipeline(connection, plan):
    return connection.pipeline() if plan.get("pipeline") else nullcontext()


def build(config):
    broker, notes = app.build(config), Notes(config["folder"])

    def connect(kind=psycopg.Connection):
        return kind.connect(config.get("bank_url") or config["fence"]["store"])

    def pause(name, point, plan):
        """`plan` says what happens at a point of the first run."""
        if plan.get(point) and current_attempt().token == 1:
            notes.add(point, name)
            if plan[point] == "die":
                die()
            elif plan[point] == "raise":
                raise RuntimeError(point)
            while not notes.gate_is_open("go"):
                time.sleep(0.01)

    options = {"on_success": "succeeded", "on_failure": "failed", "store_results": True, "min_backoff": 50}

    @dramatiq.actor(broker=broker, **options)
    def transfer(name, source, target, amount, plan):
        notes.add("start", name)
        with connect() as connection, pipeline(connection, plan):
            with current_attempt().transaction(connection) as completion:
                for account, change in sorted([(source, -amount), (target, amount)]):
                    connection.execute(MOVE, (change, account))
                completion.result = "committed"
                time.sleep(plan.get("seconds", 0))
                pause(name, "inside", plan)
            time.sleep(plan.get("seconds", 0))
            pause(name, "after", plan)
        return plan.get("returns", "returned")

    @dramatiq.actor(broker=broker, **options)
    async def async_transfer(name, source, target, amount, plan):
        notes.add("start", name)
        async with await connect(psycopg.AsyncConnection) as connection, pipeline(connection, plan):
            async with current_attempt().transaction(connection) as completion:
                for account, change in sorted([(source, -amount), (target, amount)]):
                    await connection.execute(MOVE, (change, account))
                completion.result = "committed"
                pause(name, "inside", plan)
            pause(name, "after", plan)
        return plan.get("returns", "returned")

    return broker


def setup():
    dramatiq.set_broker(build(json.loads(os.environ[app.CONFIG])))
