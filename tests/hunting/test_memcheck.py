"""`--op memcheck` on a real nginx, with a module that is built as its author would build it."""

import json
import re
import shutil

import pytest

from tests import support
from tests.modules import FOLDER, compiled
from tests.support import weekly

OWNER = "ngx_http_misuse_module.so"
SOURCE = (FOLDER / "misuse" / "misuse.c").read_text().splitlines()
QUICK = ("--op", "get,memcheck", "--ops", "20")
WITH_VALGRIND = support.needs("valgrind")
TOOLS = [pytest.param("valgrind", marks=WITH_VALGRIND), "ASan"]
VALGRIND_FIRST = [TOOLS[0], weekly("ASan")]

# In a stock nginx, none of these does any harm that a trial could see.
QUIET = {
    "overflow": "write of 1 byte past a pool allocation of 4 bytes",
    "overflow_in_nginx": r"write of \d bytes? (that runs )?past (the end of )?a pool allocation of 4 bytes",
    "overread": "read of 4 bytes past a pool allocation of 16 bytes",
    "long_reply": "read .*past (the end of )?a pool allocation of 4 bytes",
    "c_string": "read past a pool allocation of 4 bytes by strlen, since its string has no final NUL",
    "dead_read": "use after free: read of 8 bytes in a pool allocation of 8 bytes, after its request has ended",
    "dead_write": "use after free: write of 8 bytes in a pool allocation of 8 bytes, after its request has ended",
}
ONLY = {
    "valgrind": {
        "overflow_of_nothing": "write of 1 byte past a pool allocation of 0 bytes",
        "unwritten_branch": "branch on unwritten memory of a pool allocation",
        "unwritten_reply": "unwritten memory of a pool allocation is sent to a client",
    },
    "ASan": {"stack_overflow": "read of 1 byte past the local variable `word`"},
}


def module_for(tool):
    return compiled("misuse", "-O2", "-fsanitize=address") if tool == "ASan" else compiled("misuse", "-O2")


def marked(name):
    """The lines that the module's comments give for each stack."""
    found = {}
    for number, line in enumerate(SOURCE, 1):
        if match := re.search(rf"/\* (at|allocated|freed): {name} \*/", line):
            found["stack" if match[1] == "at" else match[1]] = number
    assert found
    return found


def lines_of(cause, name):
    return {key: next(one["line"] for one in cause[key] if one["object"] == OWNER) for key in marked(name)}


def tools_of(report):
    return [operation["tool"] for operation in report["operations"] if "tool" in operation]


@pytest.fixture
def misuse(hunt):
    def misuse(name, *flags, tool="valgrind", **options):
        return hunt("--load", module_for(tool), "--location", f"misuse {name};", *flags, **options)

    return misuse


@pytest.mark.parametrize("tool", VALGRIND_FIRST)
def test_each_quiet_mistake_is_one_cause_with_its_lines(hunt, tmp_path, tool):
    headlines = QUIET | ONLY[tool]
    locations = "".join(f"location /{name} {{ misuse {name}; }}\n" for name in ["none", *headlines])
    (tmp_path / "a.conf").write_text(support.conf(server=locations))
    paths = [word for name in ["none", *headlines] for word in ("--path", f"/{name}")]
    done = hunt("a.conf", "--load", module_for(tool), *paths, *QUICK)

    assert (done.returncode, tools_of(done.report)) == (1, [tool]), done.stdout
    assert f"Memcheck ran under {tool}, which cannot see" in done.stdout
    by_path = {done.report["findings"][cause["findings"][0]]["path"]: cause for cause in done.report["causes"]}
    assert len(done.report["causes"]) == len(headlines), done.stdout
    for name, headline in headlines.items():
        cause = by_path[f"/{name}"]
        assert re.fullmatch(f"memory error in {OWNER}: {headline}", cause["summary"]), done.stdout
        assert (cause["kind"], cause["owner"], lines_of(cause, name)) == ("memory", OWNER, marked(name))


@pytest.mark.weekly
@pytest.mark.parametrize("tool", VALGRIND_FIRST)
@pytest.mark.parametrize(
    ("name", "headline"),
    [
        ("second_finalize", "use after free: nginx goes on with a request that has ended"),
        ("dead_event", "use after free: an event is still pending in a pool allocation"),
    ],
)
def test_a_crash_in_nginx_after_a_mistake_is_the_modules(misuse, tool, name, headline):
    done = misuse(name, "--op", "get,memcheck", tool=tool)
    [cause] = done.report["causes"]
    assert (cause["owner"], headline in cause["summary"]) == (OWNER, True), done.stdout
    assert lines_of(cause, name) == marked(name)
    assert cause["findings"] == list(range(len(done.gauges)))
    assert tool == "ASan" or "crashes" in done.gauges


