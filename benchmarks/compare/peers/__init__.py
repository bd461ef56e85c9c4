"""The same job, written for each system.

A module has `STORE` ("redis" or "postgres"), `COMMAND` (Python's arguments for a worker), `READY` (what a
worker logs when it has booted) and a `Client`, with `send_job`, `send_noops`, `held` and `close`. `held`
counts the messages, jobs or workflows that the store still has as waiting or running.
"""
