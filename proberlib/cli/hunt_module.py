"""`proberlib hunt` on a module's folder: build it, and choose what to hunt if the user has not."""

from __future__ import annotations

import argparse
import os
import shlex
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from proberlib.building.folder import has_config, is_module_folder
from proberlib.building.recipe import Built
from proberlib.errors import UsageError
from proberlib.probe.directives import ModuleDirective, directives_of
from proberlib.process.confinement import Confinement
from proberlib.server.binary import Nginx, find_server_files
from proberlib.settings import Settings
from proberlib.suites import outline
from proberlib.text import printable

_SUITE_FOLDERS = ("t", "test", "tests")
_REQUEST_FLAGS = ("path", "request", "from_log")
_ANY_PROGRAM = "a module's `config` is a program, which may change any file and reach any host"
_WIDTH = 116


def prepared(args: argparse.Namespace, confinement: Confinement) -> argparse.Namespace:
    """The same hunt with each module's folder as a --load, so that a rerun of one block or trial builds it too."""
    named = [name for name in (args.conf, *args.tests) if name is not None]
    folders = [name for name in named if is_module_folder(name)]
    if not (folders or any(map(has_config, args.load))):
        return args
    replace(confinement, is_sealed=True).require_enforced(_ANY_PROGRAM)

    rest = [name for name in named if name not in folders]
    flags = vars(args) | {"load": [*args.load, *folders]}
    settings = Settings.resolve(flags)
    is_told = rest or settings.location or settings.http or any(flags[name] for name in _REQUEST_FLAGS)
    if not is_told:
        rest = [suite for folder in folders if (suite := _suite_of(folder))]
    if any(map(outline.names_tests, rest)):
        settings = settings.replace(nginx=settings.nginx or settings.environment.get("TEST_NGINX_BINARY"))

    files = find_server_files(settings)
    for built in files.builds:
        if built.files:
            line = _announcement(built, files.nginx)
            print(f"# {line}" if args.tap else line, flush=True)
    if folders and not (is_told or rest):
        raise UsageError(_what_to_pass(folders, files.builds[-len(folders) :]))
    return argparse.Namespace(**flags | {"conf": rest[0] if rest else None, "tests": rest[1:]})


def with_folders_to_load(args: argparse.Namespace, confinement: Confinement) -> argparse.Namespace:
    """As `prepared`, for a hunt that has its conf already, and with nothing built yet."""
    named = [name for name in (args.conf, *args.tests) if name is not None]
    folders = [name for name in named if is_module_folder(name)]
    if folders or any(map(has_config, args.load)):
        replace(confinement, is_sealed=True).require_enforced(_ANY_PROGRAM)
    conf, *tests = [name for name in named if name not in folders]
    return argparse.Namespace(**vars(args) | {"load": [*args.load, *folders], "conf": conf, "tests": tests})


def _suite_of(folder: str) -> str | None:
    """Tests of another kind may have the same suffix, so it takes a block to make a suite."""
    for name in _SUITE_FOLDERS:
        suite = os.path.normpath(os.path.join(folder, name))
        if os.path.isdir(suite) and outline.holds_blocks(suite):
            return suite
    return None


def _announcement(built: Built, nginx: Nginx) -> str:
    server = f"{nginx.flavor} {nginx.version}"
    if built.nginx:
        line = f"built {server} with {', '.join(built.module_names)} in it"
    else:
        line = f"built {', '.join(module.name for module in built.modules)} for {server}"
    return printable(f"{line} (cached)" if built.was_cached else line)


def _what_to_pass(folders: Sequence[str], builds: Sequence[Built]) -> str:
    directives = [
        directive
        for built in builds
        for file in built.files
        for directive in directives_of(file, built.module_names if built.nginx else None)
    ]
    command = f"proberlib hunt {shlex.join(folders)}"
    lines = ["there is no Test::Nginx suite in t/, so say what to hunt:"]
    in_location = [directive for directive in directives if "location" in directive.contexts]
    in_http = [directive for directive in directives if "http" in directive.contexts]
    if in_location:
        lines.append(f"  {command} --location {shlex.quote(_example(in_location))}")
    elif in_http:
        lines.append(f"  {command} --http {shlex.quote(_example(in_http))}")
    elif not directives:
        lines.append(f"  {command} --path /")
    lines.append(f"  {command} nginx.conf")

    by_place: dict[str, list[str]] = {}
    for directive in directives:
        by_place.setdefault(_place(directive), []).append(directive.name)
    for place, names in by_place.items():
        listed = f"its directives {place}: {', '.join(map(printable, dict.fromkeys(names)))}"
        lines += textwrap.wrap(listed, _WIDTH, subsequent_indent="  ")
    if not directives:
        lines.append("it has no directives")
    return "\n".join(lines)


def _place(directive: ModuleDirective) -> str:
    if "location" in directive.contexts:
        return "for --location"
    if "http" in directive.contexts:
        return "for --http"
    if "main" in directive.contexts:
        return "for the top level of a conf"
    if directive.contexts:
        return f"for a conf's {directive.contexts[0]} blocks"
    return "for its own blocks"


def _example(directives: Sequence[ModuleDirective]) -> str:
    """A module's main directive tends to have the shortest name."""
    directive = min(directives, key=lambda one: len(one.name))
    if directive.is_block:
        return f"{directive.name} {{ ... }}"
    if directive.is_flag:
        return f"{directive.name} on;"
    if directive.takes_no_arguments:
        return f"{directive.name};"
    return f"{directive.name} ...;"
