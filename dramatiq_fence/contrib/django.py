"""For django-dramatiq: list this AdminMiddleware in place of its own."""

from __future__ import annotations

import threading
from datetime import datetime
from typing import Any

from django.utils.timezone import now
from django_dramatiq import middleware
from dramatiq import Broker, Message

#: When a task that is being sent again was last written, by the sending thread and the message's id.
_last_written: dict[tuple[int, str], datetime] = {}


class AdminMiddleware(middleware.AdminMiddleware):  # type: ignore[misc]
    """Keeps django-dramatiq's `Task` rows right. List it in `MIDDLEWARE` in place of that package's own.

    It marks a task as enqueued only if that overwrites nothing that a worker has written since the send.
    A second send leaves a running, done or skipped task alone too. The fence drops that copy unseen, so
    nothing would ever take the task out of "enqueued" again.
    """

    def before_enqueue(self, broker: Broker, message: Message[Any], delay: int | None) -> None:
        """Dramatiq's hook: note when the task was last written, if it is one that will run."""
        # Settings may import this module, and models cannot be loaded until they have been read.
        from django_dramatiq.models import DATABASE_LABEL, Task

        send = threading.get_ident(), message.message_id
        _last_written.pop(send, None)  # A send that raised never came to after_enqueue.
        will_run = (Task.STATUS_ENQUEUED, Task.STATUS_DELAYED, Task.STATUS_FAILED)
        task = Task.tasks.using(DATABASE_LABEL).filter(id=message.message_id, status__in=will_run)
        if written := task.values_list("updated_at", flat=True).first():
            _last_written[send] = written

    def after_enqueue(self, broker: Broker, message: Message[Any], delay: int | None) -> None:
        """Dramatiq's hook: create the task, or mark it as enqueued if no worker has written it since."""
        from django_dramatiq.models import DATABASE_LABEL, Task

        tasks = Task.tasks.using(DATABASE_LABEL)
        fields = {
            "status": Task.STATUS_DELAYED if delay else Task.STATUS_ENQUEUED,
            "message_data": message.encode(),
            "actor_name": message.actor_name,
            "queue_name": message.queue_name,
        }
        # A worker may have the message by now. The database decides each write, so the worker's stands.
        if written := _last_written.pop((threading.get_ident(), message.message_id), None):
            tasks.filter(id=message.message_id, updated_at=written).update(**fields, updated_at=now())
        else:
            tasks.get_or_create(id=message.message_id, defaults=fields)
