"""Servers whose memory we know, since the hoarder module takes what it is told to. ci/bench uses them too."""

import socket

import proberlib
from proberlib.probe import procfs
from proberlib.waiting import wait_until
from tests import support
from tests.modules import compiled

MODULE = "ngx_http_hoarder_module.so"
# The request, and the part that must come of it: its kind, its name, and its blocks with their size.
HOARDS = {
    "list?count=20000&size=200": ("heap", f"held by hoarder_list in {MODULE}", 20000, 208),
    "tree?count=30000&size=100": ("heap", f"held by hoarder_tree in {MODULE}", 30000, 112),
    "conf?count=500&size=5000": ("heap", "held by the conf of ngx_http_hoarder_module", 500, 5008),
    "thread?count=5000&size=310": ("heap", f"held by hoarder_threaded in {MODULE}", 5000, 320),
    "timers?count=2000&size=500": ("heap", f"held by timers with handler hoarder_never_due ({MODULE})", 2000, 512),
    "pool?count=2000&size=1000": ("pool", f"pools held by hoarder_pool in {MODULE}", 125, 16400),
    "lose?count=200&size=16376": ("lost", "blocks of 16 KiB that nothing points to", 200, 16384),
    "lose?count=20&size=262000": ("lost", "blocks of 256 KiB that nothing points to", 20, 262144),
}


def hoarder():
    return compiled("hoarder", "-O2")


def start(folder, *requests, env=None, http="", server="", main="", load=()):
    """As an operator's server runs: without our tunables."""
    parts = {"http": f"access_log off; {http}", "server": server, "main": main, "events": "worker_connections 1024;"}
    (folder / "hoard.conf").write_text(support.conf("hoarder;", **parts))
    started = proberlib.Server.start(folder / "hoard.conf", load=[hoarder(), *load], env=env, tunables=False)
    for request in requests:
        assert started.get(f"/{request}").status == 200
    return started


def write_own_conf(folder, module, main=""):
    """For an nginx that proberlib does not start. It listens on the socket `s` in the folder."""
    temporary = " ".join(f"{name}_temp_path tmp;" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(
        f"load_module {module}; user root; daemon off; pid pid; {main} events {{}} http {{ {temporary}"
        f" access_log off; server {{ listen unix:{folder}/s; location / {{ hoarder; }} }} }}"
    )


def ask_own(folder, master, *requests):
    """Returns the worker that served them."""
    [worker] = wait_until(lambda: procfs.workers_of(master), 60)
    for request in requests:
        with socket.socket(socket.AF_UNIX) as client:
            client.settimeout(60)
            client.connect(str(folder / "s"))
            client.sendall(f"GET /{request} HTTP/1.0\r\n\r\n".encode())
            assert client.recv(100).startswith(b"HTTP/1.1 200")
    return worker


def worker_of(server):
    [worker] = procfs.workers_of(server.pid)
    return worker


def account_of(given, **options):
    """Also checks what holds for every account."""
    [process] = proberlib.memory(given, **options).processes
    assert sum(part.bytes for part in process.parts) == process.resident
    assert all(part.bytes >= 0 for part in process.parts)
    return process


def part_named(process, name):
    [part] = [part for part in process.parts if part.name == name]
    return part
