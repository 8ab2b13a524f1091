"""Runs one scenario under its own supervisor, and keeps what a reader will want afterwards."""

from __future__ import annotations

import shutil
import threading
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

from proberlib.errors import ProberError, UsageError
from proberlib.process.limits import Limits
from proberlib.process.outcome import Outcome
from proberlib.process.supervisor import Supervisor
from proberlib.scenario import log_scan
from proberlib.scenario.compat.variables import build_warnings
from proberlib.scenario.directory import Scenario
from proberlib.scenario.result import Result
from proberlib.scenario.steps import Exit, Steps
from proberlib.scenario.transcript import Transcript
from proberlib.server.spec import ServerSpec
from proberlib.server.target import Patience
from proberlib.settings import Settings

_ENDINGS = {"timeout": "the time limit ran out", "memory": "the memory limit was exceeded", "aborted": "interrupted"}


def output_folder(settings: Settings) -> Path:
    return settings.output or Path("prober.out")


def _find_spec(settings: Settings) -> ServerSpec | ProberError:
    """A missing build, or a bad scale, fails only the scenarios whose `requires` does not skip them."""
    try:
        # The scenario's `env` may yet change these, so `Verbs.spec_for` reads them.
        spec = ServerSpec.from_settings(settings.replace(timeout_scale=1, probe_timeout=1, probe_attempts=1))
    except UsageError:
        raise
    except ProberError as error:
        return error
    try:
        # A conf with no @LOAD@ may load PROBER_MODULE by a line of its own.
        return replace(spec, adds_load=bool(settings.load), patience=Patience(settings.scale))
    except UsageError as error:
        return error


class ScenarioRun:
    """With `echo`, the scenario's output also goes to our own stdout and stderr as it comes.

    `may_move` lets the memory limit move this process to another cgroup. A wrong setting raises UsageError at once.
    """

    def __init__(self, scenario: Scenario, settings: Settings, *, echo: bool, may_move: bool = False) -> None:
        self.scenario = scenario
        self._settings = settings
        self._output = output_folder(settings)
        limits = Limits.of(settings, may_move=may_move)
        self._spec = _find_spec(settings)
        found = self._spec if isinstance(self._spec, ServerSpec) else None
        self._limits = replace(limits, instrumented=bool(found and (found.sanitized or found.wrapper)))
        self._warnings = build_warnings(settings, found)
        self._echo = echo
        self._aborted = threading.Event()
        self._supervisor: Supervisor | None = None

    def abort(self) -> None:
        self._aborted.set()
        if self._supervisor:
            self._supervisor.abort()

    def execute(self) -> Result:
        """Raises ProberError only if the limits cannot be enforced. The caller closes the result's log."""
        output, name = self._output, self.scenario.name
        log = f"logs/{name}.log"
        with ExitStack() as on_error, Supervisor(self._limits) as supervisor, ExitStack() as cleanup:
            # All is swept before `cleanup` runs, and the temporary folders are deleted after it.
            with closing(supervisor):
                self._supervisor = supervisor
                if self._aborted.is_set():
                    supervisor.abort()
                transcript = Transcript(output / log, self._echo)
                on_error.enter_context(transcript.log)
                cleanup.callback(transcript.finish)
                if supervisor.mechanism_note:
                    transcript.comment(supervisor.mechanism_note, stream=2)
                steps = Steps(self.scenario, self._settings, self._spec, supervisor, transcript, cleanup)
                result = _run_steps(steps, supervisor, transcript)
                ending = supervisor.close()

            transcript.say()
            outcome = Outcome.of(name, result.returncode, ending, skipped=result.skipped, reason=result.reason, log=log)
            doubts = log_scan.doubts_about_a_pass(transcript.log) if outcome.status == "passed" else []
            outcome = replace(outcome, warnings=[*outcome.warnings, *self._warnings, *doubts])
            transcript.comment(outcome.line(), stream=2)
            self._keep_files(steps.prefix, outcome, transcript)
            on_error.pop_all()
        return Result(self.scenario, outcome, log_scan.skips(transcript.log), transcript.log)

    def _keep_files(self, prefix: Path | None, outcome: Outcome, transcript: Transcript) -> None:
        output = self._output
        error_log, kept = output / "logs" / f"{outcome.name}.error.log", output / "failed" / outcome.name
        error_log.unlink(missing_ok=True)
        shutil.rmtree(kept, ignore_errors=True)
        if prefix is None:
            return
        with suppress(FileNotFoundError):
            shutil.copyfile(prefix / "logs" / "error.log", error_log)
        if outcome.status in ("failed", "timeout"):
            for folder in ("conf", "logs"):
                # A socket or a pipe among the logs cannot be copied; the rest still is.
                with suppress(OSError):
                    shutil.copytree(prefix / folder, kept / folder, symlinks=True, dirs_exist_ok=True)
            transcript.comment(f"its conf and logs are kept in {kept}", stream=2)


def _run_steps(steps: Steps, supervisor: Supervisor, transcript: Transcript) -> Exit:
    details: list[str] = []
    try:
        result = steps.run()
        headline = None
    except (ProberError, OSError) as error:
        headline, *details = str(error).splitlines()
        result = Exit(1, headline)
    if ended := supervisor.ended_early:
        # Whatever went wrong after the supervisor stepped in was only its doing.
        headline, details = _ENDINGS[ended], []
        result = Exit(result.returncode or 1, headline if ended == "aborted" else None)
    if headline:
        transcript.say(f"Bail out! {headline}")
        transcript.comment(*details)
    return result
