"""The heap gauges on a real glibc 2.34, which puts its tunables before the first chunk. `ci/weekly` runs this."""

import shutil

import proberlib
from proberlib.probe import procfs
from tests import support

PREFIX = support.ROOT / ".cache" / "conda" / "old-glibc"


def test_a_healthy_server_is_clean_and_a_real_leak_is_found(tmp_path):
    [libraries] = PREFIX.glob("*/sysroot/lib64")
    nginx = shutil.copy(PREFIX / "sbin" / "nginx", tmp_path)
    patch = ("--set-interpreter", libraries / "ld-linux-x86-64.so.2", "--force-rpath", "--set-rpath")
    support.command(PREFIX / "bin" / "patchelf", *patch, f"{libraries}:{PREFIX}/lib", nginx, check=True)

    with proberlib.Server.start(nginx=nginx, location=r"location ~ \.php$ { return 204; } return 200;") as server:
        assert any(one.path.startswith(str(PREFIX)) and "/libc" in one.path for one in procfs.mappings(server.pid))
        assert proberlib.hunt(server).not_measured == {}
        [finding] = proberlib.hunt(server, "reload", check=False).findings
    assert (finding.gauge, finding.per_op) == ("heap_chunks", 1)
