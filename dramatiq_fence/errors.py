"""The package's exceptions."""

from dramatiq.middleware import Interrupt, MiddlewareError


class LeaseLost(Interrupt):
    """Raised inside an actor whose run must stop, because another worker may take the job over."""


class JobStalled(Exception):
    """The failure of a job whose last attempt was lost with its worker."""


class JobCancelled(Exception):
    """The failure of a job that somebody cancelled, with `fence.cancel` or the command line."""


class IdempotencyConflict(Exception):
    """The failure of a message whose idempotency key is in use with other arguments."""


class StoreError(Exception):
    """The store did not do what it was asked. A write may or may not have been applied."""


class IncompatibleStore(StoreError):
    """The store answered, but its schema is not one that this release can use."""


class SettingError(MiddlewareError, ValueError):
    """A bad argument or option. Dramatiq swallows whatever a hook raises, except a MiddlewareError."""
