import re
import socket
import subprocess

import pytest

from proberlib.waiting import wait_until
from tests import support

FILES = ("-script", "backend", "-portfile", "port", "-journal", "journal", "-errfile", "errors")
JOURNAL = """\
{"ev":"listen","port":PORT}
{"ev":"accept","conn":1,"t_ms":T}
{"ev":"cmd","conn":1,"n":1,"cmd":"get","args":["slow"]}
{"ev":"fault","conn":1,"on":"get","nth":1,"action":"drip","applied":true}
{"ev":"send","conn":1,"n":1}
{"ev":"close","conn":1,"by":"shutdown","cmds":1}
{"ev":"summary","accepts":1,"conns_max":1,"cmds":1}
"""


def test_the_journal_is_flushed_as_it_goes_and_sigterm_ends_it(tmp_path):
    (tmp_path / "backend").write_text("proto memcached\nseed slow value\nfault on=get:1 action=drip bytes=1 ms=600000")
    (port := tmp_path / "port").touch()
    with subprocess.Popen([support.SCRIPTS / "prober_fakesrv", *FILES], cwd=tmp_path, stdout=subprocess.PIPE) as server:
        try:
            with socket.create_connection(("127.0.0.1", int(wait_until(port.read_text, 60)))) as sock:
                sock.sendall(b"get slow\r\n")
                assert sock.recv(10) == b"V"
                assert '"ev":"send"' in (tmp_path / "journal").read_text()
                server.terminate()
                assert (server.wait(60), server.stdout.read()) == (0, b"")
        finally:
            server.kill()
    journal = re.sub(r'(?<="t_ms":)\d+', "T", (tmp_path / "journal").read_text())
    assert journal == JOURNAL.replace("PORT", port.read_text().strip())
    assert (tmp_path / "errors").read_text() == ""


@pytest.mark.parametrize(
    ("script", "flags", "status", "message"),
    [
        ("proto htpp", [], 2, 'backend:1: unknown protocol "htpp"; the nearest is "http"'),
        ("proto http", ["-listen", ":80"], 2, "-listen takes HOST:PORT, not ':80'"),
        ("proto http", ["-journal", "/dev/full"], 1, "No space left on device"),
    ],
)
def test_what_keeps_it_from_serving_goes_to_the_error_file(tmp_path, script, flags, status, message):
    (tmp_path / "backend").write_text(script)
    done = support.command("prober_fakesrv", *FILES, *flags, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (status, "", "")
    [line] = (tmp_path / "errors").read_text().splitlines()
    assert message in line and not (tmp_path / "port").exists()
