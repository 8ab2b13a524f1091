"""The life of the `prober_server` fixture."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import pytest

from proberlib.errors import CheckFailed, ProberError, UsageError
from proberlib.pytest_support import settings
from proberlib.pytest_support.failures import attach_logs
from proberlib.server.boot import boot
from proberlib.server.logs import valgrind_gate
from proberlib.server.server import Server
from proberlib.server.spec import ServerSpec
from proberlib.settings import Settings


def serve(request: pytest.FixtureRequest) -> Iterator[Server]:
    try:
        chosen = settings.of_test(request.node)
        accepted = Settings.resolve(settings.as_flags(chosen)).accept
        booted = boot(_spec(chosen))
        booted.accepted_causes = accepted
    except (ProberError, OSError) as error:
        raise pytest.fail.Exception(f"prober_server: {error}", pytrace=False) from None
    with booted:
        # A test that stops the server itself still leaves the logs to be checked.
        server = Server(booted, booted.stop)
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


def _spec(chosen: dict[str, Any]) -> ServerSpec:
    try:
        re.compile(chosen["allow_log"] or "")
    except re.error as error:
        raise UsageError(f"allow_log is not a regular expression: {error}") from None
    return ServerSpec.from_settings(Settings.from_environment(**settings.as_flags(chosen)), chosen["conf"])
