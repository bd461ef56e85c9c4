"""The broker's other middleware, and what each of them is to the fence.

For a fenced job the fence calls their hooks itself. That is how it can keep a duplicate from them
altogether, tell them of a stale run as a skip, and send a recorded result through them.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import Any, NamedTuple

from dramatiq import Actor, Broker, Message, MessageProxy, Middleware
from dramatiq.middleware import (
    Callbacks,
    GroupCallbacks,
    MiddlewareError,
    Pipelines,
    Retries,
    ShutdownNotifications,
    TimeLimit,
)

from ..model.identity import GROUP, WORKFLOW
from .brokers import lineage


class Role(Enum):
    OTHER = auto()
    #: Raises exceptions in a job's thread until its after-hook is called.
    INTERRUPTS = auto()
    RETRIES = auto()
    #: Stores the outcome. Its writes can be repeated.
    RESULTS = auto()
    #: Stores a job's status, which a stale run must not overwrite.
    STATUS = auto()
    #: Counts a barrier down, which cannot be repeated.
    BARRIER = auto()


ROLES = {
    ("dramatiq", "TimeLimit"): Role.INTERRUPTS,
    ("dramatiq", "ShutdownNotifications"): Role.INTERRUPTS,
    ("dramatiq_abort", "Abortable"): Role.INTERRUPTS,
    ("dramatiq", "Retries"): Role.RETRIES,
    ("dramatiq", "Results"): Role.RESULTS,
    ("django_dramatiq", "AdminMiddleware"): Role.STATUS,
    ("dramatiq", "GroupCallbacks"): Role.BARRIER,
    ("dramatiq_workflow", "WorkflowMiddleware"): Role.BARRIER,
}
#: The options without which Dramatiq's own middleware do nothing lasting after a success.
FOLLOW_UP_OPTIONS = ("on_success", "pipe_target", "store_results", GROUP)
#: Those that have nothing left to do then.
IDLE_ON_SUCCESS = (Callbacks, GroupCallbacks, Pipelines, Retries, ShutdownNotifications, TimeLimit)


class Hook(NamedTuple):
    middleware: Any
    role: Role
    call: Callable[..., None]
    #: Of its class, or of the known class that it extends.
    name: str

    def counts(self, message: MessageProxy) -> bool:
        """Whether it would count a barrier down for this message."""
        return bool(message.options.get(GROUP if self.name == "GroupCallbacks" else WORKFLOW))


class Hooks:
    """A reading of the broker's list of middleware as it is now."""

    def __init__(self, broker: Broker, fence: Middleware) -> None:
        self.broker = broker
        self.middleware = list(broker.middleware)
        others = [middleware for middleware in self.middleware if middleware is not fence]
        self.before_process = _hooks(others, "before_process_message")
        self.after_process = _hooks(others[::-1], "after_process_message")
        self.after_skip = _hooks(others[::-1], "after_skip_message")
        self.after_nack = _hooks(others[::-1], "after_nack")
        self._interrupters = [hook for hook in self.after_skip if hook.role is Role.INTERRUPTS]
        self._retries = next(
            (hook.middleware for hook in self.after_process if hook.role is Role.RETRIES), None
        )
        self._bystanders = [
            hook for hook in self.after_process if type(hook.middleware) not in IDLE_ON_SUCCESS
        ]
        self._predictable = all(
            getattr(hook.call, "__module__", "").startswith("dramatiq.")
            and not getattr(hook.middleware, "store_results", False)
            for hook in self.after_process
        )

    def call(self, hook: Hook, message: MessageProxy, **kwargs: Any) -> None:
        try:
            hook.call(self.broker, message, **kwargs)
        except Exception:
            self.log_failure(hook)

    def log_failure(self, hook: Hook) -> None:
        name = getattr(hook.call, "__name__", "a hook")
        self.broker.logger.critical("Unexpected failure in %s of %r.", name, hook.middleware, exc_info=True)

    def open(self, message: MessageProxy, *, may_veto: bool) -> None:
        """Call the before-hooks. None of them can veto the follow-ups of a job that has ended."""
        for hook in self.before_process:
            try:
                hook.call(self.broker, message)
            except MiddlewareError:
                if may_veto:
                    raise
            except Exception:
                self.log_failure(hook)

    def disarm(self, message: MessageProxy) -> None:
        """End the time limit and the like, so that none of them fails a job that only waits for the store."""
        for hook in self._interrupters:
            self.call(hook, message)

    def close_plainly(self, message: MessageProxy, result: Any) -> None:
        """After a success that has no follow-up, and has been disarmed."""
        for hook in self._bystanders:
            self.call(hook, message, result=result)

    def close_silently(self, message: MessageProxy) -> None:
        """Let the middleware undo their before-hooks, with no word of an outcome."""
        for hook in self.after_skip:
            if hook.role not in (Role.RESULTS, Role.STATUS):
                self.call(hook, message)

    def max_retries(self, actor: Actor[Any, Any], message: Message[Any]) -> int | None:
        """None where Retries does not go by that number."""
        retries = self._retries
        if retries is None or actor.options.get("retry_when", retries.retry_when) is not None:
            return None
        limit = message.options.get("max_retries", actor.options.get("max_retries", retries.max_retries))
        return limit if isinstance(limit, int | float) else None  # type: ignore[return-value]

    def success_has_follow_ups(self, actor: Actor[Any, Any], message: MessageProxy) -> bool:
        """False only if it is certain that there are none."""
        return (
            not self._predictable
            or any(map(message._message.options.get, FOLLOW_UP_OPTIONS))
            or any(map(actor.options.get, FOLLOW_UP_OPTIONS))
        )


def _hooks(middleware: list[Middleware], name: str) -> list[Hook]:
    hooks = []
    for each in middleware:
        call = getattr(each, name)
        if getattr(call, "__func__", None) is not getattr(Middleware, name):
            kind = min(lineage(each) & ROLES.keys(), default=("", type(each).__name__))
            hooks.append(Hook(each, ROLES.get(kind, Role.OTHER), call, kind[1]))
    return hooks


def is_expected(actor: Actor[Any, Any], message: MessageProxy, exception: BaseException) -> bool:
    throws = message.options.get("throws") or actor.options.get("throws")
    with suppress(TypeError):
        return bool(throws) and isinstance(exception, throws)  # type: ignore[arg-type]
    return False
