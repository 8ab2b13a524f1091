"""Confinement on the guest's kernel, whose Landlock is old, and where user namespaces can really be turned off."""

import os
import sys
from contextlib import closing
from pathlib import Path

import pytest

from proberlib.process import kernel
from tests import support
from tests.confinement.parts import LOAD_LUA, LUA_PATH, contents, lua_that_harms
from tests.confinement.victims import Victims
from tests.guest.cgroups import USER

MOST_NAMESPACES = Path("/proc/sys/user/max_user_namespaces")
BRIEFLY = ("--op", "get", "--ops", "10", "--settle", "50", "--no-trace")


@pytest.fixture(autouse=True)
def _libraries(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", support.WITH_LIBRARIES["LD_LIBRARY_PATH"])


@pytest.fixture(params=["root", "user", "user-without-namespaces"])
def user(request):
    before = MOST_NAMESPACES.read_text()
    if request.param == "user-without-namespaces":
        MOST_NAMESPACES.write_text("0")
    yield 0 if request.param == "root" else USER
    MOST_NAMESPACES.write_text(before)


def test_this_kernels_landlock_knows_neither_signals_nor_sockets():
    assert 1 <= kernel.means().landlock_abi < 6


def test_a_real_conf_does_no_harm_while_dav_and_a_proxy_work(launch, finish, folder, user):
    (site := folder / "site" / "files").mkdir(parents=True)
    (site / "a.txt").write_text("mine")
    for path in site.parent, site, site / "a.txt":
        os.chown(path, user, user)
    (folder / "access.log").write_text('"DELETE /files/ HTTP/1.1" 204\n"GET /api HTTP/1.1" 200\n')
    (folder / "victims").mkdir()
    with closing(Victims(folder / "victims", user)) as victims:
        locations = "location /files/ { root site; dav_methods DELETE; } location /api { proxy_pass http://app:90; }"
        http = f"{lua_that_harms([sys.executable], victims)} server {{ listen 80; {locations} }}"
        (folder / "nginx.conf").write_text(f"events {{}} http {{ {http} }}")
        flags = "--from-log", "access.log", "--expect-status", "200,204,404", "--allow-write", victims.opened
        flags += "--ignore", "refused_writes"
        run = finish(launch("hunt", "nginx.conf", *LOAD_LUA, *BRIEFLY, *flags, user=user))
        assert (run.returncode, "clean in 2 of 2 locations" in run.stdout) == (0, True), run
        assert victims.harmed() == set()
    assert contents(site) == {site / "a.txt": b"mine"}


@pytest.mark.parametrize("wrap", [(), ("setpriv", "--bounding-set=-sys_admin")], ids=["namespaces", "landlock"])
def test_root_changes_no_setting_of_the_kernel(launch, finish, folder, cgroup, wrap):
    settings = Path("/proc/sys/kernel/domainname"), cgroup / "pids.max"
    (folder / "change").write_text("".join(f"echo 77 > {path}\n" for path in settings) + f"touch {folder}/open/ran\n")
    (folder / "open").mkdir()
    before = MOST_NAMESPACES.read_text()
    MOST_NAMESPACES.write_text("0")
    try:
        http = f'{LUA_PATH} init_by_lua_block {{ os.execute("sh {folder}/change") }}'
        flags = "--location", "return 200;", "--http", http, "--allow-write", folder / "open"
        run = finish(launch("hunt", *LOAD_LUA, *BRIEFLY, *flags, wrap=wrap))
    finally:
        MOST_NAMESPACES.write_text(before)
    assert (run.returncode, (folder / "open" / "ran").exists()) == (0, True), run
    assert [path for path in settings if path.read_text() == "77\n"] == []

    support.command("/bin/sh", folder / "change")
    assert [path.read_text() for path in settings] == ["77\n", "77\n"]
    settings[0].write_text("(none)")
