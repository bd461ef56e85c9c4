"""The test application with a tracer, whose spans go into the notes as they end."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import dramatiq
from opentelemetry import context, propagate, trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry_instrumentor_dramatiq import DramatiqInstrumentor

from dramatiq_fence import Fence, current_attempt
from dramatiq_fence.contrib.opentelemetry import OpenTelemetryListener
from tests.support import app
from tests.support.notes import Notes


class NoteSpans(SpanProcessor):
    def __init__(self, notes):
        self.notes = notes

    def on_end(self, span):
        self.notes.add(
            "span",
            name=span.name,
            is_job=span.kind is trace.SpanKind.CONSUMER,
            id=span.context.span_id,
            trace=span.context.trace_id,
            parent=span.parent and span.parent.span_id,
            status=span.status.status_code.name,
            attributes=dict(span.attributes),
            events=[event.name.removeprefix("dramatiq_fence.") for event in span.events],
        )


class Tracing(dramatiq.Middleware):
    """Traces as people do without an instrumentor: the span lasts from one hook to another."""

    def __init__(self):
        self.open = {}

    def before_process_message(self, broker, message):
        sender = propagate.extract(message.options.get("options", {}).get("trace_context", {}))
        span = trace.get_tracer("hooks").start_span(message.actor_name, sender, trace.SpanKind.CONSUMER)
        self.open[id(message)] = span, context.attach(trace.set_span_in_context(span))

    def after_process_message(self, broker, message, *, result=None, exception=None):
        span, token = self.open.pop(id(message))
        context.detach(token)
        span.end()

    after_skip_message = after_process_message


def build(config):
    broker = app.build(config)

    @dramatiq.actor(broker=broker)
    def threaded_steps(name):
        attempt, tracer = current_attempt(), trace.get_tracer("actor")
        with ThreadPoolExecutor() as pool:
            pool.submit(attempt.step, "in a thread", lambda: tracer.start_span("request").end()).result()
        with tracer.start_as_current_span("reading", kind=trace.SpanKind.CONSUMER):
            attempt.step("in a span", int)
        attempt.step("after it", int)
        try:
            attempt.step("failing", lambda: 1 / 0)
        except ZeroDivisionError:
            return

    return broker


def setup():
    config = json.loads(os.environ[app.CONFIG])
    provider = TracerProvider()
    provider.add_span_processor(NoteSpans(Notes(config["folder"])))
    listener = OpenTelemetryListener() if config.get("provider_comes_late") else None
    trace.set_tracer_provider(provider)
    broker = build(config)
    if config["tracer"] == "instrumentor":
        DramatiqInstrumentor().instrument()
    else:
        broker.add_middleware(Tracing())
    [fence] = [each for each in broker.middleware if isinstance(each, Fence)]
    fence._events.listeners.insert(0, listener or OpenTelemetryListener())
    dramatiq.set_broker(broker)
