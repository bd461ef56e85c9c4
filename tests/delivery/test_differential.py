"""Generated programs make the same hook calls with and without the fence, in the same order and context."""

import logging
import sys
import threading
from collections import defaultdict
from contextvars import ContextVar
from dataclasses import dataclass, field

import dramatiq
import pytest
from dramatiq import middleware as builtin
from dramatiq.brokers.stub import StubBroker
from dramatiq.middleware import CurrentMessage, SkipMessage
from dramatiq.rate_limits import backends as limiter_backends
from dramatiq.results import Results
from dramatiq.results import backends as result_backends
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from dramatiq_fence import Fence

from .local import work_off

TENANT = ContextVar("tenant", default=None)
HOOKS = [
    *(f"{when}_{what}" for when in ("before", "after") for what in ("enqueue", "ack", "nack")),
    "before_delay_message",
    "before_process_message",
    "after_process_message",
    "after_skip_message",
]
CALLBACKS = ["on_success", "on_failure", "on_retry_exhausted"]


class Declined(Exception):
    """Is in the actors' `throws`."""


class Tenants(dramatiq.Middleware):
    """Binds a job's tenant while the job runs, and stamps the bound tenant on what is enqueued."""

    def before_enqueue(self, broker, message, delay):
        message.options["tenant"] = TENANT.get()

    def before_process_message(self, broker, message):
        TENANT.set(f"{name_of(message)} for {message.options.get('tenant')}")

    def after_process_message(self, broker, message, *, result=None, exception=None):
        TENANT.set(None)

    after_skip_message = after_process_message


class Meddler(dramatiq.Middleware):
    """Does to a message what its option `meddle` says."""

    def before_process_message(self, broker, message):
        self.meddle("before", broker, message)

    def after_process_message(self, broker, message, *, result=None, exception=None):
        self.meddle("after", broker, message)

    def meddle(self, when, broker, message):
        order = message.options.get("meddle") or ""
        if not order.endswith(when):
            return
        if "fail" in order:
            message.fail()
        if "skip" in order:
            raise SkipMessage
        if "raise" in order:
            raise KeyError(when)
        if "send" in order:
            broker.get_actor("note").send(f"sent {when} {name_of(message)}")


KINDS = {
    kind.__name__: kind
    for kind in (
        *(builtin.AgeLimit, builtin.TimeLimit, builtin.ShutdownNotifications, builtin.AsyncIO),
        *(builtin.Callbacks, builtin.Pipelines, builtin.Retries, builtin.GroupCallbacks),
        *(CurrentMessage, Results, Tenants, Meddler),
    )
}


@dataclass
class Job:
    actor: str
    #: What each attempt does. The last is repeated.
    script: list
    options: dict


@dataclass
class Send:
    #: "message", "pipeline" or "group". A group is its first job several times over.
    shape: str
    jobs: list
    delay: int | None


@dataclass
class Program:
    middleware: list
    fence_position: int
    threads: int
    sends: list


ACTS = ["return", "return nothing", "send", "raise", "retry", "decline", "skip", "fail"]
ACTS += ["fail and skip", "fail and raise"]
MEDDLING = ["skip before", "fail and skip before"]
MEDDLING += [f"{what} {when}" for what in ("fail", "raise", "send") for when in ("before", "after")]

jobs = st.builds(
    Job,
    actor=st.sampled_from(["job", "async_job"]),
    script=st.just(["return"]) | st.lists(st.sampled_from(ACTS), min_size=1, max_size=3),
    options=st.fixed_dictionaries(
        {"max_retries": st.integers(1, 2), "store_results": st.booleans()},
        optional={"meddle": st.sampled_from(MEDDLING)} | {name: st.just(name) for name in CALLBACKS},
    ),
)
sends = st.builds(
    Send,
    shape=st.sampled_from(["message", "pipeline", "group"]),
    jobs=st.lists(jobs, min_size=1, max_size=3),
    delay=st.none() | st.just(5),
)
programs = st.builds(
    Program,
    middleware=st.permutations(list(KINDS)),
    fence_position=st.integers(0, len(KINDS)),
    threads=st.integers(1, 2),
    sends=st.lists(sends, min_size=1, max_size=3),
)


def name_of(message):
    first = message.args[0]
    return f"{message.actor_name} of {first['args'][0]}" if isinstance(first, dict) else first


def describe(message):
    options = message.options
    about = {name: options[name] for name in ("tenant", "retries") if name in options}
    if "traceback" in options:
        about["traceback"] = options["traceback"].splitlines()[-1]
    about["options"] = sorted(name for name in options if not name.startswith("fence_"))
    about["failed"] = getattr(message, "failed", None)
    return f"{name_of(message)} {message.args[1:]} on {message.queue_name} {about}"


