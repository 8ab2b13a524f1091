"""Keeps the values of queries and headers, and the bodies of requests, out of reports. They often hold tokens.

Our own words name a request only by its path, so there it is enough to blank the query. The server can repeat any
part of a request, in a log line or in the name of a file, so whatever it said is also searched for each value.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from urllib.parse import unquote, unquote_plus

from proberlib.trace.stack import Leak
from proberlib.traffic.request import NUMBER, Request
from proberlib.verdict.causes import Sighting
from proberlib.verdict.findings import Finding
from proberlib.verdict.observations import NotRun, Observation

HIDDEN = "..."
# Anything shorter would also match the ordinary words and counts of a report.
_SHORTEST_WORD, _SHORTEST_NUMBER = 4, 6
# So many characters in a row of a value are hidden wherever they stand.
_FRAGMENT = 12
_SEARCHED_BODY_BYTES = 64 << 10
# What stands between the values of a query, a cookie, a form or JSON.
_SEPARATORS = re.compile(r"""[\s&;,="'{}\[\]:?]+""")


def without_query_values(text: str) -> str:
    """`/a?token=x&y` becomes `/a?token=...&...`, wherever it stands in the text."""
    return re.sub(r"(?<=\S)\?(\S+)", lambda found: "?" + "&".join(map(_without_value, found[1].split("&"))), text)


def _without_value(parameter: str) -> str:
    name, equals, value = parameter.partition("=")
    if value == NUMBER:
        return parameter
    if equals and value.strip("="):
        return f"{name}={HIDDEN}"
    # With no value, the name may be the token itself, padded with equals signs.
    return HIDDEN


def _values_in(request: Request) -> Iterator[str]:
    for parameter in request.path.partition("?")[2].split("&"):
        name, _, value = parameter.partition("=")
        value = value.strip("=") or name
        yield from (value, unquote(value), unquote_plus(value))
    for _, value in request.headers:
        yield value
    body = request.content[:_SEARCHED_BODY_BYTES].decode(errors="replace")
    yield from (body, unquote_plus(body))


class Secrets:
    """Those of the given requests."""

    def __init__(self, requests: Iterable[Request] = ()) -> None:
        words = {word for request in requests for value in _values_in(request) for word in _SEPARATORS.split(value)}
        long_enough = [word for word in words if len(word) >= (_SHORTEST_NUMBER if word.isdigit() else _SHORTEST_WORD)]
        self._words = sorted(long_enough, key=len, reverse=True)
        self._all_words = "\0".join(self._words)

    def _quoted(self, text: str) -> str:
        for word in self._words:
            pieces = word.split(NUMBER)
            if word != NUMBER and all(piece in text for piece in pieces):
                pattern = r"\d+".join(map(re.escape, pieces))
                text = re.sub(rf"(?<![A-Za-z0-9]){pattern}(?![A-Za-z0-9])", HIDDEN, text)
        return without_query_values(self._without_fragments(text))

    def _without_fragments(self, text: str) -> str:
        """A long value is often cut short, by the log's limit on a line or by ours on a quotation."""
        kept, hidden_up_to = [], -1
        for start, character in enumerate(text):
            fragment = text[start : start + _FRAGMENT]
            if len(fragment) == _FRAGMENT and fragment in self._all_words:
                if start > hidden_up_to:
                    kept.append(HIDDEN)
                hidden_up_to = start + _FRAGMENT
            elif start >= hidden_up_to:
                kept.append(character)
        return "".join(kept)

    def _finding(self, finding: Finding) -> Finding:
        return replace(
            finding,
            path=finding.path and without_query_values(finding.path),
            evidence=[self._quoted(line) for line in finding.evidence],
            contents=[self._quoted(line) for line in finding.contents],
        )

    def _sighting(self, sighting: Sighting) -> Sighting:
        what = sighting.what
        if isinstance(what, Leak):
            what = what._replace(detail=self._quoted(what.detail))
        return sighting._replace(what=what, findings=[self._finding(finding) for finding in sighting.findings])

    def hidden_in(self, observation: Observation) -> Observation:
        label, traffic = observation.label, observation.traffic
        return replace(
            observation,
            label=label._replace(path=label.path and without_query_values(label.path)),
            traffic=replace(traffic, target=without_query_values(traffic.target)),
            findings=[self._finding(finding) for finding in observation.findings],
            sightings=[self._sighting(sighting) for sighting in observation.sightings],
            doubts=[
                doubt._replace(text=without_query_values(doubt.text), quote=self._quoted(doubt.quote))
                for doubt in observation.doubts
            ],
            untraced=observation.untraced and without_query_values(observation.untraced),
            left_out=[self.hidden_in_step(skipped) for skipped in observation.left_out],
            logged=[self._quoted(line) for line in observation.logged],
        )

    def hidden_in_step(self, skipped: NotRun) -> NotRun:
        return skipped._replace(path=skipped.path and without_query_values(skipped.path))
