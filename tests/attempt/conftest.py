import pytest

from .local import App


@pytest.fixture(scope="session")
def shared_postgres_url(postgres_server):
    """One database for many tests, each of which has a namespace of its own in the store."""
    return postgres_server.new_database()


@pytest.fixture(params=[False, True], ids=["threaded", "async"])
def is_async(request):
    return request.param


@pytest.fixture(params=["memory", "redis", "postgres", "sqlite"])
def any_store(request):
    if request.param == "redis":
        return request.getfixturevalue("redis_server").url
    fixture = {"postgres": "shared_postgres_url", "sqlite": "sqlite_url"}.get(request.param)
    return fixture and request.getfixturevalue(fixture)


@pytest.fixture
def app(is_async):
    return App(is_async=is_async)


@pytest.fixture
def on_each_store(any_store, is_async):
    return App(any_store, is_async=is_async)
