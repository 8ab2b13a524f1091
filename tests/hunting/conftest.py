import json
from types import SimpleNamespace

import pytest

import proberlib
from proberlib.report import hunt_json, hunt_text
from tests import support, warm
from tests.support import weekly


def _with_report(done, text):
    done.report = json.loads(text) if text else None
    done.gauges = [finding["gauge"] for finding in done.report["findings"]] if done.report else None
    return done


@pytest.fixture
def hunt(tmp_path):
    """hunt(*arguments) runs the command, and gives its result with the JSON report as `.report`."""

    def hunt(*arguments, env=None):
        done = warm.proberlib("hunt", *arguments, "--json", "report.json", env=env, cwd=tmp_path)
        return _with_report(done, done.stdout and (tmp_path / "report.json").read_text())

    return hunt


@pytest.fixture
def hunt_leak(hunt):
    return lambda location, *arguments, **options: hunt(
        "--load", support.LEAKY, "--location", location, *arguments, **options
    )


def _as_flags(options):
    """The command's words for these keywords of `proberlib.hunt`."""
    flags = []
    for name, value in options.items():
        if name == "trace":
            flags += [] if value else ["--no-trace"]
            continue
        for one in value if isinstance(value, list) else [value]:
            flags += [f"--{name.replace('_', '-')}", one]
    return flags


@pytest.fixture(params=["function", weekly("command")])
def hunt_location(request, hunt, serve):
    """hunt_location(location, operation, ...) takes the keywords of `proberlib.hunt`, and gives what `hunt` gives.

    It is for what a single trial decides. The function saves the start of a program, so ci/test calls that, and
    ci/weekly runs the same test through the command too. A conf that mentions `leak` gets the leaky module, and one
    that mentions `_by_lua` gets Lua.
    """

    def hunt_location(location, operation="get", *, http="", env=None, **options):
        load = [support.LEAKY] if "leak" in location + http else []
        if "_by_lua" in location + http:
            load += support.LUA["load"]
            http, env = f"{support.LUA['http']} {http}", {**support.LUA["env"], **(env or {})}
        if request.param == "command":
            flags = _as_flags({"op": operation, "load": load, **options})
            return hunt("--location", location, "--http", http, *flags, env=env)
        report = proberlib.hunt(serve(location, http=http, load=load, env=env), operation, check=False, **options)
        done = SimpleNamespace(returncode=report.verdict.exit_code(), stdout=f"{hunt_text.render(report)}\n")
        return _with_report(done, hunt_json.render(report))

    return hunt_location
