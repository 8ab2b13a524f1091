"""Directives that are fine alone, but together contradict each other or could assert nothing."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from proberlib.rules.directives import EXPECTATIONS
from proberlib.rules.model import Case, RuleExchange, Scope
from proberlib.traffic.pacing import longest_stall_ms

MAX_STALL_MS = 10_000

# A line and what is wrong with it.
Problem = tuple[int, str]

_NEVER_READ = ("abort", "hold", "expect_idle")
_Clash = tuple[tuple[str, ...], tuple[str, ...], str]
_EXCHANGE_CLASHES: tuple[_Clash, ...] = (
    (_NEVER_READ, (*_NEVER_READ, "expect_close_within"), "an exchange ends in one way"),
    (("abort",), ("shutdown",), "a reset leaves nothing to shut down"),
    (_NEVER_READ, ("recv_slow", *EXPECTATIONS), "no response is read"),
)
_CASE_CLASHES: tuple[_Clash, ...] = (
    (("concurrent", "fanout"), ("block",), "blocks share one connection"),
    (("concurrent",), ("fanout",), "the legs run either together or in turn"),
)
_NEEDS = {
    "concurrent": ("probe", "delta"),
    "open_conns": ("probe",),
    "zone_invariant": ("fanout",),
    "quiesce": ("probe", "delta", "probe_baseline", "zone_invariant"),
}


def problems(case: Case, timeout_ms: int) -> Iterator[Problem]:
    for exchange in case.exchanges:
        for these, those, why in _EXCHANGE_CLASHES:
            yield from _clashes(exchange, these, those, why)
        for directive, ms in ("expect_close_within", exchange.close_within_ms), ("expect_idle", exchange.idle_ms):
            if ms is not None and ms >= timeout_ms:
                yield exchange.lines[directive][0], f"{directive} {ms} must be below -t, which is {timeout_ms}"
    for these, those, why in _CASE_CLASHES:
        yield from _clashes(case, these, those, why)
    for directive, partners in _NEEDS.items():
        if directive in case.lines and case.lines.keys().isdisjoint(partners):
            yield case.lines[directive][0], f"{directive} needs a {' or '.join(partners)} line in its case"
    if case.has_blocks:
        yield from _block_problems(case)
    if case.concurrent:
        yield from _concurrent_problems(case.exchanges[0])
    yield from _stall_problems(case)


def _clashes(scope: Scope, these: tuple[str, ...], those: tuple[str, ...], why: str) -> Iterator[Problem]:
    for one, other in product(these, those):
        if one != other and one in scope.lines and other in scope.lines:
            line = max(scope.lines[one][0], scope.lines[other][0])
            yield line, f"{one} and {other} exclude each other: {why}"


def _block_problems(case: Case) -> Iterator[Problem]:
    for block in case.exchanges:
        if not block.length:
            yield block.line, f'block "{block.name}" sends nothing'
        for directive in _NEVER_READ:
            if directive in block.lines and block is not case.exchanges[-1]:
                yield block.lines[directive][0], f"{directive} ends the connection, so only the last block may"
        if block.rcvbuf and block is not case.exchanges[0]:
            yield block.lines["so_rcvbuf"][0], "so_rcvbuf is set before connecting, so only in the first block"


def _concurrent_problems(exchange: RuleExchange) -> Iterator[Problem]:
    for directive in _NEVER_READ:
        if directive in exchange.lines:
            yield exchange.lines[directive][0], f"concurrent and {directive} exclude each other: every leg is read"
    yield from _clashes(exchange, ("recv_slow",), ("expect_close_within",), "the case is concurrent")


def _stall_problems(case: Case) -> Iterator[Problem]:
    stall = sum(
        longest_stall_ms(exchange.paces, exchange.length) + (exchange.hold_ms or 0) + (exchange.idle_ms or 0)
        for exchange in case.exchanges
    )
    if stall > MAX_STALL_MS:
        yield case.line, f"this case can stall for {stall} ms in all; the limit is {MAX_STALL_MS} ms"
