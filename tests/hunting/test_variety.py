"""A planted bug for each family of shapes, which `variety` must find without being told what sets it off."""

import os
import shlex

import pytest

from tests import support
from tests.hunting.cases import MODULE
from tests.hunting.test_real_leaks import LUA, LUA_ENV, LUA_PATH
from tests.support import weekly

PASS = "proxy_pass http://127.0.0.1:@BACKEND_PORT@;"
# The first shape that a cause names is enough here, and a leak needs no long proof.
QUICK = ("--op", "variety", "--settle", "100")

# For each family: what nginx knows of the request, the value that sets off the bug, and the shapes that have it.
TRIGGERS = {
    "method": ("$request_method", "PROPPATCH", {"proppatch"}),
    "http-1.0": ("$server_protocol:$http_host", "HTTP/1.0:", {"http-1.0-no-host"}),
    "pipelining": ("$pipe", "p", {"pipelined"}),
    "ranges": ("$http_range:$status", "~^bytes=0-0,.*206", {"ranges"}),
    "matching-condition": ("$status:$http_if_modified_since", "~^304:.", {"if-modified-since"}),
    "header": ("$remote_user", "user", {"auth-basic"}),
    "path": ("$uri", "~^.{7000}", {"path-longest"}),
    "half-made-request": ("$status", "414", {"path-too-long"}),
    "spooled-body": ("$request_method:$request_body_file", "~^PUT:.", {"put-large"}),
    "body-after-expect": ("$http_expect", "100-continue", {"body-after-expect"}),
    "type-of-reply": ("$sent_http_content_type", "text/css", {"reply-css"}),
    "size-of-reply": ("$sent_http_content_length", "32768", {"reply-32k"}),
    "status-of-reply": ("$upstream_status", "204", {"reply-204"}),
    "http2": ("$server_protocol:$request_method", "HTTP/2.0:HEAD", {"http2-head"}),
}


def when(variables, value, kind):
    return "--http", f'map "{variables}" $planted {{ "{value}" 1; }}', "--location", f"leaky_if $planted {kind};"


def shapes_in(report):
    return {finding["way"] for finding in report["findings"]}


@pytest.mark.weekly
@pytest.mark.parametrize("family", TRIGGERS)
def test_a_crash_is_pinned_on_the_shapes_that_set_it_off(hunt, family):
    variables, value, shapes = TRIGGERS[family]
    *flags, location = when(variables, value, "null")
    if "body" in family:
        location += PASS
    done = hunt("--load", support.LEAKY, *flags, location, *QUICK)
    assert (done.returncode, shapes_in(done.report)) == (1, shapes), done.stdout
    assert [(cause["kind"], cause["owner"]) for cause in done.report["causes"]] == [("crash", MODULE)], done.stdout


def test_one_tour_sets_off_the_trigger_of_each_family(hunt, tmp_path):
    """Each trigger makes a file that has the name of its family."""
    (folder := tmp_path / "families").mkdir()
    maps, lua = "", ""
    for number, (family, (variables, value, _)) in enumerate(TRIGGERS.items()):
        maps += f'map "{variables}" $is_{number} {{ "{value}" 1; }}'
        lua += f"if ngx.var.is_{number} == '1' then io.open('{folder}/{family}', 'w'):close() end "
    flags = (
        "--http",
        f"{LUA_PATH} {maps} log_by_lua_block {{ {lua} }}",
        "--location",
        "index index.html;",
        "--allow-write",
        folder,
    )
    done = hunt(*LUA, *flags, "--op", "variety", "--ops", "20", "--no-trace", "--ignore", "lua_bytes", env=LUA_ENV)
    assert (done.returncode, done.gauges) == (0, []), done.stdout
    # Beside --allow-write, no shape is sent whose method could change a file.
    assert {path.name for path in folder.iterdir()} == set(TRIGGERS) - {"method", "spooled-body"}


@pytest.mark.weekly
@pytest.mark.parametrize("content", ["", PASS], ids=["files", "upstream"])
def test_the_healthy_twin_is_clean_and_gets_every_shape(hunt_leak, content):
    done = hunt_leak(f"leaky_if 1 none; leaky_filter none; {content}", "--op", "variety")
    assert (done.returncode, done.gauges, done.report["not_run"]) == (0, [], []), done.stdout
    assert "Settled" not in done.stdout


