"""Runs a .t file's Perl program, with our stand-ins for Test::Nginx, and reads the blocks that it hands over."""

from __future__ import annotations

import json
import math
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from proberlib.errors import ProberError, UsageError
from proberlib.process.bounded import Completed, run_within
from proberlib.process.job import Job
from proberlib.process.launcher import Launcher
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
_TMP = Path("/tmp")


def find_perl(environment: Mapping[str, str]) -> str:
    if perl := shutil.which("perl", path=environment.get("PATH", os.defpath)):
        return perl
    raise ProberError("a .t file is a Perl program, but there is no perl on the PATH; install it")


class Program:
    """One run of one file. Whatever goes wrong with it becomes the reason why its blocks have no verdict."""

    def __init__(
        self, file: Path, stage: Stage, port: int, environment: Mapping[str, str], limits: Limits, plan: Plan
    ) -> None:
        self.stage = stage
        self.seconds = limits.timeout or math.inf
        self._file = file
        self._plan = plan
        self._environment = {
            "TEST_NGINX_HTML_DIR": str(stage.server_root / "html"),
            **environment,
            **dict.fromkeys(["TEST_NGINX_SERVER_PORT", "TEST_NGINX_PORT", "TEST_NGINX_CLIENT_PORT"], str(port)),
            **dict.fromkeys(["TEST_NGINX_SERVER_ROOT", "TEST_NGINX_SERVROOT"], str(stage.server_root)),
            "PWD": str(stage.root),
        }
        self._list_blocks(limits)
        self._moved = self._moved_out_of_tmp()
        if self._moved:
            self._environment |= self._moved
            self._list_blocks(limits)

    def _list_blocks(self, limits: Limits) -> None:
        self._records: dict[int, dict[str, Any]] = {}
        output = self.stage.root.parent / ".blocks"
        output.write_bytes(b"")
        self.stage.clear_server_root()
        done = run_within(
            Limits(limits.timeout, limits.max_memory, "watchdog"),
            self._command(),
            env=self._variables(STAND_IN_MODE=">", STAND_IN_OUTPUT=str(output)),
            cwd=self.stage.root,
            plan=self._plan,
        )
        self._why_missing = self._failure(done, limits)
        try:
            self._read(output)
        except UsageError:
            self._why_missing = Skip(
                f"its file's blocks come to more than {_MAX_OUTPUT_BYTES >> 20} MiB", DoubtKind.LIMIT
            )

    def _moved_out_of_tmp(self) -> dict[str, str]:
        """The program and nginx each have a /tmp of their own, so what they share must lie elsewhere.

        A suite names such a path in a variable, and as a rule takes the value that the variable already has.
        """
        moved = {}
        for record in self._records.values():
            for name, value in record.get("environment", {}).items():
                path = Path(os.path.normpath(_text(value or "")))
                is_new = path.is_relative_to(_TMP) and not (self.stage.holds(path) or os.path.lexists(path))
                if name.startswith("TEST_NGINX_") and is_new:
                    moved[_text(name)] = str(self.stage.scratch / path.relative_to(_TMP))
        return moved

    def start_for(self, block: Block, supervisor: Launcher, channel: int, stderr: int) -> Job:
        """Run it again, as the `Companion` of this block."""
        return supervisor.start(
            self._command(),
            phase="perl",
            env=self._variables(STAND_IN_MODE="+<&=", STAND_IN_OUTPUT=str(channel), STAND_IN_BLOCK=str(block.line)),
            cwd=self.stage.root,
            stderr=stderr,
            pass_fds=[channel],
            plan=self._plan,
        )

    def _command(self) -> list[str]:
        folders = [_STAND_INS, *(self.stage.root / name for name in _HELPER_FOLDERS)]
        options = [*(f"-I{folder}" for folder in folders), "-MProber::StandIns"]
        return [find_perl(self._environment), *options, "--", str(self.stage.path_of(self._file))]

    def _variables(self, **for_stand_ins: str) -> dict[str, str]:
        # A sanitizer that is preloaded for nginx would fail Perl for what Perl does not free.
        return {name: value for name, value in self._environment.items() if name != "LD_PRELOAD"} | for_stand_ins

    def _failure(self, done: Completed, limits: Limits) -> Skip:
        if done.status == "timeout":
            return Skip(f"its Perl program ran for more than {limits.timeout:g} s", DoubtKind.LIMIT)
        if done.memory and done.memory.out_of_memory:
            return Skip("its Perl program took more than half of --max-memory", DoubtKind.LIMIT)
        if done.returncode == 0:
            return Skip("its Perl program ended before `run_tests` came to it")
        return Skip(f"its Perl program failed: {self.last_words(done.stderr) or done.line()}", DoubtKind.BROKEN)

    def last_words(self, stderr: str) -> str:
        # Perl lists its whole search path for a module that it misses.
        return self._quoted(stderr.partition(" (@INC")[0][-4 * _MAX_QUOTED :])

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
        return " ".join(said.replace(f"{self.stage.root}/", "").split())[:_MAX_QUOTED]

    def lines_before(self, line: int) -> list[int]:
        """Those at which the earlier blocks start."""
        return [earlier for earlier in self._records if earlier < line]

    def block_at(self, line: int) -> Block:
        """Raises Skip."""
        if not (record := self._records.get(line)):
            raise self._why_missing
        if "skip" in record:
            raise Skip(self._quoted(_text(record["skip"])), DoubtKind.SKIPPED)
        if "error" in record:
            raise Skip(f"its Perl failed: {self._quoted(_text(record['error']))}", DoubtKind.BROKEN)
        changed = {_text(name): value and _text(value) for name, value in record["environment"].items()}
        settings = {name: as_value(value) for name, value in record["settings"].items()}
        if self._moved:
            settings["shares_files"] = b"1"
        return Block(
            {name: as_value(value) for name, value in record["sections"].items()},
            {name: self._quoted(_text(said)) for name, said in record["errors"].items()},
            settings,
            {name: value for name, value in (self._environment | changed).items() if value is not None},
            line,
            [int(earlier) for earlier in record["earlier"]],
        )


def _text(string: str) -> str:
    return os.fsdecode(string.encode("latin-1"))


def as_value(parsed: Any) -> Value:
    if isinstance(parsed, list):
        return [as_value(item) for item in parsed]
    if isinstance(parsed, dict):
        return {name: as_value(item) for name, item in parsed.items()}
    return None if parsed is None else str(parsed).encode("latin-1")
