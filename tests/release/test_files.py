"""The files that the release wrote keep their keys, and those that it read still run."""

import json
import socket

import pytest

import proberlib
from tests import support
from tests.release import observe

# These values name things, so a program may compare them. The others are measurements or prose.
NAMING_KEYS = {"version", "name", "status", "exit_code", "signal", "log", "mechanism", "role"}
NAMING_KEYS |= {"verdict", "operation", "process", "gauge", "passed", "failed", "skipped", "timeout"}
NAMING_KEYS |= {"kind", "owner", "accepted", "location"}
# The keys of `changes` are prose, and a later version may measure more than the release did.
OPEN_MAPS = {"changes", "not_measured", "unavailable"}


def facts(node, path=""):
    """Each key's path and the type of its value, and the value too if it names something."""
    key = path.rpartition("/")[2]
    if isinstance(node, dict):
        members = {} if key in OPEN_MAPS else node
        return set().union({(path, "dict")}, *(facts(value, f"{path}/{name}") for name, value in members.items()))
    if isinstance(node, list):
        return set().union({(path, "list")}, *(facts(item, f"{path}[]") for item in node))
    if key in NAMING_KEYS:
        return {(path, repr(node))}
    return {(path, "number" if type(node) in (int, float) else type(node).__name__)}


def test_the_comparison_sees_a_dropped_key_a_new_type_and_a_new_name():
    old, new = {"a": [{"b": 1, "c": 1, "role": "x"}]}, {"a": [{"c": "1", "role": "y", "added": 1}]}
    assert facts(old) - facts(new) == {("/a[]/b", "number"), ("/a[]/c", "number"), ("/a[]/role", "'x'")}


@pytest.mark.parametrize(
    "name", [support.weekly(name) if name == "hunt-suite.json" else name for name in observe.DOCUMENTS]
)
def test_a_document_keeps_its_keys(name, tmp_path):
    released, now = observe.recorded(name), observe.DOCUMENTS[name](tmp_path)
    assert facts(released) - facts(now) == set()
    if name in ("hunt-leak.json", "hunt-faults.json", "hunt-crash.json"):
        assert [cause["id"] for cause in now["causes"]] == [cause["id"] for cause in released["causes"]]


@pytest.mark.parametrize(
    ("name", "path", "op"), [("hunt-leak", "/leak", "get"), support.weekly("hunt-faults", "/error", "faults")]
)
def test_an_accept_list_with_a_recorded_id_still_lets_its_cause_pass(tmp_path, name, path, op):
    (released,) = observe.recorded(f"{name}.json")["causes"]
    (tmp_path / "setup.cfg").write_text(f"[proberlib]\naccept =\n    other_*\n    {released['id']}\n")
    status, report = observe.hunt_frozen(tmp_path, path, op=op)
    assert [(cause["id"], cause["accepted"]) for cause in report["causes"]] == [(released["id"], True)]
    assert (status, report["verdict"]) == (0, "clean")


@pytest.mark.weekly
@pytest.mark.parametrize("pattern", ["ngx_http_frozen_*.so", "frozen_le*"])
def test_a_leak_is_still_accepted_by_its_owner_or_a_function(tmp_path, pattern):
    status, report = observe.hunt_frozen(tmp_path, "/leak", "--accept", pattern)
    assert (status, [cause["accepted"] for cause in report["causes"]]) == (0, [True])


def test_a_saved_snapshot_still_opens(serve, tmp_path):
    server, saved = serve(), observe.recorded("snapshot.json")
    (master,) = [process for process in saved["processes"] if process["role"] == "master"]
    master["pid"], master["gauges"]["fds"] = server.pid, 1000
    (tmp_path / "before.json").write_text(json.dumps(saved))
    done = support.command("proberlib", "snapshot", server.pid, "--since", tmp_path / "before.json", "--json")
    report = json.loads(done.stdout)
    now = server.snapshot("fds").master.number("fds")
    change = {"pid": server.pid, "role": "master", "gauge": "fds", "before": 1000, "after": now, "amount": now - 1000}
    assert any(change.items() <= other.items() for other in report["changes"])
    assert {"gone", "new", "not_compared"} <= report.keys()


