"""Runs a .t file's Perl program, with our stand-ins for Test::Nginx, and reads the blocks that it hands over."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from proberlib.errors import ProberError, UsageError
from proberlib.process.bounded import Completed, run_within
from proberlib.process.limits import Limits
from proberlib.process.sandbox.plan import Plan
from proberlib.suites.block import Block, Skip, Value
from proberlib.suites.stage import Stage
from proberlib.text import read_up_to
from proberlib.verdict.doubts import DoubtKind

_STAND_INS = Path(__file__).with_name("perl")
_HELPER_FOLDERS = (".", "t", "t/lib", "lib", "inc")
_MAX_OUTPUT_BYTES = 256 << 20
_MAX_QUOTED = 300


def find_perl(environment: Mapping[str, str]) -> str:
    if perl := shutil.which("perl", path=environment.get("PATH", os.defpath)):
        return perl
    raise ProberError("a .t file is a Perl program, but there is no perl on the PATH; install it")


class Program:
    """One run of one file. Whatever goes wrong with it becomes the reason why its blocks have no verdict."""

    def __init__(
        self, file: Path, stage: Stage, port: int, environment: Mapping[str, str], limits: Limits, plan: Plan
    ) -> None:
        self._stage = stage
        self._plan = plan
        self._environment = {
            "TEST_NGINX_HTML_DIR": str(stage.server_root / "html"),
            **environment,
            **dict.fromkeys(["TEST_NGINX_SERVER_PORT", "TEST_NGINX_PORT", "TEST_NGINX_CLIENT_PORT"], str(port)),
            **dict.fromkeys(["TEST_NGINX_SERVER_ROOT", "TEST_NGINX_SERVROOT"], str(stage.server_root)),
            "PWD": str(stage.root),
        }
        self._records: dict[int, dict[str, Any]] = {}
        output = stage.root.parent / ".blocks"
        output.write_bytes(b"")
        stage.clear_server_root()
        self._why_missing = self._failure(self._run(file, output, limits), limits)
        try:
            self._read(output)
        except UsageError:
            self._why_missing = Skip(
                f"its file's blocks come to more than {_MAX_OUTPUT_BYTES >> 20} MiB", DoubtKind.LIMIT
            )

    def _run(self, file: Path, output: Path, limits: Limits) -> Completed:
        folders = [_STAND_INS, *(self._stage.root / name for name in _HELPER_FOLDERS)]
        options = [*(f"-I{folder}" for folder in folders), "-MProber::StandIns"]
        # A sanitizer that is preloaded for nginx would fail Perl for what Perl does not free.
        environment = {name: value for name, value in self._environment.items() if name != "LD_PRELOAD"}
        return run_within(
            Limits(limits.timeout, limits.max_memory, "watchdog"),
            [find_perl(environment), *options, "--", self._stage.path_of(file)],
            env={**environment, "STAND_IN_OUTPUT": str(output)},
            cwd=self._stage.root,
            plan=self._plan,
        )

    def _failure(self, done: Completed, limits: Limits) -> Skip:
        if done.status == "timeout":
            return Skip(f"its Perl program ran for more than {limits.timeout:g} s", DoubtKind.LIMIT)
        if done.memory and done.memory.out_of_memory:
            return Skip("its Perl program took more than half of --max-memory", DoubtKind.LIMIT)
        if done.returncode == 0:
            return Skip("its Perl program ended before `run_tests` came to it")
        # Perl lists its whole search path for a module that it misses.
        said = self._quoted(done.stderr.partition(" (@INC")[0][-4 * _MAX_QUOTED :])
        return Skip(f"its Perl program failed: {said or done.line()}", DoubtKind.BROKEN)

    def _read(self, output: Path) -> None:
        # The last line is empty, or was cut short.
        for line in read_up_to(output, _MAX_OUTPUT_BYTES).split(b"\n")[:-1]:
            record = json.loads(line)
            if "skip_all" in record:
                reason = self._quoted(_text(record["skip_all"]))
                self._why_missing = Skip(f"its file skips all: {reason}", DoubtKind.SKIPPED)
            else:
                self._records[int(record["line"])] = record

    def _quoted(self, said: str) -> str:
        return " ".join(said.replace(f"{self._stage.root}/", "").split())[:_MAX_QUOTED]

    def block_at(self, line: int) -> Block:
        """Raises Skip."""
        if not (record := self._records.get(line)):
            raise self._why_missing
        if "skip" in record:
            raise Skip(self._quoted(_text(record["skip"])), DoubtKind.SKIPPED)
        if "error" in record:
            raise Skip(f"its Perl failed: {self._quoted(_text(record['error']))}", DoubtKind.BROKEN)
        changed = {_text(name): value and _text(value) for name, value in record["environment"].items()}
        return Block(
            {name: _value(value) for name, value in record["sections"].items()},
            {name: self._quoted(_text(said)) for name, said in record["errors"].items()},
            {name: _value(value) for name, value in record["settings"].items()},
            {name: value for name, value in (self._environment | changed).items() if value is not None},
        )


def _text(string: str) -> str:
    return os.fsdecode(string.encode("latin-1"))


def _value(parsed: Any) -> Value:
    if isinstance(parsed, list):
        return [_value(item) for item in parsed]
    if isinstance(parsed, dict):
        return {name: _value(item) for name, item in parsed.items()}
    return None if parsed is None else str(parsed).encode("latin-1")
