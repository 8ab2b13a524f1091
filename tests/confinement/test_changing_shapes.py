"""A shape that could change something goes only where nothing of the user's can be changed."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import proberlib
from tests import support, warm

DAV = "dav_methods PUT DELETE MKCOL COPY MOVE; create_full_put_path on;"
SHAPES = ("plain", "head", "put", "delete", "mkcol", "purge")
QUICK = ("--ops", "20", "--settle", "60")
CHANGING = ["put", "delete", "mkcol", "purge"]


class _Recorder(BaseHTTPRequestHandler):
    def __getattr__(self, name):
        if not name.startswith("do_"):
            raise AttributeError(name)
        return self._answer

    def _answer(self):
        self.server.methods.add(self.command)
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n")


@pytest.fixture
def upstream():
    """It stands for a real application of the user's."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Recorder) as server:
        server.methods = set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def site(tmp_path):
    (folder := tmp_path / "site").mkdir()
    folder.chmod(0o777)
    for name in ("index.html", "proberlib.txt"):
        (folder / name).write_text("mine")
    return folder


def is_untouched(site):
    return {path.name: path.read_text() for path in site.iterdir()} == {"index.html": "mine", "proberlib.txt": "mine"}


def hunt(tmp_path, *flags, env=None):
    flags = (*flags, "--shape", ",".join(SHAPES), "--json", tmp_path / "r.json")
    done = warm.proberlib("hunt", *flags, env=env)
    return done, json.loads((tmp_path / "r.json").read_text())


def left_out(report):
    return [shape for skipped in report["not_run"] for shape in skipped.get("shapes", ())]


@support.NEEDS_DAV
def test_dav_really_runs_and_changes_no_file(tmp_path, site):
    done, report = hunt(tmp_path, "--location", f"root {site}; {DAV}")
    assert (done.returncode, left_out(report), is_untouched(site)) == (0, [], True), done.stdout
    assert {"201", "204"} <= set(report["operations"][-1]["statuses"])


@support.NEEDS_DAV
def test_none_goes_to_a_folder_that_is_open_for_real(tmp_path, site):
    done, report = hunt(tmp_path, "--location", f"root {site}; {DAV}", "--allow-write", site)
    assert (done.returncode, left_out(report), is_untouched(site)) == (0, CHANGING, True), done.stdout


@pytest.mark.parametrize(
    "location",
    [
        "proxy_pass http://127.0.0.1:PORT;",
        "set $a 127.0.0.1:PORT; proxy_pass http://$a;",
        "proxy_pass http://app;",
    ],
)
def test_none_goes_through_a_templates_own_upstream(tmp_path, upstream, location):
    conf = support.conf(location, http="upstream app { server 127.0.0.1:PORT; }" if "app" in location else "")
    (tmp_path / "a.conf").write_text(conf.replace(":PORT", f":{upstream.server_port}"))
    done, report = hunt(tmp_path, tmp_path / "a.conf")
    assert (done.returncode, left_out(report), upstream.methods) == (0, CHANGING, {"GET", "HEAD"}), done.stdout


def test_nor_does_a_body_of_our_invention(tmp_path, upstream):
    location = f"proxy_pass http://127.0.0.1:{upstream.server_port};"
    done = warm.proberlib("hunt", "--location", location, "--shape", "plain,body-chunked,json", *QUICK)
    assert (upstream.methods, "Shapes left out: body-chunked, json" in done.stdout) == ({"GET"}, True), done.stdout
    assert "Does not apply: the check for broken replies: the proxy_pass" in done.stdout


@pytest.mark.parametrize(
    ("shapes", "methods"),
    [(("--shape", ",".join(SHAPES)), {"GET", "HEAD"}), support.weekly((), {"GET", "HEAD", "OPTIONS", "PROPFIND"})],
    ids=["some-shapes", "every-shape"],
)
def test_nor_through_a_socket_that_a_script_opens(tmp_path, upstream, shapes, methods):
    lua = f"""
        local socket = ngx.socket.tcp()
        if socket:connect("127.0.0.1", {upstream.server_port}) then
            socket:send(ngx.req.get_method() .. " / HTTP/1.0\\r\\n\\r\\n")
            socket:receive()
            return ngx.say("ok")
        end
        ngx.exit(502)
    """
    loads = [word for module in support.LUA["load"] for word in ("--load", module)]
    flags = (*loads, "--http", support.LUA["http"], "--location", f"content_by_lua_block {{ {lua} }}")
    done = warm.proberlib("hunt", *flags, "--op", "variety", *shapes, *QUICK, env=support.LUA["env"])
    assert (done.returncode, upstream.methods) == (0, methods), done.stdout
    assert "Not exercised: variety / " in done.stdout


@support.NEEDS_DAV
def test_none_goes_to_a_server_in_python(serve, site):
    server = serve(f"root {site}; {DAV}")
    report = proberlib.hunt(server, "variety", shape=SHAPES)
    assert [skipped.shapes for skipped in report.not_run if skipped.shapes] == [tuple(CHANGING)]
    assert is_untouched(site)
    # The control: the server would have done it.
    assert server.request("DELETE", "/proberlib.txt").status == 204
