"""The public handle on a running nginx, which every oracle takes."""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from proberlib.errors import CheckFailed, ProberError
from proberlib.probe.snapshot import Snapshot
from proberlib.server.target import LOOPBACK, Target
from proberlib.settings import Settings
from proberlib.traffic.dial import ask
from proberlib.traffic.request import Request, Response, encoded

if TYPE_CHECKING:
    from pathlib import Path


class Server:
    """A running nginx. Get one from `Server.start` or, inside a scenario's driver.py, `Server.current`."""

    def __init__(self, target: Target, stop: Callable[[], object] = lambda: None) -> None:
        self.host = target.endpoint.host
        self.port = target.endpoint.port
        self._target = target
        self._stop = stop

    @classmethod
    def start(
        cls,
        conf: str | os.PathLike[str] | None = None,
        *,
        nginx: str | os.PathLike[str] | None = None,
        load: Sequence[str | os.PathLike[str]] = (),
        nginx_src: str | os.PathLike[str] | None = None,
        location: str | None = None,
        http: str | None = None,
        env: Mapping[str, str] | None = None,
        tunables: bool = True,
        backend: str | os.PathLike[str] | None = None,
    ) -> Server:
        """Boot nginx from a conf template or, without one, from `location` and `http` directives alone.

        `load` names .so files, or modules' folders, which are built against the sources in `nginx_src` or a package's.
        `backend` is the protocol or the script file of the fake upstream that @BACKEND_PORT@ starts.
        """
        from proberlib.server.boot import boot
        from proberlib.server.configure import has_place_for
        from proberlib.server.spec import ServerSpec

        modules = [load] if isinstance(load, str | os.PathLike) else list(load)
        given = {"nginx": nginx or None, "load": modules, "location": location, "http": http, "backend": backend}
        settings = Settings.from_environment(env, **given, nginx_src=nginx_src, tunables=None if tunables else "0")
        # A driver inherits these from `run --location`, which says nothing about a conf of the driver's own.
        inherited = [name for name in ("location", "http") if settings.flags[name] is None and getattr(settings, name)]
        unplaced = {name: "" for name in inherited if conf is not None and not has_place_for(name, conf)}
        server = boot(ServerSpec.from_settings(settings.replace(**unplaced), conf))
        return cls(server, server.close)

    @classmethod
    def current(cls) -> Server:
        """The server that `proberlib run` booted for this driver."""
        settings = Settings.from_environment()
        if settings.runner_socket is None:
            raise ProberError("Server.current() works only in a driver that `proberlib run` started")
        return cls(Target.at(LOOPBACK, None, settings))

    def __repr__(self) -> str:
        return f"<Server on {self._target.endpoint}>"

    @property
    def pid(self) -> int:
        """The master's."""
        return self._target.master()

    @property
    def prefix(self) -> Path:
        from pathlib import Path

        if self._target.prefix is None:
            raise ProberError("proberlib did not start this server and does not know its prefix")
        return Path(self._target.prefix)

    @property
    def error_log(self) -> Path:
        return self.prefix / "logs" / "error.log"

    def get(self, path: str = "/") -> Response:
        """One GET on a connection of its own, over HTTP/1.1 unless the listener does not take that."""
        return self._target.get(path)

    def request(
        self,
        method: str = "GET",
        path: str = "/",
        *,
        headers: Mapping[str, str] | Iterable[tuple[str, str]] = (),
        body: bytes | str = b"",
        host: str | None = None,
    ) -> Response:
        """Any request on a connection of its own, in the listener's protocol. `host` is the Host and the SNI."""
        fields = headers.items() if isinstance(headers, Mapping) else headers
        request = Request.checked(path, method, fields, encoded(body) if isinstance(body, str) else body, host)
        return ask(self._target.endpoint, request, self._target.timeout)

    def connect(self) -> socket.socket:
        """A connected socket, past the handshake if the listener speaks TLS. Otherwise nothing has been sent on it."""
        endpoint = self._target.endpoint
        if endpoint.tls:
            return endpoint.connect(self._target.timeout)
        return endpoint.connect_tcp(self._target.timeout)

    def snapshot(self, *names: str) -> Snapshot:
        """The named gauges of every process, or all gauges."""
        return self._target.snapshot(names or None)

    def reload(self, *, drain: bool = True) -> None:
        """Send SIGHUP and wait for the new workers and, with `drain`, for the old ones to be gone."""
        from proberlib.server.reload import reload

        reload(self._target, drain=drain)

    def check_log(self, allow: str | None = None) -> None:
        """Fail on a sanitizer report, or on an alert, crit or emerg line that the regex `allow` does not match."""
        from proberlib.server.logs import log_gate, sanitizer_gate

        excuses = list(self._target.expected_in_log)
        if allow:
            excuses.append(allow)
        logs = self.error_log.parent
        for gate in sanitizer_gate(logs), log_gate(logs, lambda line: any(re.search(e, line) for e in excuses)):
            if gate.failure:
                raise CheckFailed("\n".join(gate.lines))

    def stop(self) -> None:
        """Stop a server from `Server.start`, sweep up after it and delete its prefix."""
        self._stop()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def target_of(server: Server) -> Target:
    """The oracles' way in, which keeps Target out of the public interface."""
    return server._target
