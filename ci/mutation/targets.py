"""The code that decides verdicts, and the tests that must notice any change in it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Target(NamedTuple):
    file: str
    tests: Sequence[str]
    functions: Sequence[str] = ()
    """Only these, if the file also does other work."""
    harmless: Mapping[str, str] = {}
    """Mutants that can change no verdict, as a survivor is printed, each with the reason."""


_EXCUSING = ("known", "accepted_by", "is_excused", "can_be_accepted", "can_be_accepted_by_owner", "unexplained")
_NO_WRAP = "If all floors climb, the last is not below the first, so the loop ends there anyway."
_SENT_TWICE = "A request that is sent twice gets the same first answer."

TARGETS = [
    Target(
        "hunting/measure/judge.py",
        ["hunting/test_judge.py"],
        harmless={"_still_growing: 4 -> 5": "It only sets how many samples the same stretch takes."},
    ),
    Target("hunting/measure/series.py", ["hunting/test_judge.py"]),
    Target("hunting/marks.py", ["hunting/test_marks.py"]),
    Target("verdict/decide.py", ["verdict/test_decide.py", "verdict/test_no_stack.py"]),
    Target("verdict/coverage.py", ["verdict/test_decide.py"], ["reaches", "_why_not"]),
    Target("verdict/code.py", ["verdict/test_code.py"], ["percent", "tested", "lack_of_requests", "lack_of_coverage"]),
    Target("verdict/known.py", ["verdict/test_decide.py"]),
    Target("verdict/doubts.py", ["verdict/test_decide.py"]),
    Target("verdict/report.py", ["verdict/test_decide.py"], ["verdict", "is_in_the_claims", "doubts"]),
    Target("verdict/causes.py", ["verdict/test_decide.py", "verdict/test_causes.py"], _EXCUSING),
    Target(
        "report/cases.py",
        ["report/test_one_result.py", "report/test_hunt_reports.py"],
        ["case_of", "cases"],
        harmless={"case_of: part.reason or '' -> part.reason": "A part that spoils the run always has a reason."},
    ),
    Target("hunting/explain/accounts.py", ["hunting/test_accounts.py"]),
    Target("hunting/plan/mixes.py", ["hunting/test_mixes.py"]),
    Target("hunting/variety/suspects.py", ["hunting/test_shapes.py"]),
    Target("hunting/variety/long_exchanges.py", ["hunting/test_shapes.py"], ["keeps_pace"]),
    Target("hunting/variety/shape.py", ["hunting/test_shapes.py"], ["could_change_things"]),
    Target(
        "watching/floors.py",
        ["watching/test_floors.py", "watching/test_history.py"],
        harmless={
            "_keep: self._pending + 1 -> self._pending - 1": "Counting down comes back to zero as soon as counting up.",
            "_keep: self._readings += 1 -> self._readings -= 1": "Only the multiples of a stride matter.",
            "_climb: start > 0 -> start >= 0": _NO_WRAP,
            "_climb: start > 0 and floors[start - 1].value < floors[start].value"
            " -> floors[start - 1].value < floors[start].value": _NO_WRAP,
            "_largest_fall: True -> False": "Both sides of the strict zip are made from one list.",
            "_has_stalled: True -> False": "Both sides of the strict zip are made from one list.",
        },
    ),
    Target("hunting/operations/statuses.py", ["hunting/test_statuses.py"]),
    Target(
        "server/error_log.py",
        ["server/test_error_log.py"],
        ["is_severe", "is_undefined_behavior", "kind", "parse_line", "_echoes_request", "_from_json", "parse_lines"],
        harmless={
            "is_undefined_behavior: self.is_stderr and ': runtime error: ' in self.text and bool(re.match("
            "_UNDEFINED_BEHAVIOR, self.text)) -> self.is_stderr and bool(re.match(_UNDEFINED_BEHAVIOR, self.text))": (
                "The search for the words only spares the slower pattern, which holds them too."
            ),
        },
    ),
    Target("scenario/driver_tap.py", ["scenario/test_driver_tap.py"]),
    Target("oracles/growth.py", ["oracles/test_growth.py", "oracles/test_baseline.py"]),
    Target(
        "oracles/baseline.py",
        ["oracles/test_baseline.py"],
        harmless={"__init__: not master -> True": "Waiting for the workers' timers changes nothing in the master."},
    ),
    Target("oracles/slope.py", ["oracles/test_slope.py"]),
    Target(
        "oracles/starvation.py",
        ["oracles/test_starvation.py"],
        harmless={
            "check_limit: not self._target.outside -> True": "Both ways lead to the same workers.",
            "_answer: False -> True": _SENT_TWICE,
            "_answer: fresh or self._target.endpoint.tls -> True": _SENT_TWICE,
        },
    ),
    Target("probe/outside.py", ["probe/test_rest.py", "probe/test_still_windows.py"], ["_read_settled"]),
]
