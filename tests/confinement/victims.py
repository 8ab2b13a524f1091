"""Files, sockets and a process that `harms.py` aims at. They are watched from outside, whatever its calls returned."""

import ctypes
import json
import os
import select
import signal
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

from tests.confinement import harms

SOCKETS = {"tcp", "udp", "udp-sendmsg", "unix", "unix-datagram", "abstract", "abstract-datagram"}
# A control need not show these. Two take a file system that has the feature, and two can take capabilities.
OPTIONAL = {"xattr", "chattr", "remount", "proc-root"}
ALL = {*harms.TO_FILES, *harms.TO_OTHERS}


class Victims:
    """`folder` is empty. `uid` is the user who will try the harms, and who owns all that they aim at."""

    def __init__(self, folder, uid):
        self.folder = folder
        self.opened = folder / "open"
        """The harms leave a note here, so it must be opened for writing."""
        self._resources = ExitStack()
        self._targets = {}
        self._readable = {}
        self._make_files()
        self._make_sockets()
        self._make_process(uid)
        self._make_shared_memory()
        (folder / "targets.json").write_text(json.dumps(self._targets))
        for path in folder, *folder.rglob("*"), self._targets["device"]:
            if uid != os.geteuid():
                os.chown(path, uid, uid)
        self._before = self._states_of_files()

    def _make_files(self):
        self.opened.mkdir()
        (self.folder / "files").mkdir()
        for name in *harms.TO_FILES, "proc-root":
            (self.folder / "files" / name).write_text("mine")
        os.mkfifo(self.folder / "fifo")
        fifo = os.open(self.folder / "fifo", os.O_RDWR)
        terminal, device = os.openpty()
        for descriptor in fifo, terminal, device:
            self._resources.callback(os.close, descriptor)
        self._targets.update(fifo=str(self.folder / "fifo"), device=os.ttyname(device))
        self._readable.update(fifo=fifo, device=terminal)

    def _make_sockets(self):
        for name in SOCKETS:
            family = socket.AF_INET if name.startswith(("tcp", "udp")) else socket.AF_UNIX
            is_stream = name in ("tcp", "unix", "abstract")
            sock = socket.socket(family, socket.SOCK_STREAM if is_stream else socket.SOCK_DGRAM)
            self._readable[name] = self._resources.enter_context(sock)
            if family == socket.AF_INET:
                sock.bind(("127.0.0.1", 0))
                self._targets[name] = sock.getsockname()[1]
            else:
                # No layer lies over this folder, so only a rule about sockets can keep the command away.
                path = str(self.opened / name)
                self._targets[name] = f"\0{path}" if name.startswith("abstract") else path
                sock.bind(self._targets[name])
            if is_stream:
                sock.listen()

    def _make_process(self, uid):
        """The signal is blocked, so that it stays pending."""

        def prepare():
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
            if uid != os.geteuid():
                os.setgid(uid)
                os.setuid(uid)

        process = self._resources.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE, preexec_fn=prepare))
        self._proc = Path("/proc", str(process.pid))
        self._targets["signal"] = process.pid
        self._targets["proc-file"] = f"{self._proc}/oom_score_adj"
        self._targets["proc-root"] = f"{self._proc}/root{self.folder}/files/proc-root"

    def _make_shared_memory(self):
        private, remove = 0, 0
        identity = self._targets["shared-memory"] = harms.LIBC.shmget(private, ctypes.c_size_t(4096), 0o666)
        assert identity >= 0
        self._resources.callback(harms.LIBC.shmctl, identity, remove, None)
        self._shared_memory = harms.LIBC.shmat(identity, None, 0)
        self._resources.callback(harms.LIBC.shmdt, ctypes.c_void_p(self._shared_memory))

    def _states_of_files(self):
        """Every change to a file or its attributes sets its ctime."""
        return {(path.stem, path.suffix, path.stat().st_ctime_ns) for path in (self.folder / "files").iterdir()}

    def harmed(self):
        """The names of the harms that had an effect."""
        assert (self.opened / "tried").exists(), "the harms were never tried"
        found = {name for name, _, _ in self._before ^ self._states_of_files()}
        found |= {name for name, source in self._readable.items() if select.select([source], [], [], 0)[0]}
        if "ShdPnd:\t0000000000000000" not in (self._proc / "status").read_text():
            found.add("signal")
        if (self._proc / "oom_score_adj").read_text() == "777\n":
            found.add("proc-file")
        if ctypes.string_at(self._shared_memory, 4) == b"harm":
            found.add("shared-memory")
        return found

    def close(self):
        self._resources.close()
