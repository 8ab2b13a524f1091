"""Looks at the public surface. Run on the release, it made `recorded/`; the tests run it on today's code."""

import inspect
import json
import re
from pathlib import Path

import proberlib
from tests import support

RECORDED = Path(__file__).with_name("recorded")
COMMANDS = [*(f"proberlib {name}" for name in ("run", "hunt", "snapshot", "bound", "doctor")), "proberlib", "prober"]
ZONE = "limit_req_zone $binary_remote_addr zone=z:64k rate=1r/s;"
QUICK_HUNT = ("--ops", "20", "--settle", "40")


def recorded(name):
    return json.loads((RECORDED / name).read_text())


def parameters(function):
    def describe(parameter):
        default = {} if parameter.default is parameter.empty else {"default": parameter.default}
        return {"name": parameter.name, "kind": parameter.kind.name, **default}

    listed = [describe(parameter) for parameter in inspect.signature(function).parameters.values()]
    return json.loads(json.dumps(listed, default=lambda value: "a function" if callable(value) else repr(value)))


def callables():
    """Each public function, constructor and method, by its dotted name."""
    found = {}
    for name in proberlib.__all__:
        thing = getattr(proberlib, name)
        # A Server comes from `start` or `current`, and ProberError takes whatever Exception takes.
        if name not in ("Server", "ProberError"):
            found[name] = thing
        if inspect.isclass(thing) and not issubclass(thing, Exception):
            methods = inspect.getmembers(thing, inspect.isroutine)
            found |= {f"{name}.{method}": function for method, function in methods if not method.startswith("_")}
    return found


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


def _hunt(folder, *flags):
    support.command("proberlib", "hunt", *flags, *QUICK_HUNT, "--op", "get", "--json", "hunt.json", cwd=folder)
    return json.loads((folder / "hunt.json").read_text())


def hunt_leak(folder):
    return _hunt(folder, "--load", support.LEAKY, "--location", "leak file;")


def hunt_clean(folder):
    return _hunt(
        folder, "--load", support.LEAKY, "--location", "leak file first=13;", "--ignore", "heap_chunks,heap_bytes"
    )


def hunt_inconclusive(folder):
    return _hunt(folder, "--location", "return 404;")


def snapshot(_folder):
    with proberlib.Server.start(location=support.OK, http=ZONE) as server:
        return json.loads(support.command("proberlib", "snapshot", server.pid, "--json").stdout)


DOCUMENTS = {
    "outcomes.json": outcomes,
    "hunt-leak.json": hunt_leak,
    "hunt-clean.json": hunt_clean,
    "hunt-inconclusive.json": hunt_inconclusive,
    "snapshot.json": snapshot,
    "probe.json": probe_document,
}
