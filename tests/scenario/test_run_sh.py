"""bin/run.sh: one conf and some rule files, with no scenario folder."""

import shutil

import pytest

from tests import support
from tests.scenario.drivers import RULE, assert_bailed


@pytest.fixture
def run_sh(tmp_path):
    for name, text in {"conf/prober.conf": support.conf(), "rules/b.rule": RULE, "rules/a.rule": RULE}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    def run(*words, **env):
        done = support.command(support.ROOT / "bin/run.sh", *words, env=env, cwd=tmp_path)
        return support.Run(done.returncode, done.stdout, done.stderr, tmp_path / "prober.out")

    return run


def test_with_no_arguments_it_runs_the_default_files_on_the_nginx_in_the_path(run_sh, tmp_path, monkeypatch):
    # A scenario's files mean nothing here, though a project's root may hold some by those names.
    support.write_scenario(tmp_path, {"nginx.conf": "bogus;", "env": "exit 1", "driver.sh": "exit 1"})
    monkeypatch.setenv("PATH", str(support.NGINX.parent), prepend=":")
    done = run_sh(PROBER_NGINX="")
    lines = [line[:4] for line in done.stdout.splitlines()]
    assert (done.returncode, lines, "warning" in done.stderr) == (0, ["1..2", "ok 1", "ok 2"], False), done


@pytest.mark.weekly
@support.NEEDS_A_COPY
def test_the_words_name_a_build_and_the_variables_name_the_files(run_sh, tmp_path):
    objs = tmp_path / ".build/angie-1.12.0/objs"
    objs.mkdir(parents=True)
    shutil.copy(support.NGINX, objs / "angie")
    (tmp_path / "my.conf").write_text(support.conf("return 200 @BUILD_OBJS@;"))
    (tmp_path / "my rules").mkdir()
    (tmp_path / "my rules/x.case").write_text(f"{RULE}\nexpect body~{objs}\n".replace("\n\n", "\n"))
    names = {"PROBER_NGINX": "", "PROBER_RULES": "my rules/*.case"}
    assert run_sh("angie", "1.12.0", PROBER_CONF="my.conf", **names).returncode == 0
    other = run_sh("angie", "1.12.0", **names)
    assert (other.returncode, other.red) == (1, [1]), other


@pytest.mark.weekly
def test_a_gate_fails_rules_that_pass(run_sh, tmp_path):
    (tmp_path / "conf/prober.conf").write_text(support.conf("leak alert;"))
    done = run_sh("--load", support.LEAKY)
    assert (done.returncode, "ok 2" in done.stdout, "planted alert" in done.stdout) == (1, True, True), done
    assert run_sh("--load", support.LEAKY, PROBER_ALLOW_LOG="planted").returncode == 0


@pytest.mark.weekly
def test_what_is_missing_or_wrong_is_named(run_sh, tmp_path):
    assert_bailed(run_sh(PROBER_CONF="absent.conf"), "absent.conf")
    assert_bailed(run_sh(PROBER_RULES="absent/*.rule"), "absent/*.rule")
    (tmp_path / "rules/a.rule").write_text("nonsense")
    assert run_sh().returncode == 2
