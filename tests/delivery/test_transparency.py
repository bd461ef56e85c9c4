"""What a program can see of the fence when nothing goes wrong, which is nothing.

A test that takes `make_broker` or `broker` also runs on plain Dramatiq, to prove what it expects.
"""

import asyncio
import functools
import gc
import inspect
import json
import logging
import subprocess
import sys
import uuid
import weakref
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from importlib.util import find_spec

import dramatiq
import pytest
import redis
from dramatiq.brokers.redis import RedisBroker
from dramatiq.brokers.stub import StubBroker
from dramatiq.middleware import AsyncIO, GroupCallbacks, TimeLimit
from dramatiq.rate_limits import backends as limiter_backends
from dramatiq.results import Results
from dramatiq.results import backends as result_backends

from dramatiq_fence import Fence, current_attempt
from tests.support.app import standard_middleware
from tests.support.fleet import ROOT

from .local import drain, eventually, work_off, working

AT_ONCE = {"min_backoff": 1, "max_backoff": 1}


def new_broker(*middleware, fence, kind=StubBroker, **arguments):
    """`middleware` stand before Dramatiq's, so that their after-hooks come after every follow-up."""
    results, barriers = result_backends.StubBackend(), limiter_backends.StubBackend()
    usual = [*standard_middleware(), AsyncIO(), Results(backend=results), GroupCallbacks(barriers)]
    return kind(middleware=[*middleware, *usual, *([fence] if fence else [])], **arguments)


@pytest.fixture(params=["plain", "fenced"])
def make_broker(request):
    return functools.partial(new_broker, fence=Fence(journal=False) if request.param == "fenced" else None)


@pytest.fixture
def broker(make_broker):
    return make_broker()


@pytest.fixture
def fenced_broker():
    return new_broker(fence=Fence(journal=False))


@pytest.fixture(autouse=True)
def global_broker(monkeypatch):
    """For the packages that declare an actor when they are imported."""
    monkeypatch.setattr(dramatiq.broker, "global_broker", StubBroker())


# The context of follow-ups


@pytest.fixture(params=["callback", "pipeline step", "retry", "group callback", "workflow step"])
def follow_up(request):
    """A function that runs a job and then one follow-up. It returns what `look` returned in each."""
    kind = request.param
    flows = pytest.importorskip("dramatiq_workflow") if kind == "workflow step" else None

    def run(broker, look):
        seen = []

        @dramatiq.actor(broker=broker, **AT_ONCE)
        def job(*args):
            seen.append(look())
            if kind == "retry" and len(seen) == 1:
                raise ValueError("once")

        @dramatiq.actor(broker=broker)
        def after(*args):
            seen.append(look())

        if kind == "pipeline step":
            dramatiq.pipeline([job.message(), after.message()], broker=broker).run()
        elif kind == "group callback":
            group = dramatiq.group([job.message()], broker=broker)
            group.add_completion_callback(after.message())
            group.run()
        elif kind == "workflow step":
            broker.add_middleware(flows.WorkflowMiddleware(limiter_backends.StubBackend()))
            flows.Workflow(flows.Chain(job.message(), after.message()), broker).run()
        else:
            job.send_with_options(on_success=after if kind == "callback" else None)
        work_off(broker)
        return seen

    return run


class Stamps(dramatiq.Middleware):
    """Writes what `read` returns on each message that is sent, and shows a job the stamp on its own."""

    def __init__(self, read):
        self.read, self.stamp = read, None

    def before_enqueue(self, broker, message, delay):
        if delay is not None or "retries" not in message.options:  # Not when a retry leaves the delay queue.
            message.options["stamp"] = self.read()

    def before_process_message(self, broker, message):
        self.stamp = message.options["stamp"]


def test_a_follow_up_is_sent_with_the_contextvars_of_its_job(make_broker, follow_up):
    tenant = ContextVar("tenant", default=None)

    class Tenants(dramatiq.Middleware):
        def before_process_message(self, broker, message):
            self.token = tenant.set("acme")

        def after_process_message(self, broker, message, *, result=None, exception=None):
            tenant.reset(self.token)

    stamps = Stamps(tenant.get)
    assert follow_up(make_broker(Tenants(), stamps), lambda: stamps.stamp) == [None, "acme"]


