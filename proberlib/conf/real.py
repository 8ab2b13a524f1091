"""Reads a real conf as people keep it: a copied tree, one site's file, a template, or the files of a dump."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from proberlib.conf import definitions, named_files
from proberlib.conf.envsubst import StandIn, Substitution
from proberlib.conf.layout import STOCK_FILES, Layout
from proberlib.conf.origin import ConfOrigin
from proberlib.conf.reader import Fill, read_conf
from proberlib.conf.syntax import quote
from proberlib.conf.tree import Conf, Directive, File

_AROUND = "blocks put around a file that is only part of a conf"
# certbot writes it, and it holds only the settings of TLS.
_OF_CERTBOT = "options-ssl-nginx.conf"
# Packages make these folders, and git does not keep one that is empty.
_OFTEN_EMPTY = ("modules", "modules-enabled", "default.d")


class RealConf:
    """The tree, and how it was arrived at."""

    def __init__(self, path: Path, origin: ConfOrigin, configured: Mapping[str, str], fill: Fill = File) -> None:
        """`configured` is from `nginx -V`."""
        installed = Path(configured.get("conf-path", "/etc/nginx/nginx.conf")).parent
        built_in_prefix = Path(configured["prefix"]) if configured.get("prefix") else None
        self._origin = origin
        self._fill = fill
        self._layout = Layout(path, origin, installed, built_in_prefix)
        self._substitution = Substitution(origin.variables, origin.refusals)

        text = self._layout.text_of(path)
        # As a rule the main file alone tells all that there is to learn, which spares a second reading of the rest.
        for include in read_conf(path, text, fill=self._filled, find=lambda _: []).walk("include"):
            self._layout.learn_from(Path(include.first))
        conf = self._read(path, text)
        wrapper = _wrapper_for(conf)
        if wrapper:
            around = wrapper.format(f"include {quote(glob.escape(path.name))};")
            conf = self._read(path.with_name(f"(around {path.name})"), around)
            conf.children("events")[0].why = _AROUND
        elif not conf.children("events") and conf.children("http", "stream"):
            conf.add("events", why=_AROUND, block=True)
        self.conf = conf
        for given in reversed(read_conf(Path(), origin.directives).children()):
            conf.add(given.name, *given.arguments, why="directives of nginx's option -g added", at_start=True)
        self._leave_out_missing_includes()
        self._note_missing_folders()
        self._note_missing_lua_files()
        self._note_variables()
        self._note_homes()
        self.is_incomplete = bool(wrapper or conf.gaps)
        """Whether it may use what only the rest of the conf defines."""
        if self.is_incomplete:
            definitions.supply_formats_and_zones(conf)

    @property
    def stand_ins(self) -> Mapping[str, StandIn]:
        return self._substitution.stand_ins

    @property
    def taken(self) -> Iterable[str]:
        """The variables that the environment gave."""
        return self._substitution.taken

    def _read(self, path: Path, text: str) -> Conf:
        """A late line can show that an early one means something else, so it is read until nothing more is learnt."""
        layout = self._layout
        while True:
            known = len(layout.homes), self._substitution.knowledge
            layout.start_again()
            self._substitution.start_again()
            conf = read_conf(path, text, fill=self._filled, find=layout.included_by, read=layout.text_of)
            conf.folders, conf.prefix = layout.folders, layout.prefix
            named_files.relocate(conf, layout)
            if known == (len(layout.homes), self._substitution.knowledge):
                return conf

    def _filled(self, path: Path, text: str) -> File:
        if not self._origin.was_loaded:
            text = self._substitution.fill(path, text)
        return self._fill(path, text)

    def _leave_out_missing_includes(self) -> None:
        conf = self.conf
        harmless, empty, foreign = [], [], []
        first_places: dict[str, str] = {}
        for include in list(conf.everything()):
            if include.name != "include" or len(include.arguments) != 1:
                continue
            place = first_places.setdefault(include.first, conf.place_of(include))
            name, named = Path(include.first).name, f"{include.first} ({place})"
            if include.included:
                self._name_what_was_found(include)
                if not STOCK_FILES.fullmatch(name) and self._is_this_machines(include.included[0].path):
                    foreign.append(named)
            elif glob.has_magic(include.first):
                empty.append(named)
            else:
                include.remove(why="missing includes left out")
                if STOCK_FILES.fullmatch(name) or name == _OF_CERTBOT:
                    harmless.append(named)
                else:
                    conf.gaps.append(f"the include {named}")
        for link in self._layout.dangling:
            # Each of Debian's only loads a module, which we do too if the conf needs it.
            if link.parent.name == "modules-enabled":
                harmless.append(link.name)
            else:
                conf.gaps.append(f"the file that the link {link} leads to")
        conf.gaps = list(dict.fromkeys(conf.gaps))
        if harmless:
            conf.remarks.append(f"Left out, as stock files that are missing here: {_listed(harmless)}.")
        if empty and not self._origin.was_loaded:
            conf.remarks.append(f"No file matches: {_listed(empty)}.")
        if foreign:
            conf.remarks.append(f"Read from this machine, since none is beside the conf: {_listed(foreign)}.")

    def _note_missing_folders(self) -> None:
        """nginx takes a pattern in a missing folder for one that matches nothing, but the folder may be left behind."""
        if self._layout.is_in_place:
            return
        conf = self.conf
        has_sites = any(server.parent and server.file is not server.parent.file for server in conf.walk("server"))
        for include in conf.walk("include"):
            if include.included or "*" not in include.first or self._layout.has_folder_of(include.first):
                continue
            folder = Path(include.first).parent.name
            if not (folder in _OFTEN_EMPTY or (folder == "conf.d" and has_sites)):
                conf.gaps.append(f"the folder of {include.first} ({conf.place_of(include)})")

    def _note_missing_lua_files(self) -> None:
        """nginx opens one only for a request, and answers 404 without it."""
        conf = self.conf
        for directive in conf.walk():
            if directive.name.endswith("_by_lua_file") and not directive.name.startswith("set_"):
                places = [start / directive.first for start in (conf.prefix, *conf.folders) if start]
                found = next(filter(os.path.exists, places), None)
                named = f"{directive.written[-1]} ({conf.place_of(directive)})"
                if not found and "$" not in directive.first:
                    conf.gaps.append(f"the code in {named}")
                elif found and self._origin.saved_in and not self._layout.is_own(found):
                    conf.remarks.append(f"Read from this machine, since none is beside the dump: {named}.")

    def _name_what_was_found(self, include: Directive) -> None:
        found = include.included[0].path
        written = Path(glob.escape(str(self.conf.folder)), include.first)
        if not (self._origin.texts or found.match(str(written))):
            name = Path(include.first).name
            there = found.with_name(name) if glob.has_magic(name) else found
            include.replace(str(there), why="includes found beside the conf or in nginx's own folder")

    def _is_this_machines(self, path: Path) -> bool:
        own = [*self.conf.folders, *filter(None, [self.conf.prefix])]
        return not (self._layout.is_in_place or self._layout.homes or any(map(path.is_relative_to, own)))

    def _note_variables(self) -> None:
        """The values of the environment may be secret, so only their names are given."""
        conf, stated = self.conf, []
        for name, stand_in in self.stand_ins.items():
            if stand_in.is_for_directives:
                path, line = min(stand_in.places)
                conf.gaps.append(f"the directives of the unset ${{{name}}} ({path.name}:{line})")
            else:
                stated.append(f"{name}={quote(stand_in.guesses[0])}")
        emptied = {place for one in self.stand_ins.values() if not one.guesses[0] for place in one.places}
        for directive in list(conf.walk()):
            if (directive.file.path, directive.line) in emptied and directive.body is None and not directive.arguments:
                directive.remove(why="directives left out whose only argument is an unset variable")
                conf.gaps.append(f"the {directive.name} of an unset variable ({conf.place_of(directive)})")
        if self._substitution.taken:
            conf.remarks.append(f"Taken from the environment: {', '.join(self._substitution.taken)}.")
        if stated:
            conf.remarks.append(f"Stand-ins for the variables that are unset: {' '.join(stated)}.")

    def _note_homes(self) -> None:
        for home, copy in self._layout.homes.items():
            self.conf.remarks.append(f"Paths under {home} were taken to mean the copy in {os.path.normpath(copy)}.")


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def _wrapper_for(conf: Conf) -> str | None:
    """A file from sites-available has only servers, and a snippet only locations."""
    if conf.children("events", "http", "stream", "mail"):
        return None
    # Only in a stream can a server itself pass a connection on.
    if any(server.children("proxy_pass") for server in conf.children("server")):
        return "events {{}} stream {{ {} }}"
    if conf.children("server"):
        return "events {{}} http {{ {} }}"
    if conf.children("location"):
        return "events {{}} http {{ server {{ {} }} }}"
    return None
