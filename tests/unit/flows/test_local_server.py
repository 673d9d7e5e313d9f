import socket

import pytest

from egmodel.errors import EgparseError
from flows.local_server import HOST, find_free_port


def test_find_free_port_returns_port_only_while_it_is_unbound():
    port = find_free_port()
    assert find_free_port(port) == port
    with socket.create_server((HOST, port)), pytest.raises(EgparseError, match=f"Port {port} is in use"):
        find_free_port(port)


def test_find_free_port_rejects_out_of_range_port():
    with pytest.raises(EgparseError, match="Port 70000 is in use or not allowed"):
        find_free_port(70000)
