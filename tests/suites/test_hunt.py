"""`proberlib hunt t/`, on suites in the styles that modules use."""

import json
import shlex
import signal
import socket
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests import support
from tests.suites.files import CHEAP, PLAIN, QUICK, block

pytestmark = support.needs("perl")
also_by_default_weekly = pytest.mark.parametrize("flags", [CHEAP, support.weekly(())], ids=["requests", "default"])
HELPER = """
    package t::Helper;
    use Test::Nginx::Socket -Base;
    our @EXPORT = ('helper_status');
    sub helper_status () { 207 }
    add_block_preprocessor(sub { $_[0]->set_value(request => "GET /t?default") unless defined $_[0]->request });
    1;
    """
STYLES = r"""
    === preprocessed
    --- config
    location /t { if ($args = default) { return 201; } }
    --- error_code: 201

    === evaluated
    --- config eval
    "location /t { return " . helper_status() . "; }"
    --- error_code: 207

    === body
    --- config
    location /t { if ($content_length = 10) { return 200; } }
    --- request eval
    "POST /t
    $::Body"

    === array
    --- config
    location /t { return 204; }
    --- request eval
    ["GET /t", "GET /none"]
    --- error_code eval
    [204, 404]

    === pipelined
    --- config
    location /t { if ($connection_requests = 2) { return 202; } return 200; }
    --- pipelined_requests eval
    ["GET /t", "GET /t"]
    --- error_code eval
    [200, 202]

    === raw
    --- config
    location /t { return 200; }
    --- raw_request eval
    ["GET /t HTTP/1.1\r\n", "\r\n"]
    --- error_code: 400
    """


@pytest.mark.weekly
def test_one_cause_in_several_blocks_is_reported_once(write, hunt, tmp_path):
    write(block("healthy", "leak none;"), *(block(f"leaky {n}", "leak malloc;") for n in range(3)))
    done = hunt("t", "--op", "request", "--jobs", "1", "--junit", tmp_path / "r.xml", "--html", tmp_path / "r.html")
    assert (done.returncode, done.verdicts, len(done.report["causes"])) == (1, ["clean", *["leak"] * 3], 1), done.stdout
    assert "in 3 blocks:\n    t/a.t:11 leaky 0" in done.stdout
    assert "4 blocks: 1 clean, 3 leak, 0 inconclusive, 0 skipped" in done.stdout
    assert ElementTree.parse(tmp_path / "r.xml").find("testsuite").get("failures") == "3"
    assert 'id="block-t/a.t:11"' in (tmp_path / "r.html").read_text()


@pytest.mark.weekly
def test_a_cause_comes_with_a_command_that_reruns_one_block_and_can_be_accepted(write, hunt, tmp_path):
    write(block("healthy", "leak none;"), *(block(f"leaky {n}", "leak malloc;") for n in range(3)))
    done = hunt("t", "--op", "request")
    assert (done.verdicts, len(done.report["causes"])) == (["clean", *["leak"] * 3], 1), done.stdout
    again = support.command(*shlex.split(done.stdout.partition("rerun: ")[2].splitlines()[0]), cwd=tmp_path / "project")
    assert (again.returncode, "1 block: 0 clean, 1 leak" in again.stdout) == (1, True), again
    assert hunt("t", "--op", "request", "--accept", "leaky_lose_block").returncode == 0


@pytest.mark.weekly
def test_the_summary_and_the_table_say_the_kinds_of_bug(write, hunt):
    write(block("leaks", "leak file;"), block("healthy", "leak none;"))
    write(block("crashes", "leak null;"), name="t/b.t")
    said = " ".join(hunt("t", *CHEAP).stdout.split())
    assert "3 blocks: 1 clean, 1 leak, 1 crash, 0 inconclusive, 0 skipped" in said
    assert "file clean leak crash inconclusive skipped t/a.t 1 1 - - - t/b.t - - 1 - -" in said


@also_by_default_weekly
def test_each_style_sends_what_the_author_wrote(write, hunt, flags):
    """Each conf answers with its expected status only to the request that was meant."""
    program = """
        use lib '.';
        use t::Helper;
        plan tests => repeat_each() * blocks();
        $ENV{TEST_NGINX_WORD} ||= 'word';
        our $Body = "x" x 10;
        no_long_string(); log_level('warn'); workers(2);
        run_tests();
        """
    write(name="t/Helper.pm", program=HELPER)
    write(
        STYLES,
        block("variables", "if ($arg_a = $TEST_NGINX_WORD) { return 200; }", "GET /t?a=$TEST_NGINX_WORD"),
        block("headers", "if ($http_x_a = 1) { return 200; }", more="--- more_headers\nX-A: 1"),
        block("files", "alias html/a/b.txt;", more="--- user_files\n>>> a/b.txt 202401311259.30\nhello"),
        block("like", "return 502;", more="--- error_code_like: ^50[02]$"),
        program=program,
    )
    done = hunt("t", *flags)
    assert (done.returncode, done.rows) == (0, dict.fromkeys(done.rows, "clean")), done.stdout
    assert len(done.rows) == 10
    assert "on 1 request in " in " ".join(done.stdout.split())


