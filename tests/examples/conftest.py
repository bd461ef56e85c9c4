import os

import pytest

from examples.provider import Provider


@pytest.fixture
def environment(postgres_url, redis_url, tmp_path):
    """What an example is started with. Its journal goes to the test's folder."""
    return {
        **os.environ,
        "DATABASE_URL": postgres_url,
        "REDIS_URL": redis_url,
        "XDG_STATE_HOME": str(tmp_path),
    }


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider
