"""Pieces of the scenarios that these tests write."""

import re

import pytest

from tests import support

PASS = {"driver.sh": "echo 1..1; echo ok 1"}
RULE = "name a request\nsend GET / HTTP/1.0\\r\\n\\r\\n\nexpect status=200\ndelta fds == 0\n"
DAEMON_CONF = support.conf(main="pid @PREFIX@/nginx.pid;").replace("daemon off", "daemon on")

both_sources = pytest.mark.parametrize("source", [{}, support.LEAKY_PROBE], ids=["stock", "probe-module"])
probe_module_weekly = pytest.mark.parametrize(
    "source", [{}, support.weekly(support.LEAKY_PROBE)], ids=["stock", "probe-module"]
)

_ASSERTIONS = r"""
# Inside $(...) a failure can end only the subshell, so its line must get past that.
fail() { echo "not ok 1 - line ${BASH_LINENO[-2]}: $*" >&9; exit 1; }
exec 9>&1
is() { [[ $1 == "$2" ]] || fail "got '$1', want '$2'"; }
like() { [[ $1 =~ $2 ]] || fail "'$1' does not match '$2'"; }
gives() { local want=$1 got=0; shift; "$@" || got=$?; [[ $got == "$want" ]] || fail "status $got from $*"; }
eventually() { for _ in {1..3000}; do if "$@"; then return; fi; sleep 0.01; done; fail "never true: $*"; }
gone() { ! kill -0 "$1" 2>/dev/null; }
field() { prober_probe_field "$(prober_probe_body $AT)" "$1"; }
get() { (exec 3<>"/dev/tcp/127.0.0.1/$PROBER_RESOLVED_PORT"; printf 'GET %s HTTP/1.0\r\n\r\n' "$1" >&3; tail -n1 <&3); }
"""


def asserting(script):
    """A driver.sh that runs `script` with the assertions above, and says so if it gets to its end."""
    return f"{_ASSERTIONS}{script}\necho 'ok 1 - reached the end'; echo 1..1"


def assert_held(result):
    assert result.returncode == 0 and "ok 1 - reached the end" in result.stdout, result
    assert "not ok" not in result.stdout, result


def assert_bailed(result, *words):
    assert result.returncode == 1 and "Bail out! " in result.stdout and "Traceback" not in result.stderr, result
    assert all(word in result.stdout for word in words), result


def outcome_of(result):
    (outcome,) = result.outcomes["outcomes"]
    return outcome


def noted(result, name):
    """The value in a line `# NAME=VALUE` that a script printed."""
    return re.search(rf"^# {name}=(.*)", result.stdout + result.stderr, re.MULTILINE)[1]
