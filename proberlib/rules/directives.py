"""Every directive: how it is written, and what it adds to its exchange or case."""

from __future__ import annotations

from proberlib.errors import UsageError
from proberlib.rules import arguments
from proberlib.rules.arguments import integers, required
from proberlib.rules.model import Case, Fanout, Quiesce, RuleExchange, Scope
from proberlib.syntax import LARGEST, as_text, integer, unescape, words
from proberlib.traffic.pacing import WritePace
from proberlib.traffic.reading import ReadPace

MAX_REQUEST_BYTES = 256 << 20
MAX_BLOCKS = 16
MAX_ASSERTIONS = 32
MAX_PACES = 16
EXPECTATIONS = ("expect", "expect_not", "error_code_like")

_MS = (1, 10_000)
_PIECE = (1, 4096)
_LEGS = (2, 64)
_QUIESCE_MS = 2000

# Each directive's arguments, as an error message shows them.
_OF_EXCHANGE = {
    "send": "TEXT",
    "repeat": "N TEXT",
    "pause": "MS",
    "send_slow": "BYTES MS",
    "send_slow_chunks": "MS",
    "shutdown": "0|1|2",
    "abort": "OFFSET",
    "hold": "MS",
    "recv_slow": "BYTES MS",
    "so_rcvbuf": "BYTES",
    "expect_close_within": "MS",
    "expect_idle": "MS",
    "expect": "status=N | body~TEXT | body_sha256=HEX | header~TEXT | raw_response_headers_like~REGEX",
    "expect_not": "body~TEXT | header~TEXT",
    "error_code_like": "REGEX",
    "dechunk": "",
    "gunzip": "",
    "json_sort": "",
}
USAGE = {
    **_OF_EXCHANGE,
    "name": "TEXT",
    "block": "NAME",
    "from": "IPV4",
    "fault": "QUERY",
    "probe": "PATH OP VALUE",
    "delta": "PATH OP VALUE",
    "probe_baseline": "PATH OP VALUE",
    "no_error_log": "REGEX",
    "grep_error_log": "REGEX",
    "pid_may_change": "",
    "open_conns": "N",
    "concurrent": "N",
    "xfail": "[REASON]",
    "fanout": "N [MIN]",
    "quiesce": "PATH [MS]",
    "zone_invariant": "coherent PATH | monotonic PATH | at_rest PATH OP VALUE",
}

# The directives of a group are counted together. One that is in no group may stand once.
_GROUPS: dict[tuple[str, ...], int | None] = {
    ("send", "repeat", "from", "fault"): None,
    ("pause", "send_slow", "send_slow_chunks"): MAX_PACES,
    EXPECTATIONS: MAX_ASSERTIONS,
    ("block",): MAX_BLOCKS,
    **{
        (name,): MAX_ASSERTIONS
        for name in ("probe", "delta", "probe_baseline", "no_error_log", "grep_error_log", "zone_invariant")
    },
}
_LIMITS = {name: (group, most) for group, most in _GROUPS.items() for name in group}


def apply(case: Case, directive: str, argument: bytes, line: int) -> None:
    """`argument` has lost its leading blanks only. Raises UsageError."""
    exchange = case.exchanges[-1]
    of_exchange = directive in _OF_EXCHANGE
    _count(exchange if of_exchange else case, directive, line)
    if directive == "block" and exchange.lines and not case.has_blocks:
        stray, lines = next(iter(exchange.lines.items()))
        raise UsageError(f"{stray} on line {lines[0]} stands before the first block; move it into one")
    if directive == "send" and argument[-1:].isspace() and argument.rstrip().endswith(b"\\n"):
        case.hint = case.hint or f"the send on line {line} has blanks after its last \\n, and they are sent"
    try:
        if not USAGE[directive]:
            words(argument, 0, 0)
        elif of_exchange:
            _add_to_exchange(exchange, directive, argument)
        else:
            _add_to_case(case, directive, argument, line)
    except UsageError as error:
        usage = f"{directive} {USAGE[directive]}".rstrip()
        raise UsageError(f"{directive}: {error} (usage: {usage})") from None
    if directive in ("send", "repeat") and sum(block.length for block in case.exchanges) > MAX_REQUEST_BYTES:
        raise UsageError(f"a case sends at most {MAX_REQUEST_BYTES >> 20} MiB")


