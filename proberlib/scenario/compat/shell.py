"""The state of a scenario's bash, which lib.sh hands over so that the runner can act in its place."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from proberlib import parsing
from proberlib.errors import ProberError
from proberlib.server.spec import Context
from proberlib.settings import Setting, Settings


def _pid(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


class HarnessSettings(Settings):
    """The variables that only a scenario has. Each is as lenient or as exact as it is in the shell harness."""

    allow_log = Setting(str, "")
    allow_multiworker = Setting(lambda text: text == "1", False)
    daemon_mode = Setting(lambda text: text == "on", False)
    tls = Setting(bool, False)
    conf = Setting(str, "conf/prober.conf")
    rules = Setting(str, "rules/*.rule")
    fakesrv = Setting(str, None)
    backend_pid = Setting(_pid, None)
    backend_port = Setting(parsing.whole_number(65535, "a port"), None)
    backend_allow_exit = Setting(bool, False)

    # The runner sets these, and a script may change them.
    resolved_port = Setting(parsing.whole_number(65535, "a port"), 0)
    resolved_build = Setting(str, "")
    server_bin = Setting(str, "")
    server_pid = Setting(_pid, None)
    load_text = Setting(str, "", variable="PROBER_LOAD")


@dataclass(frozen=True)
class Shell:
    context: Context
    variables: Mapping[str, str]
    """Every PROBER_* variable, exported or not."""

    @classmethod
    def from_message(cls, state: Mapping[str, Any], inherited: Mapping[str, str]) -> Shell:
        rlimits = {which: (soft, hard) for which, soft, hard in state["rlimits"]}
        return cls(Context(state["env"], state["cwd"], rlimits, state["umask"]), {**inherited, **state["variables"]})

    @cached_property
    def settings(self) -> HarnessSettings:
        return HarnessSettings(self.variables)

    @property
    def port(self) -> int:
        if not self.settings.resolved_port:
            raise ProberError("PROBER_RESOLVED_PORT is not set")
        return self.settings.resolved_port

    @property
    def prefix(self) -> Path:
        if not self.settings.prefix:
            raise ProberError("there is no prefix yet: call prober_make_prefix first")
        return Path(self.context.cwd, self.settings.prefix)

    def assigning(self, **variables: str) -> Shell:
        return Shell(self.context, {**self.variables, **variables})

    def exporting(self, **variables: str) -> Shell:
        return Shell(replace(self.context, env={**self.context.env, **variables}), {**self.variables, **variables})
