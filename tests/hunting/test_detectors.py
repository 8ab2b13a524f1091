"""The detectors `lock` and `blocking`. Each planted call has a twin that only looks like it."""

import re

import pytest

from proberlib.hunting.detectors import imports
from proberlib.hunting.detectors.blocking import is_numeric
from proberlib.hunting.detectors.locks import SlabCall, unguarded
from tests import modules, support
from tests.modules.marks import blamed_marks
from tests.support import weekly
from tests.trace.test_obstacles import OBSTACLES

MODULE = "ngx_http_manners_module.so"
BLOCKING = {
    "usleep": "usleep() sleeps",
    "getaddrinfo": "getaddrinfo() looks up a name",
    "gethostbyname": "gethostbyname() looks up a name",
    "parse_url": "getaddrinfo() looks up a name",
    "connect": "connect() waits on a socket",
    "recv": "recv() waits on a socket",
    "poll": "poll() waits on a socket",
    "select": "select() waits on a socket",
    "system": "system() waits for a child process",
    "popen": "popen() waits for a child process",
    "waitpid": "waitpid() waits for a child process",
}
BRIEFLY = ("--op", "get", "--ops", "10")


@pytest.fixture
def hunt_manners(hunt):
    def hunt_manners(words, *arguments, flags=()):
        module = modules.compiled("manners", "-O2", "-w", *flags)
        return hunt("--load", module, "--location", f"manners {words};", *(arguments or BRIEFLY))

    return hunt_manners


def marks(done):
    return blamed_marks(done.report, "manners")


def test_each_blocking_call_is_one_cause_at_its_line(hunt_manners):
    done = hunt_manners(" ".join(BLOCKING))
    assert marks(done) == [name.upper().replace("_", " ") for name in BLOCKING], done.stdout
    assert re.findall(rf"blocking call in {MODULE}: (.*) in the event loop", done.stdout) == list(BLOCKING.values())
    assert {cause["kind"] for cause in done.report["causes"]} == {"blocking"}
    assert (done.returncode, done.report["verdict"], set(done.gauges)) == (1, "leak", {"blocking_calls"})


def test_without_tracing_the_report_says_that_neither_ran(hunt_manners):
    done = hunt_manners("usleep unlocks_early", *BRIEFLY, "--no-trace")
    left_out = {one["operation"]: one["reason"] for one in done.report["not_run"]}
    assert left_out == dict.fromkeys(["lock", "blocking"], "tracing is turned off (--no-trace)")
    assert (done.returncode, done.report["causes"]) == (0, [])


def test_calls_that_would_not_wait_and_a_mutex_of_its_own_leave_no_trace_in_the_report(hunt_manners):
    done = hunt_manners("harmless own_mutex")
    assert (done.returncode, "blocking" in done.stdout, done.report["not_run"]) == (0, False, []), done.stdout


@pytest.mark.weekly
def test_a_call_that_only_one_shape_reaches_is_found_with_that_shape(hunt_manners):
    done = hunt_manners("on_head on_delete", "--shape", "plain,query,head,delete")
    assert marks(done) == ["ON HEAD", "ON DELETE"], done.stdout
    assert re.findall(r"replay: .* --shape (\w+)\n", done.stdout) == ["head", "delete"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("no_lock", ["SLAB", "SLAB FREE"]),
        ("unlocks_early", ["UNLOCKS EARLY"]),
        ("read_lock", ["SLAB", "SLAB FREE"]),
        ("zone_lock other_zone_lock", ["SLAB", "SLAB FREE"]),
        ("zone_lock", []),
        ("own_rwlock", []),
        ("own_spinlock", []),
    ],
)
def test_a_zone_must_always_have_the_same_lock(hunt_manners, words, expected):
    done = hunt_manners(words)
    assert (done.returncode, marks(done)) == (bool(expected), expected), done.stdout
    assert (f"missing lock in {MODULE}: " in done.stdout) == bool(expected)


@pytest.mark.weekly
@pytest.mark.parametrize(("words", "expected"), [("inline_lock", []), ("unlocks_early", ["UNLOCKS EARLY"])])
def test_a_module_with_locks_that_cannot_be_seen_is_judged_where_it_uses_the_zones(hunt_manners, words, expected):
    done = hunt_manners(words, flags=["-DINLINE_LOCK"])
    assert (done.returncode, marks(done)) == (bool(expected), expected), done.stdout


