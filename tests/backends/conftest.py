from functools import partial

import pytest


@pytest.fixture
def make_fleet(make_fleet):
    return partial(make_fleet, app="tests.backends.app")
