"""Adds what a conf needs to run on a distribution's nginx, whose built-in paths lead to /var and /run."""

from __future__ import annotations

import os
import pwd
from pathlib import Path

from proberlib.server import conf
from proberlib.server.binary import Nginx

ERROR_LOG = "logs/error.log"
_MARK = "# added by proberlib"
# The name in the configure argument --http-NAME-temp-path, which Angie shares.
_TEMP_PATHS = ("client-body", "proxy", "fastcgi", "uwsgi", "scgi")


def confine(text: str, nginx: Nginx, prefix: Path, *, foreground: bool = False) -> str:
    """Only what is missing is added, and where it moves none of the user's directives to another line."""
    parsed = conf.Conf(text, prefix / "conf")
    http = next((d for d in conf.parse(text) if d.name == "http" and not d.context), None)
    # After an unclosed block or directive, an addition would hide nginx's message or replace it with a wrong one.
    if http and _ends_in(text[: http.end], "http") and (missing := _missing_in_http(parsed, nginx)):
        line_start = text.rfind("\n", 0, http.end) + 1
        # Drivers edit the conf line by line, so a line of our own is the safer place.
        if text[line_start:].strip() != "}":
            text = f"{text[: http.end]} {' '.join(missing)} {text[http.end :]}"
        else:
            text = f"{text[:line_start]}    {' '.join(missing)} {_MARK}\n{text[line_start:]}"
    if _ends_in(text) and (missing := _missing_in_main(parsed, nginx, prefix, foreground)):
        text = f"{text.removesuffix(chr(10))}\n{' '.join(missing)} {_MARK}\n"
    return text


def _ends_in(text: str, *context: str) -> bool:
    """Whether a new directive could begin after `text`, and would stand directly within `context`."""
    return any(d.name == "-end-" and d.context == context for d in conf.parse(text + "\n-end-;"))


def _missing_in_http(parsed: conf.Conf, nginx: Nginx) -> list[str]:
    missing = []
    for name in _TEMP_PATHS:
        directive = f"{name.replace('-', '_')}_temp_path"
        built_in = (
            f"http-{name}-temp-path" in nginx.configured and f"without-http_{name}_module" not in nginx.configured
        )
        if built_in and not parsed.all(directive, "http"):
            missing.append(f"{directive} {directive.removesuffix('_path')};")
    if "http-log-path" in nginx.configured and not parsed.all("access_log", "http"):
        missing.append("access_log logs/access.log;")
    return missing


def _missing_in_main(parsed: conf.Conf, nginx: Nginx, prefix: Path, foreground: bool) -> list[str]:
    missing = []
    if foreground and not parsed.all("daemon"):
        missing.append("daemon off;")
    if "pid-path" in nginx.configured and not parsed.all("pid"):
        missing.append("pid logs/nginx.pid;")
    # Beside any log of the user's own, since the gates read this one and an empty log would pass them.
    if not any((prefix / path).resolve() == (prefix / ERROR_LOG).resolve() for path, *_ in parsed.all("error_log")):
        missing.append(f"error_log {ERROR_LOG};")
    # Workers then run as we do, as they would for an ordinary user. Root in a container cannot read `nobody`.
    if os.geteuid() == 0 and not parsed.all("user"):
        missing.append(f"user {pwd.getpwuid(0).pw_name};")
    # A binary upgrade passes on only the variables that the conf names.
    if parsed.value("daemon") == "on" and ("GLIBC_TUNABLES",) not in parsed.all("env"):
        missing.append("env GLIBC_TUNABLES;")
    return missing
