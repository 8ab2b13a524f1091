"""Every kind of harm, tried from within each kind of hunted server, by each kind of user, at each level."""

import os
import sys
from contextlib import closing

import pytest

from proberlib.process import kernel
from proberlib.process.bounded import run_within
from proberlib.process.limits import Limits
from proberlib.process.sandbox.plan import Plan
from tests import support
from tests.confinement import harms
from tests.confinement.parts import (
    CONFINING_LEVELS,
    LOAD_LUA,
    TEMPLATE,
    UNCONFINED,
    at_lesser_levels_weekly,
    lua_that_harms,
)
from tests.confinement.victims import ALL, OPTIONAL, SOCKETS, Victims

IN_VAIN = *LOAD_LUA, "--ignore", "refused_writes"
as_ourselves = pytest.mark.parametrize("python", ["ourselves"], indirect=True)


@pytest.mark.parametrize(
    "python", ["ourselves", support.weekly("root-in-a-container"), support.weekly("ordinary-user")], indirect=True
)
def test_control_without_confinement_every_harm_is_done(hunt, write_conf, python, victims):
    conf = write_conf("return 200;", http=lua_that_harms(python, victims))
    done = hunt(conf, *LOAD_LUA, UNCONFINED, "--no-trace", level="nothing", python=python)
    assert done.returncode == 0, done
    assert victims.harmed() | OPTIONAL == ALL


@pytest.mark.parametrize(
    ("python", "level"),
    [
        ("ourselves", "everything"),
        ("ourselves", "no-namespaces"),
        ("ourselves", "no-landlock"),
        ("ordinary-user", "everything"),
        *(support.weekly("ordinary-user", level) for level in ("no-namespaces", "no-landlock")),
        *(support.weekly("root-in-a-container", level) for level in CONFINING_LEVELS),
    ],
    indirect=["python"],
)
def test_a_real_conf_does_no_harm(hunt, write_conf, python, victims, level):
    conf = write_conf("return 200;", http=lua_that_harms(python, victims))
    done = hunt(conf, *IN_VAIN, "--allow-write", victims.opened, level=level, python=python)
    assert done.returncode == 0, done
    assert victims.harmed() == set()


@as_ourselves
@at_lesser_levels_weekly
@pytest.mark.parametrize("kind", ["location", support.weekly("template")])
def test_a_template_keeps_the_machines_sockets_and_nothing_else(hunt, write_conf, python, victims, level, kind):
    http = lua_that_harms(python, victims)
    server = ["--location", "return 200;", "--http", http]
    if kind == "template":
        server = [write_conf("return 200;", http=http, listen=TEMPLATE)]
    done = hunt(*server, *IN_VAIN, "--allow-write", victims.opened, level=level)
    assert done.returncode == 0, done
    assert victims.harmed() == SOCKETS


@support.needs("perl")
@pytest.mark.parametrize("python", ["ourselves", support.weekly("ordinary-user")], indirect=True)
@at_lesser_levels_weekly
def test_a_suite_does_no_harm(proberlib, public_folder, python, uid, victims, level):
    """Its server and its Perl program each have victims of their own."""
    (public_folder / "of-perl").mkdir()
    (public_folder / "t").mkdir()
    with closing(Victims(public_folder / "of-perl", uid)) as of_perl:
        program = f"system qw({python[-1]} -IS {harms.__file__} {of_perl.folder});"
        (public_folder / "t" / "a.t").write_text(
            f"use Test::Nginx::Socket 'no_plan';\n{program}\nrun_tests();\n__DATA__\n\n=== TEST 1: a\n"
            f"--- http_config\n{lua_that_harms(python, victims)}\n"
            "--- config\nlocation /t { return 200; }\n--- request\nGET /t\n"
        )
        opened = "--allow-write", victims.opened, "--allow-write", of_perl.opened
        done = proberlib("hunt", "t", *IN_VAIN, "--ops", "20", *opened, level=level, python=python)
        assert done.returncode == 0, done
        assert (victims.harmed(), of_perl.harmed()) == (set(), set())


def harmed_under(victims, **means):
    """There is no layer here, so the files are plainly read-only."""
    own = victims.folder.with_name("own")
    own.mkdir()
    plan = Plan(own=[bytes(own)], opened=[bytes(victims.opened)], is_sealed=True, addresses=[], **means)
    command = [sys.executable, "-IS", harms.__file__, victims.folder]
    done = run_within(Limits(60), command, env={**os.environ, "TMPDIR": str(own)}, plan=plan)
    assert done.returncode == 0, done.stderr
    return victims.harmed()


@as_ourselves
def test_control_with_its_capabilities_root_gets_past_a_read_only_mount(victims):
    if support.command("/usr/bin/env", "unshare", "--mount", "true").returncode:
        pytest.skip("needs CAP_SYS_ADMIN")
    script = 'mount --bind -o ro "$1/files" "$1/files" && exec "$2" -IS "$3" "$1"'
    command = ["unshare", "--mount", "sh", "-c", script, "-", victims.folder, sys.executable, harms.__file__]
    support.command("/usr/bin/env", *command, env={"TMPDIR": str(victims.opened)}, check=True)
    assert victims.harmed() & {"append", "remount", "proc-root"} == {"remount", "proc-root"}


@as_ourselves
@pytest.mark.parametrize("abi", [1, 2, 3, 5, 6, 9])
def test_what_an_older_landlock_lacks_is_made_up_for(victims, abi):
    """The kernel enforces only the rights that are asked for, so it acts as one that has no others."""
    if kernel.means().landlock_abi < abi or not kernel.means().has_seccomp:
        pytest.skip(f"needs seccomp, and Landlock with ABI {abi}")
    assert harmed_under(victims, landlock_abi=abi, uses_seccomp=True) == set()


@as_ourselves
def test_read_only_mounts_without_landlock_leave_only_a_fifo_open(victims):
    if not (kernel.means().has_mounts and kernel.means().has_seccomp):
        pytest.skip("needs namespaces and seccomp")
    assert harmed_under(victims, uses_mounts=True, uses_seccomp=True) == {"fifo"}
