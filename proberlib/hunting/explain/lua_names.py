"""Makes the Lua frames of every stack name the user's own files and lines."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path

from proberlib.conf.lua_sources import Excerpt, LuaSources
from proberlib.server.boot import OwnServer
from proberlib.server.target import Target
from proberlib.trace.lua_frames import script_place
from proberlib.trace.tracee import Tracee, Watcher
from proberlib.trace.unwind import Place


class LuaNames(Watcher):
    """Give one to each tracer whose stacks may reach a report."""

    def __init__(self, server: Target) -> None:
        assert isinstance(server, OwnServer), "only a server that this process started is ever traced"
        self._server = server
        self._places: dict[tuple[str, int, int], Place] = {}

    def attach(self, process: Tracee) -> None:
        process.lua.locate = self._locate

    @cached_property
    def _sources(self) -> LuaSources:
        spec = self._server.spec
        excerpts = [Excerpt("--location", spec.location), Excerpt("--http", spec.http), *spec.excerpts]
        return LuaSources(self._server.copies, Path(spec.context.cwd), excerpts, spec.originals)

    def _locate(self, chunk: str, line: int, function_line: int) -> Place:
        key = chunk, line, function_line
        if key not in self._places:
            self._places[key] = script_place(*self._sources.find(*key))
        return self._places[key]