@dataclass
class Trace:
    """The calls of one run of a program, in lanes whose order does not depend on how threads take turns.

    On a job's thread a lane is one delivery, with all that it enqueues. On any other it is one message.
    """

    lanes: dict = field(default_factory=lambda: defaultdict(list))
    local: threading.local = field(default_factory=threading.local)

    def add(self, call, message, **details):
        thread = type(threading.current_thread()).__name__.lstrip("_")
        lane = (name_of(message), thread, message.message_id, message.options.get("retries", 0))
        if call.endswith("before_process_message") and message is not getattr(self.local, "message", None):
            self.local.message, self.local.lane = message, lane
        context = f"tenant {TENANT.get()!r}, handling {sys.exc_info()[1]!r}, in {thread}"
        self.lanes[getattr(self.local, "lane", lane)].append(
            f"{call}({describe(message)}, {details}): {context}"
        )

    def by_job(self):
        # Either member of a group may be the one that ends last, so members share a name.
        found = defaultdict(list)
        for (name, thread, _, attempt), calls in self.lanes.items():
            found[name, attempt, thread].append(calls)
        return {key: [call for calls in sorted(lanes) for call in calls] for key, lanes in found.items()}


def spying(kind, trace):
    """Return a subclass of a middleware that adds each call of a hook to the trace."""

    def spy(hook):
        def call(self, broker, message, *args, **kwargs):
            # A retry's backoff is random, and at most 1.
            delays = [delay if delay is None else max(delay, 1) for delay in args]
            trace.add(f"{kind.__name__}.{hook}", message, delay=delays, **kwargs)
            return getattr(kind, hook)(self, broker, message, *args, **kwargs)

        return call

    return type(f"Spying{kind.__name__}", (kind,), {hook: spy(hook) for hook in HOOKS})


class SpyingBackend(result_backends.StubBackend):
    def __init__(self, trace):
        super().__init__()
        self.trace, self.results = trace, {}

    def store_result(self, message, result, ttl):
        self.trace.add("store_result", message, result=result)
        super().store_result(message, result, ttl)

    def store_exception(self, message, exception, ttl):
        self.trace.add("store_exception", message, exception=exception)
        super().store_exception(message, exception, ttl)


def declare_actors(broker, trace):
    def job(name, script, *piped):
        message = CurrentMessage.get_current_message()
        trace.add("the actor", message)
        act = script[min(message.options.get("retries", 0), len(script) - 1)]
        if "fail" in act:
            message.fail()
        if "skip" in act:
            raise SkipMessage
        if "raise" in act:
            raise ValueError(name)
        if act == "retry":
            raise dramatiq.Retry(delay=3)
        if act == "decline":
            raise Declined(name)
        if act == "send":
            broker.get_actor("note").send(f"sent by {name}")
        return None if act == "return nothing" else (name, len(piped))

    async def async_job(*args):
        return job(*args)

    def note(*args):
        trace.add("the actor", CurrentMessage.get_current_message())

    for fn in (job, async_job):
        dramatiq.actor(fn, broker=broker, throws=Declined, min_backoff=1, max_backoff=1)
    for name in ("note", *CALLBACKS):
        dramatiq.actor(note, broker=broker, actor_name=name)


def start(broker, name, send):
    def message(job, name):
        return broker.get_actor(job.actor).message_with_options(args=(name, job.script), **job.options)

    if send.shape == "message":
        broker.enqueue(message(send.jobs[0], name), delay=send.delay)
    elif send.shape == "pipeline":
        steps = [message(job, f"{name}, step {number}") for number, job in enumerate(send.jobs)]
        dramatiq.pipeline(steps, broker=broker).run(delay=send.delay)
    else:
        group = dramatiq.group([message(send.jobs[0], name) for _ in send.jobs], broker=broker)
        group.add_completion_callback(broker.get_actor("note").message(f"end of {name}"))
        group.run(delay=send.delay)


def run(program, *, fenced):
    trace = Trace()
    arguments = {
        "Results": {"backend": SpyingBackend(trace)},
        "GroupCallbacks": {"rate_limiter_backend": limiter_backends.StubBackend()},
    }
    middleware = [spying(KINDS[name], trace)(**arguments.get(name, {})) for name in program.middleware]
    if fenced:
        middleware.insert(program.fence_position, Fence(journal=False))
    broker = StubBroker(middleware=middleware)
    declare_actors(broker, trace)
    for number, send in enumerate(program.sends):
        start(broker, f"{send.shape} {number}", send)
    work_off(broker, threads=program.threads)
    return trace.by_job()


def assert_same(plain, other):
    for key in sorted(plain.keys() | other.keys()):
        assert other.get(key) == plain.get(key), "the calls for {}, attempt {}, in {}".format(*key)


def examples(count):
    # Shrinking starts hundreds of workers, and the report names the job and the call without it.
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=[HealthCheck.too_slow],
    )


@pytest.fixture(autouse=True, scope="module")
def quiet():
    """Dramatiq would log thousands of tracebacks."""
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@examples(20)
@given(programs)
def test_two_runs_without_the_fence_make_the_same_calls(program):
    assert_same(run(program, fenced=False), run(program, fenced=False))


@pytest.mark.slow
@examples(120)
@given(programs)
def test_the_fence_changes_no_call(program):
    assert_same(run(program, fenced=False), run(program, fenced=True))
