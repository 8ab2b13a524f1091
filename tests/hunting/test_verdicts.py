import re

import pytest

from tests import support
from tests.support import weekly

BRIEFLY = ("--op", "get", "--ops", "40", "--settle", "100")


def test_a_finding_gives_the_next_operation_a_fresh_server(hunt_leak):
    flags = "--op", "get,post,keepalive,abort,reload", "--no-trace", "--ops", "100", "--settle", "500"
    done = hunt_leak("leak malloc on=post;", *flags)
    assert [(trial["operation"], trial["verdict"]) for trial in done.report["operations"]] == [
        ("get", "clean"),
        ("post", "leak"),
        ("keepalive", "clean"),
        # Half of the aborted requests are POSTs.
        ("abort", "leak"),
        ("reload", "clean"),
    ]
    post, keepalive = (
        {s["gauge"]: s["points"] for s in t["series"] if s["process"] == "worker"}
        for t in done.report["operations"][1:3]
    )
    assert keepalive["heap_chunks"][0][1] < post["heap_chunks"][-1][1] - 400


@pytest.mark.weekly
def test_keepalive_is_sampled_while_the_connection_is_open(hunt_leak):
    done = hunt_leak("leak large on=keepalive;", "--op", "get,keepalive")
    assert [(f["operation"], f["gauge"], f["per_op"]) for f in done.report["findings"]] == [
        ("keepalive", "heap_chunks", pytest.approx(1, abs=0.1))
    ]


def test_an_abort_while_the_reply_is_awaited_reaches_a_slow_handler(hunt_location):
    done = hunt_location("leak timer on=abort delay=10;", "abort", settle=500, trace=False)
    # Of the four cuts, the one in the head never gets to the module.
    assert [(f["gauge"], f["per_op"]) for f in done.report["findings"]] == [("timers", pytest.approx(3 / 4, abs=0.05))]


def test_growth_that_stops_is_reported_as_settled(hunt_location):
    done = hunt_location("leak malloc first=500;")
    assert done.returncode == 0
    assert done.report["operations"][0]["settled"][0] == {
        "process": "worker",
        "gauge": "heap_chunks",
        "growth": 490,
        "by_ops": 500,
    }
    assert "Settled: get /: worker heap_chunks +490" in done.stdout


def test_a_cache_that_fills_within_the_last_window_is_not_convicted(hunt_location):
    assert hunt_location("leak malloc first=1900;").report["verdict"] == "clean"


@pytest.mark.parametrize(
    ("size", "short", "longer"),
    [(400, {"ops": 100, "settle": 200}, {"ops": 100, "settle": 500}), weekly(3000, {}, {"settle": 4000})],
)
def test_a_larger_cache_needs_a_longer_settle(hunt_location, size, short, longer):
    assert hunt_location(f"leak malloc first={size};", **short, trace=False).returncode == 1
    assert hunt_location(f"leak malloc first={size};", **longer).returncode == 0


def test_a_rare_leak_is_found_behind_a_cache(hunt_location):
    done = hunt_location("leak malloc first=500; leak malloc size=200 every=100;", trace=False)
    assert done.gauges == ["heap_chunks"]
    assert any("of 208 bytes" in line for line in done.report["findings"][0]["evidence"])


@pytest.mark.parametrize(
    ("every", "fewer", "one_in", "more"), [(300, {"ops": 200}, 66, {}), weekly(1500, {}, 333, {"ops": 5000})]
)
def test_a_clean_run_says_what_it_rules_out_and_ops_sharpens_it(hunt_location, every, fewer, one_in, more):
    brief = hunt_location(f"leak malloc every={every};", **fewer)
    assert brief.returncode == 0
    assert f"on 1 request in {one_in} or more often" in " ".join(brief.stdout.split())
    assert hunt_location(f"leak malloc every={every};", **more, trace=False).gauges == ["heap_chunks"]


@pytest.mark.weekly
def test_each_path_is_judged_by_itself(hunt_leak):
    done = hunt_leak(
        "location /bad { leak eventfd; } location /good { leak none; }",
        "--op",
        "get",
        "--path",
        "/good",
        "--path",
        "/bad",
    )
    assert [(f["path"], f["gauge"]) for f in done.report["findings"] if f["gauge"] == "fds"] == [("/bad", "fds")]
    assert done.report["operations"][0]["verdict"] == "clean"


