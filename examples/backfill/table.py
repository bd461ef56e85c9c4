"""The table that the backfill works on."""


def add_prices(connection, count):
    """Add rows of 7 euros each, and return the first and the last id."""
    connection.execute(
        "CREATE TABLE IF NOT EXISTS backfill_prices (id bigserial PRIMARY KEY, amount numeric)"
    )
    return connection.execute(
        """WITH new AS (
               INSERT INTO backfill_prices (amount) SELECT 7 FROM generate_series(1, %s) RETURNING id
           )
           SELECT min(id), max(id) FROM new""",
        (count,),
    ).fetchone()
