"""A run that tested nothing is inconclusive, and says why and what to do."""

import pytest

import proberlib
from tests.support import weekly

QUICK = ("--ops", "100", "--settle", "200")
RATE = "limit_req_zone $binary_remote_addr zone=rate:1m rate=1r/m;"


def verdicts(done):
    return {trial["operation"]: trial["verdict"] for trial in done.report["operations"]}


def prose(done):
    return " ".join(done.stdout.split())


@pytest.mark.parametrize(
    ("location", "status", "said"),
    [
        ("return 404;", 404, "it only ever answered 404"),
        ("return 444;", 444, "it never answered"),
        ("limit_req zone=rate;", 503, "only 1 of 210 requests were served, and the rest got 503"),
        ("limit_req zone=rate; limit_req_status 500;", 500, "only 1 of 210 requests were served"),
    ],
)
def test_refused_requests_prove_nothing_unless_expected(hunt_location, location, status, said):
    options = {"http": RATE if "limit_req" in location else "", "ops": 100, "settle": 200}
    done = hunt_location(location, **options)
    assert (done.returncode, verdicts(done)) == (2, {"get": "inconclusive"})
    assert said in prose(done)
    assert f"expect status {status} (--expect-status)" in prose(done)
    assert hunt_location(location, **options, expect_status=[status]).returncode == 0


@pytest.mark.parametrize(
    ("location", "status", "said"),
    [
        ("client_max_body_size 10; return 200;", 413, "it only ever answered 413"),
        weekly("if ($request_method = POST) { return 444; } return 200;", 444, "it never answered"),
        weekly("if ($request_method = POST) { return 403; } return 200;", 403, "it only ever answered 403"),
    ],
)
def test_refused_posts_prove_nothing_beside_a_clean_get_unless_expected(hunt, location, status, said):
    arguments = ["--location", location, "--op", "get,post", *QUICK]
    done = hunt(*arguments)
    assert (done.returncode, verdicts(done)) == (2, {"get": "clean", "post": "inconclusive"})
    assert said in prose(done)
    assert f"expect status {status} (--expect-status)" in prose(done)
    assert hunt(*arguments, "--expect-status", status).returncode == 0


@pytest.mark.parametrize("location", ["index index.html;", weekly("index missing; autoindex on;")])
def test_a_handler_that_takes_no_post_is_fine_beside_a_get_and_not_alone(hunt, location):
    done = hunt("--location", location, "--op", "post,get", *QUICK)
    assert (done.returncode, verdicts(done)) == (0, {"post": "clean", "get": "clean"})
    assert "Not exercised: post /: the handler takes no POST" in done.stdout
    assert hunt("--location", location, "--op", "post,reload", *QUICK).returncode == 2


def test_only_served_requests_count_towards_the_claim(hunt_location):
    split = "split_clients $connection $refuse { 30% 1; * 0; }"
    done = hunt_location("if ($refuse) { return 500; } return 200;", http=split)
    assert done.returncode == 0
    assert done.report["operations"][0]["rules_out_one_in"] == pytest.approx(333 * 0.7, rel=0.1)


@pytest.mark.weekly
def test_a_guessed_path_may_refuse_a_plain_get(hunt, tmp_path):
    (tmp_path / "put.http").write_text("PUT /a HTTP/1.1\nHost: x\n\n")
    location = ("--location", "if ($request_method != PUT) { return 403; } return 204;")
    done = hunt(*location, "--request", "put.http", "--op", "get", *QUICK)
    assert (done.returncode, verdicts(done)) == (0, {"get": "clean", "request": "clean"})
    assert "Not exercised: get /a: it answered 403" in done.stdout


def test_a_gauge_that_was_not_read_fails_a_hunt_from_python(serve):
    server = serve(tunables=False)
    with pytest.raises(
        AssertionError, match=r"inconclusive\n.*heap_chunks.* could not be read: .*--ignore heap_chunks"
    ):
        proberlib.hunt(server, ops=50)
    unread = proberlib.hunt(server, ops=50, check=False).not_measured
    assert proberlib.hunt(server, ops=50, ignore=list(unread)).verdict == "clean"


def test_keepalive_does_not_apply_where_nginx_keeps_none_alive(hunt):
    done = hunt("--location", "keepalive_timeout 0; return 200;", "--op", "get,keepalive", *QUICK)
    assert (done.returncode, verdicts(done)) == (0, {"get": "clean"})
    assert "Does not apply: keepalive /: nginx closes the connection after every reply" in prose(done)
    assert hunt("--location", "keepalive_timeout 0; return 200;", "--op", "keepalive").returncode == 2


@pytest.mark.parametrize(("kind", "verdict"), [("large", "inconclusive"), ("none", "clean")])
def test_a_connection_that_a_callers_server_closes_cannot_hide_growth(serve, monkeypatch, kind, verdict):
    # Slow replies, as on a busy machine, spread the requests over so many connections that nginx closes none.
    monkeypatch.setattr("proberlib.hunting.operations.request.SLOW_SECONDS", float("inf"))
    server = serve(f"keepalive_requests 100; leak {kind} on=keepalive;")
    report = proberlib.hunt(server, "keepalive", ops=200, settle=400, check=False)
    assert report.verdict == verdict
    assert ("raise keepalive_requests" in (report.trials[0].reason or "")) == (kind == "large")
