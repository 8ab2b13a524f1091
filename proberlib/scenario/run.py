"""Runs one scenario under its own supervisor, and keeps what a reader will want afterwards."""

from __future__ import annotations

import threading
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from proberlib import tap
from proberlib.errors import ProberError, UsageError
from proberlib.process.limits import Limits
from proberlib.process.outcome import Ending, ProcessOutcome
from proberlib.process.supervisor import Supervisor
from proberlib.scenario.compat.variables import build_warnings
from proberlib.scenario.directory import Scenario
from proberlib.scenario.output import DEFAULT_OUTPUT, ScenarioFiles
from proberlib.scenario.result import ScenarioResult
from proberlib.scenario.steps import Exit, Steps
from proberlib.scenario.transcript import Transcript
from proberlib.server.spec import ServerSpec
from proberlib.server.target import Patience
from proberlib.settings import Settings

_ENDINGS = {"timeout": "the time limit ran out", "memory": "the memory limit was exceeded", "aborted": "interrupted"}


def output_folder(settings: Settings) -> Path:
    return settings.output or DEFAULT_OUTPUT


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
        return replace(spec, patience=Patience(settings.scale))
    except UsageError as error:
        return error


class ScenarioRun:
    """With `echo`, the scenario's output also goes to our own stdout and stderr as it comes.

    `may_move` lets the memory limit move this process to another cgroup. A wrong setting raises UsageError at once.
    """

    def __init__(self, scenario: Scenario, settings: Settings, *, echo: bool, may_move: bool = False) -> None:
        self.scenario = scenario
        self._settings = settings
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

    def execute(self, output: Path) -> ScenarioResult:
        """Raises ProberError only if the limits cannot be enforced. The caller closes the result's log."""
        files = ScenarioFiles(output, self.scenario.name)
        with ExitStack() as on_error, Supervisor(self._limits) as supervisor, ExitStack() as cleanup:
            # First every process is ended, then `cleanup` runs, and last the temporary folders are deleted.
            with closing(supervisor):
                self._supervisor = supervisor
                if self._aborted.is_set():
                    supervisor.abort()
                transcript = Transcript(files.log, self._echo)
                on_error.enter_context(transcript.log)
                cleanup.callback(transcript.finish)
                if supervisor.mechanism_note:
                    transcript.comment(supervisor.mechanism_note, stream=2)
                steps = Steps(self.scenario, self._settings, self._spec, supervisor, transcript, cleanup)
                result = _run_steps(steps, supervisor, transcript)
                ending = supervisor.close()

            outcome = self._outcome(result, ending, transcript, files)
            _conclude(outcome, steps.prefix, transcript, files)
            on_error.pop_all()
        return ScenarioResult(self.scenario, outcome, tuple(transcript.tap.skipped_checks), transcript.log)

    def _outcome(self, result: Exit, ending: Ending, transcript: Transcript, files: ScenarioFiles) -> ProcessOutcome:
        transcript.say()
        name, log = self.scenario.name, files.log_name
        outcome = ProcessOutcome.of(
            name, result.returncode, ending, skipped=result.skipped, reason=result.reason, log=log
        )
        warnings = [*outcome.warnings, *self._warnings]
        if outcome.status == "passed":
            warnings += transcript.tap.doubts
        if transcript.log_error:
            warnings.append(f"cannot write {files.log}: {transcript.log_error.strerror}")
        return replace(outcome, warnings=warnings)


def _run_steps(steps: Steps, supervisor: Supervisor, transcript: Transcript) -> Exit:
    try:
        result, trouble = steps.run(), None
    except (ProberError, OSError) as error:
        trouble = str(error)
        result = Exit(1, trouble.splitlines()[0])
    if ended := supervisor.ended_early:
        # An error that follows the supervisor's kill is only a result of that kill.
        trouble = _ENDINGS[ended]
        # The outcome names a limit that was hit by itself, but needs a reason for an interruption.
        result = Exit(result.returncode or 1, trouble if ended == "aborted" else None)
    if trouble:
        transcript.say(*tap.bail_out(trouble))
    return result


def _conclude(outcome: ProcessOutcome, prefix: Path | None, transcript: Transcript, files: ScenarioFiles) -> None:
    if outcome.failed and transcript.tap.looks_green:
        # Whoever reads only the TAP must see the failure too, and one more test line would break the driver's plan.
        transcript.say(*tap.bail_out(outcome.reason or "; ".join(outcome.causes()) or outcome.status))
    transcript.comment(outcome.line(), stream=2)
    try:
        files.keep(prefix, outcome.failed)
    except OSError as error:
        transcript.comment(f"cannot write {files.error_log}: {error.strerror}", stream=2)
    else:
        if outcome.failed and prefix:
            transcript.comment(f"its conf and logs are kept in {files.after_failure}", stream=2)
