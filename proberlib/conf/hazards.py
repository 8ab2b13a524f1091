"""Guesses from a conf what its server may write and reach.

The kernel does the confining. These guesses only choose the folders that get a throwaway layer, and the confs to refuse
where the kernel cannot confine.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from proberlib.conf.outbound import is_pass
from proberlib.conf.tree import Conf, Directive

_RUNS_CODE = re.compile(
    r".*_by_\w+|js_(import|include)|perl(_set|_require)?|mruby_.*|passenger_enabled|auth_pam|modsecurity_rules\w*"
    r"|exec(_\w+)?"
)
# These connect to a host that is named elsewhere, or in a form of their own.
_CONNECTS = re.compile(
    r"ldap_server|push|pull|otel_exporter|zone_sync_server|acme_\w+|mgmt|upsync|nchan_redis_(url|server)"
)
_REDIRECTED = re.compile(r"server|resolver|auth_http|\w+_log")
# An address or a path in one of these is only text.
_ONLY_TEXT = re.compile(
    r"listen|location|server_name|return|rewrite|if|set|error_page|valid_referers|log_format|echo|allow|deny"
    r"|set_real_ip_from|\w*(header|headers|trailer|_param|_redirect|_filter|_key|_cookie_\w+)"
)
_ONLY_READS = re.compile(
    r"root|alias|include|load_module|index|try_files|mirror|auth_request|auth_basic_user_file|\w*ssl_\w+|geoip\w+"
    r"|xslt_stylesheet|lua_package_c?path|js_path|perl_modules|\w+_by_lua_file|modsecurity_rules_file|\w+_log"
)
_ADDRESS = re.compile(r"://|unix:|\d\.\d+\.\d+\.\d+:\d")
_PATH_IN_TEXT = re.compile(r"""(?:^|(?<=[\s"'=>\[]))/[^\s"'$;,)\]]+""")
_UNIX_SOCKET = re.compile(r"""unix:(/[^\s"';:\]]+)""")


def ways_out(conf: Conf) -> Iterator[Directive]:
    """The directives that may still reach another host after `outbound.redirect`."""
    for directive in conf.walk():
        name = directive.name
        if _RUNS_CODE.fullmatch(name) or _CONNECTS.fullmatch(name):
            yield directive
        elif is_pass(directive) or _REDIRECTED.fullmatch(name) or _ONLY_TEXT.fullmatch(name):
            continue
        elif any(map(_ADDRESS.search, directive.arguments)):
            yield directive


def ways_to_write(conf: Conf, prefix: Path) -> Iterator[Directive]:
    """The directives that may change a file outside the prefix, even for a request that only reads."""
    for directive in conf.walk():
        if _RUNS_CODE.fullmatch(directive.name) or any(_folders_named_by(directive, prefix)):
            yield directive


def named_folders(conf: Conf, prefix: Path) -> list[Path]:
    """The folders outside the prefix in which the conf's modules and code may want to write."""
    return [folder for directive in conf.walk() for folder in _folders_named_by(directive, prefix)]


def _folders_named_by(directive: Directive, prefix: Path) -> Iterator[Path]:
    if directive.script is None and (_ONLY_TEXT.fullmatch(directive.name) or _ONLY_READS.fullmatch(directive.name)):
        return
    names = [word for word in directive.arguments if word.startswith("/")]
    for text in (*directive.arguments, directive.script or ""):
        names += _PATH_IN_TEXT.findall(text)
    for name in dict.fromkeys(names):
        # The text may be a URI or a file that is yet to be made.
        folder = name if os.path.isdir(name) else os.path.dirname(name)
        if os.path.isdir(folder) and folder.strip("/") and not Path(folder).is_relative_to(prefix):
            yield Path(folder)


def named_sockets(conf: Conf) -> set[Path]:
    texts = [text for directive in conf.walk() for text in (*directive.arguments, directive.script or "")]
    return {Path(name) for text in texts for name in _UNIX_SOCKET.findall(text)}
