"""Supplies the certificates and other TLS files that a real conf lacks on this machine."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress

from proberlib.conf.certificate import KeyType, throwaway_certificate
from proberlib.conf.listeners import listeners
from proberlib.conf.tree import Conf, Directive

_REPLACED = "missing or unreadable certificates replaced with a throwaway one"
_ADDED = "a throwaway certificate supplied where a TLS listener has none"
_FOR_RSA = "a throwaway RSA certificate supplied for the suites of ssl_ciphers"
_NEED_A_FILE = ("ssl_dhparam", "ssl_crl", "ssl_stapling_file", "ssl_session_ticket_key", "ssl_password_file")
_PAIR = ("ssl_certificate", "ssl_certificate_key")


def supply(conf: Conf) -> None:
    for directive in list(conf.walk()):
        if directive.name.endswith(_NEED_A_FILE) and not _is_usable(directive, conf):
            directive.remove(why="missing or unreadable TLS files left out")
    unusable = [one for one in conf.walk() if _names_a_certificate(one) and not _is_usable(one, conf)]
    supplied = _with_their_pairs(conf, unusable)
    for directive in supplied:
        directive.replace(_attached(conf, KeyType.EC), why=_REPLACED)
    supplied.update(_add_where_there_is_none(conf))
    if not all(map(_allows_ecdsa, {ciphers.first for ciphers in conf.walk("ssl_ciphers")})):
        for block in {directive.parent for directive in supplied if directive.name in _PAIR and directive.parent}:
            # nginx pairs the nth certificate of a block with its nth key.
            for name in _PAIR:
                if block.children(name):
                    block.add(name, _attached(conf, KeyType.RSA), why=_FOR_RSA)


def _attached(conf: Conf, key_type: KeyType) -> str:
    return conf.attach(f"throwaway-{key_type.value}.pem", throwaway_certificate(key_type))


def _is_usable(directive: Directive, conf: Conf) -> bool:
    with suppress(OSError), (conf.folder / directive.first).open("rb") as file:
        passwords = directive.effective(directive.name.partition("ssl_")[0] + "ssl_password_file")
        return bool(passwords) or b"ENCRYPTED" not in file.read(1 << 16)
    return directive.first in ("", "off") or directive.first.startswith("data:")


def _names_a_certificate(directive: Directive) -> bool:
    return "ssl_" in directive.name and directive.name.endswith(("_certificate", "_certificate_key"))


def _with_their_pairs(conf: Conf, unusable: Sequence[Directive]) -> set[Directive]:
    """A key and its certificate must match, so if one is replaced the other is too, wherever it is inherited from."""
    replaced = set(unusable)
    for name in {key.name.removesuffix("_key") for key in conf.walk() if key.name.endswith("_certificate_key")}:
        blocks = {directive.parent for directive in conf.walk(name, f"{name}_key") if directive.parent}
        pairs = [{*_in_force(block, name), *_in_force(block, f"{name}_key")} for block in blocks]
        while touched := [pair for pair in pairs if pair & replaced and not pair <= replaced]:
            replaced.update(*touched)
    return replaced


def _in_force(block: Directive, name: str) -> list[Directive]:
    last = block.effective(name)
    return last.parent.children(name) if last and last.parent else []


def _add_where_there_is_none(conf: Conf) -> Iterable[Directive]:
    """A server that has only half of a pair gets a whole new one."""
    added = []
    for server in dict.fromkeys(server for one in listeners(conf) if one.tls for server in one.servers):
        rejects = server.effective("ssl_reject_handshake")
        if all(map(server.effective, _PAIR)) or (rejects and rejects.first == "on"):
            continue
        for half in server.children(*_PAIR):
            half.remove(why=_ADDED)
        added += [server.add(name, _attached(conf, KeyType.EC), why=_ADDED) for name in _PAIR]
    return added


def _allows_ecdsa(ciphers: str) -> bool:
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with suppress(ssl.SSLError, ValueError):
        context.set_ciphers(ciphers)
        return any(suite["auth"] == "auth-ecdsa" for suite in context.get_ciphers())
    return False
