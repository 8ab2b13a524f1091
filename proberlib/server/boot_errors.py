"""Why nginx did not boot. Its output is parsed here alone, so that callers can branch on the type of the error."""

from __future__ import annotations

import re
from collections.abc import Iterable

from proberlib.building.recipe import UNDEFINED_SYMBOL
from proberlib.errors import ProberError

_UNKNOWN_NAME = re.compile(r'unknown (?:directive "(?P<directive>[^"]*)"|"(?P<variable>[^"]*)" variable)')
_MISPLACED = re.compile(r'"([^"]*)" directive is not allowed here')
_SMALL_BUCKET = re.compile(r"\[emerg\].* you should increase (\w+_bucket_size)")
_UNKNOWN_HOST = re.compile(r'host not found in [^"]*"[^"]*"')
# The time, the pid and the place in the conf, and the line that only says that the test failed.
_PARTICULARS = re.compile(r" in \S*nginx\.conf:\d+|^nginx: configuration file .*|^nginx: |^\d{4}/\S+ \S+ | \d+#\d+:")


class BootFailed(ProberError):
    """`gist` is one line that is the same for all confs which fail alike. By default it is the message."""

    def __init__(self, message: str, gist: str = "") -> None:
        super().__init__(message)
        self.gist = gist or message


class UnknownName(BootFailed):
    """The conf uses a directive or a variable that no loaded module defines."""

    name = ""
    is_variable = False


class MisplacedDirective(BootFailed):
    """A loaded module defines the directive, but not for the block that it stands in."""

    name = ""


class SmallBucket(BootFailed):
    """A name is too long for one of nginx's hash tables. The default size depends on the processor."""

    name = ""
    """The directive that sets the size."""


class UnknownSymbol(BootFailed):
    """A module uses a function or a variable that neither nginx nor an earlier module defines."""

    name = ""


class UnknownHost(BootFailed):
    """The conf names a host that cannot be resolved."""


def failure(headline: str, output: Iterable[str]) -> BootFailed:
    lines = list(dict.fromkeys(output))
    message = "\n".join([headline, *lines]).rstrip()
    if name := _UNKNOWN_NAME.search(message):
        unknown = UnknownName(message, name[0])
        unknown.name, unknown.is_variable = name["directive"] or name["variable"], name["directive"] is None
        return unknown
    if host := _UNKNOWN_HOST.search(message):
        return UnknownHost(message, host[0])
    details = dict.fromkeys(_PARTICULARS.sub("", line).strip() for line in lines)
    said = " ".join(filter(None, details))
    gist = f"{headline}: {said}" if said else headline
    if symbol := UNDEFINED_SYMBOL.search(message):
        undefined = UnknownSymbol(message, gist)
        undefined.name = symbol[1]
        return undefined
    if directive := _MISPLACED.search(message):
        misplaced = MisplacedDirective(message, gist)
        misplaced.name = directive[1]
        return misplaced
    if bucket := _SMALL_BUCKET.search(message):
        small = SmallBucket(message, gist)
        small.name = bucket[1]
        return small
    return BootFailed(message, gist)
