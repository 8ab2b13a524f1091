"""Guesses from a conf what its server may write and reach.

The kernel does the confining. These guesses choose the folders that get a throwaway layer or copy, the confs to refuse
where the kernel cannot confine, and the upstreams that are real and must be spared our invented requests.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from proberlib.conf.routes import source_of_files
from proberlib.conf.targets import is_pass, split_target
from proberlib.conf.tree import Conf, Directive

_RUNS_CODE = re.compile(
    r".*_by_\w+|js_(import|include)|perl(_set|_require)?|mruby_.*|passenger_enabled|auth_pam|modsecurity_rules\w*"
    r"|exec(_\w+)?"
)
_NAMES_CODE_FILE = re.compile(r"\w+_by_lua_file|js_import|js_include|perl_require")
# These connect to a host that is named elsewhere, or in a form of their own.
_CONNECTS = re.compile(
    r"ldap_server|push|pull|otel_exporter|zone_sync_server|acme_\w+|mgmt|upsync|nchan_redis_(url|server)"
)
_REDIRECTED = re.compile(r"server|resolver|auth_http|\w+_log")
# An address or a path in one of these is only text.
_ONLY_TEXT = re.compile(
    r"listen|location|server_name|return|rewrite|if|set|map|pass|error_page|valid_referers|log_format|echo|allow|deny"
    r"|set_real_ip_from|\w*(header|headers|trailer|_param|_redirect|_filter|_key|_cookie_\w+)"
)
_ONLY_READS = re.compile(
    r"root|alias|include|load_module|index|try_files|mirror|auth_request|auth_basic_user_file|\w*ssl_\w+|geoip\w+"
    r"|xslt_stylesheet|lua_package_c?path|js_path|perl_modules|\w+_by_lua_file|modsecurity_rules_file|\w+_log"
)
_NAMES_A_STORE = re.compile(r"\w+_(path|dir|directory|folder|store)")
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


def foreign_upstreams(conf: Conf, own_ports: Collection[int]) -> list[Directive]:
    """The directives of a template that name a server which is none of ours. What its code connects to is not seen."""
    groups = {upstream.first.lower() for upstream in conf.walk("upstream")}
    ours = {f"{host}:{port}" for host in ("127.0.0.1", "localhost") for port in own_ports}
    found = []
    for directive in conf.walk():
        is_member = directive.name == "server" and directive.context[-1:] == ("upstream",)
        if (is_member or is_pass(directive)) and split_target(directive.first).host.lower() not in groups | ours:
            found.append(directive)
    return [*found, *(directive for directive in ways_out(conf) if not _RUNS_CODE.fullmatch(directive.name))]


def dav_roots(conf: Conf) -> list[Directive | None]:
    """Each `root` or `alias` under which DAV is on. None stands for the default root."""
    # Looking up what each block inherits is slow in a large conf.
    if not any(conf.walk("dav_methods")):
        return []
    roots = []
    for block in conf.walk("server", "location", "if"):
        methods = block.effective("dav_methods")
        if methods and methods.first != "off":
            roots.append(source_of_files(block))
    return roots


def stores(conf: Conf, prefix: Path) -> Iterator[Directive]:
    """The directives that, by their name, give a module a folder to write in."""
    for directive in conf.walk():
        is_store = _NAMES_A_STORE.fullmatch(directive.name) and _may_write(directive)
        if is_store and os.path.isdir(prefix / directive.first):
            yield directive


def _may_write(directive: Directive) -> bool:
    return not (_ONLY_TEXT.fullmatch(directive.name) or _ONLY_READS.fullmatch(directive.name))


def ways_to_write(conf: Conf, prefix: Path) -> list[Directive]:
    """The directives that may change a file outside the prefix, even for a request that only reads."""
    naming = {directive for directive, _ in _named_folders(conf, prefix)}
    return [directive for directive in conf.walk() if directive in naming or _RUNS_CODE.fullmatch(directive.name)]


def named_folders(conf: Conf, prefix: Path) -> list[Path]:
    """The folders outside the prefix in which the conf's modules and code may want to write."""
    return [folder for _, folder in _named_folders(conf, prefix)]


def _named_folders(conf: Conf, prefix: Path) -> Iterator[tuple[Directive, Path]]:
    # A relative path leaves the prefix if it starts with one of our links to the files beside the conf.
    ways_up = {"..", *(path.name for path in prefix.iterdir() if path.is_symlink())}
    for directive in conf.walk():
        names = _PATH_IN_TEXT.findall(code_of(directive, prefix))
        if _may_write(directive):
            for word in directive.arguments:
                names += _PATH_IN_TEXT.findall(word)
                if word.startswith("/") or word.removeprefix("./").partition("/")[0] in ways_up:
                    names.append(os.path.join(prefix, word))
        for name in dict.fromkeys(names):
            folder = _nearest_folder(name)
            if folder and not folder.is_relative_to(prefix.resolve()):
                yield directive, folder


def code_of(directive: Directive, prefix: Path) -> str:
    """The code in its block, or in the file that it names."""
    if directive.script is not None:
        return directive.script
    if _NAMES_CODE_FILE.fullmatch(directive.name) and directive.arguments:
        path = prefix / directive.arguments[-1]
        with suppress(OSError):
            if path.is_file():
                return path.read_text(errors="surrogateescape")
    return ""


def _nearest_folder(name: str) -> Path | None:
    """The name may be that of a file or a folder which is yet to be made. If only / exists, it is taken for a URI."""
    for folder in Path(name), *Path(name).parents:
        if os.path.isdir(folder) and folder.name:
            return folder.resolve()
    return None


def named_sockets(conf: Conf) -> set[Path]:
    texts = [text for directive in conf.walk() for text in (*directive.arguments, directive.script or "")]
    return {Path(name) for text in texts for name in _UNIX_SOCKET.findall(text)}
