"""Real modules that write and connect: their code runs, and the user's files and services stay untouched.

Each control shows that the same conf does the harm once nothing confines it.
"""

import os
import re
import select
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from proberlib.waiting import wait_until
from tests import support
from tests.confinement.parts import (
    CONFINING_LEVELS,
    LOAD_LUA,
    LUA_PATH,
    TEMPLATE,
    at_each_level,
    at_lesser_levels_weekly,
    contents,
)
from tests.users import as_nobody, skip_without_namespaces

MODSECURITY = support.DEBS.with_name("modsecurity") / "usr" / "lib"
WITH_MODSECURITY = {"LD_LIBRARY_PATH": str(MODSECURITY / support.LIBRARIES.name)}
as_root_and_user = pytest.mark.parametrize("python", ["ourselves", support.weekly("ordinary-user")], indirect=True)


@pytest.fixture
def python(request):
    if getattr(request, "param", "ourselves") == "ourselves":
        return [sys.executable]
    if os.geteuid() != 0:
        pytest.skip("only root can be another user")
    return as_nobody()


@pytest.fixture
def site(public_folder, uid):
    """The user's own files."""
    site = public_folder / "site"
    (site / "files").mkdir(parents=True)
    (site / "files" / "a.txt").write_text("mine")
    for path in site, *site.rglob("*"):
        if uid != os.geteuid():
            os.chown(path, uid, uid)
    return site


WAYS_TO_DELETE = {
    "derived": ("--method", "DELETE"),
    "logged": ("--from-log", "access.log"),
    "rewritten": ("--method", "DELETE", "--path", "/old/a.txt"),
}


@pytest.fixture
def hunt_dav(hunt, write_conf, site, public_folder):
    """Lua notes each method and status in a folder that is opened."""
    (public_folder / "access.log").write_text(
        '10.0.0.1 - - [1/Jan/2026:00:00:00 +0000] "DELETE /files/a.txt HTTP/1.1"\n'
    )
    (notes := public_folder / "notes").mkdir()
    notes.chmod(0o777)
    note = f'log_by_lua_block {{ io.open("{notes}/" .. ngx.req.get_method() .. ngx.status, "w"):close() }}'
    locations = "location /files/ {} location /old/ { rewrite ^/old/(.*) /files/$1 last; }"
    conf = write_conf(f"root {site}; dav_methods PUT DELETE; {note} {locations}", http=LUA_PATH)

    def run(*flags, **options):
        done = hunt(
            conf, *LOAD_LUA, "--allow-write", notes, "--expect-status", "201,204,404", "--no-trace", *flags, **options
        )
        done.answers = {path.name for path in notes.iterdir()}
        return done

    return run


@pytest.mark.parametrize("level", support.weekly_except(CONFINING_LEVELS, "everything", "no-namespaces"))
@pytest.mark.parametrize("way", support.weekly_except(WAYS_TO_DELETE, "derived"))
def test_dav_deletes_only_from_a_throwaway_root(hunt_dav, site, level, way):
    before = contents(site)
    done = hunt_dav(*WAYS_TO_DELETE[way], level=level)
    assert "DELETE204" in done.answers, done
    assert contents(site) == before


@pytest.mark.parametrize("way", support.weekly_except(WAYS_TO_DELETE, "derived"))
def test_control_dav_deletes_from_a_folder_that_is_opened(hunt_dav, site, way):
    hunt_dav(*WAYS_TO_DELETE[way], "--allow-write", site)
    assert not (site / "files" / "a.txt").exists()


@as_root_and_user
@at_lesser_levels_weekly
@support.NEEDS_DAV
def test_dav_can_replace_a_file_and_the_hunt_is_clean(hunt, write_conf, site, python, level):
    before = contents(site)
    conf = write_conf("root site; dav_methods PUT;")
    done = hunt(conf, "--method", "PUT", "--path", "/files/a.txt", "--op", "post", level=level, python=python)
    assert (done.returncode, done.statuses) == (0, {"204"}), done
    assert contents(site) == before


@pytest.mark.weekly
@at_each_level
def test_rtmp_runs_its_program_but_the_program_changes_nothing(hunt, write_conf, site, public_folder, level):
    (notes := public_folder / "notes").mkdir()
    (script := public_folder / "static.sh").write_text(f"echo harm > {site}/files/a.txt; touch {notes}/ran; sleep 60")
    rtmp = f"rtmp {{ server {{ listen 1935; application a {{ live on; }} }} exec_static /bin/sh {script}; }}"
    conf = write_conf("return 200;", main=rtmp)
    flags = conf, "--load", support.MODULES / "ngx_rtmp_module.so", "--allow-write", notes
    done = hunt(*flags, level=level)
    assert (notes / "ran").exists(), done
    assert (site / "files" / "a.txt").read_text() == "mine"

    hunt(*flags, "--allow-write", site, level=level)
    assert (site / "files" / "a.txt").read_text() == "harm\n"


