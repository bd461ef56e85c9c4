"""Other middleware's hooks that send, raise or wait in unusual ways."""

import time

import dramatiq
import pytest
from dramatiq import Middleware
from dramatiq.middleware import GroupCallbacks, Interrupt, TimeLimit, TimeLimitExceeded
from dramatiq.rate_limits.backends import StubBackend

from dramatiq_fence import current_attempt
from dramatiq_fence.testing import Harness
from tests.links.conftest import App

from .local import drain, working


@pytest.fixture
def app():
    return App()


@pytest.fixture
def harness(app):
    with Harness(app.broker) as harness:
        yield harness


def add_hook(app, name, function):
    middleware = Middleware()
    setattr(middleware, name, lambda broker, message, *args, **outcome: function(message, **outcome))
    app.broker.add_middleware(middleware)


def raising(error):
    raise error


@pytest.mark.parametrize(("error", "times"), [(lambda own: own, 1), (lambda own: Interrupt(), 4)])
def test_a_hook_that_raises_an_interrupt_itself_is_not_called_for_ever(app, harness, error, times):
    calls = []

    def hook(message, result=None, exception=None):
        if exception:
            calls.append(1)
            raise error(exception)

    add_hook(app, "after_process_message", hook)
    harness.run(app.actor(lambda: raising(TimeLimitExceeded()), max_retries=0).message())
    assert (len(calls), len(app.failures), len(app.broker.dead_letters)) == (times, 1, 1)


def test_what_an_enqueue_hook_sends_beside_a_follow_up_is_another_job(app, harness):
    def echo(message):
        if message.args[1:] == ("result",):
            app.broker.get_actor("succeeded").send({}, "echo")

    add_hook(app, "after_enqueue", echo)
    harness.run(app.actor(lambda: "result").message())
    assert sorted(app.successes) == ["echo", "result"]


def test_what_an_interrupted_ack_hook_sends_twice_runs_once(app, harness):
    interrupts = [TimeLimitExceeded()]

    def hook(message):
        if message.actor_name == "job":
            app.broker.get_actor("succeeded").send({}, "acked")
            if interrupts:
                raise interrupts.pop()

    add_hook(app, "after_ack", hook)
    harness.run(app.actor(lambda: None, actor_name="job", on_success=None).message())
    assert (app.successes, interrupts) == (["acked"], [])


def test_a_message_that_a_nack_hook_sends_again_keeps_its_key_and_steps(app, harness):
    keys, paid = [], []

    @app.actor(max_retries=0)
    def job():
        keys.append(current_attempt().key)
        current_attempt().step("pay", paid.append, 1)
        return 1 / (len(keys) - 1)

    add_hook(app, "after_nack", lambda message: app.broker.enqueue(message.copy(options={"retries": 0})))
    harness.run(job.message())
    assert (keys, paid, app.successes) == ([keys[0]] * 2, [1], [1])


def test_the_hooks_of_a_middleware_that_only_delegates_are_called(app, harness):
    class Inner(Middleware):
        def after_ack(self, broker, message):
            acked.append(message.actor_name)

    class Proxy:
        def __getattr__(self, name):
            return getattr(Inner(), name)

    acked = []
    app.broker.add_middleware(Proxy())
    harness.run(app.actor(lambda: None, actor_name="job").message())
    assert acked == ["job", "succeeded"]


def test_a_time_limit_does_not_cut_the_count_of_a_barrier_short(app):
    class Slow(StubBackend):
        def decr(self, *args):
            for _ in range(40):
                time.sleep(0.01)
            return super().decr(*args)

    app.broker.middleware[:] = [each for each in app.broker.middleware if not isinstance(each, TimeLimit)]
    app.broker.add_middleware(TimeLimit(time_limit=200, interval=10))
    app.broker.add_middleware(GroupCallbacks(Slow()))
    app.broker.emit_after("process_boot")
    job = app.actor(lambda name: name)
    group = dramatiq.group([job.message("member")], broker=app.broker)
    group.add_completion_callback(job.message("callback"))
    group.run()
    with working(app.broker):
        drain(app.broker)
    assert sorted(app.successes) == ["callback", "member"]


@pytest.mark.parametrize("write", ["result", "callback", "retry"])
def test_a_follow_up_with_an_unknown_error_is_dead_lettered_and_a_resend_does_it(app, write):
    runs, broken = [], [RuntimeError("nobody knows this one")]

    def breaking(method, applies):
        return lambda message, *args, **kwargs: (
            raising(broken[0]) if broken and applies(message) else method(message, *args, **kwargs)
        )

    if write == "result":
        app.results.store_result = breaking(app.results.store_result, bool)
    else:
        is_it = {
            "callback": lambda m: m.actor_name == "succeeded",
            "retry": lambda m: m.options.get("retries"),
        }
        app.broker.enqueue = breaking(app.broker.enqueue, is_it[write])
    message = app.actor(lambda: runs.append(1) or 1 / (len(runs) - (write == "retry"))).message()
    with Harness(app.broker) as harness:
        harness.run(message)
        assert (len(app.broker.dead_letters), app.fence.record(message).settled) == (1, False)
        assert [event.reason for event in harness.events] == ["stuck"]
        broken.clear()
        harness.run(message)
    assert (len(runs), app.successes, app.result(message)) == (1 + (write == "retry"), [1], 1)
