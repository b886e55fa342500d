"""These tests need SGLang and a network of their own, which `./run sglang` gives them."""

import socket

import pytest
from servers import Server


def pytest_configure():
    if [name for _, name in socket.if_nameindex() if not name.startswith(("lo", "sit", "tunl"))]:
        raise pytest.UsageError("SGLang reaches out to the network. Run these tests with ./run sglang.")


@pytest.fixture
def start():
    """Starts a `Server`, which is killed after the test."""
    servers = []

    def make(*arguments, **options):
        servers.append(Server(*arguments, **options))
        return servers[-1]

    yield make
    for server in servers:
        server.kill()


@pytest.fixture(params=["shm", "tcp"])
def lane(request):
    return request.param


@pytest.fixture
def start_on_lane(start, lane):
    return lambda *arguments, **options: start(*arguments, WEFT_TRANSPORTS=lane, **options)