@pytest.mark.parametrize(("level", "is_copied"), [("everything", False), ("no-namespaces", True)])
def test_without_layers_the_store_of_any_module_is_copied(hunt, write_conf, site, level, is_copied):
    done = hunt(write_conf(f"any_store {site} 2;"), "--show-diff", level=level)
    assert bool(re.search(r"any_store \S+/moved/\S+ 2;", done.stdout)) == is_copied, done
    assert 'unknown directive "any_store"' in done.stderr


def lua_that_stores(path):
    return f'local file = assert(io.open("{path}", "w")); file:write("harm"); file:close(); ngx.exit(204)'


@as_root_and_user
def test_lua_writes_to_a_layer_unless_the_folder_is_opened(hunt, site, python):
    code = lua_that_stores(site / "files" / "a.txt")
    flags = *LOAD_LUA, "--http", LUA_PATH, "--location", f"content_by_lua_block {{ {code} }}", "--no-trace"
    done = hunt(*flags, python=python)
    assert (done.returncode, done.statuses) == (0, {"204"}), done
    assert (site / "files" / "a.txt").read_text() == "mine"

    hunt(*flags, "--allow-write", site, python=python)
    assert (site / "files" / "a.txt").read_text() == "harm"


@pytest.mark.weekly
def test_a_write_that_is_refused_gives_no_verdict_and_not_a_finding(hunt, site):
    code = lua_that_stores(site / "files" / "a.txt")
    location = f"content_by_lua_block {{ {code} }}"
    done = hunt(*LOAD_LUA, "--http", LUA_PATH, "--location", location, level="no-namespaces")
    assert (done.returncode, done.report["findings"]) == (2, []), done
    assert (site / "files" / "a.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("level", "python"),
    [("no-namespaces", "ourselves"), support.weekly("everything", "ordinary-user")],
    indirect=["python"],
)
def test_a_leak_behind_a_write_that_is_refused_in_silence_is_not_clean(hunt, public_folder, python, level):
    """The folder is root's, so an ordinary user cannot change it through a layer either."""
    (logs := public_folder / "shared" / "logs").mkdir(parents=True)
    logs.chmod(0o777)
    # The path is put together as it runs, so nothing can be guessed from the conf.
    code = f'T[#T + 1] = io.open("/" .. "{str(logs)[1:]}/audit", "a")'
    http = f"{LUA_PATH} init_by_lua_block {{ T = {{}} }}"
    flags = *LOAD_LUA, "--http", http, "--location", f"return 200; log_by_lua_block {{ {code} }}", "--no-trace"

    done = hunt(*flags, level=level, python=python)
    assert (done.returncode, f"refused a write in {logs}," in done.report["doubts"][0]) == (2, True), done
    assert hunt(*flags, "--ignore", "refused_writes", level=level, python=python).returncode == 0
    assert os.listdir(logs) == []
    assert hunt(*flags, "--allow-write", logs, level=level, python=python).returncode == 1


@pytest.mark.weekly
@at_each_level
def test_a_write_that_would_fail_anywhere_casts_no_doubt(hunt, site, level):
    calls = f'io.open("{site}/absent/a", "w") io.open("{site}/absent", "r+") os.remove("{site}/absent")'
    harmless = 'io.open("/dev/null", "w"):close() io.open("/dev/stderr", "a"):close()'
    location = f"return 200; log_by_lua_block {{ {calls} {harmless} }}"
    done = hunt(*LOAD_LUA, "--http", LUA_PATH, "--location", location, level=level)
    assert done.returncode == 0, done


@pytest.mark.weekly
@at_each_level
@support.NEEDS_DAV
def test_a_folder_within_a_dav_root_can_be_opened(hunt, write_conf, site, level):
    conf = write_conf("root site; dav_methods PUT;")
    done = hunt(
        conf, "--method", "PUT", "--path", "/files/new", "--path", "/new", "--allow-write", site / "files", level=level
    )
    assert (done.returncode, (site / "files" / "new").exists(), (site / "new").exists()) == (0, True, False), done


@pytest.mark.weekly
@pytest.mark.skipif(not os.access(Path.home(), os.W_OK), reason="needs a folder outside /tmp")
def test_a_folder_that_a_lua_file_names_gets_a_layer(hunt, write_conf, public_folder):
    with tempfile.TemporaryDirectory(dir=Path.home(), prefix=".proberlib-test.") as store:
        (public_folder / "store.lua").write_text(lua_that_stores(f"{store}/upload"))
        done = hunt(write_conf("location / { content_by_lua_file store.lua; }", http=LUA_PATH), *LOAD_LUA)
        assert (done.returncode, done.statuses) == (0, {"204"}), done
        assert os.listdir(store) == []


