"""A test that takes `bucket` or `relay` runs on moto, and on SeaweedFS if `weed` is on the path.

`@pytest.mark.server("moto")` keeps it to one of them, and `server("any")` to the quickest at hand.
"""

import shutil

import pytest
import s3_servers
from relaying import Relay, forward_to

SERVERS = ["moto", "seaweedfs"] if shutil.which("weed") else ["moto"]


def pytest_generate_tests(metafunc):
    if "server" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("server")
        names = [SERVERS[-1] if name == "any" else name for name in marker.args] if marker else None
        metafunc.parametrize("server", names or SERVERS, indirect=True)


@pytest.fixture(scope="session")
def moto():
    with s3_servers.moto() as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def seaweedfs():
    if "seaweedfs" not in SERVERS:
        pytest.skip("`weed` is not on the path")
    with s3_servers.seaweedfs() as endpoint:
        yield endpoint


@pytest.fixture
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def bucket(server):
    return s3_servers.new_bucket(server)


@pytest.fixture
def relay(bucket):
    """A relay to `bucket`'s server. `relay.options` and `relay.env` lead through it."""
    with Relay(forward_to(bucket.server)) as relay:
        relayed = bucket.behind(relay.endpoint)
        relay.options, relay.env = relayed.options, relayed.env
        yield relay


@pytest.fixture
def use(monkeypatch):
    """`use(bucket)` or `use(relay)` sets the variables that lead there, for child processes too."""

    def set_variables(place):
        for name, value in place.env.items():
            monkeypatch.setenv(name, value)

    return set_variables
