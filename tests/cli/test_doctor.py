import os
import re
import shutil

import pytest

from proberlib.probe import gauges
from tests import support, warm


def doctor(*words, cwd=None, **env):
    done = warm.proberlib("doctor", *words, env=env, cwd=cwd)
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


@pytest.mark.weekly
def test_an_unreadable_heap_is_a_gap_and_no_failure():
    status, findings = doctor("--no-tunables")
    assert status == 0
    gap = about(findings, "gap gauges")
    assert re.match("gap gauges heap_chunks, heap_bytes cannot be read: .*cure: .*leave out", gap)
    assert " heap_chunks" not in about(findings, "ok gauges")


def test_no_nginx_fails_and_the_rest_is_still_examined(tmp_path):
    status, findings = doctor("--nginx", tmp_path / "none", PATH=str(tmp_path))
    assert (status, findings[-1][:9]) == (1, "Not ready")
    assert "no executable server binary" in about(findings, "FAIL nginx")
    assert "not installed" in about(findings, "gap valgrind")
    assert "not found" in about(findings, "gap bash")


@pytest.mark.weekly
def test_a_module_that_does_not_load_fails_in_the_words_of_nginx(tmp_path):
    (tmp_path / "broken.so").write_text("not a module")
    status, findings = doctor("--load", tmp_path / "broken.so")
    assert status == 1
    assert "dlopen()" in about(findings, "FAIL server")


def test_a_worker_that_does_not_answer_fails():
    status, findings = doctor("--load", support.LEAKY, "--location", "leak crash;")
    assert status == 1
    assert about(findings, "FAIL server")


@pytest.mark.weekly
def test_a_valgrind_that_cannot_start_is_a_gap(tmp_path):
    (tmp_path / "valgrind").write_text("#!/bin/sh\necho 'Fatal error at startup' >&2\nexit 1\n")
    (tmp_path / "valgrind").chmod(0o755)
    (tmp_path / "bash").symlink_to(shutil.which("bash"))
    status, findings = doctor(PATH=str(tmp_path))
    assert status == 0
    assert "Fatal error at startup" in about(findings, "gap valgrind")


def cure(findings):
    """That of the one trouble which the test made; this host may lack a cgroup, namespaces or valgrind besides."""
    of_the_host = "gap (memory|confinement|valgrind not inst)"
    [trouble] = [text for text in findings if "cure: " in text and not re.match(of_the_host, text)]
    return trouble.partition("cure: ")[2]


def patched(source, folder, old, new):
    data = source.read_bytes()
    assert old in data
    (folder / source.name).write_bytes(data.replace(old, new))
    (folder / source.name).chmod(0o755)
    return folder / source.name


ZONE = "limit_req_zone $uri zone=z:64k rate=1r/s;"


@pytest.mark.weekly
@pytest.mark.parametrize(
    ("flags", "env", "says", "cured"),
    [
        ((), {"PROBER_NGINX": "", "PROBER_ROOT": "/nowhere"}, "PROBER_ROOT", ("--nginx", support.NGINX)),
        ((), {"PROBER_NGINX": "/bin/true"}, "--nginx, which beats", ("--nginx", support.NGINX)),
        (("--load", support.LEAKY.name), {}, "the module's path", ("--load", support.LEAKY)),
        (("--location", "leak none;"), {}, "--load the module", ("--location", "leak none;", "--load", support.LEAKY)),
        (("--location", ZONE), {}, "to --http", ("--http", ZONE)),
        (("--location", "return 444;"), {}, "a --location that answers", ("--location", "return 204;")),
    ],
)
def test_following_the_cure_mends_the_failure(flags, env, says, cured):
    status, findings = doctor(*flags, **env)
    assert (status, says in cure(findings)) == (1, True), findings
    assert doctor(*cured, **env)[0] == 0


@pytest.mark.weekly
def test_a_module_that_needs_another_is_told_to_load_it_first():
    (ndk, lua), libraries = support.LUA["load"], support.LUA["env"]
    assert "first --load" in cure(doctor("--load", lua, **libraries)[1])
    assert doctor("--load", ndk, "--load", lua, "--http", support.LUA["http"], **libraries)[0] == 0


@pytest.mark.weekly
def test_a_missing_library_is_cured_by_its_folder(tmp_path):
    library = re.search(r"libz\.so\.1 => (\S+)", support.command(shutil.which("ldd"), support.NGINX).stdout)[1]
    support.skip_if_modules_cannot_load(library)
    nginx = patched(support.NGINX, tmp_path, b"libz.so.1", b"libq.so.1")
    assert "LD_LIBRARY_PATH" in cure(doctor("--nginx", nginx)[1])
    (tmp_path / "libq.so.1").symlink_to(library)
    assert doctor("--nginx", nginx, LD_LIBRARY_PATH=str(tmp_path))[0] == 0


@pytest.mark.weekly
def test_a_module_of_another_build_gets_the_cure_for_its_own_mismatch(tmp_path):
    signature = re.search(rb"8,4,8,[01]+", support.LEAKY.read_bytes())[0]
    other = patched(support.LEAKY, tmp_path, signature, b"4" + signature[1:])
    assert "configure arguments" in cure(doctor("--load", other)[1])
    other = patched(support.LEAKY, tmp_path, (1022001).to_bytes(8, "little"), (1022002).to_bytes(8, "little"))
    assert "this very nginx version" in cure(doctor("--load", other)[1])


@pytest.mark.weekly
def test_tunables_that_setup_cfg_turned_off(tmp_path):
    (tmp_path / "setup.cfg").write_text("[proberlib]\ntunables = 0\n")
    assert "setup.cfg" in cure(doctor(cwd=tmp_path)[1])


@pytest.mark.weekly
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another group")
@support.NEEDS_A_COPY
def test_a_binary_that_gains_privileges_is_cured_by_a_plain_copy(tmp_path):
    if os.statvfs(tmp_path).f_flag & os.ST_NOSUID:
        pytest.skip("setgid has no effect here")
    nginx = shutil.copy(support.NGINX, tmp_path / "setgid")
    os.chown(nginx, 0, 65534)
    os.chmod(nginx, 0o2750)
    command = cure(doctor("--nginx", nginx)[1]).rpartition(": ")[2]
    support.command("/bin/sh", "-c", command, cwd=tmp_path, check=True)
    assert "cannot be read" not in " ".join(doctor("--nginx", tmp_path / "plain-nginx")[1])


@pytest.mark.weekly
@support.needs("valgrind")
def test_a_valgrind_with_a_bad_option_needs_no_package():
    assert "VALGRIND_OPTS" in cure(doctor(VALGRIND_OPTS="--no-such")[1])
