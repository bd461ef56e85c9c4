"""Putting a job to sleep: its run ends as a skip, and a delayed copy wakes it."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

from ..compat import brokers
from ..lease.sender import Sender
from ..model import identity, rules
from . import idempotency
from .delivery import Delivery
from .phases import Phase


def put_to_sleep(skip: Callable[[Delivery], None], sender: Sender, delivery: Delivery) -> Phase:
    """Enqueue the copy that wakes the job, and only then say in the record that no other copy is needed."""
    claim, delay, installation = delivery.held, delivery.snooze or 0, delivery.installation
    skip(delivery)
    if not claim.entry.wakes:
        is_long = delay > claim.entry.record_ttl // 2
        if is_long and not claim.write(partial(rules.expect_waker, delivery=claim.id, delay=delay)):
            delay = 0  # The run is superseded, so its copy is a plain duplicate.
        wakes = int(time.time() * 1000) + delay
        waker = delivery.as_delivered().copy(options={identity.WAKES: [claim.id, wakes]})
        sender.send_copy(
            waker, claim.waits.until_shutdown, delay=brokers.next_hop(installation.broker, delay)
        )
        outlive = delay + rules.OVERDUE_TTLS * installation.settings.lease_ttl
        if not (claim.offline or claim.lost):
            claim.ledger.alias(delivery.job, claim.entry.record_ttl + outlive)
            idempotency.expire_key(claim, delivery.job, outlive)
        claim.closed = True
        if claim.write(partial(rules.snooze, delivery=claim.id, wakes=wakes, outlive=outlive)):
            delivery.emit("job_snoozed", claim.entry, detail=f"It sleeps for {delay} ms.")
    return Phase.DROPPED
