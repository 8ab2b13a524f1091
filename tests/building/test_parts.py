"""The parts of building that need no compiler."""

import os
import sys
from dataclasses import replace

import pytest

from proberlib.building import cache, failures
from proberlib.building.arguments import configure_arguments
from proberlib.building.cache import Cache
from proberlib.building.packages import Packages
from proberlib.building.recipe import BuildFailed, Recipe, TargetNginx
from proberlib.building.sources import nginx_sources
from proberlib.settings import Settings
from tests import support
from tests.building.folders import GREETING, build, write


def sources_of(folder, version):
    header = f'#define NGINX_VERSION      "{version}"\n'
    return write(folder, {"configure": "", "auto/modules": "", "auto/options": "", "src/core/nginx.h": header})


def found(tmp_path, binary="bin/nginx", version="1.99.1", flavor="nginx", **flags):
    """The sources for an nginx of a version that no machine has. Only the test's own programs are on the PATH."""
    nginx = TargetNginx(tmp_path / binary, flavor, version, (), ())
    settings = Settings({"PATH": str(tmp_path / "path")}, flags)
    return nginx_sources(nginx, settings, Packages(nginx, settings, Cache(tmp_path / "cache")))


def test_sources_come_from_the_flag_the_build_tree_or_an_unpacked_package(tmp_path):
    named, tree, packaged = (sources_of(tmp_path / name, "1.99.1") for name in ("a", "b", "c/usr/share/nginx/src"))
    assert found(tmp_path, "b/objs/nginx", nginx_src=named) == named
    assert found(tmp_path, "b/objs/nginx") == tree
    assert found(tmp_path, "c/usr/sbin/nginx") == packaged
    assert found(tmp_path, version="1.99.1.2", flavor="openresty", nginx_src=named) == named


def test_sources_of_another_version_are_refused(tmp_path):
    with pytest.raises(BuildFailed, match=r"--nginx-src \S+ is of version 1\.99\.1, but \S+ is nginx 1\.99\.10"):
        found(tmp_path, version="1.99.10", nginx_src=sources_of(tmp_path / "a", "1.99.1"))
    with pytest.raises(BuildFailed, match="is not a folder of nginx's sources"):
        found(tmp_path, nginx_src=tmp_path / "none")


def test_without_sources_or_apt_it_says_what_to_install(tmp_path):
    with pytest.raises(BuildFailed, match=r"no apt\n.*apt-get install nginx-dev.*\n.*download/nginx-1\.99\.1\.tar\.gz"):
        found(tmp_path)


@support.needs("dpkg-deb")
def test_the_package_is_fetched_once_and_its_version_is_checked(tmp_path):
    sources_of(tmp_path / "package" / "usr" / "share" / "nginx" / "src", "1.99.1")
    control = "Package: nginx-dev\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n"
    write(tmp_path, {"package/DEBIAN/control": control})
    assert support.command("/usr/bin/dpkg-deb", "--build", "package", "a.deb", cwd=tmp_path).returncode == 0
    apt = f'case "$*" in *"download nginx-dev") echo >>{tmp_path}/downloads; cp {tmp_path}/a.deb .;; esac'
    for name, script in {"apt-get": apt, "dpkg-deb": 'exec dpkg-deb "$@"'}.items():
        write(tmp_path, {f"path/{name}": f"#!/bin/sh\nPATH=/usr/bin:/bin\n{script}\n"})
        (tmp_path / "path" / name).chmod(0o755)

    assert found(tmp_path) == found(tmp_path)
    assert (found(tmp_path) / "src" / "core" / "nginx.h").is_file()
    assert (tmp_path / "downloads").read_text() == "\n"
    with pytest.raises(BuildFailed, match=r"the package nginx-dev is of version 1\.99\.1"):
        found(tmp_path, version="1.99.2")


