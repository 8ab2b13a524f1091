import re
import socket
import sys

import pytest

from tests import support

GET = r"send GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"


@pytest.fixture
def prober(tmp_path):
    """prober(text, *options) runs the command on one rule file."""

    def run(text, *options, env=None):
        (tmp_path / "a.rule").write_bytes(text.encode())
        return support.command("prober", *options, "a.rule", cwd=tmp_path, env=env)

    return run


@pytest.fixture
def refusing_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


def test_tap_is_exact_and_the_same_each_time(serve, prober):
    rules = f"""\
name café passes
{GET}
name fails # TODO is only text
{GET}
expect status=404
name known
{GET}
expect status=500
xfail not yet
name
{GET}
xfail
name sends nothing
"""
    port = serve().port
    first, second = prober(rules, "-p", port), prober("\ufeff" + rules.replace("\n", "\r\n"), "-p", port)
    assert (first.returncode, first.stderr) == (1, "")
    assert first.stdout == second.stdout
    assert first.stdout.splitlines() == [
        "1..5",
        "ok 1 - café passes",
        "# expect status=404: have 200",
        r"not ok 2 - fails \# TODO is only text",
        "# expect status=500: have 200",
        "not ok 3 - known # TODO not yet",
        "ok 4 -  # TODO",
        "# this case sends nothing; it needs a send line",
        "not ok 5 - sends nothing",
        "# 2 of 5 cases failed",
    ]


def test_verbose_and_an_expected_failure_leave_the_status_at_0(serve, prober):
    done = prober(f"name a\n{GET}\nxfail\nexpect status=1", "-v", "-H", "127.0.0.1", "-p", serve().port)
    assert done.returncode == 0
    assert done.stdout == "1..1\n# <- status 200, 3 body bytes\n# expect status=1: have 200\nnot ok 1 - a # TODO\n"


def test_a_failure_points_out_blanks_that_were_sent_by_accident(serve, prober):
    rules = "name a\nsend GET / HTTP/1.0\\r\\n \nsend A: b\\r\\n\\r\\n\nexpect status=200"
    assert "# note: the send on line 2 has blanks" in prober(rules, "-p", serve().port).stdout


def test_the_log_and_the_scale_come_from_the_environment(serve, prober):
    server = serve("leak alert; leak file;", probe=True)
    rules = f"name a\n{GET}\ngrep_error_log planted\ndelta fds == 0"
    for scale, tries in ("2", 16), ("junk", 8):
        env = {"PROBER_ERROR_LOG": str(server.error_log), "PROBER_TIMEOUT_SCALE": scale}
        done = prober(rules, "-p", server.port, env=env)
        assert re.match(rf"1..1\n# delta fds: .* \(after {tries} tries\)\nnot ok", done.stdout)


def test_check_only_loads(prober):
    assert prober("name a\nname b", "--check").stdout == "# 2 cases parsed from 1 rule file\n"
    done = prober("", "--check", "a.rule")
    assert (done.returncode, done.stdout) == (0, "# 0 cases parsed from 2 rule files\n")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (f"name a\n{GET}\nexpct x", [], 'prober: a.rule:3: unknown directive "expct"; the nearest is "expect"\n'),
        ("# nothing", [], "no cases"),
        (f"name a\n{GET}\nprobe_baseline fds == 0", [], "no origin snapshot"),
        ("name a\nexpect_idle 100", ["-t", "100"], "must be below -t"),
        ("name a", ["missing.rule"], "missing.rule: No such file"),
        ("name a", ["-t", "0"], "not a whole number"),
        ("name a", ["-p", "70000"], "from 1 to 65535"),
        ("name a", ["-H", "127.0.0"], "not an IPv4 address"),
        ("name a", ["-u", "/a b"], "holds a blank"),
        ("name a", ["--chek"], "usage: prober"),
    ],
)
def test_what_cannot_run_exits_2_with_no_plan(prober, refusing_port, text, options, message):
    done = prober(text, "-p", refusing_port, *options)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_with_no_server_every_case_fails(prober, refusing_port):
    done = prober(f"name a\n{GET}\n" * 2, "-p", refusing_port)
    assert done.returncode == 1
    assert done.stdout.endswith("Connection refused\nnot ok 2 - a\n# 2 of 2 cases failed\n")


def test_a_plain_run_imports_nothing_heavy(serve, tmp_path):
    (rules := tmp_path / "a.rule").write_text(f"name a\n{GET}\nexpect status=200\ndelta fds == 0")
    port = serve(probe=True).port
    done = support.command(sys.executable, "-X", "importtime", support.SCRIPTS / "prober", "-p", port, rules)
    assert done.stdout == "1..1\nok 1 - a\n"
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert "socket" in imported
    assert not imported & {"regex", "tenacity", "psutil", "elftools", "ssl", "rich", "sh", "dataclasses"}


@pytest.mark.parametrize(("location", "status"), [("leak none;", 0), ("leak file;", 1)])
def test_under_the_runner_stock_nginx_is_read_from_outside(run_scenario, location, status):
    rules = f"name a\n{GET}\nexpect status=200\nprobe pool.cycle_used > 0\ndelta fds == 0\nno_error_log crit\n"
    result = run_scenario({"a.rule": rules, "nginx.conf": support.conf(location)}, "--load", support.LEAKY)
    assert result.returncode == status, result
    assert ("1 descriptor: /dev/null" in result.stdout + result.stderr) == bool(status)
