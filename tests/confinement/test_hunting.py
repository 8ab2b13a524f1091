"""A hunt works as well inside the confinement as outside it, and refuses what it cannot confine."""

import os
import pwd
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from proberlib.waiting import wait_until
from tests import support
from tests.confinement.parts import (
    LOAD_LUA,
    LUA_PATH,
    TEMPLATE,
    UNCONFINED,
    at_each_level,
    at_lesser_levels_weekly,
    contents,
)
from tests.users import NOBODY

LOAD = ("--load", support.LEAKY)
PROXY = "location / { proxy_pass http://app.internal:9000; }"


@at_lesser_levels_weekly
@pytest.mark.parametrize(
    "python", ["ourselves", support.weekly("root-in-a-container"), support.weekly("ordinary-user")], indirect=True
)
def test_leaks_are_traced_in_a_worker_and_across_a_reload(hunt, write_conf, python, level):
    conf = write_conf("location / { leak malloc; }", http="leak_on_reload malloc;")
    done = hunt(conf, *LOAD, "--op", "get,reload", level=level, python=python)
    assert (done.returncode, done.stdout.count("leaky_lose_block")) == (1, 2), done


@pytest.mark.weekly
@at_each_level
def test_a_healthy_proxy_is_clean_even_while_its_calls_are_made_to_fail(hunt, write_conf, level):
    conf = write_conf(PROXY, main="worker_processes 2; timer_resolution 5ms;")
    done = hunt(conf, "--op", "get,post,abort,reload", level=level)
    assert done.returncode == 0, done
    done = hunt(write_conf(PROXY), "--op", "faults", "--fail-in", "ngx_event_connect_peer", level=level)
    assert done.returncode == 0, done


@pytest.mark.weekly
@at_each_level
@pytest.mark.parametrize(("fault", "status"), [("none", 0), ("malloc", 1)])
def test_a_sanitized_module_is_judged(hunt, write_conf, level, fault, status):
    conf = write_conf(f"location / {{ leak {fault}; }}")
    done = hunt(conf, "--load", support.LEAKY_ASAN, "--op", "get,reload", level=level)
    assert done.returncode == status, done


@pytest.mark.weekly
@support.needs("valgrind")
@at_each_level
def test_a_server_runs_under_valgrind(hunt, write_conf, level):
    conf = write_conf("location / { leak file; }")
    done = hunt(conf, *LOAD, "--no-trace", level=level, env={"PROBER_VALGRIND": "valgrind --tool=none"})
    assert [finding["gauge"] for finding in done.report["findings"]] == ["fds"], done


@pytest.mark.parametrize(
    ("server", "flags", "says"),
    [
        ("location / {\ncontent_by_lua_block { ngx.exit(200) } }", (), "nginx.conf:5: content_by_lua_block"),
        ("root site; dav_methods DELETE;", ("--method", "DELETE"), "a DELETE request could change your files"),
        ("some_store site/uploads;", (), "nginx.conf:4: some_store"),
    ],
    ids=["code", "method", "folder"],
)
@pytest.mark.parametrize("listen", ["8080", support.weekly(TEMPLATE)])
def test_with_nothing_from_the_kernel_what_could_do_harm_is_refused(hunt, write_conf, server, flags, says, listen):
    conf = write_conf(server, http=LUA_PATH, listen=listen)
    conf.with_name("site").mkdir()
    done = hunt(conf, *LOAD_LUA, *flags, level="nothing")
    assert done.returncode == 2
    assert says in done.stderr and UNCONFINED in done.stderr, done


@support.NEEDS_DAV
def test_with_nothing_from_the_kernel_a_harmless_conf_gets_only_methods_that_read(hunt, write_conf, public_folder):
    (site := public_folder / "site").mkdir()
    (site / "a.txt").write_text("mine")
    (public_folder / "access.log").write_text('"DELETE /a.txt HTTP/1.1" 204\n"GET /a.txt HTTP/1.1" 200\n')
    done = hunt(write_conf("root site; dav_methods DELETE;"), "--from-log", "access.log", level="nothing")
    assert (done.returncode, done.statuses) == (0, {"200"}), done
    assert "DELETE left out" in done.stderr
    assert contents(site) == {site / "a.txt": b"mine"}