@pytest.mark.parametrize(
    "scope", [("--shape", "plain,head,range-suffix", "--ops", "40", "--settle", "100"), weekly(())]
)
def test_a_leak_in_one_shape_is_found_and_its_replay_sends_only_that(hunt, scope):
    done = hunt("--load", support.LEAKY, *when("$http_range", "bytes=-5", "malloc"), *scope)
    (cause,) = done.report["causes"]
    assert (done.returncode, shapes_in(done.report), cause["kind"]) == (1, {"range-suffix"}, "leak"), done.stdout
    assert "(variety range-suffix)" in done.stdout and f"replay: {cause['replay']}" in done.stdout

    words = shlex.split(cause["replay"])
    again = hunt(*words[words.index("hunt") + 1 :])
    assert [trial["way"] for trial in again.report["operations"]] == ["range-suffix"]
    assert [one["id"] for one in again.report["causes"]] == [cause["id"]]


@pytest.mark.weekly
def test_an_explicit_operation_sends_no_shapes(hunt):
    done = hunt("--load", support.LEAKY, *when("$http_range", "~.", "null"), "--op", "get", "--ops", "100")
    assert (done.returncode, len(done.report["operations"])) == (0, 1), done.stdout


@pytest.mark.parametrize(
    ("location", "shape"),
    [
        weekly("leaky_filter again;", "slow-reader"),
        weekly("leaky_filter again;", "stops-reading"),
        weekly("leaky_filter again;", "http2-slow-reader"),
        ("leaky_filter subrequest;", "subrequest"),
        weekly("leaky_filter subrequest;", "subrequest-for-auth"),
        weekly("leaky_filter redirect;", "internal-redirect"),
        weekly("leaky_filter redirect;", "error-page"),
        weekly("leak second_stream delay=1;", "http2-streams"),
        weekly("leak reset_in_body;", "http2-reset-in-body"),
        weekly("leak malloc on=abort;", "body-cut-short"),
    ],
)
def test_a_client_or_a_route_reaches_code_that_the_plain_request_does_not(hunt_leak, location, shape):
    done = hunt_leak(location, "--shape", f"plain,{shape}", "--ops", "40", "--settle", "100", "--no-trace")
    assert (done.returncode, shapes_in(done.report)) == (1, {shape}), done.stdout


@pytest.mark.parametrize(("flags", "status"), [((), 1), weekly(("--workers", "1"), 0)])
def test_there_are_two_workers_unless_the_user_says_otherwise(hunt_leak, flags, status):
    done = hunt_leak("leaky_filter second_worker;", "--shape", "crowd", "--settle", "100", "--no-trace", *flags)
    assert done.returncode == status, done.stdout


def test_a_file_that_the_conf_names_is_touched_only_as_a_copy(hunt_leak, tmp_path):
    (watched := tmp_path / "countries.db").write_text("data")
    os.utime(watched, (0, 1000))
    before = watched.stat().st_mtime_ns
    done = hunt_leak(f"leaky_watch {watched};", *QUICK, "--workers", "1", "--ops", "40", "--no-trace")
    assert (done.returncode, shapes_in(done.report)) == (1, {"files-touched"}), done.stdout
    assert watched.stat().st_mtime_ns == before


@pytest.mark.weekly
def test_a_module_that_looks_at_its_file_once_an_hour_does_so_in_the_hunt(hunt_leak, tmp_path):
    (watched := tmp_path / "countries.db").write_text("data")
    flags = "--shape", "files-touched", "--workers", "1", "--settle", "100", "--no-trace"
    done = hunt_leak(f"leaky_watch {watched}; leaky_refresh 1h;", *flags)
    assert (done.returncode, done.gauges) == (1, ["heap_chunks"]), done.stdout


@pytest.mark.weekly
def test_the_users_own_request_is_the_base(hunt, tmp_path):
    (tmp_path / "a.http").write_text("POST /pay?to=me HTTP/1.1\nHost: a\nX-Key: k\nContent-Type: a/b\n\nsum=1")
    planted = when("$uri:$arg_to:$http_x_key:$content_type:$http_transfer_encoding", "/pay:me:k:a/b:chunked", "null")
    done = hunt("--load", support.LEAKY, *planted[:-1], planted[-1] + PASS, "--request", "a.http", *QUICK)
    assert (done.returncode, shapes_in(done.report)) == (1, {"body-chunked", "put-chunked"}), done.stdout


