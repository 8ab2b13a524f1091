"""What we read of LuaJIT's heap, against what LuaJIT itself says."""

from contextlib import closing, contextmanager

from proberlib.probe.allocators import luajit
from proberlib.probe.memory import Memory
from tests import support

COLLECT = "for _ = 1, 12 do collectgarbage() end ngx.print(collectgarbage('count') * 1024)"


def with_lua(serve, start, code=COLLECT):
    http = f"{support.LUA['http']} init_worker_by_lua_block {{ {start} }}"
    return serve(f"content_by_lua_block {{ {code} }}", **{**support.LUA, "http": http})


@contextmanager
def memory_of(server):
    with closing(Memory(server.snapshot("fds").workers[0].pid)) as memory:
        yield memory


def test_the_collectors_counts_are_luas_own(serve):
    litter = "collectgarbage('stop') for i = 1, 20000 do G = {i} end"
    server = with_lua(serve, "T = {} for i = 1, 50000 do T[i] = {i} end", f"{COLLECT} {litter}")
    collected = int(server.get().body.split()[1])
    with memory_of(server) as memory:
        [counts] = luajit.collector_counts(memory)
    assert abs(counts.live - collected) < 2000
    assert counts.allocated > collected + 20000 * 64
