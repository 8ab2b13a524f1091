"""A case's traffic: one exchange, blocks on one connection, or concurrent legs."""

from __future__ import annotations

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from proberlib.errors import CheckFailed
from proberlib.rules import expectations
from proberlib.rules.model import Case, CaseResult, RuleExchange
from proberlib.traffic.connection import Endpoint, reset
from proberlib.traffic.http1 import ResponseParser
from proberlib.traffic.pacing import write_paced
from proberlib.traffic.reading import Reader, read_together, watch_idle
from proberlib.traffic.request import MAX_RESPONSE_BYTES
from proberlib.waiting import pause


@contextmanager
def failing_as(step: str) -> Iterator[None]:
    """Turn a transport error into a failure of this case, so that the other cases still run."""
    try:
        yield
    except OSError as error:
        raise CheckFailed(f"{step} failed: {error.strerror or error}") from None


class Wire:
    """Failed assertions go to `result`. CheckFailed means that the case cannot go on."""

    def __init__(self, case: Case, endpoint: Endpoint, timeout: float, result: CaseResult) -> None:
        self._case = case
        self._endpoint = endpoint
        self._timeout = timeout
        self._result = result

    def single(self, prefix: str = "") -> None:
        with self._connect(prefix) as sock:
            self._exchange(sock, self._case.exchanges[0], prefix)

    def blocks(self) -> None:
        blocks = self._case.exchanges
        with self._connect("") as sock:
            for done, block in enumerate(blocks, 1):
                try:
                    self._exchange(sock, block, f'block "{block.name}": ', framed=done < len(blocks))
                except CheckFailed as error:
                    self._result.fail(str(error), *(f'block "{b.name}": not reached' for b in blocks[done:]))
                    return

    def concurrent(self) -> None:
        exchange, count = self._case.exchanges[0], self._case.concurrent
        prefixes = [f"concurrent leg {leg}/{count}: " for leg in range(1, count + 1)]
        with ExitStack() as stack:
            legs = {prefix: stack.enter_context(self._connect(prefix)) for prefix in prefixes}
            readers: list[Reader] = []
            for prefix, sock in legs.items():
                # Pacing every leg would let the first be answered before the last was sent.
                self._write(sock, exchange, prefix, paced=not readers)
                readers.append(self._start_reading(sock, exchange))
            read_together(readers)
        for prefix, reader in zip(prefixes, readers, strict=True):
            self._judge(reader, exchange, prefix)

    def _connect(self, prefix: str) -> socket.socket:
        step = f"{prefix}connecting"
        if source := self._case.source:
            step += f" from {source}"
        with failing_as(step):
            return self._endpoint.connect(self._timeout, source=source, rcvbuf=self._case.exchanges[0].rcvbuf)

    def _exchange(self, sock: socket.socket, exchange: RuleExchange, prefix: str, *, framed: bool = False) -> None:
        self._write(sock, exchange, prefix)
        if exchange.abort_at is not None:
            reset(sock)
        elif exchange.hold_ms:
            pause(exchange.hold_ms / 1000)
        elif exchange.idle_ms:
            with failing_as(f"{prefix}waiting"):
                event = watch_idle(sock, exchange.idle_ms / 1000)
            if event:
                self._result.fail(f"{prefix}expect_idle {exchange.idle_ms}: the server {event}")
        else:
            reader = self._start_reading(sock, exchange, framed=framed)
            read_together([reader])
            self._judge(reader, exchange, prefix)

    def _write(self, sock: socket.socket, exchange: RuleExchange, prefix: str, *, paced: bool = True) -> None:
        paces = exchange.paces if paced else []
        with failing_as(f"{prefix}writing the request"):
            write_paced(sock, exchange.request()[: exchange.abort_at], paces, self._timeout)

    def _start_reading(self, sock: socket.socket, exchange: RuleExchange, *, framed: bool = False) -> Reader:
        if exchange.shutdown is not None:
            # A peer that has already reset makes this fail, and the read then sees the reset.
            with suppress(OSError):
                # A TLS socket's own method would also drop the session that decrypts the response.
                socket.socket.shutdown(sock, exchange.shutdown)
        # Rules judge the raw bytes, so a 1xx response counts as the response, and a HEAD request is not special.
        return Reader(
            sock,
            self._timeout,
            ResponseParser(interim_is_final=True),
            until="framed end" if framed else "close",
            pace=exchange.read_pace,
            most_bytes=MAX_RESPONSE_BYTES,
        )

    def _judge(self, reader: Reader, exchange: RuleExchange, prefix: str) -> None:
        limit = exchange.close_within_ms
        if reader.error and not (isinstance(reader.error, TimeoutError) and limit is not None):
            with failing_as(f"{prefix}reading the response"):
                raise reader.error
        response = reader.response
        self._result.remark(f"<- status {response.status}, {len(response.body)} body bytes")
        self._result.fail_each(expectations.failures(exchange, response), prefix)
        if limit is None:
            return
        if reader.closed_after is None:
            self._result.fail(f"{prefix}expect_close_within {limit}: the server left the connection open")
        elif int(reader.closed_after * 1000) > limit:
            self._result.fail(f"{prefix}expect_close_within {limit}: the server closed later than that")
