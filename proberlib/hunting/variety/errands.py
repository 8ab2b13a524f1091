"""Makes each shape ready for one server, or says why it must be left out there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from proberlib.conf import intentions, touched, varied
from proberlib.hunting.operations.handshakes import handshakes_with
from proberlib.hunting.operations.request import compressed, fresh
from proberlib.hunting.variety import pages
from proberlib.hunting.variety.clients import Errand
from proberlib.hunting.variety.pages import ServedPage
from proberlib.hunting.variety.plan import ShapedWorkload
from proberlib.hunting.variety.request_shapes import PLAIN
from proberlib.hunting.variety.shape import DATE, ETAG, Manner, Shape
from proberlib.server import hunted
from proberlib.server.boot import OwnServer
from proberlib.traffic.connection import Endpoint
from proberlib.traffic.request import Request, Response
from proberlib.upstream.script import WEB_PROTOCOLS

_FILES = "proberlib"
_ANY_ETAG, _ANY_DATE = '"v1"', "Thu, 01 Jan 2015 00:00:00 GMT"
_ANY_REPLY_WILL_DO = (Manner.READS_SLOWLY, Manner.STOPS_READING, Manner.LEAVES_IN_REPLY, Manner.RESETS_IN_REPLY)


class Errands:
    def __init__(self, server: OwnServer, workers: Sequence[int]) -> None:
        self._server = server
        self._workers = workers
        self._backends = [backend for name, backend in server.backends.running.items() if name != "echo"]
        self._has_web_upstream = any(name in WEB_PROTOCOLS for name in server.backends.running)
        self._routes = varied.routes_in(server.conf)
        self._why_not_changing = hunted.why_nothing_may_change(server)
        self.plain_replies: dict[str, Response] = {}
        """By the name of the place. The operation puts each here before it sends any other shape there."""
        self._files: dict[ServedPage, str] = {}

    def only_repeats(self, part: ShapedWorkload) -> bool:
        """Whether the shape would be no more than the plain request here. That is not worth a word in the report."""
        if part.shape.manner is Manner.AFTER_FILES_CHANGE:
            return not touched.files_to_touch(self._server.folder)
        return part.shape.lists_folder and not self._serves_our_files(part)

    def why_left_out(self, part: ShapedWorkload) -> str | None:
        shape, base = part.shape, part.requests[-1]
        if self._why_not_changing and shape.could_change_things(base):
            return self._why_not_changing
        if shape.invents_a_body(base) and (reason := hunted.why_upstreams_must_be_spared(self._server)):
            return reason
        if part.endpoint_on(self._server).protocol == "stream":
            return "a stream listener has no requests to vary"
        if not self._endpoint(part):
            return f"the listener does not speak {'HTTP/2' if shape.protocol == 'http2' else 'HTTP/1'}"
        if shape.route and shape.route not in self._routes:
            return "only the conf that --location makes has a way there"
        if shape.route in varied.THROUGH_SSI and intentions.runs_lua(self._server.conf):
            return "they go through SSI, which the Lua module does not support"
        if shape.page and shape.manner not in _ANY_REPLY_WILL_DO and not self._can_serve(shape.page, part):
            return "no fake upstream or file of ours gives the reply"
        return None

    def _can_serve(self, page: ServedPage, part: ShapedWorkload) -> bool:
        if varied.UPSTREAM in self._routes:
            return self._serves_our_files(part)
        if self._has_web_upstream:
            return True
        if self._backends:
            # A value in memcached or Redis has no head.
            return page.status == 200 and not page.headers
        return page.can_be_a_file and self._serves_our_files(part)

    def _serves_our_files(self, part: ShapedWorkload) -> bool:
        """Whether a reply may come from another path than that of the base, in the outermost location."""
        if not self._server.spec.is_minimal:
            return False
        if part.requests[-1].path.partition("?")[0] == "/":
            return True
        # With no upstream in the conf, the user's path has only one reply to give.
        return varied.UPSTREAM in self._routes and not part.seen

    def _endpoint(self, part: ShapedWorkload) -> Endpoint | None:
        own = part.endpoint_on(self._server)
        wanted = part.shape.protocol or ("http1" if "http1" in own.protocols else "http2")
        # The minimal conf has one server, whose second listener speaks HTTP/2.
        others = self._server.endpoints[-1:] if self._routes else ()
        for endpoint in (own, *others):
            if wanted in endpoint.protocols:
                handshakes = handshakes_with(self._server, endpoint, self._workers)
                # One shape is enough to show what only a full TLS handshake does.
                if part.shape is PLAIN:
                    return handshakes.full.preferring(wanted)
                return handshakes.resumed.preferring(wanted)
        return None

    @contextmanager
    def prepared(self, part: ShapedWorkload, shape: Shape) -> Iterator[Errand]:
        """Meanwhile the fake upstreams answer with the shape's page."""
        errand = self._errand(part, shape)
        if shape.page is None:
            yield errand
            return
        for backend in self._backends:
            backend.play(shape.page.played_on(backend.script))
        try:
            yield errand
        finally:
            for backend in self._backends:
                backend.play(backend.script)
                backend.resume()

    def _errand(self, part: ShapedWorkload, shape: Shape) -> Errand:
        base = compressed(fresh(part.requests[-1]))
        plain = self.plain_replies.get(part.name, Response(b""))
        words = {ETAG: plain.header("etag") or _ANY_ETAG, DATE: plain.header("last-modified") or _ANY_DATE}
        request = shape.applied_to(base, compressed(fresh(part.with_body)), words)
        if shape.page:
            request = request._replace(path=self._path_to(shape.page, part, request))
        if shape.lists_folder:
            request = request._replace(path="?".join([self._listed_folder, *request.path.split("?", 1)[1:]]))
        if shape.route:
            request = request.with_default(varied.TARGET_HEADER, request.path)._replace(path=shape.route)
        endpoint = self._endpoint(part.with_shape(shape))
        assert endpoint, "such a shape is left out"
        if shape.garbles:
            raw = request._replace(host=request.host or endpoint.server_name).http1()
            request = request._replace(raw=raw.replace(*shape.garbles, 1))
        return Errand(shape, endpoint, request, base, part.places, is_plain_served=plain.status < 400)

    def _path_to(self, page: ServedPage, part: ShapedWorkload, request: Request) -> str:
        name = part.shape.name
        path, mark, query = request.path.partition("?")
        if self._serves_our_files(part) and page.can_be_a_file:
            return f"/{self._file_for(page)}{mark}{query}"
        if varied.UPSTREAM in self._routes:
            return f"{varied.UPSTREAM}{name}{mark}{query}" if self._serves_our_files(part) else request.path
        if self._backends:
            # A cache must not answer with the page of another shape.
            return f"{path}?{'&'.join(filter(None, [query, f'reply={name}-{page.size}']))}"
        return request.path

    @cached_property
    def _listed_folder(self) -> str:
        name = f"{_FILES}/folder/"
        pages.fill_folder(self._server.folder / "html" / name)
        return f"/{name}"

    def _file_for(self, page: ServedPage) -> str:
        if page not in self._files:
            self._files[page] = name = f"{_FILES}/{page.make.__name__}-{page.size}.{page.extension}"
            file = self._server.folder / "html" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(page.content)
        return self._files[page]
