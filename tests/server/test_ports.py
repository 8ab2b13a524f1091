import socket
from contextlib import ExitStack
from itertools import pairwise

import pytest

from proberlib.errors import ProberError, UsageError
from proberlib.server import ports
from proberlib.settings import Settings


def test_leases_leave_room_for_neighbouring_ports():
    with ExitStack() as leases:
        firsts = sorted(leases.enter_context(ports.lease_ports()) for _ in range(40))
    assert all(later - earlier > 40 for earlier, later in pairwise(firsts))


def test_a_block_that_is_leased_or_has_a_listener_is_passed_over(monkeypatch):
    # A block outside the usual range, which no parallel test can lease meanwhile.
    monkeypatch.setattr(ports, "_FIRST", 19900)
    monkeypatch.setattr(ports, "_LAST", 19901)
    for obstacle in ports.lease_ports, lambda: socket.create_server(("127.0.0.1", 19940)):
        with obstacle(), pytest.raises(ProberError, match="set PROBER_PORT"), ports.lease_ports():
            pass
    with ports.lease_ports() as first:
        assert first == 19900


@pytest.mark.parametrize("text", ["0", "65536", "-1", "80 ", "٨٠", "9" * 5000])
def test_what_is_not_a_port(text):
    with pytest.raises(UsageError, match="PROBER_PORT must be a port"):
        _ = Settings({"PROBER_PORT": text}).port