@pytest.mark.weekly
def test_abort_sends_the_users_body_and_accepts_compression(hunt):
    planted = when("$http_accept_encoding:$content_length:$request_completion", "~gzip.*:7:$", "null")
    flags = "--load", support.LEAKY, *planted[:-1], planted[-1] + "leak none;", "--op", "abort", "--ops", "100"
    assert hunt(*flags, "--body", "7 bytes").returncode == 1
    assert hunt(*flags, "--body", "8  bytes").returncode == 0


@pytest.mark.weekly
def test_a_real_conf_gets_shapes_in_each_location_and_the_replay_names_the_place(hunt, tmp_path):
    places = "location /a { return 200; } location /b { leaky_if $http_if_range null; proxy_pass http://app.test; }"
    (tmp_path / "nginx.conf").write_text(f"events {{}} http {{ server {{ listen 80; {places} }} }}")
    done = hunt("nginx.conf", "--load", support.LEAKY, *QUICK)
    (cause,) = done.report["causes"]
    assert [place["location"] for place in cause["locations"]] == ["/b"], done.stdout
    assert "--shape if-range --path /b" in cause["replay"]
    assert "Shapes left out at /a, /b: subrequest, " in done.stdout


@pytest.mark.weekly
def test_the_locations_within_location_are_visited(hunt_leak):
    done = hunt_leak("return 200;\nlocation /status { leaky_if $http_if_range null; return 200; }", *QUICK)
    (cause,) = done.report["causes"]
    assert [(place["location"], place["file"]) for place in cause["locations"]] == [("/status", "--location")]


@pytest.mark.weekly
def test_a_path_of_the_users_does_not_cost_a_filter_its_replies(hunt_leak):
    done = hunt_leak("leaky_filter short;", "--path", "/index.html", "--shape", "plain,reply-megabytes", "--no-trace")
    assert (done.returncode, done.gauges) == (1, ["broken_replies"]), done.stdout


@pytest.mark.weekly
def test_a_bug_in_one_shape_can_be_accepted(hunt_leak):
    flags = "leaky_filter mislabelled;", "--shape", "plain,head,reply-json"
    (cause,) = hunt_leak(*flags).report["causes"]
    assert hunt_leak(*flags, "--accept", cause["id"]).returncode == 0


@pytest.mark.weekly
def test_where_the_plain_request_never_ends_no_shape_is_sent(hunt_leak):
    done = hunt_leak("leak request;", "--op", "get,variety")
    assert [trial["operation"] for trial in done.report["operations"]] == ["get"]
    assert "Does not apply: variety /: the plain request goes wrong there." in done.stdout


@pytest.mark.weekly
@pytest.mark.parametrize(
    ("cache", "scope"),
    [
        (50, ("--shape", "plain,head,query,range-suffix", "--ops", "100", "--settle", "200")),
        (500, ("--op", "variety")),
    ],
)
def test_a_cache_that_fills_does_not_hide_a_shape_that_leaks_blocks_of_the_same_size(hunt, cache, scope):
    *flags, location = when("$http_range", "bytes=-5", "malloc")
    done = hunt("--load", support.LEAKY, *flags, f"{location} leak malloc first={cache};", *scope, "--no-trace")
    assert done.returncode == 1, done.stdout


def test_a_location_that_refuses_the_plain_request_gets_no_verdict_from_its_shapes(hunt):
    assert hunt("--location", "return 403;", "--op", "variety", "--ops", "20").returncode == 2


def test_a_loop_that_takes_memory_is_stopped_early_and_still_gets_its_line(hunt_leak):
    done = hunt_leak("leak devour;", "--op", "get", "--max-memory", "50M")
    (cause,), (finding,) = done.report["causes"], done.report["findings"]
    assert cause["kind"] == "hang" and "leaky_plant_devour" in [frame.get("function") for frame in cause["stack"]]
    # Left alone, it stops at 1,024 MB.
    assert 50 <= int(finding["evidence"][0].split("stopped with ")[1].split()[0]) < 1000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--shape", "rnage"), "no shape 'rnage'; there are range"),
        (("--shape", "head", "--op", "get"), "--shape needs --op variety"),
        (("--shape", ","), "--shape names no shape"),
        (("--workers", "0"), "--workers"),
    ],
)
def test_bad_flags_are_refused(hunt, flags, message):
    done = hunt("--location", support.OK, *flags)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
