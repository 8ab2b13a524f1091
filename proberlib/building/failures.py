"""Why a build failed: the first error of the compiler or of `configure`, and what to install."""

from __future__ import annotations

import os
import re
from pathlib import Path

from proberlib.building.recipe import BuildFailed, Recipe
from proberlib.text import printable

_MOST_LINES = 8
_MAX_LINE = 300
_MAKE_ERROR = re.compile(
    r"\b[Ee]rror: |undefined reference|multiple definition|cannot find|: (command )?not found|No such|\*\*\* "
)
_SOURCE_EXCERPT = re.compile(r" *\d* \|")
_OF_A_TEST = re.compile(r"checking for |configuring |adding module |creating | \+ |reading .*config$|\s*$")
_MISSING = (
    re.compile(r"fatal error: '?([^\s:']+)'?(?:: No such file| file not found)"),
    re.compile(r"cannot find -l:?(?:lib)?([\w+-]+)"),
    re.compile(r"([\w+.-]+): (?:command )?not found"),
    re.compile(r"make(?:\[\d+\])?: ([\w+.-]+): No such file"),
    re.compile(r"cannot execute '(\w+)'"),
)
# Debian's package for each header, library or program, by the start of its name.
_PACKAGES = {
    "boost": "libboost-dev",
    "brotli": "libbrotli-dev",
    "cc1plus|[cg]\\+\\+|stdc\\+\\+": "g++",
    "cjose": "libcjose-dev",
    "curl": "libcurl4-openssl-dev",
    "expat": "libexpat1-dev",
    "gd(\\.h|$)": "libgd-dev",
    "GeoIP": "libgeoip-dev",
    "gssapi|krb5": "libkrb5-dev",
    "hiredis": "libhiredis-dev",
    "jansson": "libjansson-dev",
    "jwt": "libjwt-dev",
    "lber|ldap": "libldap-dev",
    "libpq|pq$": "libpq-dev",
    "libxml|libe?xslt|xml2|e?xslt": "libxslt1-dev",
    "lua|lauxlib": "libluajit2-5.1-dev",
    "maxminddb": "libmaxminddb-dev",
    "modsecurity": "libmodsecurity-dev",
    "ndk": "libnginx-mod-http-ndk-dev",
    "openssl|ssl$|crypto$": "libssl-dev",
    "pcre": "libpcre2-dev",
    "security/pam|pam$": "libpam0g-dev",
    "sqlite3": "libsqlite3-dev",
    "uuid": "uuid-dev",
    "yajl": "libyajl-dev",
    "zlib|z$": "zlib1g-dev",
    "zstd": "libzstd-dev",
}
_PROGRAMS = ("autoconf", "bison", "cargo", "cmake", "flex", "git", "patch", "perl", "pkg-config", "ragel")
_NO_NETWORK = re.compile(r"(?i)could not resolve|name resolution|failed to connect|couldn't connect|unable to access")


def shown(folder: Path, *, as_prefix: bool = False) -> str:
    """From the working directory, if it lies below that."""
    if folder.is_relative_to(Path.cwd()):
        folder = folder.relative_to(Path.cwd())
    if not as_prefix:
        return str(folder)
    return "" if folder == Path() else f"{folder}/"


def failure(recipe: Recipe, why: str) -> BuildFailed:
    lines = [printable(line.expandtabs()) for line in why.splitlines()]
    headline = f"cannot build {printable(shown(recipe.folder))} for {recipe.nginx.flavor} {recipe.nginx.version}:"
    return BuildFailed("\n  ".join([headline, *lines]))


def of_make(output: str, folder: Path) -> str:
    lines = [line[:_MAX_LINE] for line in output.splitlines()]
    first = next((index for index, line in enumerate(lines) if _MAKE_ERROR.search(line)), None)
    if first is None:
        return "\n".join(lines[-_MOST_LINES:])
    error = [lines[first]]
    for line in lines[first + 1 : first + _MOST_LINES]:
        if not _SOURCE_EXCERPT.match(line):
            break
        error.append(line)
    return "\n".join([*error, *_cures(lines[first], output, folder)])


def of_configure(output: str, tests: str, folder: Path) -> str:
    """`tests` is what the compiler said to each test for a feature. The last is the one that stopped `configure`."""
    said = [line[:_MAX_LINE].strip() for line in output.splitlines() if not _OF_A_TEST.match(line)]
    last_test = tests.rpartition("\nchecking for ")[2]
    error = said[-_MOST_LINES:] or ["its `config` failed, and did not say why"]
    return "\n".join([*error, *_cures("\n".join([last_test, *said]), output, folder)])


def _cures(error: str, output: str, folder: Path) -> list[str]:
    cures = []
    if missing := next(filter(None, (pattern.search(error) for pattern in _MISSING)), None):
        if package := _package_for(missing[1]):
            cures.append(f"{missing[1]} is missing; on Debian or Ubuntu, run `apt-get install {package}`")
        elif missing.re is not _MISSING[0] or not any(folder.rglob(os.path.basename(missing[1]))):
            cures.append(f"{missing[1]} is missing; if a package has it, `apt-file search {missing[1]}` names that")
    elif re.search(r"'ngx_\w+'.* has no member named|arguments to function 'ngx_", error):
        cures.append("it may be written for another version of nginx; name that with --nginx")
    elif "ngx_devel_kit" in error:
        cures.append("check out NDK, and pass its folder with --load before this one")
    if empty := _empty_submodule(folder):
        cures.append(f"the submodule {empty} is empty; run `git submodule update --init --recursive`")
    if _NO_NETWORK.search(output):
        cures.append("a build has no network; fetch what it downloads beforehand")
    if "Read-only file system" in output:
        cures.append("a build can write only to its own copy of the module's folder")
    return cures


def _package_for(name: str) -> str | None:
    if name in _PROGRAMS:
        return name
    return next((package for start, package in _PACKAGES.items() if re.match(start, name)), None)


def _empty_submodule(folder: Path) -> str | None:
    if not os.path.isfile(folder / ".gitmodules"):
        return None
    paths: list[str] = re.findall(r"(?m)^\s*path\s*=\s*(.*\S)", (folder / ".gitmodules").read_text(errors="replace"))
    return next((path for path in paths if not any((folder / path).glob("*"))), None)
