"""Run a command with a time and a memory limit, and end whatever it leaves behind.

Input and output pass through. One line on stderr says how the command ended.

Exit status: the command's own, or
  124    the time limit ran out
  125    proberlib itself failed
  126    the command could not be run
  127    the command was not found
  128+N  signal N ended the command (137 when out of memory), or interrupted proberlib
"""

from __future__ import annotations

import argparse
import errno
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from proberlib.cli import flags
from proberlib.errors import UsageError
from proberlib.interruptions import interruptions_held
from proberlib.process import inherited
from proberlib.process.bounded import fit_limits
from proberlib.process.launcher import CannotStart, RunEnded
from proberlib.process.limits import Limits
from proberlib.process.outcome import ProcessOutcome, write_outcomes
from proberlib.process.supervisor import Supervisor
from proberlib.report.files import refuse_foreign
from proberlib.scenario.output import OUTCOMES, claim_output
from proberlib.settings import Settings

_TIMED_OUT, _OWN_ERROR, _CANNOT_RUN, _NOT_FOUND = 124, 125, 126, 127


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND [ARGUMENT...]"
    flags.add_limits(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    argv = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not argv:
        raise UsageError("no command to run; try: proberlib bound --timeout 60 -- make test")
    env = inherited.environment()
    settings = Settings.resolve(vars(args))
    bounds = fit_limits(Limits.of(settings, may_move=True), argv, env)
    if not settings.output:
        return _run_command(argv, env, bounds, None)
    with claim_output(settings.output, _say) as output:
        return _run_command(argv, env, bounds, output)


def _run_command(argv: list[str], env: dict[str, str], bounds: Limits, output: Path | None) -> int:
    if output:
        refuse_foreign(output / OUTCOMES, "outcomes")
        # Write the file first, so that an unwritable folder is refused before the command runs.
        write_outcomes(output / OUTCOMES, [])
    descriptors = inherited.descriptors()
    stdin, stdout, stderr = (fd if fd in descriptors else None for fd in range(3))
    on_terminal = inherited.on_terminal()
    job = returncode = reason = interruption = None
    with Supervisor(bounds, foreground=on_terminal) as supervisor:
        try:
            _say(supervisor.mechanism_note)
            others = [fd for fd in descriptors if fd > 2]
            # A job that is interrupted as it starts is swept, but would be missing from the outcome.
            with interruptions_held():
                job = supervisor.start(
                    argv, phase="command", env=env, stdin=stdin, stdout=stdout, stderr=stderr, pass_fds=others
                )
            returncode = job.wait()
        except CannotStart as error:
            returncode = _NOT_FOUND if error.errno == errno.ENOENT else _CANNOT_RUN
            reason = str(error)
        except RunEnded as error:
            reason = str(error)
        except KeyboardInterrupt as error:
            interruption, reason = error, "interrupted"
            if job and on_terminal and getattr(error, "signum", signal.SIGINT) == signal.SIGINT:
                # The command got the same Ctrl-C: let it act on that before it gets SIGTERM too.
                with suppress(KeyboardInterrupt):
                    job.wait(bounds.grace)
    if job and interruption:
        # A command that exits 0 because it was interrupted has not passed.
        returncode = job.wait(0) or None

    outcome = ProcessOutcome.of(os.path.basename(argv[0]), returncode, supervisor.close(), reason=reason)
    _say(outcome.line())
    if output:
        write_outcomes(output / OUTCOMES, [outcome])
    if interruption:
        raise interruption
    if outcome.status == "timeout":
        return _TIMED_OUT
    if returncode is None:
        return _OWN_ERROR
    return 128 - returncode if returncode < 0 else returncode


def _say(line: str | None) -> None:
    if line:
        print(f"proberlib bound: {line}", file=sys.stderr)