def test_of_calls_that_share_no_lock_those_with_none_are_blamed():
    calls = [SlabCall(1, frozenset({7}), "has its own"), SlabCall(1, frozenset(), "has none")]
    assert unguarded(calls, set()) == ["has none"]
    assert unguarded([calls[0], SlabCall(2, frozenset({2}))], set()) == []


@pytest.mark.weekly
@pytest.mark.parametrize(
    ("flags", "status", "kinds"),
    [
        (("--ignore", "blocking_calls"), 1, {"lock"}),
        (("--ignore", "missing_locks"), 1, {"blocking"}),
        (("--accept", "manners_block", "--accept", "manners_lock"), 0, {"lock", "blocking"}),
    ],
)
def test_each_can_be_accepted_or_switched_off(hunt_manners, flags, status, kinds):
    done = hunt_manners("usleep unlocks_early", *BRIEFLY, *flags)
    assert (done.returncode, {cause["kind"] for cause in done.report["causes"]}) == (status, kinds), done.stdout


@pytest.mark.parametrize("main", ["", weekly("master_process off;")])
def test_a_module_that_the_conf_loads_is_watched(hunt, tmp_path, main):
    main += f"load_module {modules.compiled('manners', '-O2', '-w')};"
    (tmp_path / "a.conf").write_text(support.conf("manners usleep;", main=main))
    done = hunt("a.conf", *BRIEFLY)
    assert marks(done) == ["USLEEP"], done.stdout


@pytest.mark.weekly
def test_a_block_of_a_suite_is_watched(hunt, tmp_path):
    blocks = [
        f"=== TEST {number}\n--- config\nlocation /t {{ manners {words}; }}\n--- request\nGET /t\n"
        for number, words in enumerate(["harmless", "usleep"])
    ]
    (tmp_path / "a.t").write_text("use Test::Nginx::Socket 'no_plan';\nrun_tests();\n__DATA__\n\n" + "\n".join(blocks))
    done = hunt("a.t", "--load", modules.compiled("manners", "-O2", "-w"), "--op", "request", "--ops", "10")
    assert marks(done) == ["USLEEP"], done.stdout
    assert [block["verdict"] for block in done.report["blocks"]] == ["clean", "leak"]


def test_a_module_is_passed_over_only_if_its_imports_rule_the_calls_out():
    harmless, other = str(modules.compiled("keeper", "-O2")), str(modules.compiled("manners", "-O2", "-w"))
    assert (imports.may_block(harmless), imports.may_skip_a_lock(harmless)) == (False, False)
    assert (imports.may_block(other), imports.may_skip_a_lock(other)) == (True, True)


def test_only_an_address_needs_no_lookup():
    assert all(map(is_numeric, [b"127.0.0.1", b"127.1", b"::1"]))
    assert not any(map(is_numeric, [b"localhost", b"1.2.3.4.test", b"\xff", b""]))


def test_without_tracing_the_report_says_that_they_did_not_run():
    (wrapper, reason), module = OBSTACLES["a filter that refuses"], modules.compiled("manners", "-O2", "-w")
    command = support.SCRIPTS / "proberlib", "hunt", "--load", module, "--location", "manners usleep;", *BRIEFLY
    done = support.command(*wrapper, *command)
    assert (done.returncode, f"lock, blocking: {reason}" in " ".join(done.stdout.split())) == (0, True), done.stdout


@pytest.mark.weekly
def test_a_blocking_call_in_lua_has_the_line_of_the_conf(hunt, tmp_path):
    code = "content_by_lua_block {\n ngx.sleep(0.001)\n os.execute('exit')\n }"
    conf = support.conf(code, http=support.LUA["http"])
    (tmp_path / "a.conf").write_text(conf)
    load = [word for module in support.LUA["load"] for word in ("--load", module)]
    done = hunt("a.conf", *load, *BRIEFLY, env=support.LUA["env"])
    [cause] = done.report["causes"]
    line = conf.splitlines().index(" os.execute('exit')") + 1
    assert (cause["kind"], f"a.conf:{line}\n" in done.stdout) == ("blocking", True), done.stdout


@pytest.mark.weekly
def test_a_call_that_only_explore_reaches_is_found(hunt_manners):
    done = hunt_manners("on_argument", "--op", "get,explore", "--ops", "10")
    assert marks(done) == ["ON ARGUMENT"], done.stdout
    assert "--path '/?slowly=" in done.report["causes"][0]["replay"]
