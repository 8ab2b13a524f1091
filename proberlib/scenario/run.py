"""Runs one scenario under its own supervisor, and keeps what a reader will want afterwards."""

from __future__ import annotations

import shutil
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from proberlib.errors import ProberError
from proberlib.process.outcome import Outcome
from proberlib.process.supervisor import Supervisor
from proberlib.scenario import log_scan
from proberlib.scenario.directory import Scenario
from proberlib.scenario.plan import Plan
from proberlib.scenario.result import Result
from proberlib.scenario.scratch import Scratch
from proberlib.scenario.steps import Steps, Verdict
from proberlib.scenario.transcript import Transcript

_ENDINGS = {"timeout": "the time limit ran out", "memory": "the memory limit was exceeded", "aborted": "interrupted"}


class ScenarioRun:
    """With `echo`, the scenario's output also goes to our own stdout and stderr as it comes."""

    def __init__(self, scenario: Scenario, plan: Plan, *, echo: bool) -> None:
        self.scenario = scenario
        self._plan = plan
        self._echo = echo
        self._aborted = threading.Event()
        self._supervisor: Supervisor | None = None

    def abort(self) -> None:
        self._aborted.set()
        if self._supervisor:
            self._supervisor.abort()

    def execute(self) -> Result:
        """Raises ProberError only if the limits cannot be enforced. The caller closes the result's log."""
        output, name = self._plan.options.output, self.scenario.name
        log = f"logs/{name}.log"
        with ExitStack() as on_error, ExitStack() as cleanup:
            scratch = cleanup.enter_context(Scratch())
            with Supervisor(self._plan.limits) as supervisor:
                self._supervisor = supervisor
                if self._aborted.is_set():
                    supervisor.abort()
                transcript = Transcript(output / log, self._echo)
                on_error.enter_context(transcript.log)
                cleanup.callback(transcript.finish)
                if supervisor.mechanism_note:
                    transcript.comment(supervisor.mechanism_note, stream=2)
                steps = Steps(self.scenario, self._plan, supervisor, transcript, scratch, cleanup)
                verdict = _run_steps(steps, supervisor, transcript)
                ending = supervisor.close()

            transcript.say()
            outcome = Outcome.of(
                name, verdict.returncode, ending, skipped=verdict.skipped, reason=verdict.reason, log=log
            )
            doubts = log_scan.doubts_about_a_pass(transcript.log) if outcome.status == "passed" else []
            outcome = replace(outcome, warnings=[*outcome.warnings, *self._plan.warnings, *doubts])
            transcript.comment(outcome.line(), stream=2)
            self._keep_files(steps.prefix, outcome, transcript)
            on_error.pop_all()
        return Result(self.scenario, outcome, log_scan.skips(transcript.log), transcript.log)

    def _keep_files(self, prefix: Path | None, outcome: Outcome, transcript: Transcript) -> None:
        output = self._plan.options.output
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


def _run_steps(steps: Steps, supervisor: Supervisor, transcript: Transcript) -> Verdict:
    details: list[str] = []
    try:
        verdict = steps.run()
        headline = None
    except (ProberError, OSError) as error:
        headline, *details = str(error).splitlines()
        verdict = Verdict(1, headline)
    if ended := supervisor.ended_early:
        # Whatever went wrong after the supervisor stepped in was only its doing.
        headline, details = _ENDINGS[ended], []
        verdict = Verdict(verdict.returncode or 1, headline if ended == "aborted" else None)
    if headline:
        transcript.say(f"Bail out! {headline}")
        transcript.comment(*details)
    return verdict
