"""Tells a broken reply from one that the conf asked for, or that an upstream spoiled."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from http import HTTPStatus

from proberlib.conf import intentions
from proberlib.errors import GaugeUnavailable
from proberlib.hunting.operations.base import Misbehaved
from proberlib.hunting.operations.statuses import CLOSED
from proberlib.hunting.plan import obstacles
from proberlib.server.boot import OwnServer
from proberlib.traffic.client import Client, Http1Client
from proberlib.traffic.encodings import decoding_error
from proberlib.traffic.request import MAX_RESPONSE_BYTES, Response
from proberlib.verdict.findings import ConfPlace, Incident, Occurrence

_LOG_TAIL_BYTES = 64 << 10
# nginx begins when 1 slot in 16 is left, and by the time we look it has freed some.
_SCARCE_SHARE = 4


def broken_reply(defect: str) -> Misbehaved:
    return Misbehaved(Occurrence(Incident.BROKEN_REPLY, 1, [defect]))


class ReplyJudge:
    """`meant` are the statuses that the user expects."""

    def __init__(self, server: OwnServer, meant: Collection[int]) -> None:
        self._server = server
        self._meant = meant
        self._may_close: dict[tuple[ConfPlace, ...], bool] = {}
        self._script = server.spec.backend
        self.upstreams_behave = not ((self._script and self._script.faults) or server.foreign_upstreams)
        """Whether we know that they do. If not, any defect may be theirs."""

    def check(self, client: Client, places: tuple[ConfPlace, ...], *, is_precompressed: bool = False) -> None:
        """For a client whose reply has ended. `places` are where it landed, if that is known. Raises Misbehaved."""
        if not self.upstreams_behave:
            return
        response, defect = client.response, client.defect
        if defect and (response.raw or not self._closed_on_purpose(places)):
            raise broken_reply(defect)
        if not is_precompressed and (error := _encoding_defect(response)) and not self._declares_an_encoding():
            raise broken_reply(error)

    def check_nothing_follows(self, client: Http1Client) -> None:
        """For a client that sent one request other than HEAD, once the workers are at rest. Raises Misbehaved.

        The client of a page then has only a part of it. After an error page, it has lost nothing.
        """
        if self.upstreams_behave and client.status == HTTPStatus.OK and client.receive_surplus():
            raise broken_reply("more bytes follow the end of the reply")

    def _declares_an_encoding(self) -> bool:
        is_scripted = self._script is not None and bool(self._script.headers)
        return is_scripted or intentions.declares_an_encoding(self._server.conf, self._server.folder)

    def _is_told_to_close(self, places: tuple[ConfPlace, ...]) -> bool:
        conf, servers = self._server.conf, []
        # The minimal conf has one server, and gains locations after its places were numbered.
        if not self._server.spec.is_minimal:
            blocks = obstacles.places_in(conf)
            servers = [outer for place in places for outer in blocks[place.number].outwards()]
        return CLOSED in self._meant or intentions.may_close_without_reply(conf, self._server.folder, set(servers))

    def _is_short_of_connections(self) -> bool:
        """nginx then closes those that have yet to send a request. The leak behind that is the finding."""
        with suppress(GaugeUnavailable):
            for worker in self._server.snapshot(["connections.free", "connections.total"]).workers:
                if worker.number("connections.free") <= worker.number("connections.total") // _SCARCE_SHARE:
                    return True
        return False

    def _closed_on_purpose(self, places: tuple[ConfPlace, ...]) -> bool:
        """A module that drops a client by its own rules says so in the access log."""
        if places not in self._may_close:
            self._may_close[places] = self._is_told_to_close(places)
        if self._may_close[places] or self._is_short_of_connections():
            return True
        with suppress(OSError), (self._server.folder / "logs" / "access.log").open("rb") as log:
            log.seek(max(0, log.seek(0, 2) - _LOG_TAIL_BYTES))
            return b'" %d ' % CLOSED in log.read()
        return False


def _encoding_defect(response: Response) -> str | None:
    """A range is only a part of an encoded stream, and the reply to HEAD has none of it."""
    encoding = (response.header("content-encoding") or "").lower()
    if not encoding or response.status == 206 or len(response.raw) >= MAX_RESPONSE_BYTES or not response.content:
        return None
    if error := decoding_error(encoding, response.content):
        return f"the body does not decode as {encoding}: {error}"
    return None