@pytest.mark.weekly
def test_the_stream_variant(write, hunt):
    leaky = "=== leaky\n--- stream_server_config\nleak_on session; return hi;\n--- stream_response\nhi\n"
    write(
        "=== plain\n--- stream_server_config\nreturn hi;\n--- stream_response\nhi\n",
        leaky,
        program="use Test::Nginx::Socket::Lua::Stream;\nrun_tests();",
    )
    done = hunt("t", "--load", "ngx_stream_module.so", "--load", support.LEAKY_STREAM)
    assert done.verdicts == ["clean", "leak"], done.stdout


def test_every_block_without_a_verdict_has_a_reason_and_none_ends_the_run(write, hunt):
    write(
        block("status", "return 500;"),
        block("module", "some_directive on;"),
        block("service", "set $memcached_key a; memcached_pass 127.0.0.1:3306;"),
        block("marked", "leak malloc;", more="--- no_check_leak"),
        block("mock", "return 200;", more="--- tcp_listen: /tmp/elsewhere.sock"),
        block("malformed", "return 200"),
        block("skipped", "return 200;", more="--- SKIP"),
        block("good", "return 200;"),
    )
    write(block("dies", "return 200;"), name="t/b.t", program="use Test::Nginx::Socket; die 'no luck';")
    write(name="t/d.t", program="print 'no blocks';")
    done = hunt("t", *CHEAP)
    said = {
        "status": "got 500, not 200",
        "module": 'not loaded (--load): unknown directive "some_directive"',
        "service": "needs a service that is not there",
        "marked": "no_check_leak",
        "mock": "outside of the project's copy",
        "malformed": "the conf is malformed",
        "skipped": "marked SKIP",
        "good": "clean",
        "dies": "no luck",
        "d.t": "no Test::Nginx blocks",
    }
    assert {name: words in done.rows[name] or done.rows[name] for name, words in said.items()} == dict.fromkeys(
        said, True
    )
    assert (done.returncode, done.verdicts.count("inconclusive")) == (2, 3)
    tap = hunt("t/a.t", *CHEAP, "--tap", "--block", "status", "--block", "mod*")
    assert (tap.returncode, tap.stdout.splitlines()[0], "not ok 3 - enough was tested" in tap.stdout) == (
        2,
        "1..3",
        True,
    )


def test_an_endless_program_is_given_up(write, hunt):
    write(block("endless", "return 200;"), program="use Test::Nginx::Socket; sleep;")
    # On a busy machine, the block's own limit may come first.
    reasons = ("its Perl program ran for more than 1 s", "it took more than 2 s (--timeout)")
    assert hunt("t", "--timeout", "2").rows["endless"] in reasons


@pytest.fixture
def three_of_four_can_be_judged(write):
    skipped = [block(f"s{n}", "return 200;", more="--- SKIP") for n in range(3)]
    write(*(block(f"a{n}", "return 200;") for n in range(3)), block("absent", "some_directive;"), *skipped)
    write(name="t/plain.t", program="print 'no blocks';")


@pytest.mark.usefixtures("three_of_four_can_be_judged")
def test_most_of_the_blocks_that_the_suite_does_not_skip_must_be_judged(hunt, tmp_path):
    done = hunt("t", *CHEAP, "--junit", tmp_path / "r.xml")
    assert (done.returncode, "only 3 of the 4 blocks" in done.stdout) == (2, True), done.stdout
    assert ElementTree.parse(tmp_path / "r.xml").find("testsuite").get("errors") == "1"


@pytest.mark.weekly
@pytest.mark.usefixtures("three_of_four_can_be_judged")
def test_the_share_to_be_judged_can_be_lowered_and_holds_in_pytest_too(hunt, tmp_path):
    assert hunt("t", "--min-blocks", "75").returncode == 0

    command = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--prober-blocks")
    in_pytest = support.command(*command, "-n2", "--junitxml", tmp_path / "p.xml", cwd=tmp_path / "project")
    assert (in_pytest.returncode, "only 3 of the 4 blocks" in in_pytest.stdout) == (1, True), in_pytest
    assert ElementTree.parse(tmp_path / "p.xml").find("testsuite").get("errors") == "1"
    assert support.command(*command, "--prober-min-blocks=75", cwd=tmp_path / "project").returncode == 0


@pytest.mark.parametrize(
    ("program", "text", "flags"),
    [
        ("use Test::Nginx::Socket; die 'no luck';", block("dies", "return 200;"), CHEAP),
        support.weekly(PLAIN, "=== filter\n--- config\n--- request eval\ndie 'no luck'\n", ()),
        support.weekly(PLAIN, block("silent", "leak malloc delay=20000;"), ()),
        support.weekly(PLAIN, block("dies", "leak null;"), ("--accept", "leaky_*")),
        support.weekly(PLAIN, block("slow", "leak malloc delay=1500;"), ("--op", "request", "--timeout", "6")),
        support.weekly(PLAIN, block("slow", "leak malloc delay=200;"), ("--max-seconds", "2", "--settle", "100000")),
    ],
)
def test_a_perl_error_or_a_limit_in_one_block_leaves_no_verdict(write, hunt, tmp_path, program, text, flags):
    write(block("good", "return 200;"))
    write(text, name="t/b.t", program=program)
    done = hunt("t", "--min-blocks", "0", *flags)
    assert (done.returncode, done.verdicts) == (2, ["clean", "inconclusive"]), done.stdout


