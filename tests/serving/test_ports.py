"""The check for a busy port, and the ports that tests give their servers."""

import socket

import pytest

from authsrv.cli.shared import require_free
from authsrv.protocol.errors import InputError
from tests.support.processes import free_port, listens


def test_a_port_that_a_server_has_just_left_is_free():
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        host, port = listener.getsockname()
        listener.accept()[0].close()
        with pytest.raises(InputError, match=f"cannot listen on 127.0.0.1:{port}: Address already in use"):
            require_free(host, port)

    require_free(host, port)


def test_the_port_does_not_open_while_it_is_checked(monkeypatch):
    port = free_port()
    was_open = []

    class Watched(socket.socket):
        def close(self):
            if self.getsockname()[1] == port:
                was_open.append(listens(port))
            super().close()

    monkeypatch.setattr(socket, "socket", Watched)
    require_free("127.0.0.1", port)

    assert was_open == [False]


def test_no_two_servers_of_the_tests_get_the_same_port():
    """Linux chooses among about 7,000 ports, so 500 that were not held back would almost surely have a twin."""
    ports = [free_port() for _ in range(500)]

    assert len(set(ports)) == len(ports)
