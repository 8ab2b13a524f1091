"""Line coverage of real servers."""

import json
import shutil
import subprocess

import pytest

from tests import support
from tests.coverage.gates import NAME, SOURCE, line_of, marks_in
from tests.modules import compiled

BRIEF = ("--op", "get", "--ops", "20")


@pytest.fixture
def hunt_gates(hunt):
    def run(*arguments, flags=("-O2",), location="gates 0;", **options):
        return hunt("--load", compiled("gates", *flags), "--location", location, *arguments, **options)

    return run


def test_every_report_says_what_ran_from_the_conf_to_the_exit(hunt_gates, tmp_path):
    done = hunt_gates(*BRIEF, "--path", "/?debug=1", "--workers", "2", "--lcov", "a.info", "--html", "a.html")
    marks, [code] = marks_in(tmp_path / "a.info"), done.report["code"]
    for comment in ("as the conf is read", "as a worker starts", "gate 1", "as the master exits"):
        assert marks[line_of(comment)], comment
    assert not marks[line_of("gate 2")]

    run, total = sum(marks.values()), len(marks)
    assert (done.returncode, code["object"], code["unit"], code["run"], code["total"]) == (0, NAME, "lines", run, total)
    assert done.stdout.endswith(f"verdict: clean in {100 * run // total}% of {NAME} ({run} of {total} lines)\n")

    declared = (
        SOURCE.read_text().splitlines().index("gates_timeout_directive(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)")
    )
    assert code["not_run"] == [
        {"function": "gates_timeout_directive", "file": "gates.c", "line": declared + 1, "lines": 3}
    ]
    assert f"\nnot run: gates_timeout_directive (gates.c:{declared + 1}, 3 lines)\n" in done.stdout
    assert code["unused_directives"] == [
        f"gates_{name}" for name in ("audit", "disable", "header", "quiet", "tidy", "timeout")
    ]
    assert f"\nunused directives: {', '.join(code['unused_directives'])}\n" in done.stdout

    page = (tmp_path / "a.html").read_text()
    assert (page.count('<span class="ran">'), page.count('<span class="missed">')) == (run, total - run)
    assert "#include &lt;ngx_core.h&gt;" in page