def test_ctrl_c_reports_the_blocks_that_are_done(write, tmp_path):
    write(block("leaky", "leak file;"))
    write(block("late", "return 200;"), name="t/b.t", program="sleep 60;")
    flags = ("--load", support.LEAKY, *QUICK, *CHEAP, "--json", tmp_path / "r.json")
    support.skip_if_modules_cannot_load(*flags)
    command = [support.SCRIPTS / "proberlib", "hunt", "t", *flags, "-v"]
    with subprocess.Popen(command, cwd=tmp_path / "project", stdout=subprocess.PIPE, stderr=subprocess.PIPE) as hunting:
        try:
            assert any(b"t/a.t:" in line and b"is done" in line for line in hunting.stderr)
        finally:
            hunting.send_signal(signal.SIGINT)
        hunting.communicate(timeout=30)
    report = json.loads((tmp_path / "r.json").read_text())
    assert (hunting.returncode, report["partial"]) == (130, True)
    assert [row["verdict"] for row in report["blocks"]] == ["leak", "inconclusive"]


@pytest.mark.weekly
def test_a_file_saved_on_windows_gives_the_same_rows(write, hunt):
    path = write(block("a", "leak none;", more="--- more_headers\nA: b"), block("b", "leak file;", "POST /t\nbody"))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert hunt("t", *CHEAP).rows == {"a": "clean", "b": "leak"}


@pytest.mark.weekly
def test_blocks_are_selected_by_line_and_by_shard(write, hunt):
    write(*(block(f"b{n}", "return 200;") for n in range(4)))
    assert list(hunt("t/a.t:13", *CHEAP).rows) == ["b1"]
    assert list(hunt("t", *CHEAP, "--shard", "2/2").rows) == ["b1", "b3"]


@also_by_default_weekly
def test_a_suite_reaches_no_other_server_and_writes_nothing_into_its_project(write, hunt, tmp_path, flags):
    with socket.create_server(("127.0.0.1", 0)) as outside:
        outside.setblocking(False)
        port, project = outside.getsockname()[1], tmp_path / "project"
        program = f"""
            use Test::Nginx::Socket; use IO::Socket::INET;
            IO::Socket::INET->new("127.0.0.1:{port}");
            open my $one, '>', $_ for 't/litter', '{project}/litter';
            run_tests();
            """
        path = write(
            block("proxy", f"proxy_pass http://127.0.0.1:{port};"), block("ok", "return 200;"), program=program
        )
        assert hunt("t", *flags).verdicts == ["skipped", "clean"]
        with pytest.raises(BlockingIOError):
            outside.accept()
    assert [found for found in project.rglob("*") if found.is_file()] == [path]


@pytest.mark.weekly
def test_a_fault_sweep_tries_each_site_once_in_all_the_blocks(write, hunt):
    write(*(block(f"b{n}", "leak none;") for n in range(3)), *(block(f"c{n}", "leak unchecked;") for n in range(2)))
    done = hunt("t", "--op", "faults", "--jobs", "1")
    sites = [trial["sites"] for trial in done.report["operations"] if "sites" in trial and "way" not in trial]
    assert sum(one["tried"] for one in sites) == max(one["found"] for one in sites), done.stdout
    [cause] = done.report["causes"]
    assert (done.verdicts.count("leak"), cause["failed"][0]["function"]) == (1, "leaky_unchecked")
    assert " t/a.t:" in cause["replay"]


@pytest.mark.weekly
def test_other_operations_apply_only_when_asked_for(write, hunt):
    write(block("a", "leak malloc on=abort;"))
    assert [hunt("t", *flags).verdicts for flags in ((), ("--op", "abort"))] == [["clean"], ["leak"]]


@pytest.mark.parametrize(
    "flags", [("--prober-op=request",), support.weekly(("-p", "xdist", "-n2"))], ids=["requests", "xdist"]
)
def test_pytest_collects_blocks_when_a_setting_asks_it_to(write, tmp_path, monkeypatch, flags):
    # Other plugins, and the rewriting of assertions, would only slow it.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p proberlib --assert=plain")
    write(block("healthy", "leak none;"), block("leaky", "leak file;"), block("absent", "some_directive;"))
    command = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--prober-load={support.LEAKY}")
    assert "no tests ran" in support.command(*command, cwd=tmp_path / "project").stdout
    done = support.command(*command, "--prober-blocks", *flags, cwd=tmp_path / "project")
    assert ("1 failed, 1 passed, 1 skipped" in done.stdout, "1 descriptor" in done.stdout) == (True, True), done
