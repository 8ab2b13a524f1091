"""The places that coverage lists, and in words what keeps a request from one."""

from __future__ import annotations

import re
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from proberlib.conf import gates, targets
from proberlib.conf.routes import Paths, pattern_of, source_of_files
from proberlib.conf.tree import Conf, Directive
from proberlib.hunting.operations.statuses import CLOSED
from proberlib.traffic.request import NO_STATUS
from proberlib.verdict.findings import ConfPlace

_PROBE = ("=", "/__probe")
_UPSTREAM_FAILED = (502, 504)
_MAKES_SUBREQUESTS = re.compile(r"\w+_by_lua\w*|js_content|perl")
_ABOUT_FILES = {
    *("try_files", "root", "alias", "index", "internal"),
    *("expires", "add_header", "access_log", "log_not_found"),
}
_UDP = {"quic", "udp"}


def places_in(conf: Conf) -> Sequence[Directive]:
    """Every location, every server that has none, and every listener that speaks UDP."""
    return conf.remembered(_find_places)


def _find_places(conf: Conf) -> Sequence[Directive]:
    found = []
    for server in (server for section in conf.children() for server in section.children("server")):
        locations = list(server.walk("location"))
        # A real conf has lost its quic listeners by now.
        listens = [listen for listen in server.children("listen", removed=True) if listen.span]
        udp = [listen for listen in listens if _UDP & {*listen.written}]
        is_only_udp = server.context == ("stream",) and udp == listens
        found += [location for location in locations if pattern_of(location) != _PROBE]
        if not locations and not is_only_udp:
            found.append(server)
        found += udp
    return found


def place_of(block: Directive, conf: Conf, port: int, number: int) -> ConfPlace:
    """`port` is what @PORT@ became, which differs from run to run."""
    location = " ".join(block.written[1:])
    if block.name == "listen":
        location = " ".join(["listen", address_of(block, port), *block.written[2:]])
    title = _server_of(block).remembered(_title, port)
    return ConfPlace(title, location, _shortened(block.file.path, conf.file.path), block.line, number)


def _server_of(block: Directive) -> Directive:
    return next(outer for outer in block.outwards() if outer.name == "server")


def _title(server: Directive, port: int) -> str:
    names = [name for directive in server.children("server_name") for name in directive.arguments if name]
    addresses = [address_of(listen, port) for listen in server.children("listen", removed=True)]
    title = [*names, *addresses, "80"][0]
    if server.context != ("http",):
        return f"{server.context[0]} {title}"
    return title


def _shortened(path: Path, main_file: Path) -> str:
    with suppress(ValueError):
        return str(path.absolute().relative_to(main_file.absolute().parent))
    return str(path.absolute())


def address_of(listen: Directive, port: int) -> str:
    """As the user wrote it, but without a port of our choosing. A `listen` that we added stands for nginx's default."""
    if not listen.written[1:]:
        return "80"
    return re.sub(rf"(^|:){port}$", "", listen.written[1]) or "*"


def takes_requests(block: Directive, is_real_conf: bool) -> bool:
    return not (is_internal(block) or (is_real_conf and _unspoken(block)))


def in_conf(block: Directive, is_real_conf: bool) -> str | None:
    """What the conf alone tells. A redirect or a header of the user's may still get a request past it."""
    if block.name == "listen":
        return "quic is not spoken" if "quic" in block.written else "UDP is not spoken"
    if block.context[0] not in ("http", "stream"):
        return f"the protocols of {block.context[0]} {{}} are not spoken"
    if is_only_for_failed_upstreams(block):
        return "only --op upstream leads to it, by a failing upstream"
    if is_internal(block):
        return f"it is {'named' if block.first.startswith('@') else 'internal'}, and no request was redirected to it"
    if is_real_conf and (unspoken := _unspoken(block)):
        return f"the fake upstream does not speak the protocol of its {unspoken.name}"
    if _is_set(block, "auth_pam") or (_is_set(block, "auth_basic") and not _has_our_user(block)):
        return "it asks for a password, which --header 'Authorization: Basic ...' can give"
    if (verify := block.effective("ssl_verify_client")) and verify.first == "on":
        return "it asks for a client certificate"
    return None


def lack(block: Directive, status: int, paths: Paths) -> str | None:
    """Why a location that serves files found none."""
    source = source_of_files(block)
    if status not in (403, 404) or not source or block.children("return", "deny"):
        return None
    if "$" in paths.written(source) or paths.can_read(source):
        return None
    return f"its {source.name} {paths.written(source)} is missing or unreadable here"