@support.needs("perl")
def test_with_nothing_from_the_kernel_a_suite_is_refused_before_its_program_runs(proberlib, public_folder):
    (public_folder / "a.t").write_text(
        f"use Test::Nginx::Socket 'no_plan'; mkdir '{public_folder}/ran'; run_tests();\n"
        "__DATA__\n=== TEST 1: a\n--- config\nlocation /t { return 200; }\n--- request\nGET /t\n"
    )
    done = proberlib("hunt", "a.t", level="nothing")
    assert (done.returncode, UNCONFINED in done.stderr, (public_folder / "ran").exists()) == (2, True, False), done
    done = proberlib("hunt", "a.t", "--ops", "20", "--op", "request", UNCONFINED, level="nothing")
    assert (done.returncode, (public_folder / "ran").exists()) == (0, True), done


@pytest.mark.parametrize(("folder", "says"), [("missing", "wants a folder"), ("/", "the whole machine")])
def test_allow_write_takes_only_a_folder_below_the_root(hunt, folder, says):
    done = hunt("--location", "return 200;", "--allow-write", folder, level="nothing")
    assert done.returncode != 0
    assert says in done.stderr


@pytest.mark.weekly
@pytest.mark.parametrize(
    ("level", "says"),
    [
        ("everything", "ok confinement by namespaces, Landlock"),
        ("no-landlock", "gap confinement by namespaces, seccomp"),
        ("no-namespaces", "gap confinement by Landlock"),
        ("nothing", "gap confinement none"),
    ],
)
def test_the_doctor_says_what_is_in_force(proberlib, level, says):
    done = proberlib("doctor", level=level)
    assert (done.returncode, says in " ".join(done.stdout.split())) == (0, True), done


def can_read(user, path):
    return subprocess.run(["cat", path], user=user, group=user, extra_groups=[], capture_output=True).returncode == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be other users")
@pytest.mark.parametrize("kind", ["conf", pytest.param("suite", marks=[support.needs("perl"), pytest.mark.weekly])])
def test_only_the_user_and_the_workers_can_read_the_prefix(hunt, write_conf, public_folder, kind):
    """The first server says where it runs, and waits while two users try to read its files."""
    (opened := public_folder / "open").mkdir()
    tell = f"echo ' .. ngx.config.prefix() .. ' $PWD > {opened}/new; mv {opened}/new {opened}/places"
    wait = f"timeout 20 sh -c \\'until test -e {opened}/read; do sleep 0.01; done\\'"
    http = f"{LUA_PATH} init_by_lua_block {{ os.execute('{tell}; {wait}') }} log_by_lua_block {{ return }}"
    source = write_conf("root html;", http=http, main="user daemon;")
    if kind == "suite":
        source = public_folder / "a.t"
        source.write_text(
            "use Test::Nginx::Socket 'no_plan'; run_tests();\n__DATA__\n=== TEST 1: a\n--- main_config\nuser daemon;\n"
            f"--- http_config\n{http}\n--- config\n--- request\nGET /\n"
        )
    with ThreadPoolExecutor() as pool:
        hunting = pool.submit(hunt, source, *LOAD_LUA, "--allow-write", opened)
        assert wait_until((opened / "places").exists, 60), hunting.result()
        prefix, stage = (opened / "places").read_text().split()
        files = [f"{prefix}/logs/server.err", f"{prefix}/html/index.html"]
        if kind == "suite":
            files.append(f"{stage}/a.t")
        readers = {(user, can_read(user, file)) for user in (pwd.getpwnam("daemon").pw_uid, NOBODY) for file in files}
        (opened / "read").touch()
    assert readers == {(pwd.getpwnam("daemon").pw_uid, True), (NOBODY, False)}
    assert hunting.result().returncode == 0, hunting.result()
