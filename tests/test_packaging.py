"""Installs as a user would, into a fresh venv that is never activated. The weekly test needs the package index."""

import os
import shutil
import sys
import sysconfig
import zipfile

import pytest

from tests import support

pytestmark = pytest.mark.timeout(600)


def check(*argv, cwd):
    done = support.command(*argv, cwd=cwd, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree, so that no build leaves anything in it or finds anything stale."""
    made = [line.strip("/") for line in (support.ROOT / ".gitignore").read_text().split()]
    return shutil.copytree(
        support.ROOT, tmp_path / "source", symlinks=True, ignore=shutil.ignore_patterns(".git", *made)
    )


def data_files(package):
    """Each file, and whether it may be executed."""
    paths = [os.path.join(folder, name) for folder, _, names in os.walk(package, followlinks=True) for name in names]
    return {os.path.relpath(path, package): os.access(path, os.X_OK) for path in paths if "__pycache__" not in path}


def install(requirement, source, folder, *, borrows_dependencies):
    """Returns the words that run the installed command in a bare environment."""
    venv = folder / "a venv"
    check(sys.executable, "-m", "venv", "--without-pip", venv, cwd=folder)
    flags = ["--quiet", "--no-compile", *(["--no-deps"] if borrows_dependencies else [])]
    check(sys.executable, "-m", "pip", "--python", venv, "install", *flags, requirement, cwd=folder)
    [installed] = venv.glob("lib/python*/site-packages/proberlib")
    if borrows_dependencies:
        installed.with_name("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert data_files(installed) == data_files(source / "proberlib")
    assert {"py.typed", "scenario/compat/lib.sh", "server/nginx.supp"} <= set(data_files(installed))
    shutil.rmtree(source)
    return "/usr/bin/env", "-i", "PATH=/usr/bin:/bin", f"PROBER_NGINX={support.NGINX}", venv / "bin" / "proberlib"


def run_a_shell_driver(bare, folder):
    """It needs its execute bit, lib.sh and the helpers."""
    assert '# slope: "cycle_used"' in check(*bare, "run", "rss-slope", cwd=folder)


def use_all_that_needs_data_files(bare, folder):
    run_a_shell_driver(bare, folder)
    assert "ok 6 - the same worker is back at its baseline" in check(*bare, "run", "fd-starve", cwd=folder)
    check(*bare, "hunt", "--location", support.OK, "--op", "get", "--html", "hunt.html", cwd=folder)
    assert "</html>" in (folder / "hunt.html").read_text()
    if not support.OTHER_NGINX:
        (folder / "t").mkdir()
        blocks = "=== a\n--- config\nlocation /t { leak malloc; }\n--- request\nGET /t\n"
        (folder / "t" / "a.t").write_text(f"use Test::Nginx::Socket;\nrun_tests();\n__DATA__\n{blocks}")
        flags = ("--load", support.LEAKY, "--settle", "50", "--accept", "leaky_lose_block", "--allow-unisolated")
        assert "leaky_lose_block      memory.c:" in check(*bare, "hunt", "t", *flags, cwd=folder)


@pytest.mark.parametrize("use", [run_a_shell_driver, support.weekly(use_all_that_needs_data_files)])
def test_a_wheel_built_from_the_sdist(source, tmp_path, use):
    check(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", source, cwd=tmp_path)
    [wheel] = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name.partition("/")[0].partition("-")[0] for name in archive.namelist()} == {"proberlib"}
    use(install(wheel, source, tmp_path, borrows_dependencies=True), tmp_path)


@pytest.mark.weekly
@support.needs("git")
def test_a_git_url(source, tmp_path):
    """pip builds this wheel straight from the tree, and fetches the dependencies."""
    git = ("/usr/bin/env", "-i", shutil.which("git"), "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for words in (("init",), ("add", "--all"), ("commit", "--message", "The working tree")):
        check(*git, *words, cwd=source)
    bare = install(f"git+{source.as_uri()}", source, tmp_path, borrows_dependencies=False)
    use_all_that_needs_data_files(bare, tmp_path)
