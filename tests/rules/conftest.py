import io
import re
from typing import NamedTuple

import pytest

from proberlib.probe.outside import OutsideReader
from proberlib.rules.load import parse
from proberlib.rules.runner import Runner, RunOptions, run_cases
from proberlib.traffic.connection import Endpoint

ACCESS_LOG = "log_format brief '$uri $status $request_time'; access_log @PREFIX@/logs/access.log brief;"


class ScenarioResult(NamedTuple):
    passed: list[bool]
    diagnostics: str
    evidence: str


def cases_of(texts):
    """Each text is a case with "; " between its lines. `GET PATH` and `KEEP PATH` send a whole request."""
    text = "".join(f"name\n{text}\n" for text in texts).replace("; ", "\n")
    for word, connection in ("GET", "close"), ("KEEP", "keep-alive"):
        request = rf"send GET \1 HTTP/1.1\\r\\nHost: a\\r\\nConnection: {connection}\\r\\n\\r\\n"
        text = re.sub(rf"(?m)^{word} (.*)", request, text)
    return list(parse(text.encode(), "a.rule"))


class Rig:
    """Runs cases against one server. Keywords override the run's settings."""

    def __init__(self, server):
        self.server = server

    def settings(self, timeout_ms=5000, tls=False, **overrides):
        server = self.server
        endpoint, outside = Endpoint(server.host, server.port, tls), OutsideReader(lambda: server.pid)
        settings = RunOptions(endpoint, timeout_ms / 1000, error_log=str(server.error_log), outside=outside)
        return settings._replace(**overrides)

    def run(self, *texts, **overrides):
        run_cases(cases_of(texts), self.settings(**overrides), tap := io.BytesIO(), evidence := io.BytesIO())
        lines = tap.getvalue().decode().splitlines()
        return ScenarioResult(
            [line.startswith("ok") for line in lines if line.startswith(("ok", "not ok"))],
            "\n".join(line[2:] for line in lines[:-1] if line.startswith("# ")),
            evidence.getvalue().decode(),
        )

    def after_origin(self, text):
        """Takes the origin snapshot now, and returns a function that runs the case."""
        [case] = cases = cases_of([text])
        runner = Runner(cases, self.settings())
        return lambda: runner.run(case)


@pytest.fixture
def boot(serve):
    def start(server, *, http="", probe="module", **parts):
        return Rig(serve("leak none;", server=server, http=ACCESS_LOG + http, probe=probe == "module", **parts))

    return start
