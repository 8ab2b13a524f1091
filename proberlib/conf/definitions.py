"""Supplies the log formats, zones, variables and sizes that part of a conf needs, and that the rest would define."""

from __future__ import annotations

import re

from proberlib.conf.syntax import variables_in
from proberlib.conf.tree import Conf, Directive

_WHY = "definitions supplied that the rest of the conf would hold"
_CACHE = re.compile(r"(proxy|fastcgi|uwsgi|scgi)_cache")
# nginx's own guide to WebSocket defines it, and the sites that follow the guide expect it.
_WELL_KNOWN = {"connection_upgrade": "upgrade"}


def supply_formats_and_zones(conf: Conf) -> None:
    for section in conf.children("http", "stream"):
        defined = {"combined", *(name for directive in section.walk() for name in _names_defined_by(directive))}
        for directive in list(section.walk()):
            name, definition = _definition_for(directive)
            if name and name not in defined and "$" not in name:
                defined.add(name)
                section.add(*definition, why=_WHY, at_start=True)
                conf.remarks.append(f"Supplied: the {definition[0]} {name}, which {conf.place_of(directive)} uses.")


def _names_defined_by(directive: Directive) -> list[str]:
    if directive.name == "log_format":
        return [directive.first]
    if directive.name.endswith(("_zone", "_cache_path")):
        return [zone[1] for word in directive.arguments if (zone := re.match(r"(?:keys_)?zone=([^:]+)", word))]
    return []


def _definition_for(use: Directive) -> tuple[str, tuple[str, ...]]:
    """The name that it uses, if any, and the directive that would define that."""
    if use.name == "access_log" and len(use.arguments) > 1:
        return use.arguments[1], ("log_format", use.arguments[1], "$remote_addr $status")
    if use.name == "limit_conn":
        return use.first, ("limit_conn_zone", "$binary_remote_addr", f"zone={use.first}:1m")
    if use.name == "limit_req":
        name = "".join(word.removeprefix("zone=") for word in use.arguments if word.startswith("zone="))
        return name, ("limit_req_zone", "$binary_remote_addr", f"zone={name}:1m", "rate=1000r/s")
    if _CACHE.fullmatch(use.name) and use.first != "off":
        return use.first, (f"{use.name}_path", f"/cache/{use.first}", f"keys_zone={use.first}:1m")
    return "", ()


def enlarge_bucket(conf: Conf, name: str) -> None:
    """It goes first, since a `map` would settle the size of its own table."""
    why = "hash tables made large enough for their names"
    for http in conf.blocks("http"):
        for directive in list(http.walk(name)):
            directive.remove(why=why)
        http.add(name, "1024", why=why, at_start=True)


def _use_of(name: str, conf: Conf) -> Directive | None:
    """The first directive within http or stream that uses the variable."""
    for directive in conf.everything():
        used = [variable.lower() for word in (directive.name, *directive.arguments) for variable in variables_in(word)]
        if name in used and directive.context[:1] in (("http",), ("stream",)):
            return directive
    return None


def supply_variable(conf: Conf, name: str) -> None:
    """An empty variable may keep requests from some code, so it counts as a gap."""
    if not (use := _use_of(name, conf)):
        return
    table = conf.children(use.context[0])[0].add("map", "$pid", f"${name}", why=_WHY, block=True)
    table.add("default", _WELL_KNOWN.get(name, ""), why=_WHY)
    if name in _WELL_KNOWN:
        conf.remarks.append(f"Supplied: the variable ${name}, which {conf.place_of(use)} uses.")
    else:
        conf.gaps.append(f"the definition of ${name} ({conf.place_of(use)})")
