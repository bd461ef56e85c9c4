"""A Dramatiq that lacks one of the private attributes which the fence uses."""

import dramatiq
import pytest
from dramatiq import MessageProxy, Worker
from dramatiq.brokers import redis
from dramatiq.brokers.stub import StubBroker

from dramatiq_fence import Fence
from tests.support.app import standard_middleware

from .local import drain, working


def test_without_the_redis_consumers_bookkeeping_acks_go_one_by_one(redis_url, monkeypatch):
    def init(consumer, *args, init=redis._RedisConsumer.__init__):
        init(consumer, *args)
        del consumer.misses

    monkeypatch.setattr(redis._RedisConsumer, "__init__", init)
    monkeypatch.setattr(redis._RedisConsumer, "misses", 0, raising=False)
    fence, acked = Fence(journal=False), []
    broker = redis.RedisBroker(url=redis_url, middleware=[*standard_middleware(), fence])
    broker.do_ack = lambda *args, ack=broker.do_ack: acked.append(ack(*args))
    job = dramatiq.actor(lambda: None, broker=broker)
    messages = [job.send() for _ in range(20)]
    with working(broker):
        drain(broker)
    assert len(acked) == 20
    assert all(fence.record(message).settled for message in messages)


def test_without_the_proxys_message_a_worker_refuses_to_boot(monkeypatch):
    monkeypatch.setattr(MessageProxy, "__init__", lambda proxy, message: None)
    monkeypatch.delattr(MessageProxy, "__getattr__")
    with pytest.raises(ValueError, match="has no `_message`"):
        Worker(StubBroker(middleware=[Fence()])).start()
