"""The core file that the kernel writes as a worker dies."""

import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import proberlib
from proberlib.probe import procfs
from proberlib.waiting import wait_until
from tests import support
from tests.accounting.hoards import MODULE, account_of, ask_own, hoarder, part_named, write_own_conf


@pytest.fixture
def core(tmp_path):
    """Of a server whose binary and module lie in `tmp_path/bin`."""
    pattern = Path("/proc/sys/kernel/core_pattern").read_text()
    if pattern.startswith(("|", "@", "\n")) or "/" in pattern or resource.getrlimit(resource.RLIMIT_CORE)[1] != -1:
        pytest.skip("this machine limits core files, or keeps them elsewhere")
    for folder in "bin", "cores":
        (tmp_path / folder).mkdir()
    binary, module = (shutil.copy(path, tmp_path / "bin") for path in (support.NGINX, hoarder()))
    main = f"worker_rlimit_core 1000m; working_directory {tmp_path}/cores;"
    write_own_conf(tmp_path, module, main)
    with subprocess.Popen([binary, "-e", "log", "-p", tmp_path, "-c", "nginx.conf"]) as master:
        try:
            worker = ask_own(tmp_path, master.pid, "list?count=5000&size=1000", "lose?count=100&size=16376")
            os.kill(worker, signal.SIGABRT)
            assert wait_until(lambda: not procfs.is_alive(worker), 60)
        finally:
            master.terminate()
    [written] = (tmp_path / "cores").iterdir()
    return written


def test_a_dead_worker_is_accounted_for(core):
    process = account_of(core)
    assert part_named(process, f"held by hoarder_list in {MODULE}").count == pytest.approx(5000, abs=3)
    assert part_named(process, "blocks of 16 KiB that nothing points to").count == pytest.approx(100, abs=3)


def test_its_files_must_be_the_same_builds(core, tmp_path):
    root = tmp_path / "root"
    shutil.copytree(tmp_path / "bin", root / tmp_path.relative_to("/") / "bin")
    shutil.copy(support.LEAKY, tmp_path / "bin" / MODULE)
    process = account_of(core)
    assert (process.parts[0].name, MODULE in process.remarks[-1]) == (f"held by a static variable in {MODULE}", True)

    shutil.copy(support.AB, tmp_path / "bin" / "nginx")
    with pytest.raises(proberlib.ProberError, match="is missing or another build; give --root"):
        account_of(core)
    assert account_of(core, root=root).parts[0].name == f"held by hoarder_list in {MODULE}"


def test_one_that_was_cut_short_is_refused(core):
    os.truncate(core, core.stat().st_size // 2)
    with pytest.raises(proberlib.ProberError, match="was cut short"):
        account_of(core)
