"""Looks at the public surface. Run on the release, it made `recorded/`; the tests run it on today's code."""

import json
import re
import signal
import subprocess
from pathlib import Path

import proberlib
from proberlib.waiting import wait_until
from tests import support
from tests.users import skip_without_namespaces

RECORDED = Path(__file__).with_name("recorded")
COMMANDS = [f"proberlib {name}" for name in ("run", "hunt", "watch", "snapshot", "bound", "doctor")]
COMMANDS += ["prober", "prober_fakesrv"]
ZONE = "limit_req_zone $binary_remote_addr zone=z:64k rate=1r/s;"
QUICK_HUNT = ("--ops", "20", "--settle", "40")
PRODUCTION_CONF = """\
events {}
http {
    server {
        listen 127.0.0.1:8080;
        location /leaks { leak file; }
        location /hidden { internal; }
    }
}
"""
SUITE = "use Test::Nginx::Socket 'no_plan';\nrun_tests();\n__DATA__\n" + "".join(
    f"\n=== {name}\n--- config\nlocation /t {{ {config} }}\n--- request\nGET /t\n{more}"
    for name, config, more in [
        ("healthy", "return 200;", ""),
        ("leaks", "leak file;", ""),
        ("answers otherwise", "return 404;", ""),
        ("left out", "return 200;", "--- SKIP\n"),
    ]
)


def recorded(name):
    return json.loads((RECORDED / name).read_text())


def flags(command):
    text = support.command(*command.split(), "--help").stdout
    entries = re.findall(r"^  (-\S.*?)(?:  |$)", text, re.MULTILINE)
    return sorted({flag for entry in entries for flag in re.findall(r"(?:^|, )(--?[\w-]+)", entry)})


def in_driver(folder, script):
    scenario = support.write_scenario(folder / "driver", {"driver.sh": script, "nginx.conf": support.conf(http=ZONE)})
    return support.command("proberlib", "run", scenario, cwd=folder).stdout


def shell_functions(folder):
    return re.findall(r"^prober_\w+$", in_driver(folder, "compgen -A function"), re.MULTILINE)


def probe_document(folder):
    return json.loads(in_driver(folder, "prober_probe_body $AT | tail -n 1").splitlines()[0])


def outcomes(folder):
    drivers = {
        "fails": "echo 1..1; echo not ok 1; exit 3",
        "killed": "kill -KILL $$",
        "leaves": "sleep 60 & echo 1..1; echo ok 1",
        "skips": "echo '1..0 # SKIP not here'",
        "warns": "true",
    }
    for name, script in drivers.items():
        support.write_scenario(folder / "suite" / name, {"driver.sh": script})
    limits = ("--max-memory", "1G", "--memory-mechanism", "watchdog")
    support.command("proberlib", "run", "suite", *limits, cwd=folder)
    return json.loads((folder / "prober.out" / "outcomes.json").read_text())


def frozen_module(folder):
    """Builds frozen.c against the headers that were configured for the leaky module."""
    source = support.DEBS / "usr" / "share" / "nginx" / "src"
    includes = [source / "objs", support.DEBS / "usr" / "include"]
    includes += [source / "src" / name for name in ("core", "event", "event/quic", "os/unix", "http", "http/modules")]
    includes += [source / "src" / "http" / name for name in ("v2", "v3")]
    module = folder / "ngx_http_frozen_module.so"
    compiler = ("/usr/bin/env", "gcc", "-shared", "-fPIC", "-g", "-O0", *(f"-I{path}" for path in includes))
    support.command(*compiler, "-o", module, "frozen.c", cwd=Path(__file__).parent, check=True)
    return module


def hunt(folder, *flags, op="get"):
    """The exit status and the report."""
    done = support.command("proberlib", "hunt", *flags, *QUICK_HUNT, "--op", op, "--json", "hunt.json", cwd=folder)
    assert (folder / "hunt.json").exists(), done.stdout + done.stderr
    return done.returncode, json.loads((folder / "hunt.json").read_text())


def hunt_frozen(folder, path, *flags, op="get"):
    return hunt(folder, "--load", frozen_module(folder), "--location", "frozen;", "--path", path, *flags, op=op)


def hunt_leak(folder):
    return hunt_frozen(folder, "/leak")[1]


def hunt_faults(folder):
    return hunt_frozen(folder, "/error", op="faults")[1]


def hunt_crash(folder):
    return hunt_frozen(folder, "/crash")[1]


def hunt_clean(folder):
    settles = ("--location", "leak file first=13;", "--ignore", "heap_chunks,heap_bytes")
    return hunt(folder, "--load", support.LEAKY, *settles)[1]


def hunt_inconclusive(folder):
    return hunt(folder, "--location", "return 404;")[1]


def hunt_production_conf(folder):
    skip_without_namespaces()
    (folder / "nginx.conf").write_text(PRODUCTION_CONF)
    return hunt(folder, "nginx.conf", "--load", support.LEAKY)[1]


def hunt_suite(folder):
    skip_without_namespaces()
    (folder / "t").mkdir()
    (folder / "t" / "a.t").write_text(SUITE)
    support.command("proberlib", "hunt", "t", "--load", support.LEAKY, *QUICK_HUNT, "--json", "hunt.json", cwd=folder)
    return json.loads((folder / "hunt.json").read_text())


def watch(folder):
    support.skip_if_modules_cannot_load(support.LEAKY)
    so_far = folder / "so_far.prom"

    def has_seen_the_leak():
        server.get("/")
        return so_far.exists() and 'verdict="leak"} 1' in so_far.read_text()

    with proberlib.Server.start(location="leak file every=5;", load=[support.LEAKY]) as server:
        flags = ("--every", "0.02", "--prometheus", so_far, "--json", folder / "watch.json")
        with subprocess.Popen([support.SCRIPTS / "proberlib", "watch", str(server.pid), *flags]) as watching:
            try:
                assert wait_until(has_seen_the_leak, 60, interval=0.005)
            finally:
                watching.send_signal(signal.SIGINT)
    return json.loads((folder / "watch.json").read_text())


def snapshot(_folder):
    with proberlib.Server.start(location=support.OK, http=ZONE) as server:
        return json.loads(support.command("proberlib", "snapshot", server.pid, "--json").stdout)


DOCUMENTS = {
    "outcomes.json": outcomes,
    "hunt-leak.json": hunt_leak,
    "hunt-clean.json": hunt_clean,
    "hunt-inconclusive.json": hunt_inconclusive,
    "hunt-faults.json": hunt_faults,
    "hunt-crash.json": hunt_crash,
    "hunt-production-conf.json": hunt_production_conf,
    "hunt-suite.json": hunt_suite,
    "watch.json": watch,
    "snapshot.json": snapshot,
    "probe.json": probe_document,
}