@pytest.mark.weekly
@WITH_VALGRIND
def test_an_overflow_that_takes_many_requests_is_found_behind_its_crash(misuse):
    done = misuse("overflow_later", "--op", "get,memcheck")
    [cause] = done.report["causes"]
    assert (cause["kind"], lines_of(cause, "overflow_later")) == ("memory", marked("overflow_later")), done.stdout
    assert done.gauges == ["crashes", "memory_errors"]


@pytest.mark.weekly
@WITH_VALGRIND
def test_a_crash_of_its_own_stays_a_cause_of_its_own(misuse):
    done = misuse("overread_and_crash", *QUICK)
    assert sorted(cause["kind"] for cause in done.report["causes"]) == ["crash", "memory"], done.stdout


@pytest.mark.weekly
def test_with_no_proof_a_crash_beside_a_module_has_no_owner(misuse):
    done = misuse("crash_in_nginx", "--op", "get")
    assert [(cause["kind"], cause["owner"]) for cause in done.report["causes"]] == [("crash", "unknown")], done.stdout


@pytest.mark.weekly
@pytest.mark.parametrize("tool", TOOLS)
def test_a_mistake_in_reading_the_conf_is_found(misuse, tool):
    done = misuse("overflow_in_conf", *QUICK, tool=tool)
    [cause] = done.report["causes"]
    assert lines_of(cause, "overflow_in_conf") == marked("overflow_in_conf"), done.stdout


@pytest.mark.weekly
@pytest.mark.parametrize("tool", TOOLS)
def test_alone_it_sends_every_shape_and_only_one_of_them_is_guilty(misuse, tool):
    done = misuse("overflow_on_head", "--op", "memcheck", tool=tool)
    [cause], [operation] = done.report["causes"], done.report["operations"]
    assert "--shape head" in cause["replay"]
    assert operation["ops"] > 150 or tool == "ASan", done.stdout


@pytest.mark.parametrize("flags", [("--op", "get"), weekly(("--op", "keepalive"))])
def test_what_asan_finds_in_a_trial_has_its_three_stacks(misuse, flags):
    done = misuse("heap_use_after_free", *flags, tool="ASan")
    [cause] = done.report["causes"]
    assert cause["summary"].endswith("use after free: read of 1 byte in a heap block of 32 bytes"), done.stdout
    assert (lines_of(cause, "heap_use_after_free"), done.gauges) == (marked("heap_use_after_free"), ["memory_errors"])
    assert done.report["operations"][0]["ops"] == 1


@pytest.mark.weekly
@WITH_VALGRIND
@support.NEEDS_MODULES
def test_what_we_build_is_checked_both_ways(hunt, tmp_path):
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    done = hunt(FOLDER / "misuse", "--location", "misuse overflow;", *QUICK, env=env)
    assert (len(done.report["causes"]), tools_of(done.report)) == (1, ["ASan", "valgrind"]), done.stdout


@pytest.mark.weekly
@WITH_VALGRIND
@pytest.mark.parametrize(("tool", "flags"), [("valgrind", []), ("ASan", []), ("ASan", ["--op", "all"])])
@support.NEEDS_MODULES
def test_it_is_a_default_for_each_block_of_a_suite(hunt, tmp_path, tool, flags):
    blocks = [
        f"=== TEST {name}\n--- config\nlocation /t {{ misuse {name}; }}\n--- request\nGET /t\n"
        for name in ("none", "overflow")
    ]
    (tmp_path / "t").mkdir()
    (tmp_path / "t" / "a.t").write_text(
        "use Test::Nginx::Socket 'no_plan';\nrun_tests();\n__DATA__\n" + "\n".join(blocks)
    )
    module = FOLDER / "misuse" if tool == "ASan" else module_for(tool)
    done = hunt("t", "--load", module, *flags, env={"XDG_CACHE_HOME": str(tmp_path / "cache")})
    assert [block["verdict"] for block in done.report["blocks"]] == ["clean", "leak"], done.stdout
    assert tools_of(done.report) == (["ASan", "valgrind"] if tool == "ASan" else [tool]) * 2


