"""`--op explore` on a real server."""

import re
import shlex

import pytest

from tests import support
from tests.coverage.gates import line_of
from tests.modules import compiled
from tests.support import weekly


@pytest.fixture
def explore(hunt):
    def run(gate, *arguments, level="-O2"):
        return hunt("--load", compiled("gates", level), "--location", f"gates {gate};", *arguments)

    return run


def only_cause(done):
    [cause] = done.report["causes"]
    line = next(frame["line"] for frame in cause["stack"] if frame.get("file") == "gates.c")
    return cause, line, {done.report["findings"][number].get("way") for number in cause["findings"]}


@pytest.mark.weekly
def test_a_leak_behind_an_argument_is_found_with_no_flag_and_its_replay_shows_it(explore, tmp_path):
    cause, line, ways = only_cause(explore(1))
    assert (line, ways) == (line_of("gate 1"), {"?debug=1"})
    again = support.command(*shlex.split(cause["replay"]), cwd=tmp_path)
    assert (again.returncode, f"[{cause['id']}]" in again.stdout, "explore" in again.stdout) == (1, True, False)


@pytest.mark.weekly
@pytest.mark.parametrize(
    ("gate", "level", "pattern"),
    [
        (2, "-Og", r"\[X-Gates-Mode: verbose]"),
        (3, "-O2", r"(/\w+)?/export\?(format=csv&limit=501|limit=501&format=csv)"),
        (3, "-O0", r"(/\w+)?/export\?(format=csv&limit=501|limit=501&format=csv)"),
        (6, "-O2", "plain with gates_audit on;"),
        (7, "-O2", "plain with gates_tidy off;"),
        (9, "-O2", r"\?wipe=\w+"),
    ],
)
def test_each_gate_is_passed_and_named_by_no_more_than_it_needs(explore, gate, level, pattern):
    _, line, [way] = only_cause(explore(gate, "--op", "explore", level=level))
    assert line == line_of(f"gate {gate}")
    assert re.fullmatch(pattern, way), way


@pytest.mark.parametrize("gates", ["136", weekly("123456")])
def test_leaks_of_one_size_behind_different_gates_are_all_found(explore, gates):
    causes = explore(gates, "--op", "explore", "--settle", "60").report["causes"]
    assert {cause["stack"][0]["line"] for cause in causes} == {line_of(f"gate {gate}") for gate in gates}
    assert all(" --op get " in cause["replay"] for cause in causes)


@pytest.mark.weekly
def test_a_header_whose_name_is_in_the_conf_is_tried(hunt):
    done = hunt("--load", compiled("gates", "-O2"), "--location", "gates 2; gates_header X-Mine;", "--op", "explore")
    assert only_cause(done)[1:] == (line_of("gate 2"), {"[X-Mine: verbose]"})


@pytest.mark.weekly
def test_a_few_blocks_of_a_suite_are_explored_with_no_flag(hunt, tmp_path):
    block = "=== TEST {}: a gate\n--- config\nlocation /t {{ gates 1; }}\n--- request\nGET /t\n\n"
    program = "use Test::Nginx::Socket 'no_plan';\nrun_tests();\n__DATA__\n"
    (tmp_path / "a.t").write_text(program + "".join(map(block.format, range(4))))
    done = hunt("a.t", "--load", compiled("gates", "-O2"))
    assert only_cause(done)[1:] == (line_of("gate 1"), {"?debug=1"})
    assert [block["verdict"] for block in done.report["blocks"]] == ["leak", "clean", "leak", "clean"]
    assert "Explored: 2 of the 4 blocks" in done.stdout


@pytest.mark.weekly
def test_faults_gets_the_requests_that_were_kept(explore):
    cause, line, _ = only_cause(explore(8, "--op", "explore,faults", "--ops", "200"))
    assert (line, cause["failed"][0]["function"]) == (line_of("gate 8"), "failing_gate")
    assert "--op explore --op faults --fail-at " in cause["replay"]
    assert explore(8, "--op", "faults").returncode != 1


@pytest.mark.weekly
def test_a_healthy_module_is_clean_and_gives_the_same_result_every_time(explore):
    first, second = (explore(0, "--op", "explore") for _ in range(2))
    assert (first.returncode, first.stdout) == (0, second.stdout)
    [code] = first.report["code"]
    assert code["run"] > 0.9 * code["total"]
    assert "gates_audit" in code["unused_directives"], "the user's own conf does not use it"


@pytest.mark.parametrize(
    ("location", "more", "reason"),
    [
        ("gates 1;", ["--allow-write", "."], "could change what --allow-write has opened"),
        ("gates 1; mirror /m; location /m { proxy_pass http://127.0.0.1:9; }", [], "which is not ours"),
        weekly("gates 1;", ["--no-trace"], "needs a module whose lines can be counted"),
    ],
)
def test_it_sends_nothing_where_that_could_do_harm_or_lines_cannot_be_counted(hunt, location, more, reason):
    done = hunt("--load", compiled("gates", "-O2"), "--location", location, "--path", "/", "--op", "explore", *more)
    [skipped] = [one for one in done.report["not_run"] if one["operation"] == "explore"]
    assert (done.returncode, done.report["operations"], reason in skipped["reason"]) == (2, [], True)
