"""The files that the release wrote keep their keys, and those that it read still run."""

import pytest

from tests import support
from tests.release import observe

# These values name things, so a program may compare them. The others are measurements or prose.
NAMING_KEYS = {"version", "name", "status", "exit_code", "signal", "log", "mechanism", "limit", "role"}
NAMING_KEYS |= {"verdict", "operation", "path", "process", "gauge", "passed", "failed", "skipped", "timeout"}


def facts(node, path=""):
    """Each key's path and the type of its value, and the value too if it names something."""
    if isinstance(node, dict):
        return set().union({(path, "dict")}, *(facts(value, f"{path}/{key}") for key, value in node.items()))
    if isinstance(node, list):
        return set().union({(path, "list")}, *(facts(item, f"{path}[]") for item in node))
    return {(path, repr(node) if path.rpartition("/")[2] in NAMING_KEYS else type(node).__name__)}


def test_the_comparison_sees_a_dropped_key_a_new_type_and_a_new_name():
    old, new = {"a": [{"b": 1, "c": 1, "role": "x"}]}, {"a": [{"c": "1", "role": "y", "added": 1}]}
    assert facts(old) - facts(new) == {("/a[]/b", "int"), ("/a[]/c", "int"), ("/a[]/role", "'x'")}


@pytest.mark.parametrize("name", observe.DOCUMENTS)
def test_a_document_keeps_its_keys(name, tmp_path):
    assert facts(observe.recorded(name)) - facts(observe.DOCUMENTS[name](tmp_path)) == set()


def test_the_probe_document_keeps_the_order_that_golden_files_rely_on(tmp_path):
    released = list(observe.recorded("probe.json"))
    assert [key for key in observe.probe_document(tmp_path) if key in released] == released


@pytest.fixture
def shipped(tmp_path):
    support.command("/bin/tar", "-xf", observe.RECORDED / "scenarios.tar.gz", cwd=tmp_path, check=True)
    return tmp_path / "scenarios"


def test_the_shipped_scenarios_pass(run, shipped):
    done = run(shipped, "--no-skips")
    assert (done.returncode, done.outcomes["summary"]["passed"]) == (0, 8), done


def test_the_shipped_scenarios_still_catch_a_leak(run, shipped):
    folders = [shipped / name for name in ("conn-delta", "rss-slope")]
    done = run(*folders, "--load", support.LEAKY, "--location", "leak cycle;")
    assert (done.returncode, done.red) == (1, [1, 2]), done


def test_the_bundled_scenarios_keep_their_names(run, shipped):
    names = sorted(folder.name for folder in shipped.iterdir())
    done = run(*names, "--shard", "1/8")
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
    assert (done.returncode, done.stdout) == (0, "# 11 cases parsed from 1 rule file\n"), done.stderr
