"""Adds 10,000 prices in euros, and has one job turn them into cents."""

import os

import psycopg

from examples.launch import require_servers, running

from .table import add_prices


def main():
    require_servers()

    from .tasks import to_cents

    with psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) as connection:
        ids = add_prices(connection, 10_000)

        def rows_of(amount):
            sql = "SELECT count(*) FROM backfill_prices WHERE amount = %s AND id BETWEEN %s AND %s"
            return connection.execute(sql, (amount, *ids)).fetchone()[0]

        with running("examples.backfill.tasks") as (_, wait_until):
            to_cents.send(*ids)
            wait_until(lambda: rows_of(7) == 0)
        print(f"10000 prices of 7 euros: {rows_of(700)} are now 700 cents")


if __name__ == "__main__":
    main()
