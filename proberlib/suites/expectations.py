"""What a block expects of a reply, as far as that shows whether the code meant has run."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from itertools import zip_longest

from proberlib.suites.block import Block, Skip, pattern_in
from proberlib.suites.layout import stream_ports
from proberlib.traffic.exchange import Expected
from proberlib.traffic.request import NO_STATUS, SESSION_STATUS

ANY_STATUS = frozenset([NO_STATUS, *range(100, 1000)])
# With one of these, what the block states is not the body as it arrives.
_CHANGE_THE_BODY = (
    *("ignore_response", "http09", "abort", "pipelined_requests", "log_stream_response"),
    *("response_body_filters", "response_body_json_sort", "charset"),
)
_ABOUT_THE_LOG = ("error_log", "error_log_eval", "grep_error_log")
_FAILURE = re.compile(rb"(?i)fail|error|refused|time[d ]*out|cannot")
_PORT = re.compile(rb"\$ServerPort(ForClient)?\b")
# nginx knows its prefix by its real name, and a suite by that of the link beside it.
_PREFIX = re.compile(rb"\bt/prober\.[0-9a-f]+")
_MAX_QUOTED = 80


def of_request(block: Block, index: int, method: str) -> Expected:
    return Expected(_statuses(block, index), method, _body_check(block, "response_body", index))


def of_session(block: Block) -> Expected:
    """`stream_response` is what all the stream servers say together, so with several, any one may be silent."""
    if len(stream_ports(block)) > 1 or block.has("abort"):
        return Expected(frozenset([SESSION_STATUS, NO_STATUS]))
    stated = block.sections.get("stream_response")
    must_answer = block.has("stream_response_like") or (stated.strip() if isinstance(stated, bytes) else stated)
    statuses = frozenset([SESSION_STATUS] if must_answer else [SESSION_STATUS, NO_STATUS])
    return Expected(statuses, complaint=_body_check(block, "stream_response", 0))


def expects_script_errors(block: Block) -> bool:
    """Many blocks test how a script fails, and assert what it logs. The others tend to forbid any error."""
    asserted = [block.sections[name] for name in _ABOUT_THE_LOG if name in block.sections]
    if block.has("ignore_response") or re.search("alert|not enough", str(asserted)):
        return True
    return bool(asserted) and "error" not in str(block.sections.get("no_error_log"))


def _statuses(block: Block, index: int) -> frozenset[int]:
    if block.has("ignore_response") or block.has("http09") or (block.speaks_http2 and block.has("curl_error")):
        return ANY_STATUS
    if block.has("error_code_like"):
        value = block.for_request("error_code_like", index)
        return _statuses_like((pattern_in(value) or block.expanded(value or b"", "error_code_like")).strip())
    if not block.has("error_code"):
        return frozenset([200, NO_STATUS] if block.has("abort") else [200])
    code = os.fsdecode(block.expanded(block.for_request("error_code", index) or b"", "error_code")).strip()
    if not re.fullmatch("([1-9][0-9][0-9])?", code):
        raise Skip(f"its `error_code` is {code[:40]!r}, which is not a status")
    return frozenset([int(code or NO_STATUS)])


def _statuses_like(pattern: bytes) -> frozenset[int]:
    import regex

    try:
        return frozenset(n for n in ANY_STATUS if _search(pattern, b"" if n == NO_STATUS else b"%d" % n))
    except (regex.error, TimeoutError) as error:
        raise Skip(f"its `error_code_like` cannot be used: {error}") from None


def _search(pattern: bytes, text: bytes) -> bool:
    import regex

    # Perl writes a qr// as (?^FLAGS:...), and its \Z allows a last line end.
    pattern = pattern.replace(b"(?^u", b"(?").replace(b"(?^", b"(?").replace(rb"\Z", rb"\n?\Z")
    return bool(regex.search(pattern, text, regex.DOTALL, timeout=1))


def _body_check(block: Block, section: str, index: int) -> Callable[[bytes], str | None] | None:
    if any(map(block.has, _CHANGE_THE_BODY)):
        return None
    if section in block.sections:
        value = block.for_request(section, index)
        if pattern := pattern_in(value):
            return _BodyCheck(pattern, is_pattern=True).complaint
        if isinstance(value, bytes):
            stated = _PORT.sub(b"%d" % block.port, block.expanded(value, section))
            return _BodyCheck(stated, is_pattern=False).complaint
    elif f"{section}_like" in block.sections:
        value = block.for_request(f"{section}_like", index)
        if isinstance(like := pattern_in(value) or value, bytes):
            like = _PORT.sub(b"%d" % block.port, like)
            return _BodyCheck(like, is_pattern=True).complaint
    return None


class _BodyCheck:
    """A script that fails often says so in a reply with the status 200, so the status alone proves little.

    A test is written for its first run. Once a body has been right, later ones may differ, unless they tell of failure.
    """

    def __init__(self, stated: bytes, *, is_pattern: bool) -> None:
        self._stated, self._is_pattern = stated, is_pattern
        self._meant_failures: set[bytes] | None = None
        """The words of failure that the right bodies had. None until there is one."""

    def complaint(self, body: bytes) -> str | None:
        body = _PREFIX.sub(b"t/servroot", body)
        failures = set(_FAILURE.findall(body))
        if self._meant_failures is not None and failures <= self._meant_failures:
            return None
        if self._is_right(body):
            self._meant_failures = failures | (self._meant_failures or set())
            return None
        return f"its reply {self._fault_in(body)}"

    def _is_right(self, body: bytes) -> bool:
        import regex

        if not self._is_pattern:
            return _without_numbers(body.strip()) == _without_numbers(self._stated.strip())
        try:
            return _search(self._stated, body)
        except (regex.error, TimeoutError):
            # Only Perl can use this pattern.
            return True

    def _fault_in(self, body: bytes) -> str:
        if self._is_pattern:
            return f"does not match what the block expects, and ends in {_quoted(body[-_MAX_QUOTED:])}"
        pairs = zip_longest(body.strip().split(b"\n"), self._stated.strip().split(b"\n"), fillvalue=b"")
        got, stated = next(pair for pair in pairs if _without_numbers(pair[0]) != _without_numbers(pair[1]))
        return f"has {_quoted(got)} where the block expects {_quoted(stated)}"


def _without_numbers(text: bytes) -> bytes:
    """Ports, times, counters and the lines of the conf differ from those under Test::Nginx."""
    return re.sub(rb"[0-9]+", b"0", text)


def _quoted(text: bytes) -> str:
    return repr(text[:_MAX_QUOTED].decode(errors="replace")) if text else "nothing"
