"""The leaks of nginx's own that we know of. A report shows them, and they do not fail the run."""

from __future__ import annotations

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import NamedTuple

from proberlib.trace.stack import Stack


class KnownLeak(NamedTuple):
    taken_by: str
    """A glob for the library's function that takes the resource."""
    called_from: str
    """The function of nginx's that calls it, and should have given it back."""
    since: tuple[int, ...]
    fixed: tuple[int, ...]

    @property
    def words(self) -> str:
        return f"fixed in nginx {'.'.join(map(str, self.fixed))}"

    def is_taken_at(self, stack: Stack) -> bool:
        """Who called nginx's function does not matter, but no module's code may come between the two."""
        is_in_library_function = False
        for frame in stack:
            if frame.object_kind == "module":
                return False
            if frame.function == self.called_from:
                return is_in_library_function
            if fnmatchcase(frame.function or "", self.taken_by):
                is_in_library_function = True
        return False


# Each of these is lost in the master, once for each load of the conf.
_AT_RELOAD = (
    # PCRE2's state for compiling, by any conf or module that has a regular expression.
    KnownLeak("pcre2_compile_context_create*", "ngx_regex_compile", since=(1, 21, 5), fixed=(1, 25, 3)),
    # Its state for matching, where a regular expression is also run while the conf is loaded.
    KnownLeak("pcre2_match_data_create*", "ngx_regex_exec", since=(1, 21, 5), fixed=(1, 25, 3)),
)


def known_leaks(is_at_least: Callable[..., bool]) -> tuple[KnownLeak, ...]:
    """Those of one version. In any other, the same stack is a new bug."""
    return tuple(leak for leak in _AT_RELOAD if is_at_least(*leak.since) and not is_at_least(*leak.fixed))
