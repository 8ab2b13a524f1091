"""A conf that names no paths works on a distribution's nginx and stays in its prefix, whoever runs it."""

import os
import re
import sys

import pytest

from tests import support
from tests.scenario.drivers import assert_held, asserting, noted

BARE_CONF = """\
daemon off;
events {}
http {
    server {
        listen 127.0.0.1:@PORT@;
        client_body_in_file_only on;
        location = /__probe { @PROBE@ }
        location = /inner { return 200 ok; }
        location / { proxy_pass http://127.0.0.1:@PORT@/inner; }
    }
}
"""
DRIVER = r"""
    echo "# prefix=$PROBER_PREFIX"
    exec 3<>"/dev/tcp/127.0.0.1/$PROBER_RESOLVED_PORT"
    printf 'POST / HTTP/1.0\r\nContent-Length: 4\r\n\r\nbody' >&3
    is "$(tail -n1 <&3) $(cat "$PROBER_PREFIX"/client_body_temp/*)" "ok body"
    exec 3<&-
    prober_signal_wait HUP "$PROBER_SERVER_PID" $AT 5000
    prober_drain_wait "$PROBER_SERVER_PID" 1 5000
    prober_slope_check $AT cycle_used / 2 5 0
    mkdir -p "$PROBER_PREFIX/locked/inner" && chmod 0 "$PROBER_PREFIX/locked"
"""
_WRITES = re.compile(r'^(?:mkdir|chown|chmod|unlink|rename|creat|open(?=.*O_(?:WRONLY|RDWR)))\w*\([^"]*"([^"]*)"', re.M)


def run_bare_conf(command, folder, conf=BARE_CONF):
    support.write_scenario(folder / "case", {"nginx.conf": conf, "driver.sh": asserting(DRIVER)})
    result = support.command("/usr/bin/env", *command, "-m", "proberlib", "run", "case", cwd=folder)
    assert_held(result)
    return result


@pytest.mark.weekly
def test_it_runs_and_leaves_only_its_output(python, public_folder):
    result = run_bare_conf(python, public_folder)
    assert not os.path.exists(noted(result, "prefix"))
    assert (public_folder / "prober.out/logs/case.error.log").is_file()


def written_by_nginx(python, folder, conf):
    trace = ["strace", "-ff", "--seccomp-bpf", "-e", "trace=%file,listen,accept4", "-o", folder / "trace"]
    prefix = noted(run_bare_conf([*trace, *python], folder, conf), "prefix")
    traces = [path.read_text() for path in folder.glob("trace.*")]
    of_nginx = [text for text in traces if re.search(r'^execve\("[^"]*/nginx"|^accept4\(.*AF_INET', text, re.M)]
    paths = {path for text in of_nginx for path in _WRITES.findall(text)}
    assert f"{prefix}/logs/access.log" in paths and any("client_body_temp/" in path for path in paths)
    return {path for path in paths if not path.startswith(f"{prefix}/")}


@support.needs("strace")
@pytest.mark.parametrize(
    "python", ["ourselves", support.weekly("root-in-a-container"), support.weekly("ordinary-user")], indirect=True
)
def test_nginx_writes_nothing_outside_its_prefix(python, public_folder):
    assert written_by_nginx(python, public_folder, BARE_CONF) == set()


@support.needs("strace")
def test_a_write_outside_the_prefix_would_be_seen(public_folder):
    outside = f"{public_folder}/nginx.pid"
    assert written_by_nginx([sys.executable], public_folder, f"pid {outside};\n{BARE_CONF}") == {outside}
