"""How many TLS sessions a worker keeps in its own heap, for `ssl_session_cache builtin`.

OpenSSL's members are found by their shape, which has been the same from 1.0 to 3. With another library none is found.
"""

from __future__ import annotations

from contextlib import suppress

from proberlib.probe import symbols
from proberlib.probe.file_caches import cleanups
from proberlib.probe.memory import Memory, Unreadable

_HANDLER = "ngx_ssl_cleanup_ctx"
_WORDS = 16
_LARGEST_LIMIT = 1 << 31
_CACHES_AS_SERVER, _STORES_NONE = 0x2, 0x200
# In a hash table, the number of items comes two words after this one.
_LOAD_AT_WHICH_IT_GROWS = 512


def find(memory: Memory) -> list[int]:
    """The address of each cache's count of sessions."""
    path, start = memory.executable
    offset = symbols.exported(path, (_HANDLER,)).get(_HANDLER)
    found = []
    for handler, data in cleanups(memory):
        if offset is not None and handler == start + offset:
            with suppress(Unreadable, ValueError):
                if address := _address_of_count(memory, memory.word(data)):
                    found.append(address)
    return found


def _address_of_count(memory: Memory, context: int) -> int | None:
    """An SSL_CTX begins with pointers, the last to the table of sessions. The limit, a list and the mode follow."""
    words = memory.words(context, _WORDS)
    for index in range(1, _WORDS - 3):
        if 0 < words[index] < _LARGEST_LIMIT:
            table, mode = words[index - 1], words[index + 3]
            if mode & _CACHES_AS_SERVER and not mode & _STORES_NONE:
                return table + 8 * (memory.words(table, _WORDS).index(_LOAD_AT_WHICH_IT_GROWS) + 2)
            break
    return None