@pytest.mark.weekly
def test_the_hunts_own_connections_to_a_slow_handler_are_no_growth(hunt_leak):
    done = hunt_leak("leak none delay=10;", "--op", "keepalive")
    (trial,) = done.report["operations"]
    connections = next(series["points"] for series in trial["series"] if series["gauge"] == "connections_used")
    assert trial["verdict"] == "clean"
    assert len({value for _, value in connections}) == 1
    assert connections[0][1] > 16


@pytest.mark.parametrize(
    ("location", "http", "op", "gauge", "evidence"),
    [
        ("leak crash after=300;", "", "get", "crashes", "exited on signal 11"),
        ("leak hang;", "", "get", "hangs", "does not return to its event loop"),
        ("leak connection;", "", "get", "exhaustion", "worker_connections are not enough"),
        ("leak slab;", "leaky_zone z 32k;", "get", "exhaustion", "no memory"),
        ("leak none;", "leaky_linger;", "reload", "retiring_workers", "1 timer with handler leaky_"),
    ],
)
def test_incidents_are_findings(hunt_location, location, http, op, gauge, evidence):
    env = {"PROBER_PROBE_TIMEOUT": "1"} if gauge in ("hangs", "retiring_workers") else {}
    done = hunt_location(location, op, http=http, env=env)
    assert done.returncode == 1
    assert evidence in "\n".join(next(f for f in done.report["findings"] if f["gauge"] == gauge)["evidence"])


def test_a_socket_that_is_still_open_as_the_server_stops_is_a_finding(hunt_leak):
    done = hunt_leak("leak request first=1;", *BRIEFLY)
    assert done.returncode == 1
    assert "open socket #" in "\n".join(done.report["findings"][done.gauges.index("open_sockets")]["evidence"])


@pytest.mark.weekly
def test_exhaustion_names_the_leak_that_led_to_it(hunt, tmp_path):
    (tmp_path / "a.conf").write_text(support.conf("leak file path=/etc/passwd;", main="worker_rlimit_nofile 64;"))
    done = hunt("a.conf", "--load", support.LEAKY, "--op", "get")
    assert done.gauges == ["fds", "exhaustion"]
    assert "/etc/passwd" in done.stdout


@pytest.mark.weekly
def test_a_slow_handler_with_few_slots_is_not_exhausted_by_the_hunt(hunt, tmp_path):
    (tmp_path / "a.conf").write_text(support.conf("leak none delay=5;", events="worker_connections 16;"))
    done = hunt("a.conf", "--load", support.LEAKY, "--op", "get,abort", "--ops", "100")
    assert done.returncode == 0, done.stdout


def test_a_runaway_leak_is_convicted_before_it_fills_the_machine(hunt_location):
    done = hunt_location("leak mmap size=4m;", trace=False)
    assert done.gauges == ["mapped_kb"]
    assert done.report["operations"][0]["ops"] < 250


def test_running_out_of_time_is_no_verdict(hunt_location):
    done = hunt_location("leak malloc delay=20;", max_seconds=0.7)
    assert done.returncode == 2
    assert "when the time ran out" in done.stdout


@pytest.mark.parametrize(
    ("kind", "lead", "content"),
    [("malloc", "the blocks hold", r"secret-\d+"), weekly("cycle", "cycle pool", r"tenant=\d+")],
)
def test_contents_appear_only_on_request(hunt_leak, tmp_path, kind, lead, content):
    arguments = f"leak {kind};", *BRIEFLY, "--html", "r.html"
    hidden = hunt_leak(*arguments)
    assert not re.search(content, hidden.stdout + (tmp_path / "r.html").read_text() + str(hidden.report))
    assert re.search(f'{lead}: "{content}"', hunt_leak(*arguments, "--show-contents").stdout)


def test_the_evidence_of_a_leaked_request_lacks_the_values_of_its_query(hunt_location):
    done = hunt_location("leak request;", path="/?token=hunter2", ops=40, settle=100, trace=False)
    evidence = str([finding["evidence"] for finding in done.report["findings"]])
    assert ('"GET /' in evidence, "hunter2" in evidence) == (True, False), evidence