def _count(scope: Scope, directive: str, line: int) -> None:
    scope.lines.setdefault(directive, []).append(line)
    group, most = _LIMITS.get(directive) or ((directive,), 1)
    if most is None or sum(len(scope.lines.get(name, ())) for name in group) <= most:
        return
    where = "block" if isinstance(scope, RuleExchange) and scope.name else "case"
    if most == 1:
        raise UsageError(f"{directive} may stand once in a {where}, and is on line {scope.lines[directive][0]}")
    raise UsageError(f"a {where} holds at most {most} lines of {', '.join(group)}")


def _add_to_exchange(exchange: RuleExchange, directive: str, argument: bytes) -> None:
    match directive:
        case "send":
            exchange.append(unescape(argument))
        case "expect" | "expect_not":
            exchange.expectations.append(arguments.expectation(argument, wanted=directive == "expect"))
        case "error_code_like":
            exchange.expectations.append(arguments.status_pattern(argument))
        case "repeat":
            exchange.append(*arguments.repetition(argument))
        case "pause":
            exchange.paces.append(WritePace(exchange.length, integers(argument, _MS)[0]))
        case "send_slow":
            size, ms = integers(argument, _PIECE, _MS)
            exchange.paces.append(WritePace(exchange.length, ms, size))
        case "send_slow_chunks":
            exchange.paces.append(WritePace(exchange.length, integers(argument, _MS)[0], "chunk"))
        case "shutdown":
            [exchange.shutdown] = integers(argument, (0, 2))
        case "abort":
            [exchange.abort_at] = integers(argument, (0, LARGEST))
        case "hold":
            [exchange.hold_ms] = integers(argument, _MS)
        case "recv_slow":
            exchange.read_pace = ReadPace(*integers(argument, _PIECE, _MS))
        case "so_rcvbuf":
            [exchange.rcvbuf] = integers(argument, (128, 1 << 20))
        case "expect_close_within":
            [exchange.close_within_ms] = integers(argument, (0, _MS[1]))
        case "expect_idle":
            [exchange.idle_ms] = integers(argument, _MS)


def _add_to_case(case: Case, directive: str, argument: bytes, line: int) -> None:
    match directive:
        case "probe":
            case.probes.append(arguments.comparison(argument))
        case "delta":
            case.deltas.append(arguments.comparison(argument, numbers_only=True))
        case "probe_baseline":
            case.baselines.append(arguments.comparison(argument, numbers_only=True))
        case "no_error_log" | "grep_error_log":
            case.log_checks.append(arguments.log_check(argument, wanted=directive == "grep_error_log"))
        case "block":
            block = RuleExchange(as_text(required(argument)), line)
            if not case.has_blocks:
                case.exchanges.clear()
            case.exchanges.append(block)
        case "from":
            case.source = arguments.ipv4(as_text(required(argument)))
        case "fault":
            case.fault = as_text(required(argument))
        case "xfail":
            case.xfail = as_text(argument.strip())
        case "open_conns":
            [case.open_conns] = integers(argument, (1, 512))
        case "concurrent":
            [case.concurrent] = integers(argument, _LEGS)
        case "fanout":
            count, *least = words(argument, 1, 2)
            legs = integer(count, *_LEGS)
            case.fanout = Fanout(legs, integer(least[0], 2, legs) if least else 2)
        case "quiesce":
            path, *limit = words(argument, 1, 2)
            case.quiesce = Quiesce(as_text(path), integer(limit[0], 1, 30_000) if limit else _QUIESCE_MS)
        case "zone_invariant":
            case.invariants.append(arguments.invariant(argument))