def refusal_of(block: Directive, status: int) -> int | None:
    """The status as the conf writes it, if the block gives it to every request. It then has nothing else to run."""
    written = CLOSED if status == NO_STATUS else status
    if _has_own(block, "if", "rewrite"):
        return None
    if any(answer.first == str(written) for answer in block.children("return")):
        return written
    rules = next((found for outer in block.outwards() if (found := outer.children("allow", "deny"))), [])
    if status == 403 and rules and str(rules[0]) == "deny all" and block.effective("satisfy") is None:
        return status
    return None


def only_serves_files(location: Directive) -> bool:
    return all(directive.name in _ABOUT_FILES for directive in location.children() if directive.span)


def may_send_on(location: Directive) -> bool:
    """Whether a request for another path might go on from it to another location."""
    return _has_own(location, "try_files", "if") or location.effective("error_page") is not None


def is_left_to_upstreams(location: Directive) -> bool:
    """Whether it is internal and nothing in its server names it, so that only X-Accel-Redirect can lead there."""
    if location.first.startswith("@") or not is_internal(location):
        return False
    server, name = _server_of(location), pattern_of(location)[1].rstrip("/")
    # Code may name it in a file that we do not read.
    if server.remembered(_count_code) > _count_code(location):
        return False
    return _count_starting(name, server.remembered(_sorted_words)) == _count_starting(name, _sorted_words(location))


def _count_code(block: Directive) -> int:
    return sum(1 for one in block.walk() if one.span and _MAKES_SUBREQUESTS.fullmatch(one.name))


def _sorted_words(block: Directive) -> list[str]:
    """The arguments that the user wrote within it, except those of locations."""
    return sorted(word for one in block.walk() if one.span and one.name != "location" for word in one.written[1:])


def _count_starting(start: str, sorted_words: Sequence[str]) -> int:
    return bisect_right(sorted_words, start + chr(sys.maxunicode)) - bisect_left(sorted_words, start)


def is_for_failed_upstreams(block: Directive) -> bool:
    return is_internal(block) and any(is_error_page(block, status) for status in _UPSTREAM_FAILED)


def is_only_for_failed_upstreams(block: Directive) -> bool:
    return is_for_failed_upstreams(block) and not any(is_error_page(block, status) for status in (403, 404))


def is_error_page(location: Directive, status: int) -> bool:
    *_, server, http, _ = location.outwards()
    own = server.remembered(_sorted_error_pages, status)
    inherited = _pages_for(status, http.children("error_page"))
    return any(_count_starting(pattern_of(location)[1], pages) for pages in (own, inherited))


def _sorted_error_pages(server: Directive, status: int) -> list[str]:
    return _pages_for(status, server.walk("error_page"))


def _pages_for(status: int, directives: Iterable[Directive]) -> list[str]:
    return sorted(page.arguments[-1] for page in directives if str(status) in page.arguments)


def no_way_in(server: Directive, has_listener: bool, host: str | None) -> str:
    if not has_listener:
        return "its server has no TCP listener that can be used"
    if _is_set(server, "ssl_reject_handshake"):
        return "its server rejects the TLS handshake"
    return f"the host {host} leads to another server" if host else "no host was found that leads to its server"


def missed(path: str, status: int, landing: Directive | None) -> str:
    if landing:
        return f"no path was found that leads there: {path} goes to `location {' '.join(landing.arguments)}`"
    return f"its server answers {status if status > 0 else 444} before it chooses a location"


def _has_own(block: Directive, *names: str) -> bool:
    """The survey's markers do not count."""
    return any(directive.span for directive in block.children(*names))


def _has_our_user(block: Directive) -> bool:
    users = block.effective("auth_basic_user_file")
    return users is not None and users.why == gates.WHY_USERS


def is_internal(block: Directive) -> bool:
    return block.name == "location" and (block.first.startswith("@") or block.effective("internal") is not None)


def _unspoken(block: Directive) -> Directive | None:
    passes = filter(targets.is_pass, block.children())
    return next((directive for directive in passes if not targets.protocol_of(directive)), None)


def _is_set(block: Directive, *names: str) -> bool:
    return any((directive := block.effective(name)) and directive.first != "off" for name in names)
