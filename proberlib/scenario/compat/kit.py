"""The private folder of one scenario. Drivers start in its kit directory, beside ./prober and lib.sh."""

from __future__ import annotations

import codecs
import re
import shutil
import sys
from pathlib import Path

from proberlib.errors import UsageError
from proberlib.server.binary import program_name
from proberlib.server.spec import ServerSpec

LIB = Path(__file__).with_name("lib.sh")
_HELPERS = ("slope_check", "signal_wait", "drain_wait", "fd_starve", "fakesrv")
_COMMANDS = ("proberlib", "prober", *(f"prober_{name}" for name in _HELPERS))


class Kit:
    def __init__(self, private: Path) -> None:
        self.private = private
        self.socket = private / "socket"
        self.waits = private / "waits"
        self.folder = private / "kit"
        # Launchers of our own, since the venv that holds the console scripts need not be on PATH.
        self.bin = private / "bin"
        self.own_fakesrv = self.bin / "prober_fakesrv"
        self.folder.mkdir()
        self.bin.mkdir()
        for name in _COMMANDS:
            (self.bin / name).symlink_to(LIB.with_name("launcher.sh"))
        (self.folder / "prober").symlink_to(self.bin / "prober")
        (self.folder / "lib.sh").symlink_to(LIB)

    def add_fakesrv(self, other: str | None) -> None:
        (self.folder / "fakesrv").symlink_to(other or self.own_fakesrv)

    def stand_in_build(self, spec: ServerSpec, flavor: str) -> Path:
        """A packaged nginx laid out as a source build, where drivers and `requires` look for it and its modules."""
        objs = self.private / "build" / "objs"
        objs.mkdir(parents=True)
        packaged = [module for folder in spec.nginx.module_folders() for module in folder.glob("*_module.so")]
        for name, path in {p.name: p for p in (*packaged, *spec.modules)}.items():
            (objs / name).symlink_to(path)
        (objs / program_name(flavor)).symlink_to(spec.nginx.path)
        return objs.parent

    def with_unix_line_ends(self, script: Path) -> Path:
        """No shell reads a BOM or CRLF. A script with one is copied clean, beside links to the files around it."""
        data = script.read_bytes()
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise UsageError(f"{script} is UTF-16, which no shell reads; save it as UTF-8")
        # The first line decides: further down, a CR may be data in a here-document.
        clean = data.removeprefix(codecs.BOM_UTF8)
        if line_end := re.search(rb"\r\n?|\n", data):
            clean = clean.replace(line_end[0], b"\n")
        if b"\0" in data or clean == data:
            return script
        mirror = self.private / f"clean-{script.name}"
        mirror.mkdir()
        for neighbour in script.parent.iterdir():
            if neighbour != script:
                (mirror / neighbour.name).symlink_to(neighbour)
        (mirror / script.name).write_bytes(clean)
        shutil.copymode(script, mirror / script.name)
        return mirror / script.name

    def command_for(self, script: Path) -> list[str]:
        if script.suffix == ".py":
            return [sys.executable, str(script)]
        script = self.with_unix_line_ends(script)
        with script.open("rb") as file:
            if file.read(4).startswith((b"#!", b"\x7fELF")):
                return [str(script)]
        # An executable with no #! line is run by bash, as a shell would run it.
        return ["bash", str(script)]
