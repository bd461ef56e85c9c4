"""For django-dramatiq: list this AdminMiddleware in place of its own."""

from __future__ import annotations

from typing import Any

from django_dramatiq import middleware
from dramatiq import Broker, Message


class AdminMiddleware(middleware.AdminMiddleware):  # type: ignore[misc]
    """Keeps the status of a task whose message is sent twice.

    The fence drops the second copy unseen, so nothing would ever take the task out of "enqueued" again.
    """

    def after_enqueue(self, broker: Broker, message: Message[Any], delay: int | None) -> None:
        # Settings may import this module, and models cannot be loaded until they have been read.
        from django_dramatiq.models import DATABASE_LABEL, Task

        begun = (Task.STATUS_RUNNING, Task.STATUS_DONE, Task.STATUS_SKIPPED)
        if not Task.tasks.using(DATABASE_LABEL).filter(id=message.message_id, status__in=begun).exists():
            super().after_enqueue(broker, message, delay)