@support.needs("gcov")
def test_the_count_agrees_with_gcov(hunt_gates, tmp_path):
    """Each process writes gcov's counts as it exits, to a folder that the server must be allowed to change."""
    module, counts = compiled("gates", "-O0", "--coverage"), tmp_path / "counts"
    counts.mkdir()
    (tmp_path / "nginx.conf").write_text(support.conf("gates 0;", main="env GCOV_PREFIX; env GCOV_PREFIX_STRIP;"))
    done = support.command(
        *("proberlib", "hunt", "nginx.conf", "--load", module, *BRIEF, "--allow-write", counts, "--lcov", "a.info"),
        *("--path", "/?debug=1", "--path", "/a/export?format=csv&limit=2", "--path", "/?C=N"),
        env={"GCOV_PREFIX": str(counts), "GCOV_PREFIX_STRIP": "99"},
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    [notes] = module.parent.glob("*-gates.gcno")
    shutil.copy(notes, counts)
    said = subprocess.run(
        ["gcov", "--json-format", "--stdout", notes.name], cwd=counts, capture_output=True, check=True
    )
    [lines] = [file["lines"] for file in json.loads(said.stdout)["files"] if file["file"] == "gates.c"]
    theirs, ours = {line["line_number"]: line["count"] > 0 for line in lines}, marks_in(tmp_path / "a.info")

    # gcov puts a function's entry on the line of its name, and the line table on its opening brace.
    both = theirs.keys() & ours.keys()
    assert len(both) > 0.8 * len(theirs) and {theirs[line] for line in both} == {True, False}
    assert [line for line in both if theirs[line] != ours[line]] == []


@pytest.mark.weekly
def test_the_lines_of_an_error_path_count_under_faults(hunt_gates, tmp_path):
    failing = line_of("only after a failure")
    hunt_gates("--op", "faults", "--path", "/?copy=1", "--lcov", "a.info", flags=["-O0"])
    assert marks_in(tmp_path / "a.info")[failing]
    hunt_gates(*BRIEF, "--path", "/?copy=1", "--lcov", "a.info", flags=["-O0"])
    assert not marks_in(tmp_path / "a.info")[failing]


@pytest.mark.weekly
def test_the_count_survives_a_crash(hunt_gates, tmp_path):
    done = hunt_gates(*BRIEF, "--path", "/?wipe=1", "--lcov", "a.info", location="gates 9;")
    assert [cause["kind"] for cause in done.report["causes"]] == ["crash"]
    assert marks_in(tmp_path / "a.info")[line_of("gate 9")]
    assert "\ncode that ran: " in done.stdout


@pytest.mark.weekly
def test_a_daemon_is_followed_into_the_background(hunt, tmp_path):
    (tmp_path / "nginx.conf").write_text(support.conf("gates 0;").replace("daemon off", "daemon on"))
    done = hunt("nginx.conf", "--load", compiled("gates", "-O2"), *BRIEF, "--path", "/?debug=1", "--lcov", "a.info")
    assert (done.returncode, marks_in(tmp_path / "a.info")[line_of("gate 1")]) == (0, True)


@pytest.mark.weekly
def test_the_children_that_a_worker_leaks_take_no_descriptors_of_ours():
    hunt = ["hunt", "--load", support.LEAKY, "--location", "leak child;", *BRIEF]
    done = support.command("/usr/bin/prlimit", "--nofile=128", support.SCRIPTS / "proberlib", *hunt)
    assert (done.returncode, done.stderr, "\ncode that ran: " in done.stdout) == (1, "", True), done.stdout


def test_a_stripped_module_is_counted_by_its_functions(hunt_gates):
    done = hunt_gates(*BRIEF, flags=("-O0", "-s"))
    [code] = done.report["code"]
    # These are never called: `pass_gate`, the inline function of nginx's in it, and the directive for the timeout.
    assert (code["unit"], code["total"] - code["run"], len(code["not_run"])) == ("functions", 3, 3)
    assert done.stdout.endswith(f"({code['run']} of {code['total']} functions)\n")


def test_a_module_that_no_request_reaches_gets_no_verdict(hunt_gates):
    done = hunt_gates(*BRIEF, location=support.OK)
    assert done.returncode == 2
    assert done.report["doubts"] == [
        f"no request ran any code of {NAME}; use its directives in --location or in the conf"
    ]
    assert done.report["code"][0]["run"] > 0, "its code for the conf and for a new worker did run"
    assert hunt_gates("--op", "reload", location=support.OK).returncode == 0


def test_min_coverage_withholds_the_verdict(hunt_gates, tmp_path):
    assert hunt_gates(*BRIEF, "--min-coverage", "30").returncode == 0
    (tmp_path / "setup.cfg").write_text("[proberlib]\nmin_coverage = 90%\n")
    done = hunt_gates(*BRIEF)
    assert (done.returncode, done.report["verdict"]) == (2, "inconclusive")
    assert "where --min-coverage asks for 90%" in done.report["doubts"][0]


def test_without_tracing_the_share_is_unknown(hunt_gates):
    done = hunt_gates(*BRIEF, "--no-trace")
    assert done.returncode == 0
    assert done.stdout.endswith(f"verdict: clean in an unknown share of {NAME}\n")
    assert done.report["code"][0]["unknown"] == "--no-trace was given"
    assert hunt_gates(*BRIEF, "--no-trace", "--min-coverage", "1").returncode == 2


@pytest.mark.weekly
def test_a_suite_adds_up_the_lines_of_its_blocks(hunt, tmp_path):
    blocks = [
        f"=== TEST {number}: a gate\n--- config\nlocation /t {{ gates 0; {more} }}\n--- request\nGET {path}\n"
        for number, (more, path) in enumerate([("", "/t?debug=1"), ("gates_timeout 1s;", "/t?C=M")], 1)
    ]
    (tmp_path / "t").mkdir()
    (tmp_path / "t" / "a.t").write_text(
        "use Test::Nginx::Socket 'no_plan';\nrun_tests();\n__DATA__\n" + "\n".join(blocks)
    )
    done = hunt("t", "--load", compiled("gates", "-O2"), "--op", "request", "--jobs", "2", "--lcov", "a.info")
    marks, [code] = marks_in(tmp_path / "a.info"), done.report["code"]
    assert [marks[line_of(f"gate {number}")] for number in (1, 2, 4)] == [True, False, True]
    assert (done.returncode, code["not_run"], "gates_timeout" in code["unused_directives"]) == (0, [], False)
