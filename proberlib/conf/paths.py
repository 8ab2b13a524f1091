"""Moves every path that nginx would write into our prefix.

A confined server could not write the real ones, and one of `Server.start` would disturb a live nginx that uses them.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

from proberlib.conf.syntax import variables_in
from proberlib.conf.tree import Conf, Directive

MOVED = "moved"
WHY = "paths that nginx writes moved into a temporary folder"


class _Kind(Enum):
    LOG = auto()
    """A file that is only appended to."""
    OWN = auto()
    """A file or folder that nginx makes, and whose relative path starts at the prefix."""
    STORE = auto()
    """A file that a worker writes for a request."""
    MODULE_FILE = auto()
    """A relative path to one of these may start at the working directory."""
    MODULE_FOLDER = auto()


_BY_NAME = {
    **dict.fromkeys(["pid", "lock_file"], _Kind.OWN),
    **dict.fromkeys(["proxy_store", "fastcgi_store", "uwsgi_store", "scgi_store"], _Kind.STORE),
    **dict.fromkeys(
        [
            *("state", "google_perftools_profiles", "vhost_traffic_status_dump", "server_traffic_status_dump"),
            *("upsync_dump_path", "dyups_shm_dump_path"),
        ],
        _Kind.MODULE_FILE,
    ),
    **dict.fromkeys(
        [
            *("working_directory", "hls_path", "hls_key_path", "dash_path", "record_path", "upload_store"),
            *("upload_state_store", "acme_client_path", "state_path", "passenger_instance_registry_dir"),
            *("passenger_data_buffer_dir", "rtmp_socket_dir"),
        ],
        _Kind.MODULE_FOLDER,
    ),
}
_BY_ENDING = {
    **dict.fromkeys(["_log", "_log_file", "_log_path", "_logfile"], _Kind.LOG),
    **dict.fromkeys(["_temp_path", "_cache_path"], _Kind.OWN),
}
_PAGESPEED_FOLDERS = ("filecachepath", "logdir")
_NOT_FILES = ("syslog:", "memory:")
_OWN_STREAMS = (
    "/dev/null",
    "/dev/stdout",
    "/dev/stderr",
    "/dev/fd/1",
    "/dev/fd/2",
    "/proc/self/fd/1",
    "/proc/self/fd/2",
)
# No value of these can hold a slash or be "..".
_HARMLESS_VARIABLES = {"host", "server_name", "server_port", "scheme", "status", "request_method", "pid", "request_id"}


def is_written(directive: Directive) -> bool:
    """Whether its path is one that `move_written_paths` moves."""
    return _kind_of(directive) is not None


def move_written_paths(conf: Conf, prefix: Path) -> None:
    """Call this after `neighbours.link`, since a path may lead out through one of its links."""
    mover = _Mover(conf, prefix)
    for directive in conf.walk():
        arguments = list(directive.arguments)
        if arguments and (kind := _kind_of(directive)):
            arguments[0] = mover.move(arguments[0], kind)
        elif directive.name == "pagespeed" and len(arguments) > 1 and arguments[0].lower() in _PAGESPEED_FOLDERS:
            arguments[1] = mover.move(arguments[1], _Kind.MODULE_FOLDER)
        elif directive.name == "listen" and directive.first.lower().startswith("unix:"):
            arguments[0] = f"unix:{mover.move_socket(directive.first[5:])}"
        elif directive.name.endswith("_zone"):
            for index, word in enumerate(arguments):
                if word.startswith("state="):
                    arguments[index] = f"state={mover.move(word.removeprefix('state='), _Kind.MODULE_FILE)}"
        directive.replace(*arguments, why=WHY)
    for directive in conf.walk():
        if directive.name != "listen" and mover.sockets:
            directive.replace(*map(mover.follow_socket, directive.arguments), why=WHY)


def new_folder(prefix: Path) -> Path:
    """A folder that workers can write in, whichever user they run as. Nobody else can learn its name."""
    (prefix / MOVED).mkdir(exist_ok=True)
    (prefix / MOVED).chmod(0o711)
    folder = Path(tempfile.mkdtemp(dir=prefix / MOVED))
    folder.chmod(0o733)
    return folder


def give_to_workers(path: Path, conf: Conf) -> None:
    """Only root's workers run as another user. If there is no such user, nginx says so."""
    if os.geteuid() == 0 and (user := conf.value("user")):
        with suppress(LookupError):
            shutil.chown(path, user)


def _kind_of(directive: Directive) -> _Kind | None:
    if directive.name in _BY_NAME:
        return _BY_NAME[directive.name]
    for ending, kind in _BY_ENDING.items():
        if directive.name.endswith(ending):
            return kind
    return None


class _Mover:
    def __init__(self, conf: Conf, prefix: Path) -> None:
        self.sockets: dict[str, Path] = {}
        self._prefix = prefix
        self._conf = conf
        self._varying: dict[str, int] = {}

    def move(self, written: str, kind: _Kind) -> str:
        if written == "off" or (kind is _Kind.LOG and (written in _OWN_STREAMS or written.startswith(_NOT_FILES))):
            return written
        path = self._prefix / written
        # `proxy_store on` writes under the location's root.
        unknown = (kind is _Kind.STORE and written == "on") or set(variables_in(written)) - _HARMLESS_VARIABLES
        stays = not unknown and self._is_inside(path)
        if unknown or (not stays and "$" in written):
            # It keeps a variable, so that nginx still opens the file for each request.
            number = self._varying.setdefault(written, len(self._varying) + 1)
            path = self._prefix / MOVED / "by-workers" / f"{number}-$pid"
        elif not stays:
            path = self._prefix / MOVED / os.path.normpath(path).lstrip("/")
        by_workers = kind in (_Kind.STORE, _Kind.MODULE_FILE, _Kind.MODULE_FOLDER) or "$" in str(path)
        self._make(path if kind is _Kind.MODULE_FOLDER else path.parent, by_workers)
        if stays and kind not in (_Kind.MODULE_FILE, _Kind.MODULE_FOLDER):
            return written
        return str(path)

    def _is_inside(self, path: Path) -> bool:
        if "$" in str(path):
            if ".." in path.parts or not path.is_relative_to(self._prefix):
                return False
            # The prefix and its `conf` hold links to the user's files, and a variable could spell the name of one.
            names = path.relative_to(self._prefix).parts
            if len(names) < 2 or "$" in names[0] or names[0] == "conf":
                return False
        return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self._prefix))

    def _make(self, folder: Path, by_workers: bool) -> None:
        # If this fails, nginx says why, and names the directive.
        with suppress(OSError):
            for missing in [path for path in (folder, *folder.parents) if not path.exists()][::-1]:
                missing.mkdir()
                missing.chmod(0o755)
            if by_workers and folder.is_relative_to(self._prefix / MOVED):
                give_to_workers(folder, self._conf)

    def move_socket(self, written: str) -> str:
        if written.startswith("@") or (written.startswith("/") and self._is_inside(Path(written))):
            return written
        # The name is short, since the whole path may have only 107 bytes.
        return str(self.sockets.setdefault(written, self._prefix / f"{len(self.sockets) + 1}.sock"))

    def follow_socket(self, word: str) -> str:
        """An argument such as `http://unix:/run/app.sock:/uri` must lead to where that listener now is."""
        before, unix, rest = word.partition("unix:")
        path, colon, uri = rest.partition(":")
        if path not in self.sockets:
            return word
        return f"{before}{unix}{self.sockets[path]}{colon}{uri}"
