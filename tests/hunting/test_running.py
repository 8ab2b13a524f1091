"""`proberlib hunt PID`: the binary, modules, prefix and conf are those of a running nginx, which is only read."""

import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from proberlib.conf.links import under
from proberlib.probe import procfs
from proberlib.probe.launch import Started
from proberlib.process.confinement import Confinement
from proberlib.server import container, sources
from proberlib.waiting import wait_until
from tests import support
from tests.conf.confs import write_files

QUICK = ("--op", "get", "--ops", "20", "--settle", "60")
NO_NGINX = {"PROBER_NGINX": "/nowhere/nginx"}
TEMP_PATHS = " ".join(f"{name}_temp_path logs;" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))

pytestmark = support.NEEDS_MODULES


@contextmanager
def running(*argv, **options):
    """Gives the master's pid, once it has a worker and both rest."""
    with subprocess.Popen([str(word) for word in argv], **options) as process:

        def resting_master():
            assert process.poll() is None
            family = [process.pid, *procfs.children(process.pid)]
            masters = [pid for pid in family if procfs.role_by_title(pid) == "master" and procfs.workers_of(pid)]
            return masters and procfs.are_at_rest([masters[0], *procfs.workers_of(masters[0])]) and masters[0]

        try:
            yield wait_until(resting_master, 60)
        finally:
            for member in psutil.Process(process.pid).children(recursive=True):
                member.kill()
            process.kill()


def traces(master, folder):
    """A signal or a request would wake one of its processes."""
    switches = [procfs.status(pid).switches for pid in (master, *procfs.children(master))]
    return switches, {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


def may_read(pid):
    try:
        Path(f"/proc/{pid}/mem").open("rb").close()
    except PermissionError:
        pytest.skip("only root may read a process that is not its descendant here")


def test_a_pid_file_gives_the_binary_the_prefix_and_the_option_g(hunt, tmp_path):
    app = tmp_path / "app"
    server = f"listen unix:{app}/s; location /ok {{ alias site/; }}\nlocation /bad {{ leak malloc; }}"
    conf = f"pid logs/nginx.pid; events {{}} http {{ access_log logs/a.log; {TEMP_PATHS} server {{ {server} }} }}"
    write_files(app, {"settings/main.conf": conf, "site/index.html": "hello", "logs/a.log": ""})
    shutil.copy(support.LEAKY, app)
    given = f"daemon off; load_module {support.LEAKY.name};"
    with running(support.NGINX, "-p", ".", "-c", "settings/main.conf", "-g", given, cwd=app) as master:
        may_read(master)
        before = traces(master, app)
        done = hunt(app / "logs" / "nginx.pid", *QUICK, env=NO_NGINX)
        assert traces(master, app) == before
    assert done.gauges == ["heap_chunks"], done
    assert [(at["file"], at["line"]) for at in done.report["causes"][0]["locations"]] == [("main.conf", 2)]
    assert [row.get("reason") for row in done.report["coverage"]] == [None, None]


def image_in(root):
    """Its Lua library, and its C library's loader, are where this machine has none."""
    lua = [support.MODULES / name for name in ("ndk_http_module.so", "ngx_http_lua_module.so")]
    said = subprocess.run(["ldd", support.NGINX, *lua], env=support.WITH_LIBRARIES, capture_output=True, text=True)
    for name, path in re.findall(r"(\S+) => (/\S+)", said.stdout):
        (root / "usr" / "lib").mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / "usr" / "lib" / name)
    loader = Path(re.search(r"^\t(/\S+) \(", said.stdout, re.MULTILINE)[1])
    for name, original in {"opt/ng/nginx": support.NGINX, "opt/loader.so": loader}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(original, root / name)
    under(root, loader).parent.mkdir(exist_ok=True)
    under(root, loader).symlink_to("/opt/loader.so")
    for module in lua:
        shutil.copy(module, root / "opt" / "ng")
    shutil.copytree(support.DEBS / "usr" / "share" / "lua", root / "usr" / "share" / "lua")


