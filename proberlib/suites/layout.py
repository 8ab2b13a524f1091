"""The conf around a block and its `user_files`, laid out as Test::Nginx would."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from proberlib.server.binary import Nginx
from proberlib.suites.block import Block, Skip, Value

# Far more than Test::Nginx gives, since slow requests go many at a time.
_LEAST_CONNECTIONS = 512
_MOST_WORKERS = 16
_STREAM_SERVER = "stream_server_config"
_INDEX_PAGE = b"<html><head><title>It works!</title></head><body>It works!</body></html>"
_ROOT_LOCATION = "location / { root html; index index.html index.htm; }"
_CONF = """\
worker_processes {workers};
error_log logs/error.log notice;
{variables}
{main_config}
{stream}
http {{
    default_type text/plain;
{http_config}
    server {{
        {listen}
        server_name "{server_name}";
        client_max_body_size 30M;
{config_preamble}
{config}
        {root_location}
    }}
}}
{post_main_config}
events {{ worker_connections {connections}; }}
"""


class UserFile(NamedTuple):
    path: Path
    """Relative to nginx's prefix."""
    data: bytes
    modified: float | None = None

    def write(self, prefix: Path) -> None:
        file = prefix / self.path
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(self.data)
            if self.modified is not None:
                os.utime(file, (self.modified, self.modified))
        except (OSError, ValueError) as error:
            raise Skip(f"its file {self.path} cannot be written: {getattr(error, 'strerror', error)}") from None


def stream_ports(block: Block) -> dict[str, int]:
    """The port of each stream server, by what the names of its sections end in."""
    suffixes = enumerate(["", "2", "3"], 1)
    return {suffix: block.port + index for index, suffix in suffixes if block.has(f"{_STREAM_SERVER}{suffix}")}


def conf_text(block: Block, nginx: Nginx) -> str:
    if not (block.has("config") or block.has("http_config") or block.has("stream_config") or stream_ports(block)):
        raise Skip("it has no `config` section, and no block before it has one")
    sections = ("main_config", "http_config", "config", "post_main_config")
    variables = block.settings.get("env_to_nginx")
    if not isinstance(variables, list):
        variables = []
    return _CONF.format(
        **{name: os.fsdecode(block.text(name)) for name in sections},
        **{name: os.fsdecode(block.setting(name)) for name in ("server_name", "config_preamble")},
        workers=min(int(block.number("workers")), _MOST_WORKERS) or 1,
        connections=max(int(block.number("worker_connections")), _LEAST_CONNECTIONS),
        variables=" ".join(_env_directive(block, one) for one in variables),
        root_location="" if block.settings.get("no_root_location") else _ROOT_LOCATION,
        listen=_listen(block, nginx),
        stream=_stream(block),
    )


def _listen(block: Block, nginx: Nginx) -> str:
    if not block.speaks_http2:
        return "listen @PORT@;"
    if nginx.is_at_least(1, 25, 1):
        return "listen @PORT@; http2 on;"
    return "listen @PORT@ http2;"


def _env_directive(block: Block, variable: Value) -> str:
    return 'env "{}";'.format(re.sub(r'["\\]', r"\\\g<0>", os.fsdecode(block.expanded(variable, "env_to_nginx"))))


def _stream(block: Block) -> str:
    parts = [os.fsdecode(block.text("stream_config"))]
    for suffix, port in stream_ports(block).items():
        # Test::Nginx spells it so.
        options = os.fsdecode(block.text(f"steam_listen_option{suffix}")).strip()
        parts += ["server {", f"listen {port} {options};", os.fsdecode(block.text(f"{_STREAM_SERVER}{suffix}")), "}"]
    return "\n".join(["stream {", *parts, "}"]) if any(parts) else ""


def user_files(block: Block) -> list[UserFile]:
    value = block.value("user_files")
    entries = value if isinstance(value, list) else _entries(block.text("user_files"))
    return [UserFile(Path("html", "index.html"), _INDEX_PAGE), *(_user_file(block, entry) for entry in entries)]


def _entries(text: bytes) -> Iterator[Value]:
    """In the form that an `eval` may give: a name, the contents and perhaps a time."""
    for heading, data in re.findall(rb"(?ms)^>>> +([^\n]*)\n?(.*?)(?=^>>> |\Z)", text):
        name, *modified = heading.split()[:2] or [b""]
        yield [name, data, *modified]


def _user_file(block: Block, entry: Value) -> UserFile:
    if not (isinstance(entry, list) and entry):
        raise Skip("each of its `user_files` should be an array of a name and the contents")
    name, data, modified = (block.expanded(part or b"", "user_files") for part in [*entry, None, None][:3])
    server_root = Path(block.environment["TEST_NGINX_SERVER_ROOT"])
    path = Path(os.path.normpath(server_root / "html" / os.fsdecode(name)))
    if not path.is_relative_to(server_root):
        raise Skip(f"its `user_files` would write {os.fsdecode(name)}, outside of nginx's prefix")
    return UserFile(path.relative_to(server_root), data, _time(os.fsdecode(modified)) if modified else None)


def _time(stamp: str) -> float:
    """As `touch -t` takes it, in GMT. Without a year, it is this year."""
    digits, _, seconds = stamp.partition(".")
    if len(digits) == len("MMDDhhmm"):
        digits = f"{datetime.now(timezone.utc).year}{digits}"
    year = "%y" if len(digits) == len("YYMMDDhhmm") else "%Y"
    try:
        return datetime.strptime(f"{digits}.{seconds or 0} +0000", f"{year}%m%d%H%M.%S %z").timestamp()
    except (ValueError, OverflowError):
        raise Skip(f"the time {stamp[:40]!r} in its `user_files` should look like 202401311259.30") from None