BACKEND_SCRIPTS = [
    "proto http|status 201|header X-A: b|chunked|trailer X-B: c|interim 103|seed /a page|default other",
    r'# note|proto memcached|seed /greeting hello\r\n|seed empty ""|fault on=get:2 action=truncate after=half-body',
    "proto memcached|fault on=idle action=close_after ms=200|fault on=connect:2 action=accept_close",
    "proto memcached|fault on=get:1 action=truncate after=3 then=close|fault on=get:2 action=truncate after=half-head",
    "proto memcached|fault on=get:* action=lie_bytes delta=-1 then=stall|fault on=*:3 action=stall",
    "proto redis|fault on=scan:* action=cursor_never_zero|fault on=get:1 action=drip bytes=1 ms=5 then=reset",
    r"proto redis|fault on=set:1 action=close_after ms=1|fault on=get:1 action=raw data=-ERR no\r\n",
    *(f"proto {name}|fault on=*:1 action=rst" for name in ("fastcgi", "scgi", "uwsgi", "echo")),
]


@pytest.mark.parametrize("script", BACKEND_SCRIPTS)
def test_a_backend_script_still_loads(script):
    with proberlib.FakeUpstream(script.replace("|", "\n")) as upstream:
        assert upstream.port > 0


def test_a_backend_script_keeps_its_meaning_and_its_journal(tmp_path):
    def ask():
        with socket.create_connection((upstream.host, upstream.port), timeout=30) as connection:
            connection.sendall(b"get a\r\nquit\r\n")
            return connection.makefile("rb").read()

    (tmp_path / "backend").write_text("proto memcached\nseed a b\\x21\nfault on=get:2 action=raw then=close data=no\n")
    with proberlib.FakeUpstream(tmp_path / "backend") as upstream:
        assert [ask(), ask()] == [b"VALUE a 0 2\r\nb!\r\nEND\r\n", b"no"]
    assert {event["ev"]: list(event)[1:] for event in upstream.journal} == {
        "listen": ["port"],
        "accept": ["conn", "t_ms"],
        "cmd": ["conn", "n", "cmd", "args"],
        "fault": ["conn", "on", "nth", "action", "applied"],
        "send": ["conn", "n"],
        "close": ["conn", "by", "cmds"],
        "summary": ["accepts", "conns_max", "cmds"],
    }
    assert [event["by"] for event in upstream.journal if event["ev"] == "close"] == ["quit", "fault"]


def test_the_probe_document_keeps_the_order_that_golden_files_rely_on(tmp_path):
    released = list(observe.recorded("probe.json"))
    assert [key for key in observe.probe_document(tmp_path) if key in released] == released


@pytest.fixture
def shipped(tmp_path):
    support.command("/bin/tar", "-xf", observe.RECORDED / "scenarios.tar.gz", cwd=tmp_path, check=True)
    return tmp_path / "scenarios"


@pytest.mark.weekly
def test_the_shipped_scenarios_pass(run, shipped):
    done = run(shipped, "--no-skips")
    assert (done.returncode, done.outcomes["summary"]["passed"]) == (0, 8), done


def test_the_shipped_scenarios_still_catch_a_leak(run, shipped):
    folders = [shipped / name for name in ("conn-delta", "rss-slope")]
    done = run(*folders, "--load", support.LEAKY, "--location", "leak cycle;")
    assert (done.returncode, done.red) == (1, [1, 2]), done


@pytest.mark.weekly
def test_the_bundled_scenarios_keep_their_names(run, shipped):
    names = sorted(["error-paths", "upstream-faults", *(folder.name for folder in shipped.iterdir())])
    done = run(*names, "--shard", "1/10")
    assert (done.returncode, [outcome["name"] for outcome in done.outcomes["outcomes"]]) == (0, names[:1]), done


def test_every_rule_directive_still_loads(tmp_path):
    cases = [
        "repeat 2 x|pause 1|send_slow 1 1|send x|send_slow_chunks 1|send x|shutdown 1|recv_slow 1 1|so_rcvbuf 128",
        "from 127.0.0.2|fault fault_slab=1|expect status=200|error_code_like ^2|expect body~a|expect header~a",
        f"expect_not body~a|expect_not header~a|expect body_sha256={'0' * 64}|expect raw_response_headers_like~a",
        "dechunk|gunzip|json_sort|expect_close_within 1|grep_error_log a|no_error_log b|pid_may_change|xfail why",
        "open_conns 2|probe fds <= 9|delta fds == 0|probe_baseline fds != 1|quiesce timers 100|probe flavor ~ ng",
        "fanout 2 2|zone_invariant coherent zone.a|zone_invariant monotonic zone.a|zone_invariant at_rest zone.a == 0",
        "concurrent 2|delta fds == 0",
        "abort 1",
        "hold 1",
        "expect_idle 1",
    ]
    text = "".join(f"name a|send GET|{case}|" for case in cases) + "name b|block one|send a|block two|send b|"
    (tmp_path / "all.rule").write_text(text.replace("|", "\n"))
    done = support.command("prober", "--check", tmp_path / "all.rule")
    assert (done.returncode, "11" in done.stdout.split()) == (0, True), done.stderr