@pytest.mark.weekly
def test_a_container_is_hunted_with_its_own_libraries_conf_and_code(hunt, tmp_path):
    if subprocess.run(["unshare", "--map-root-user", "--mount", "--pid", "--fork", "true"]).returncode:
        pytest.skip("no namespaces can be made here")
    root = tmp_path / "image"
    image_in(root)
    files = {
        "etc/nginx/nginx.conf": f"""daemon off; pid /run/pid; user root; env WHAT;
            load_module /opt/ng/ndk_http_module.so; load_module /opt/ng/ngx_http_lua_module.so;
            events {{}} http {{ access_log off; {TEMP_PATHS} lua_package_path "/srv/app/?.lua;;";
            include /etc/nginx/sites-enabled/*; }}""",
        "etc/nginx/sites-available/app": """server { listen 80; root /var/www; location / { }
            location /app { content_by_lua_block { require("shop").serve() } } }""",
        "srv/app/shop.lua": """local kept = {}
            return { serve = function()
                kept[#kept + 1] = os.getenv("WHAT") .. #kept
                local file = assert(io.open(ngx.config.prefix() .. "data/greeting"))
                ngx.say(file:read("*a"), file:close())
            end }""",
        "opt/ng/data/greeting": "hello",
        "var/www/index.html": "hello",
        "etc/passwd": "root:x:0:0::/:/bin/sh\n",
        "etc/group": "root:x:0:\n",
        "etc/nginx/sites-enabled/.keep": "",
        "opt/ng/logs/.keep": "",
        "run/.keep": "",
    }
    write_files(root, files)
    (root / "etc/nginx/sites-enabled/app").symlink_to("/etc/nginx/sites-available/app")
    enter = ("unshare", "--map-root-user", "--mount", "--net", "--pid", "--fork", f"--root={root}")
    if os.geteuid() == 0:
        enter = (enter[0], *enter[2:])
    variables = {"PATH": os.defpath, "WHAT": "order "}
    with running(*enter, "/opt/ng/nginx", "-p", "/opt/ng", env=variables, stderr=subprocess.DEVNULL) as master:
        may_read(master)
        before = traces(master, root)
        done = hunt(procfs.workers_of(master)[0], *QUICK, env=NO_NGINX)
        assert traces(master, root) == before
    assert done.returncode == 1, done
    assert [(row["file"], row.get("reason")) for row in done.report["coverage"]] == [("sites-enabled/app", None)] * 2
    assert re.search(r"(?<![\w.])/srv/app/shop\.lua:3", done.stdout), done.stdout
    assert "prober." not in done.stdout


def test_a_running_servers_binary_is_confined_even_for_its_version(tmp_path):
    """A library that it preloads stands for code that the user never chose."""
    code = f'#include <fcntl.h>\n__attribute__((constructor)) void f(void) {{ creat("{tmp_path}/harm", 0600); }}'
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "a.so"], input=code.encode(), check=True)
    variables = {"LD_PRELOAD": str(tmp_path / "a.so")}
    assert sources._inspected(support.NGINX, variables, Confinement(), 0).flavor == "nginx"
    assert not (tmp_path / "harm").exists()
    subprocess.run([support.NGINX, "-V"], env=variables, capture_output=True)
    assert (tmp_path / "harm").exists()


def test_what_is_too_large_is_not_copied_and_hides_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "_MOST_BYTES", 1000)
    www = tmp_path / "www"
    write_files(www, {"a": "x" * 900, "big.iso": "x" * 2000, "app/lua/shop.lua": "x" * 500})
    named = f'root {www}; alias {www}/big.iso; lua_package_path "{www}/app/lua/?.lua";'
    conf = write_files(tmp_path / "etc", {"nginx.conf": named})
    started = Started(support.NGINX.resolve(), conf, conf.parent, conf.parent, "", {}, [], [])
    copy = container.ContainerCopy(os.getpid(), started, tmp_path / "copy")
    assert sorted(path.name for path in under(tmp_path / "copy", www).rglob("*") if path.is_file()) == ["a", "shop.lua"]
    assert copy.cut_short == [www, www / "big.iso"]


def test_what_is_no_running_nginx_is_refused(hunt, tmp_path):
    (tmp_path / "nginx.pid").write_text("")
    assert "holds no pid" in hunt("nginx.pid").stderr
    assert f"process {os.getpid()} is not an nginx" in hunt(os.getpid()).stderr
