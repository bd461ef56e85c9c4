"""The fence beside plain Dramatiq, Celery, Procrastinate and DBOS. docs/compare.md has the method."""