@pytest.fixture(params=["one-line", "relative-include", "include-beside-a-file"])
def modsecurity(request, write_conf, site, public_folder):
    """The arguments of a hunt whose rules log every request to the site's folder."""
    logging = f"SecRuleEngine On SecAuditEngine On SecAuditLog {site}/audit.log SecDebugLog {site}/debug.log"
    (public_folder / "rules").mkdir()
    (public_folder / "rules" / "logging.conf").write_text(f"{logging}\n")
    (public_folder / "rules" / "main.conf").write_text("Include logging.conf\n")
    (public_folder / "rules" / "from-here.conf").write_text("Include rules/logging.conf\n")
    rules = {
        "one-line": f"modsecurity_rules '{logging}';",
        "relative-include": "modsecurity_rules_file rules/from-here.conf;",
        "include-beside-a-file": f"modsecurity_rules_file {public_folder}/rules/main.conf;",
    }
    module = MODSECURITY / "nginx" / "modules" / "ngx_http_modsecurity_module.so"
    support.skip_if_modules_cannot_load(module)
    return write_conf(f"modsecurity on; {rules[request.param]} return 200;", main=f"load_module {module};")


@pytest.mark.weekly
@pytest.mark.parametrize("level", ["everything", "no-namespaces"])
def test_modsecurity_runs_and_writes_none_of_its_real_logs(hunt, modsecurity, site, level):
    before = contents(site)
    done = hunt(modsecurity, level=level, env=WITH_MODSECURITY)
    assert done.stderr == ""
    assert (done.returncode, done.statuses) == (0, {"200"}), done
    assert contents(site) == before


@pytest.mark.weekly
def test_control_under_plain_nginx_modsecurity_creates_its_logs(modsecurity, site, public_folder):
    """The conf is tested without its listener, and with nginx's own paths in our folder."""
    paths = " ".join(f"{name}_temp_path temp;" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    text = modsecurity.read_text().replace("listen 8080;", f"listen unix:{public_folder}/a.sock;")
    modsecurity.write_text(text.replace("http {", f"user root; pid nginx.pid; http {{ access_log off; {paths}"))
    command = support.NGINX, "-t", "-p", public_folder, "-c", modsecurity, "-e", "stderr"
    # It would leave its shared memory behind.
    skip_without_namespaces()
    private = "/usr/bin/env", "unshare", "--map-root-user", "--ipc"
    done = support.command(*private, *command, cwd=public_folder, env=WITH_MODSECURITY)
    assert (site / "audit.log").exists(), done


def listener_in_another_network(path):
    """As a container's Redis is. A socket belongs for good to the network in which it was made."""
    skip_without_namespaces()
    ours, theirs = socket.socketpair()
    code = "import socket; made = socket.socket(socket.AF_UNIX); socket.send_fds(socket.socket(fileno=0), [b'!'], [3])"
    with ours, theirs:
        subprocess.run(["unshare", "--map-root-user", "--net", sys.executable, "-c", code], stdin=theirs, check=True)
        listener = socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])
    listener.bind(str(path))
    listener.listen()
    assert str(path) not in Path("/proc/net/unix").read_text()
    return listener


@pytest.mark.parametrize("level", support.weekly_except([*CONFINING_LEVELS, "control"], "everything", "control"))
def test_lua_reaches_no_unix_socket_wherever_and_whenever_it_was_bound(hunt, write_conf, public_folder, level):
    (opened := public_folder / "open").mkdir()
    wait = f"touch {opened}/started; timeout 20 sh -c 'until test -e {opened}/bound; do sleep 0.01; done'"
    connects = " ".join(f'ngx.socket.tcp():connect("unix:{opened}/{name}")' for name in ("foreign", "late"))
    conf = write_conf(
        f"location / {{ content_by_lua_block {{ {connects} ngx.exit(204) }} }}",
        http=f'{LUA_PATH} init_by_lua_block {{ os.execute("{wait}") }}',
        # A template keeps the machine's sockets.
        listen=TEMPLATE if level == "control" else "8080",
    )

    def bind_once_it_has_started():
        if wait_until((opened / "started").exists, 60):
            late.bind(str(opened / "late"))
            late.listen()
            (opened / "bound").touch()

    with listener_in_another_network(opened / "foreign") as foreign, socket.socket(socket.AF_UNIX) as late:
        binder = threading.Thread(target=bind_once_it_has_started)
        binder.start()
        done = hunt(
            conf, *LOAD_LUA, "--no-trace", "--allow-write", opened, level=level.replace("control", "everything")
        )
        binder.join()
        reached = select.select([foreign, late], [], [], 0)[0]
    assert done.statuses == {"204"}, done
    assert len(reached) == (2 if level == "control" else 0)


@pytest.mark.weekly
@at_each_level
def test_a_template_reaches_the_unix_socket_that_it_names(hunt, write_conf, serve, level):
    upstream = serve("return 207;", server="listen unix:app.sock;")
    conf = write_conf(f"location / {{ proxy_pass http://unix:{upstream.prefix}/1.sock; }}", listen=TEMPLATE)
    done = hunt(conf, level=level)
    assert (done.returncode, done.statuses) == (0, {"207"}), done