@pytest.mark.weekly
@WITH_VALGRIND
def test_it_sees_through_a_script_that_starts_nginx(misuse, tmp_path):
    (script := tmp_path / "nginx").write_text(f'#!/bin/sh\nexec {support.NGINX} "$@"\n')
    script.chmod(0o755)
    done = misuse("overflow", "--nginx", script, *QUICK)
    assert [cause["kind"] for cause in done.report["causes"]] == ["memory"], done.stdout


@pytest.mark.weekly
@WITH_VALGRIND
def test_a_conf_with_a_port_of_its_own_is_checked_after_the_trials(hunt, tmp_path):
    (tmp_path / "a.conf").write_text(support.conf("misuse overflow;", server=f"listen unix:{tmp_path}/socket;"))
    done = hunt("a.conf", "--load", module_for("valgrind"), "--path", "/", *QUICK)
    assert ([cause["kind"] for cause in done.report["causes"]], done.report["doubts"]) == (["memory"], []), done.stdout


@pytest.fixture
def without_valgrind(tmp_path):
    """The variables for a machine that has only a shell."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "sh").symlink_to(shutil.which("sh"))
    return {"PATH": str(tmp_path / "bin")}


def test_asked_for_and_unable_it_gives_no_verdict(misuse, without_valgrind):
    done = misuse("overflow", *QUICK, env=without_valgrind)
    assert (done.returncode, "apt-get install valgrind" in done.report["doubts"][0]) == (2, True), done.stdout


@pytest.mark.weekly
def test_as_a_default_and_unable_it_says_how_to_get_it(misuse, without_valgrind):
    done = misuse("overflow", "--ops", "20", env=without_valgrind)
    assert (done.returncode, "Memcheck did not run: it needs valgrind" in done.stdout) == (0, True), done.stdout


def test_a_tool_that_does_not_start_is_never_green(misuse, without_valgrind, tmp_path):
    (fake := tmp_path / "bin" / "valgrind").write_text(
        '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nexec "$@"\n'
    )
    fake.chmod(0o755)
    done = misuse("overflow", *QUICK, env=without_valgrind)
    assert (done.returncode, "did not start under valgrind" in done.report["doubts"][0]) == (2, True), done.stdout


def test_valgrind_is_refused_for_a_module_with_asan(misuse):
    done = misuse("none", "--op", "get", "--ops", "20", "--valgrind", tool="ASan")
    assert (done.returncode, "built with ASan" in done.report["doubts"][0]) == (2, True), done.stdout


@pytest.mark.weekly
def test_with_no_module_it_is_no_default(hunt):
    done = hunt("--location", support.OK, "--ops", "20")
    assert (done.returncode, tools_of(done.report)) == (0, [])
    assert {"operation": "memcheck"} in done.report["not_run"], json.dumps(done.report["not_run"])


@pytest.mark.weekly
@WITH_VALGRIND
def test_nginx_and_its_libraries_are_no_false_red(hunt, tmp_path):
    """PCRE's JIT, OpenSSL, zlib and LuaJIT all read what valgrind takes for unwritten or out of bounds."""
    tls = support.tls_parts(tmp_path)
    find = 'ngx.re.find(ngx.var.request_uri .. i, "x[0-9]+$", "jo")'
    script = f"for i = 1, 200 do {find} end ngx.say(ngx.md5(ngx.var.uri))"
    locations = f"""{tls["server"]}
        gzip on; gzip_min_length 1; gzip_types *;
        location ~* "^/lua(.*)$" {{ content_by_lua_block {{ {script} }} }}"""
    conf = support.conf(
        main="pcre_jit on;", http=support.LUA["http"], server=locations, listen=f"{tls['listen']} http2"
    )
    (tmp_path / "a.conf").write_text(conf)
    loads = [word for module in support.LUA["load"] for word in ("--load", module)]
    done = hunt("a.conf", *loads, "--path", "/lua/x1", "--op", "memcheck", env=support.WITH_LIBRARIES)
    assert (done.returncode, tools_of(done.report)) == (0, ["valgrind"]), done.stdout


@pytest.mark.weekly
def test_what_asan_finds_after_a_failed_call_is_a_misuse_too(misuse):
    done = misuse("after_a_failure", "--op", "faults", tool="ASan")
    [cause] = done.report["causes"]
    assert (cause["kind"], lines_of(cause, "after_a_failure")) == ("memory", marked("after_a_failure")), done.stdout
    assert cause["failure"].startswith("ngx_palloc")


def test_what_only_the_next_request_uses_is_found_with_one_operation(misuse):
    [cause] = misuse("kept_for_next", *QUICK, tool="ASan").report["causes"]
    assert lines_of(cause, "kept_for_next") == marked("kept_for_next")