def test_without_a_compiler_it_says_what_to_install():
    with pytest.raises(BuildFailed, match=r"`no-such-cc` is needed.*apt-get install build-essential"):
        build(GREETING, env={"CC": "no-such-cc"})


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(BuildFailed, match=r"cannot keep builds in .*PROBER_CACHE"):
        build(GREETING, env={"PROBER_CACHE": str(write(tmp_path, {"file": ""}) / "file")})


def test_configure_gets_only_the_arguments_that_shape_a_module(tmp_path):
    given = [
        *("--with-compat", "--with-threads", "--with-stream=dynamic", "--with-http_perl_module=dynamic"),
        *("--with-http_xslt_module", "--add-module=../a", "--builddir=b", "--with-openssl=ssl"),
        "--with-cc-opt=-O2 -Werror -D_FORTIFY_SOURCE=2 -DFOO=1 -I /opt/include",
        "--with-ld-opt=-Wl,-z,now -L/opt/lib -specs=x",
    ]
    nginx = TargetNginx(write(tmp_path, {"nginx": ""}) / "nginx", "nginx", "1.99.1", given, ())
    recipe = Recipe(tmp_path, nginx, sources_of(tmp_path, "1.99.1"))
    flags = [
        "--with-ld-opt=-L/opt/lib -Wl,-rpath,/opt/lib",
        f"--with-cc-opt=-I{tmp_path}/ssl/.openssl/include -DFOO=1 -I /opt/include",
    ]
    assert configure_arguments(recipe) == [*given[:3], *flags]
    static = [*given[:2], "--with-stream", "--with-http_xslt_module", *flags]
    assert configure_arguments(replace(recipe, is_static=True)) == static


def test_the_cache_loses_its_oldest_entries_but_none_that_is_in_use(tmp_path, monkeypatch):
    fill = "import sys; from proberlib.building.cache import Cache\nfor name in 'abc': Cache(sys.argv[1]).use(name)"
    assert support.command(sys.executable, "-c", fill, tmp_path).returncode == 0
    builds = Cache(tmp_path)
    builds.use("held")
    for age, name in enumerate(["held", "a", "b", "c"]):
        (tmp_path / name / "file").write_bytes(bytes(1000))
        os.utime(tmp_path / name / ".in-use", (age, age))
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    builds.trim()
    assert sorted(os.listdir(tmp_path)) == ["b", "c", "held"]


@pytest.mark.parametrize(
    ("output", "cure"),
    [
        ("a.c:1:10: fatal error: security/pam_appl.h: No such file or directory", "apt-get install libpam0g-dev"),
        ("a.c:1:10: fatal error: 'maxminddb.h' file not found", "apt-get install libmaxminddb-dev"),
        ("/usr/bin/ld: cannot find -lbrotlienc: No such file or directory", "apt-get install libbrotli-dev"),
        ("cc: fatal error: cannot execute 'cc1plus': execvp: No such file", "apt-get install g++"),
        ("make: cmake: No such file or directory", "apt-get install cmake"),
        ("a.c:1:10: fatal error: rare/thing.h: No such file or directory", "apt-file search rare/thing.h"),
        ("a.c:5:1: error: 'ngx_table_elt_t' has no member named 'next'", "another version of nginx"),
        ("fatal: unable to access 'https://x/'\nmake: *** [a] Error 128", "a build has no network"),
    ],
)
def test_a_cure_follows_the_error(tmp_path, output, cure):
    assert cure in failures.of_make(f"cc -c a.c\n{output}\n", tmp_path).splitlines()[-1]


def test_a_test_for_a_feature_is_not_taken_for_the_first_error(tmp_path):
    output = "checking for kqueue ... not found\nsh: 1: ragel: not found\nmake: *** [a] Error 127\n"
    assert failures.of_make(output, tmp_path).startswith("sh: 1: ragel: not found\nragel is missing")


def test_an_empty_submodule_is_named(tmp_path):
    write(tmp_path, {".gitmodules": "[submodule]\n\tpath = full\n[submodule]\n\tpath = deps/x\n", "full/a.c": ""})
    assert "the submodule deps/x is empty" in failures.of_configure("error: no x", "", tmp_path)