@pytest.mark.weekly
@pytest.mark.parametrize(
    ("flags", "env", "unread"),
    [
        (["--load", support.LEAKY, "--no-tunables"], {}, {"heap_chunks", "heap_bytes"}),
        (
            ["--load", support.LEAKY],
            {"LD_PRELOAD": str(support.LIBRARIES / "libjemalloc.so.2")},
            {"heap_chunks", "heap_bytes", "pool_bytes", "arena_kb", "mapped_kb", "mapped_other_kb"},
        ),
        (
            ["--load", support.LEAKY, "--ignore", "heap_chunks,heap_bytes"],
            {},
            {"heap_chunks", "heap_bytes", "pool_bytes", "arena_kb"},
        ),
    ],
    ids=["no-tunables", "jemalloc", "ignored"],
)
def test_the_report_says_what_was_not_measured(hunt, flags, env, unread):
    done = hunt(*flags, "--location", "leak malloc;", *BRIEFLY, env=env)
    assert set(done.report["not_measured"]) == unread, done.stdout + done.stderr
    assert done.returncode == (0 if "--ignore" in flags else 2)
    assert re.search("Not measured: .*heap_chunks, heap_bytes", done.stdout)
    assert "heap block" not in " ".join(done.stdout.split())
    assert "timers" in hunt(*flags, "--location", "leak timer;", *BRIEFLY, env=env).gauges


@pytest.mark.weekly
def test_a_leak_is_found_over_tls(hunt, tmp_path, tls):
    (tmp_path / "a.conf").write_text(support.conf("leak timer;", **tls))
    done = hunt("a.conf", "--load", support.LEAKY, "--op", "keepalive")
    assert (done.gauges, done.report["operations"][0]["statuses"].keys()) == (["timers"], {"200"})


@pytest.mark.weekly
@pytest.mark.parametrize(("kind", "gauges"), [("none", []), ("slab", ["shm_bytes"])])
def test_the_tls_session_cache_is_no_leak_and_hides_none(hunt, tmp_path, tls, kind, gauges):
    http = "ssl_session_cache shared:sessions:4m; ssl_session_tickets off; leaky_zone z 4m;"
    (tmp_path / "a.conf").write_text(support.conf(f"leak {kind};", http=http, **tls))
    done = hunt("a.conf", "--load", support.LEAKY, *BRIEFLY, "--no-trace")
    assert (done.gauges, list(done.report["not_measured"])) == (gauges, ["zones.sessions"])
    for finding in done.report["findings"]:
        assert finding["per_op"] == 32
        assert 'slots of 32 bytes in zone "z"' in "\n".join(finding["evidence"])
        assert 'zone "sessions", which is nginx\'s own cache' in "\n".join(finding["evidence"])


def test_a_request_file_is_an_operation_of_its_own(hunt_leak, tmp_path):
    (tmp_path / "upload.http").write_text("POST /up HTTP/1.1\nHost: x\n\nname=value\n")
    done = hunt_leak("leak timer on=post;", "--request", "upload.http", *BRIEFLY, "--no-trace")
    assert [(t["operation"], t["path"], t["verdict"]) for t in done.report["operations"]] == [
        ("get", "/up", "clean"),
        ("request", "upload.http", "leak"),
    ]


@pytest.mark.weekly
def test_a_conf_needs_only_a_listener_and_keeps_its_relative_files(hunt, tmp_path):
    (tmp_path / "site.inc").write_text("location / { root www; }")
    (tmp_path / "www").mkdir()
    (tmp_path / "www" / "a.txt").write_text("hello")
    (tmp_path / "a.conf").write_bytes(
        b"\xef\xbb\xbfevents {}\r\nhttp { server { listen 127.0.0.1:@PORT@; include site.inc; } }\r\n"
    )
    done = hunt("a.conf", "--path", "/a.txt", "--op", "get")
    assert (done.returncode, done.report["operations"][0]["statuses"]) == (0, {"200": 1010})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to hunt in"),
        (["missing.conf"], "cannot read missing.conf"),
        (["--location", "bogus on;"], 'unknown directive "bogus"'),
        (["--location", "return 200;", "--op", "gte"], "no operation 'gte'"),
        (["--location", "return 200;", "--path", "/a b"], "write a blank as %20"),
        (["--location", "return 200;", "--ops", "0"], "--ops must be at least 1"),
        (["--location", "return 200;", "--ignore", "rss"], "no gauge rss"),
        (["--location", "return 200;", "--html", "."], "cannot write a report"),
        (["--load", "missing.module"], "no module missing.module"),
    ],
)
def test_bad_input_is_no_verdict(hunt, arguments, message):
    done = hunt(*arguments)
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr
