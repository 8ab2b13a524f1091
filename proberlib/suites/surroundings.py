"""What a block needs beside nginx: Redis or memcached, its mock servers, its Perl, and the requests before its own."""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from proberlib.process.launcher import Launcher
from proberlib.server.backends import Backends
from proberlib.server.spec import Attendants, ServerSpec
from proberlib.suites import companion, history, layout, mocks
from proberlib.suites.block import Block, Skip, Value
from proberlib.suites.companion import Companion
from proberlib.suites.program import Program
from proberlib.suites.stores import PORT_VARIABLE, STORES, store_named_by
from proberlib.upstream.conversation import Contents
from proberlib.upstream.fake import Backend, DatagramSink
from proberlib.upstream.script import Script

_LISTEN = re.compile(r"\blisten\s+(?:\S+:)?([0-9]{1,5})\b")


class Surroundings:
    """`chosen` is the script that --backend names. Each server of the block gets them afresh."""

    def __init__(self, block: Block, program: Program, spec: ServerSpec, chosen: Script | None) -> None:
        self.block = block
        """As its Perl has left it, once a server has been ready."""
        self.reached: set[str] = set()
        """The protocols of the fake upstreams that nginx has talked to."""
        self.stored: dict[int | Path, Contents] = {}
        """What the fake upstream at each address holds when the block's requests begin."""
        self._backends: dict[int | Path, Backend] = {}
        self._program = program
        self._companion: Companion | None = None
        self._failure: Skip | None = None
        self._scripts = _scripts_by_port(block, spec, chosen)

    @property
    def has_stores(self) -> bool:
        return bool(self._scripts)

    def require_sound(self) -> None:
        """Raises Skip if the block's Perl failed while the requests went on."""
        if self._failure:
            raise self._failure

    @contextmanager
    def attend(self, prefix: Path, supervisor: Launcher, backends: Backends) -> Iterator[Attendants]:
        with ExitStack() as running:
            if companion.is_needed(self.block):
                self._companion = Companion(self._program, self.block, prefix, supervisor)
                running.enter_context(closing(self._companion)).await_set_up()
            self._backends = {}
            for address, script in self._tcp_servers().items():
                backend = running.enter_context(closing(Backend(script, mocks.bound_to(address, socket.SOCK_STREAM))))
                self._backends[address] = backend
                self.stored.setdefault(address, backend.contents())
                name = f"{script.proto} {address}" if script.proto in backends.running else script.proto
                backends.running[name] = backend
            self.rewind()
            udp_ports = []
            if self.block.has("udp_listen"):
                answer = mocks.udp_behaviour(self.block, self._ask).answer_datagram
                bound = mocks.bound_to(self._address_of("udp_listen"), socket.SOCK_DGRAM)
                udp_ports.append(running.enter_context(closing(DatagramSink(bound, answer))).port)

            yield Attendants(udp_ports, self._on_ready)

            self.reached |= {one.script.proto for one in backends.running.values() if one.activity().commands}
            if self._companion:
                self._failure = self._failure or self._companion.failure

    def rewind(self) -> None:
        """Make the next requests find all as the first did. A cache would otherwise miss only once."""
        for address, backend in self._backends.items():
            backend.restore(self.stored[address])
            if backend.script.canned:
                backend.hang_up()

    def keep_stored(self) -> None:
        """From now on, `rewind` goes back to what the stores hold at present."""
        self.stored |= {address: backend.contents() for address, backend in self._backends.items()}

    def _tcp_servers(self) -> dict[int | Path, Script]:
        servers: dict[int | Path, Script] = dict(self._scripts.items())
        if self.block.has("tcp_listen"):
            behaviour = mocks.tcp_behaviour(self.block, self._ask)
            servers[self._address_of("tcp_listen")] = Script("canned", canned=behaviour)
        return servers

    def _address_of(self, section: str) -> int | Path:
        root = self._program.stage.root
        return mocks.address_of(self.block, section, cwd=root, own=root.parent)

    def _ask(self, section: str, query: bytes) -> Value:
        assert self._companion
        return self._companion.reply(section, query)

    def _on_ready(self) -> None:
        for line in self.block.earlier_lines:
            history.send_once(self._program.block_at(line))
        if self._companion:
            self.block = replace(self.block, sections=self._companion.await_requests())
        self.keep_stored()


def _scripts_by_port(block: Block, spec: ServerSpec, chosen: Script | None) -> dict[int, Script]:
    """The fake upstreams for the ports that the block names, and on which nginx itself does not listen."""
    conf = spec.conf_text or ""
    text = "\n".join([conf, *(os.fsdecode(file.data) for file in layout.user_files(block))]).lower()
    named = {
        variable: int(value)
        for variable, value in block.environment.items()
        if PORT_VARIABLE.fullmatch(variable) and re.fullmatch("[0-9]{1,5}", value) and 0 < int(value) < 1 << 16
    }
    numbers = {int(number) for number in re.findall(r"\b[0-9]{1,5}\b", text)}
    scripts = {}
    if chosen and all(chosen.proto != store.protocol for store in STORES):
        scripts = {port: chosen for name, port in named.items() if port in numbers and not store_named_by(name)}
    for store in STORES:
        ports = {block.port + store.offset}
        # On the machine's own network, another program could take our stand-in for the real thing.
        if spec.confinement and spec.confinement.has_private_network:
            ports = {store.usual_port, *(port for name, port in named.items() if store_named_by(name) is store)}
        # A library may know the port by itself.
        if store.word not in text:
            ports &= numbers
        script = chosen if chosen and chosen.proto == store.protocol else Script(store.protocol)
        # With a `default`, every key seems to hold that, and no command could compute with it.
        script = replace(script, computes=script.default is None)
        for port in sorted(ports, key=lambda port: port not in numbers):
            scripts[port] = script
    listening = {block.port, *map(int, _LISTEN.findall(conf))}
    return {port: script for port, script in scripts.items() if port not in listening}
