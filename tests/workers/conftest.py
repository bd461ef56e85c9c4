import pytest

from tests.support.proxy import Proxy
from tests.support.servers import RedisServer


@pytest.fixture
def cut_off(make_fleet):
    """A fleet, a proxy in front of its store, and the arguments for a Fence that goes through it."""
    with RedisServer() as store, Proxy(store.port) as proxy:
        fleet = make_fleet(fence={"store": store.url})
        yield fleet, proxy, {"store": proxy.url(store.url)}