def test_a_follow_up_is_sent_in_flasks_app_context(make_broker, follow_up):
    flask = pytest.importorskip("flask")
    app = flask.Flask("shop")

    class AppContext(dramatiq.Middleware):
        def before_process_message(self, broker, message):
            self.context = app.app_context()
            self.context.push()

        def after_process_message(self, broker, message, *, result=None, exception=None):
            self.context.pop(exception)

    stamps = Stamps(lambda: flask.current_app.name if flask.has_app_context() else None)
    assert follow_up(make_broker(AppContext(), stamps), lambda: stamps.stamp) == [None, "shop"]


@pytest.fixture
def sentry():
    """sentry-sdk with tracing on, and a transport that sends nothing."""
    sentry_sdk = pytest.importorskip("sentry_sdk")
    from sentry_sdk.integrations.dramatiq import DramatiqIntegration

    class Transport(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            pass

    # The integration patches every broker, and only once in a process. Without a client the patch is idle.
    sentry_sdk.init(
        transport=Transport(),
        default_integrations=False,
        integrations=[DramatiqIntegration()],
        traces_sample_rate=1,
    )
    yield sentry_sdk
    sentry_sdk.get_client().close()
    sentry_sdk.get_global_scope().set_client(None)


def test_a_follow_up_is_sent_in_the_sentry_trace_of_its_job(sentry, make_broker, follow_up):
    def trace_id():
        return sentry.get_traceparent().split("-")[0]

    stamps = Stamps(trace_id)
    (of_job, _), (_, sent_in) = follow_up(make_broker(stamps), lambda: (trace_id(), stamps.stamp))
    assert sent_in == of_job


# Actors and brokers


def test_the_actors_function_stays_as_it_was_declared(make_broker):
    seen = []

    class Permissions(dramatiq.Middleware):
        def look(self, broker, message, **outcome):
            fn = broker.get_actor(message.actor_name).fn
            seen.append((fn, getattr(fn, "permission", None)))

        before_process_message = after_process_message = look

    def job():
        pass

    job.permission = "admin"
    broker = make_broker(Permissions())
    actor = dramatiq.actor(job, broker=broker)
    for _ in range(2):
        actor.send()
    work_off(broker)
    assert seen == [(job, "admin")] * 4
    assert actor.fn is job


def test_an_actor_class_can_run_coroutine_functions_its_own_way(broker):
    ran = []

    class LoopActor(dramatiq.Actor):
        def __init__(self, fn, **arguments):
            super().__init__(fn, **arguments)
            self.fn = fn

        def __call__(self, *args):
            return asyncio.run(self.fn(*args)) if inspect.iscoroutinefunction(self.fn) else self.fn(*args)

    @dramatiq.actor(broker=broker, actor_class=LoopActor, store_results=True)
    async def job(name):
        ran.append(name)
        return name

    message = job.send("a")
    work_off(broker)
    assert ran == ["a"]
    assert message.get_result(backend=broker.get_results_backend()) == "a"


def test_a_brokers_own_emit_methods_are_called(make_broker):
    signals = []

    class Broker(StubBroker):
        def emit_before(self, signal, *args, **kwargs):
            signals.append(f"before {signal}")
            super().emit_before(signal, *args, **kwargs)

        def emit_after(self, signal, *args, **kwargs):
            signals.append(f"after {signal}")
            super().emit_after(signal, *args, **kwargs)

    broker = make_broker(kind=Broker)

    @dramatiq.actor(broker=broker, throws=ValueError)
    def job(ending):
        if ending != "return":
            raise ValueError if ending == "raise" else dramatiq.middleware.SkipMessage

    for ending in ("return", "raise", "skip"):
        job.send(ending)
    work_off(broker)
    assert Counter(signal for signal in signals if signal.endswith(("message", "ack"))) == {
        "before process_message": 3,
        "after process_message": 2,
        "after skip_message": 1,
        "before ack": 2,
        "after ack": 2,
        "before nack": 1,
        "after nack": 1,
    }


def test_a_brokers_own_enqueue_can_take_its_delay_by_position(make_broker):
    sent, ran = [], []

    class Broker(StubBroker):
        def enqueue(self, message, delay=None):
            sent.append((message.args[0], delay))
            return super().enqueue(message, delay=delay)

    class Reminders(dramatiq.Middleware):
        def after_process_message(self, broker, message, *, result=None, exception=None):
            if message.args == ("first",):
                broker.enqueue(job.message("from a hook"), 3)

    broker = make_broker(Reminders(), kind=Broker)

    @dramatiq.actor(broker=broker, max_retries=0)
    def job(name):
        ran.append(name)
        if name == "first":
            broker.enqueue(job.message("from the actor"), 2)

    with working(broker):
        broker.enqueue(job.message("first"), 1)
        drain(broker)
    assert sorted(ran) == ["first", "from a hook", "from the actor"]
    assert [each for each in sent if each[1]] == [("first", 1), ("from the actor", 2), ("from a hook", 3)]


@pytest.fixture
def on_redis(redis_server):
    """The arguments of `make_broker` for a Redis broker that no other test sees."""
    return {"kind": RedisBroker, "url": redis_server.url, "namespace": uuid.uuid4().hex}


@pytest.fixture
def no_collection():
    # Pytest keeps each log record, and with it the traceback.
    logging.disable()
    gc.disable()
    yield
    gc.enable()
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("ending", ["dead letter", "retries", "throws"])
def test_a_failed_jobs_locals_are_freed_without_a_collection(make_broker, on_redis, no_collection, ending):
    # Redis before 7.2 refuses the CLIENT SETINFO of a new connection, and redis-py 5.0 leaves that error in
    # a cycle. If a retry had to connect, the cycle would hold the job's exception as the error's context.
    # So there is one connection, and the first send opens it.
    pool = redis.BlockingConnectionPool.from_url(on_redis.pop("url"), max_connections=1)
    # Not on StubBroker, which keeps a dead letter's exception on purpose.
    broker, buffers = make_broker(**on_redis, client=redis.Redis(connection_pool=pool)), []
    options = {
        "dead letter": {"max_retries": 0},
        "retries": {"max_retries": 2},
        "throws": {"throws": KeyError},
    }

    class Buffer:
        pass

    @dramatiq.actor(broker=broker, store_results=True, **AT_ONCE, **options[ending])
    def job():
        buffer = Buffer()
        buffers.append(weakref.ref(buffer))
        raise KeyError("no such order")

    for _ in range(5):
        job.send()
    with working(broker):
        drain(broker)
        assert len(buffers) >= 5
        eventually(lambda: not any(buffer() for buffer in buffers), "the locals to be freed")


class IteratorEncoder(dramatiq.JSONEncoder):
    def encode(self, data):
        return json.dumps(data, default=self.as_list).encode()

    @staticmethod
    def as_list(value):
        if not isinstance(value, Iterator):
            raise TypeError(f"{value!r} cannot be encoded")
        return list(value)


@pytest.mark.parametrize("goes", ["stored", "piped"])
@pytest.mark.parametrize(
    "shape", [lambda items: items, lambda items: {"rows": items}], ids=["bare", "nested"]
)
def test_the_items_of_an_iterator_that_an_actor_returns_arrive(make_broker, monkeypatch, shape, goes):
    monkeypatch.setattr(dramatiq.message, "global_encoder", IteratorEncoder())
    broker, arrived = make_broker(), []

    @dramatiq.actor(broker=broker, store_results=goes == "stored")
    def rows():
        return shape(number for number in range(3))

    @dramatiq.actor(broker=broker)
    def receive(value):
        arrived.append(value)

    message = rows.message()
    dramatiq.pipeline([message, receive.message()] if goes == "piped" else [message], broker=broker).run()
    work_off(broker)
    if goes == "stored":
        arrived.append(message.get_result(backend=broker.get_results_backend()))
    assert arrived == [shape([0, 1, 2])]


@pytest.mark.parametrize("hook", ["after_process_message", "before_ack", "after_ack"])
def test_a_message_that_a_middleware_enqueues_again_is_a_new_job(make_broker, hook):
    runs, acked = [], []

    class Repeats(dramatiq.Middleware):
        def repeat(self, broker, message, **outcome):
            if len(runs) < 3:
                broker.enqueue(message)

    class Acks(dramatiq.Middleware):
        def after_ack(self, broker, message):
            acked.append(message.message_id)

    setattr(Repeats, hook, Repeats.repeat)
    broker = make_broker(Acks(), Repeats())

    @dramatiq.actor(broker=broker)
    def poll():
        runs.append(current_attempt() and current_attempt().key)

    poll.send()
    with working(broker):
        eventually(lambda: len(runs) == len(acked) == 3, "three runs")
    assert runs == [None] * 3 or len(set(runs)) == 3


@pytest.mark.parametrize("verb", ["ack", "nack"])
@pytest.mark.parametrize("where", ["stub", "redis"])
def test_a_consumer_takes_a_bare_message(make_broker, on_redis, where, verb):
    broker = make_broker(**on_redis) if where == "redis" else make_broker()
    job = dramatiq.actor(lambda: None, broker=broker, actor_name="job")
    # The worker boots the fence, and leaves the job's queue to this test.
    worker = dramatiq.Worker(broker, queues={"other"}, worker_threads=0)
    worker.start()
    try:
        job.send()
        consumer = broker.consume("default", timeout=100)
        getattr(consumer, verb)(next(consumer).copy())
        consumer.close()
        drain(broker)
    finally:
        worker.stop()
    dead = (
        broker.client.zcard(f"{broker.namespace}:default.XQ")
        if where == "redis"
        else len(broker.dead_letters)
    )
    assert dead == (verb == "nack")


# What only a fenced program can ask


@pytest.mark.parametrize("call", ["sync from sync", "sync from async", "async from sync"])
def test_a_direct_call_has_no_attempt(fenced_broker, call):
    inside, around = [], []

    @dramatiq.actor(broker=fenced_broker)
    def charge(order):
        inside.append(current_attempt())

    @dramatiq.actor(broker=fenced_broker)
    async def async_charge(order):
        inside.append(current_attempt())

    def charge_all():
        around.append(current_attempt())
        for order in range(3):
            (async_charge if call == "async from sync" else charge)(order)
            around.append(current_attempt())

    async def async_charge_all():
        charge_all()

    caller = async_charge_all if call == "sync from async" else charge_all
    dramatiq.actor(caller, broker=fenced_broker, max_retries=0).send()
    work_off(fenced_broker)
    assert inside == [None] * 3
    assert len(around) == 4 and len({attempt.key for attempt in around}) == 1


def test_an_actor_that_calls_itself_has_an_attempt_only_in_the_outermost_call(fenced_broker):
    seen = []

    @dramatiq.actor(broker=fenced_broker, store_results=True)
    def depth(left):
        seen.append(current_attempt() is not None)
        below = depth(left - 1) if left else 0
        seen.append(current_attempt() is not None)
        return below + 1

    message = depth.send(2)
    work_off(fenced_broker)
    assert seen == [True, False, False, False, False, True]
    assert message.get_result(backend=fenced_broker.get_results_backend()) == 3


@pytest.mark.parametrize("where", ["stub", "redis"])
def test_no_hook_hears_of_the_delivery_of_a_duplicate(on_redis, where):
    heard, events = [], []
    hooks = ["before_process_message", "after_process_message", "after_skip_message"]
    hooks += ["before_ack", "after_ack", "before_nack", "after_nack"]
    spies = {hook: lambda *args, hook=hook, **outcome: heard.append(hook) for hook in hooks}
    spy = type("Spy", (dramatiq.Middleware,), spies)()
    fence = Fence(journal=False, listeners=[lambda event: events.append(event.name)])
    broker = new_broker(spy, fence=fence, **(on_redis if where == "redis" else {}))

    message = dramatiq.actor(lambda: None, broker=broker, actor_name="job").message()
    with working(broker):
        for _ in range(2):
            broker.enqueue(message)
            drain(broker)
    assert events == ["job_already_completed"]
    assert heard == ["before_process_message", "after_process_message", "before_ack", "after_ack"]


def test_a_retry_waits_for_the_coroutine_that_its_time_limit_cancelled(fenced_broker):
    happened = []
    [limits] = [each for each in fenced_broker.middleware if isinstance(each, TimeLimit)]
    limits.manager.interval = 0.05
    limits.after_process_boot(fenced_broker)

    @dramatiq.actor(broker=fenced_broker, time_limit=300, max_retries=1, **AT_ONCE)
    async def job():
        happened.append("start")
        if happened == ["start"]:
            try:
                await asyncio.Event().wait()
            finally:
                happened.append("cancelled")
                await asyncio.sleep(2)  # Dramatiq waits for one second.
                happened.append("cleaned up")

    job.send()
    with working(fenced_broker, threads=2):
        eventually(lambda: len(happened) == 4, "the clean-up and the retry")
        drain(fenced_broker)
    assert happened == ["start", "cancelled", "cleaned up", "start"]


@pytest.mark.skipif(not find_spec("flask_melodramatiq"), reason="flask-melodramatiq is not installed")
@pytest.mark.skipif(
    dramatiq.__version__ >= "2", reason="flask-melodramatiq cannot make a broker on Dramatiq 2"
)
@pytest.mark.parametrize(("how", "then"), [("plain", []), ("fenced", ["on_success"])])
def test_on_success_outlasts_a_connection_error_under_flask_melodramatiq(how, then):
    command = [sys.executable, "-m", "tests.delivery.flask_app", how]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 0, ended.stderr
    assert json.loads(ended.stdout) == ["job in shop", "connection error", *then], ended.stderr
