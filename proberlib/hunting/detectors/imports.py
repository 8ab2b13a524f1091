"""What a module's imports say of the calls that it could ever make. Many modules need no watching at all."""

from __future__ import annotations

import re
import struct

from proberlib.probe import symbols
from proberlib.probe.image import image_of

NEED_THE_LOCK = ("ngx_slab_alloc_locked", "ngx_slab_calloc_locked", "ngx_slab_free_locked")

# The functions of nginx that look up a name, start a process, or read a socket that the module itself may have made.
_WAIT_IN_NGINX = re.compile(r"ngx_(parse_url|inet_resolve_host|\w+_upstream_add|resolver_create|execute|blocking)")
# Whatever is not listed here is taken to be able to wait. To read a socket, a module must first get one.
_NEVER_WAIT = re.compile(
    r"""ngx_\w+ | ndk_\w+ | _ITM_\w+ | __gmon_start__ | __cxa_finalize | __(asan|ubsan|gcov)_\w+
    | __(stack_chk_fail|errno_location|assert_fail|ctype_\w+) | abort
    | (__)?(mem\w+|str\w+|v?sn?printf)(_chk)? | [mc]alloc | realloc | free | qsort | s?rand(om)? | to(low|upp)er
    | time | gettimeofday | clock_gettime | getpid
    | (open|close|p?read|p?write|[fl]?stat|lseek|unlink|rename|mkdir|(open|read|close)dir)(64)?
    | (pcre2?|MD5|SHA\d+|EVP|HMAC|Brotli|ZSTD|deflate|inflate)\w*""",
    re.VERBOSE,
)
_OTHER_LOCKS = re.compile(r"pthread_\w+_setpshared|pthread_spin_lock|sem_\w*wait|semop|flock|lockf\w*|ngx_\w*lock_fd")
_SYMBOL = struct.Struct("IBBHQQ")


@symbols.cached_per_build
def _imports(path: str) -> list[str]:
    image = image_of(path)
    names = image.section(".dynstr")
    starts = [
        name for name, _, _, section, _, _ in _SYMBOL.iter_unpack(image.section(".dynsym")) if name and not section
    ]
    return [names[start : names.index(b"\0", start)].decode(errors="replace") for start in starts]


def may_skip_a_lock(path: str) -> bool:
    return any(name in NEED_THE_LOCK for name in _imports(path))


def may_block(path: str) -> bool:
    return any(_WAIT_IN_NGINX.fullmatch(name) or not _NEVER_WAIT.fullmatch(name) for name in _imports(path))


def other_locks(path: str) -> set[str]:
    """The C library's functions for locks between processes that it calls."""
    return set(filter(_OTHER_LOCKS.fullmatch, _imports(path)))
