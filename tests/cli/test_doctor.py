import re
import shutil

import pytest

from proberlib.probe import gauges
from tests import support


def doctor(*words, **env):
    done = support.command("proberlib", "doctor", *words, env=env)
    assert done.stderr == ""
    findings = [" ".join(text.split()) for text in re.split(r"\n(?=\S)", done.stdout)]
    assert all("cure: " in finding for finding in findings if finding.startswith(("gap", "FAIL")))
    return done.returncode, findings


def about(findings, start):
    [finding] = [finding for finding in findings if finding.startswith(start)]
    return finding


def test_it_names_the_nginx_every_gauge_and_the_mechanism_that_a_run_gets(run):
    status, findings = doctor()
    assert (status, findings[-1][:5]) == (0, "Ready")
    assert about(findings, "ok nginx").endswith(str(support.NGINX))
    assert about(findings, "ok gauges").endswith(", ".join(gauge.path for gauge in gauges.ALL))
    mechanism = run("conn-delta", "--max-memory", "512M").outcomes["outcomes"][0]["memory"]["mechanism"]
    assert any(f"memory limit {mechanism}:" in finding for finding in findings)


@pytest.mark.parametrize(
    ("flags", "cure"), [(("--load", support.LEAKY_ASAN), "no sanitizer"), (("--no-tunables",), "leave out")]
)
def test_an_unreadable_heap_is_a_gap_and_no_failure(flags, cure):
    status, findings = doctor(*flags)
    assert status == 0
    assert re.match(
        f"gap gauges heap_chunks, heap_bytes cannot be read: .*cure: .*{cure}", about(findings, "gap gauges")
    )
    assert "heap_chunks" not in about(findings, "ok gauges")


def test_no_nginx_fails_and_the_rest_is_still_examined(tmp_path):
    status, findings = doctor("--nginx", tmp_path / "none", PATH=str(tmp_path))
    assert (status, findings[-1][:9]) == (1, "Not ready")
    assert "no executable server binary" in about(findings, "FAIL nginx")
    assert "not installed" in about(findings, "gap valgrind")
    assert "not found" in about(findings, "gap bash")


def test_a_module_that_does_not_load_fails_in_the_words_of_nginx(tmp_path):
    (tmp_path / "broken.so").write_text("not a module")
    status, findings = doctor("--load", tmp_path / "broken.so")
    assert status == 1
    assert "dlopen()" in about(findings, "FAIL server")


def test_a_worker_that_does_not_answer_fails():
    status, findings = doctor("--load", support.LEAKY, "--location", "leak crash;")
    assert status == 1
    assert about(findings, "FAIL server")


def test_a_valgrind_that_cannot_start_is_a_gap(tmp_path):
    (tmp_path / "valgrind").write_text("#!/bin/sh\necho 'Fatal error at startup' >&2\nexit 1\n")
    (tmp_path / "valgrind").chmod(0o755)
    (tmp_path / "bash").symlink_to(shutil.which("bash"))
    status, findings = doctor(PATH=str(tmp_path))
    assert status == 0
    assert "Fatal error at startup" in about(findings, "gap valgrind")
