"""A shape: one way in which an exchange differs from the plain one. It is data, and touches no server."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from proberlib.hunting.variety.pages import ServedPage
from proberlib.server.hunted import READING_METHODS
from proberlib.traffic.chunks import chunked
from proberlib.traffic.connection import Protocol
from proberlib.traffic.http2_mishaps import Malformation, StreamStage
from proberlib.traffic.request import Request

Headers = tuple[tuple[str, str], ...]

# In a header's value, these stand for the validators of the plain reply, and for the URL of the request.
ETAG, DATE, URL = "@ETAG@", "@DATE@", "@URL@"
# What the request is about if its path is a folder, for a method that needs a file.
_FILE = "proberlib.txt"
_HEAVY_BYTES = 64 << 10
_OF_THE_BODY = ("Content-Length", "Content-Type", "Transfer-Encoding", "Content-Encoding")


class Manner(Enum):
    """How the client behaves. `clients.py` acts each out."""

    PLAIN = auto()
    MALFORMED = auto()
    """nginx should refuse the request, in any way that it likes."""
    PIPELINES = auto()
    ASKS_AGAIN = auto()
    """It sends the plain request next, on the same connection."""
    SENDS_IN_PIECES = auto()
    AWAITS_CONTINUE = auto()
    LEAVES_IN_BODY = auto()
    HALF_CLOSES = auto()
    READS_SLOWLY = auto()
    STOPS_READING = auto()
    LEAVES_IN_REPLY = auto()
    RESETS_IN_REPLY = auto()
    COMES_IN_A_CROWD = auto()
    OPENS_STREAMS = auto()
    RESETS_STREAM = auto()
    TAKES_LONG_REPLY = auto()
    SENDS_LONG_UPLOAD = auto()
    AFTER_LOGS_REOPEN = auto()
    AFTER_FILES_CHANGE = auto()


@dataclass(frozen=True)
class Shape:
    """Whatever it leaves unsaid stays as in the user's own request, which is the base."""

    name: str
    method: str | None = None
    headers: Headers = ()
    """These replace the base's headers of the same names."""
    without: tuple[str, ...] = ()
    below: str = ""
    """Added to the path."""
    needs_file: bool = False
    query: str | None = None
    """Added to the query."""
    body: bytes | None = None
    sends_own_body: bool = False
    """It sends the user's body, with the user's type, or else a small form."""
    chunk_bytes: int = 0
    """If set, the body goes in chunks of this size."""
    garbles: tuple[bytes, bytes] | None = None
    """The first of these bytes of HTTP/1 becomes the second."""
    manner: Manner = Manner.PLAIN
    protocol: Protocol | None = None
    """If it can be sent in only one."""
    malformation: Malformation | None = None
    stage: StreamStage | None = None
    page: ServedPage | None = None
    """What the upstream answers, or the file that is asked for."""
    lists_folder: bool = False
    """It asks for a folder of unlike files, which has no index page."""
    route: str = ""
    """A location of the minimal conf that leads on to the base's path."""
    after: Shape | None = None
    """What must be sent first, as a file must be put before it can be moved."""

    @property
    def is_heavy(self) -> bool:
        """Whether it takes many times as long as the plain request, on any machine."""
        size = self.page.size if self.page else len(self.body or b"")
        return size > _HEAVY_BYTES or self.manner not in (Manner.PLAIN, Manner.MALFORMED)

    def invents_a_body(self, base: Request) -> bool:
        """A real application might store such a form or file."""
        return self.body is not None or (self.sends_own_body and not base.body)

    def could_change_things(self, base: Request) -> bool:
        is_changing = (self.method or base.method) not in READING_METHODS
        return is_changing or self.manner is Manner.AFTER_FILES_CHANGE

    def applied_to(self, base: Request, own_body: Request, words: dict[str, str]) -> Request:
        """`own_body` is the base with a body. `words` has the values of ETAG and DATE."""
        request = own_body if self.sends_own_body else base
        request = request._replace(raw=None, body=request.content).without("Content-Length", "Transfer-Encoding")
        if self.body is not None:
            request = request.without(*_OF_THE_BODY)._replace(body=self.body)
            if request.method == "GET":
                request = request._replace(method="POST")
        elif self.method and not self.sends_own_body:
            request = request.without(*_OF_THE_BODY)._replace(body=b"")
        request = request._replace(method=self.method or request.method, path=self._path(request.path))

        words = words | {URL: request.path.partition("?")[0]}
        headers = tuple((name, _filled(value, words)) for name, value in self.headers)
        request = request.without(*self.without, *(name for name, _ in headers))
        request = request._replace(headers=request.headers + headers)
        if self.chunk_bytes:
            request = request._replace(body=chunked(request.body, self.chunk_bytes))
            request = request.with_default("Transfer-Encoding", "chunked")
        return request

    def _path(self, target: str) -> str:
        path, mark, query = target.partition("?")
        if self.needs_file and path.endswith("/"):
            path += _FILE
        if self.below:
            path = f"{path.rstrip('/')}/{self.below}"
        if self.query is not None:
            mark, query = "?", "&".join(filter(None, [query, self.query]))
        return path + mark + query


def _filled(value: str, words: dict[str, str]) -> str:
    for placeholder, word in words.items():
        value = value.replace(placeholder, word)
    return value
