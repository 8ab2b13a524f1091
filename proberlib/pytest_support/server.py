"""The life of the `prober_server` fixture."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import pytest

from proberlib.errors import CheckFailed, ProberError, UsageError
from proberlib.pytest_support import settings
from proberlib.pytest_support.failures import attach_logs
from proberlib.server import instruments
from proberlib.server.launch import Recipe
from proberlib.server.logs import valgrind_gate
from proberlib.server.server import Server


def serve(request: pytest.FixtureRequest) -> Iterator[Server]:
    try:
        chosen = settings.of_test(request.node)
        launched = _recipe(chosen, request).launch()
    except (ProberError, OSError) as error:
        raise pytest.fail.Exception(f"prober_server: {error}", pytrace=False) from None
    with closing(launched):
        # A test that stops the server itself still leaves the logs to be checked.
        server = Server(launched.target, launched.instance.close)
        yield server
        # First, since a crash in an exit handler and valgrind's leaks are logged only on the way out.
        server.stop()
        try:
            server.check_log(chosen["allow_log"])
            if (gate := valgrind_gate(server.error_log.parent, required=bool(chosen["valgrind"]))).failure:
                raise CheckFailed("\n".join(gate.lines))
        except CheckFailed as failure:
            attach_logs(request.node, "teardown", server)
            raise pytest.fail.Exception(str(failure), pytrace=False) from None


def _recipe(chosen: dict[str, Any], request: pytest.FixtureRequest) -> Recipe:
    try:
        re.compile(chosen["allow_log"] or "")
    except re.error as error:
        raise UsageError(f"allow_log is not a regular expression: {error}") from None
    env = {}
    if chosen["valgrind"]:
        # The variable is split at blanks, which the path of the venv may hold.
        suppressions = request.getfixturevalue("tmp_path_factory").mktemp("proberlib") / "nginx.supp"
        suppressions.symlink_to(instruments.SUPPRESSIONS)
        env["PROBER_VALGRIND"] = " ".join(instruments.memcheck_command(suppressions))
        env["PROBER_TIMEOUT_SCALE"] = os.environ.get("PROBER_TIMEOUT_SCALE") or str(instruments.VALGRIND_SCALE)
    return Recipe(env=env, **{name: chosen[name] for name in ("conf", "nginx", "load", "location", "http")})
