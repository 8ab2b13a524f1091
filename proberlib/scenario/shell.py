"""The state of a scenario's bash, which lib.sh hands over so that the runner can act in its place."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from proberlib.errors import ProberError
from proberlib.server.instance import Context
from proberlib.server.ports import parse_port


@dataclass(frozen=True)
class Shell:
    context: Context
    settings: Mapping[str, str]
    """Every PROBER_* variable, exported or not."""

    @classmethod
    def from_json(cls, state: Mapping[str, Any], inherited: Mapping[str, str]) -> Shell:
        rlimits = {which: (soft, hard) for which, soft, hard in state["rlimits"]}
        return cls(Context(state["env"], state["cwd"], rlimits, state["umask"]), {**inherited, **state["settings"]})

    def get(self, name: str) -> str:
        return self.settings.get(name, "")

    @property
    def port(self) -> int:
        return parse_port(self.get("PROBER_RESOLVED_PORT"), "PROBER_PORT")

    @property
    def prefix(self) -> Path:
        if not self.get("PROBER_PREFIX"):
            raise ProberError("there is no prefix yet: call prober_make_prefix first")
        return Path(self.context.cwd, self.get("PROBER_PREFIX"))

    def setting(self, **variables: str) -> Shell:
        return Shell(self.context, {**self.settings, **variables})

    def exporting(self, **variables: str) -> Shell:
        return Shell(self.context.with_env({**self.context.env, **variables}), {**self.settings, **variables})
