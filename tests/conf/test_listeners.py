import pytest

from proberlib.conf.listeners import listeners
from tests.conf.confs import parsed


@pytest.mark.parametrize(
    ("flags", "default", "other", "spoken"),
    [
        ("ssl", "off", "on", [False, True]),
        ("ssl", "on", "off", [True, False]),
        ("ssl", "off", "off", [False, False]),
        ("", "off", "on", [False, False]),
        ("", "on", "off", [True, False]),
        ("", "on", "on", [True, True]),
        ("ssl http2", "off", "off", [True, True]),
    ],
)
def test_which_servers_of_a_listener_speak_http2(flags, default, other, spoken):
    servers = f"server {{ listen 1 {flags}; http2 {default}; }} server {{ listen 1; http2 {other}; }}"
    [listener] = listeners(parsed(f"http {{ {servers} }}"))
    assert [listener.has_http2_for(server) for server in listener.servers] == spoken
    assert listener.http2 == any(spoken)
