"""What we read of LuaJIT's heap, against what LuaJIT itself says."""

import gc
import re
import tracemalloc
from contextlib import closing, contextmanager

import pytest

from proberlib.probe.allocators import lua_census, lua_pages, lua_worklist, luajit
from proberlib.probe.allocators.lua_holders import OTHERS, STRING_INDEX, holders
from proberlib.probe.evidence import in_words, left_behind
from proberlib.probe.memory import Memory, UnknownLayout
from proberlib.probe.outside import OutsideReader
from proberlib.probe.snapshot import Item, ProcessSnapshot
from tests import support

COLLECT = "for _ = 1, 12 do collectgarbage() end ngx.print(collectgarbage('count') * 1024)"
# fill(n) is a list of n strings of 1 kB, each unlike any other.
FILL = """
local serial = 0
function text() serial = serial + 1 return ('x'):rep(990) .. (1000000000 + serial) end
function fill(n) local list = {} for i = 1, n do list[i] = text() end return list end
"""
SECRET = "Zx81token"
HIDDEN_SECRET = f"('{SECRET[::-1]}'):reverse()"


def with_lua(serve, start, code=COLLECT, http=support.LUA["http"]):
    http = f"{http} init_worker_by_lua_block {{ jit.off() {FILL} {start} }}"
    return serve(f"content_by_lua_block {{ {code} }}", **{**support.LUA, "http": http})


def collect(server):
    """The bytes that are live, by Lua's own count. The reply has one chunk."""
    return int(server.get().body.split()[1])


@contextmanager
def memory_of(server, kind=Memory):
    with closing(kind(server.snapshot("fds").workers[0].pid)) as memory:
        yield memory


def account(server, show_contents=False):
    with memory_of(server) as memory:
        found = holders(memory, luajit.heap_spans(memory), show_contents=show_contents)
    assert (sum(part.bytes for part in found.parts), found.torn) == (found.live_bytes, 0)
    return found


def large_parts(found):
    """The whole megabytes and the count of each, without the line numbers of our own conf."""
    parts = [part for part in found.parts if part.bytes >= 1_000_000 and part.name not in (OTHERS, STRING_INDEX)]
    return {part.name.partition("_by_lua")[0]: (part.bytes // 1_000_000, part.count) for part in parts}


@pytest.fixture
def as_if_large(monkeypatch):
    """A small heap is then read as a large one is: in pieces, through a cache that it does not fit into."""
    monkeypatch.setattr(lua_pages, "_WHOLE_BYTES", 0)
    monkeypatch.setattr(lua_pages, "_CACHE_BYTES", 256 << 10)
    monkeypatch.setattr(lua_pages, "_PIECE", 1000)
    monkeypatch.setattr(lua_worklist, "_UNMARKED", 1000)
    monkeypatch.setattr(lua_worklist, "_WAITING", 5000)


def test_the_collectors_counts_are_luas_own(serve):
    litter = "collectgarbage('stop') for i = 1, 20000 do G = {i} end"
    server = with_lua(serve, "T = {} for i = 1, 50000 do T[i] = {i} end", f"{COLLECT} {litter}")
    collected = collect(server)
    with memory_of(server) as memory:
        [counts] = luajit.collector_counts(memory)
    assert abs(counts.live - collected) < 2000
    assert counts.allocated > collected + 20000 * 64


# Each statement runs for i from 1 to 10,000, and keeps so many blocks each time.
SHAPES = {
    "tables": ("T[i] = {i, name = i}", 2),
    "keys": ("T[{}] = ('%07d'):format(i)", 2),
    "a list": ("T = {next = T, {}}", 3),
    "a doubly linked list": ("T.next = {previous = T} T = T.next", 2),
    "closures": ("local a, b = {}, i T[i] = function() return a, b end", 4),
    "a chain of closures": ("local rest = T T = function() return rest end", 2),
    "metatables": ("T[i] = setmetatable({}, {__index = {}})", 4),
    "coroutines": ("T[i] = coroutine._wrap(function() local kept = {} coroutine._yield() end) T[i]()", 5),
    "cdata": ("T[i] = {ffi.new('char[?]', 200), ffi.new('int[40]')}", 3),
    "userdata": ("T[i] = newproxy(true)", 2),
    "buffers": ("T[i] = require('string.buffer').new():put(('x'):rep(200))", 2),
    "code": ("T[i] = loadstring(('return {%d}, \"%07d\"'):format(i, i), '=x')", 4),
    "weak values": ("W = W or setmetatable({}, {__mode = 'v'}) W[i], T[i] = {}, {} W[-i] = T[i]", 1),
    "weak keys": ("W = W or setmetatable({}, {__mode = 'k'}) T[i] = {} W[T[i]], W[{}] = {}, {}", 2),
    "a value that keeps its weak key": ("W = W or setmetatable({}, {__mode = 'k'}) local k = {} W[k] = {k}", 2),
}


@pytest.mark.parametrize("shape", support.weekly_except(SHAPES, "tables", "a list", "closures", "cdata", "weak keys"))
def test_the_live_bytes_are_what_a_collection_leaves(serve, request, shape):
    """Lua's count lacks each block's header of 8 bytes, and rounding. We read while the garbage is still there."""
    statement, blocks = SHAPES[shape]
    start = f"local ffi = require 'ffi' collectgarbage('stop') T = {{}} for i = 1, 10000 do {statement} G = {{i}} end"
    server = with_lua(serve, start)
    found = account(server)
    request.getfixturevalue("as_if_large")
    assert account(server) == found
    with memory_of(server) as memory:
        [census] = lua_census.take(memory, luajit.heap_spans(memory))
    without_index = found.live_bytes - census.heap.string_index_bytes
    collected = collect(server)
    with memory_of(server) as memory:
        [census] = lua_census.take(memory, luajit.heap_spans(memory))
    expected = collected - census.heap.string_index_bytes + 8 * 10000 * blocks
    assert without_index == pytest.approx(expected, abs=150_000)


def test_each_holder_has_the_name_that_the_program_knows_it_by(serve, tmp_path):
    (tmp_path / "app.lua").write_text(
        "local cache = fill(2000)\n"
        "local app = {sessions = fill(3000), settings = {page = ('x'):rep(1100000)}}\n"
        "function app.look_up(key) return cache[key] end\n"
        "return app\n"
    )
    start = """
        require 'app'
        T = fill(1000)
        for i = 1, 4000 do Queue = {next = Queue, text()} end
        Shards = {} for i = 1, 20 do Shards[i] = fill(100) end
        Grid = {[0] = {[0] = fill(1300)}}
        Recent = require('resty.lrucache').new(1500) for i = 1, 2000 do Recent:set(i, text()) end
        for i = 1, 50 do ngx.timer.at(1000, function() end, fill(100)) end
        local pending = fill(1200)
        ngx.timer.every(1000, function() return pending end)
    """
    server = with_lua(serve, start, http=support.LUA["http"].replace('path "', f'path "{tmp_path}/?.lua;'))
    collect(server)
    assert large_parts(account(server)) == {
        "package.loaded.app.sessions": (3, 3000),
        "package.loaded.app.settings.page": (1, 0),
        f"(local cache, used at {tmp_path}/app.lua:3)": (2, 2000),
        "_G.T": (1, 1000),
        "_G.Queue": (4, 2),
        "_G.Shards": (2, 20),
        "_G.Grid[...][...]": (1, 1300),
        "_G.Recent (a resty.lrucache)": (1, 1500),
        "(pending timers that will run init_worker": (5, 50),
        "(local pending, used at init_worker": (1, 1200),
    }


def test_requests_that_wait_are_named_by_their_code(serve):
    waiting = "local function wait() local kept = fill(100) Waiting = Waiting + 1 ngx.sleep(1000) end"
    start = f"Waiting = 0 {waiting} for i = 1, 20 do ngx.timer.at(0, wait) end"
    server = with_lua(serve, start, "while Waiting < 20 do ngx.sleep(0.001) end")
    server.get()
    assert large_parts(account(server)) == {"(suspended coroutines that run init_worker": (2, 20)}


@pytest.mark.parametrize("table", ["_G", "package.loaded.app", "Users"])
def test_a_key_that_is_data_is_shown_only_on_request(serve, table):
    server = with_lua(serve, f"Users, package.loaded.app = {{}}, {{}} {table}[{HIDDEN_SECRET}] = fill(2000)")
    path = "_G.Users" if table == "Users" else table
    assert large_parts(account(server)) == {f"{path}[...]": (2, 2000)}
    assert large_parts(account(server, show_contents=True)) == {f"{path}['{SECRET}']": (2, 2000)}


def test_a_key_that_looks_random_is_hidden_even_in_the_source(serve):
    secrets = ["sk_live_51Habc9", SECRET, "AKIAIOSFODNN7EXAMPLE", "qZxKpLmWvB", "deadbeef00c0ffee", "pin_48151"]
    names = ["sha256", "l1cache", "rateLimits", "MAX_SIZE", "by_ipv4"]
    start = " ".join(f"T{n} = {{{key} = fill(1000)}}" for n, key in enumerate(secrets + names))
    shown = [f"_G.T{n}.{key}" for n, key in enumerate(names, len(secrets))]
    hidden = [f"_G.T{n}[...]" for n in range(len(secrets))]
    assert set(large_parts(account(with_lua(serve, start)))) == {*shown, *hidden}


def test_code_from_a_string_is_not_named_by_that_string(serve):
    code = f"'local kept = fill(2000) return function() return kept end --' .. {HIDDEN_SECRET}"
    server = with_lua(serve, f"F = loadstring({code})()")
    assert list(large_parts(account(server))) == ["(local kept, used at [string]:1)"]


class Busy(Memory):
    """Lets the worker run once, just after so many bytes of it were read."""

    countdown = 1 << 60

    def read(self, address, size):
        data = super().read(address, size)
        self.countdown -= size
        if self.countdown < 0:
            self.countdown = 1 << 60
            self.disturb()
        return data


@pytest.mark.usefixtures("as_if_large")
def test_a_table_that_moves_while_it_is_read_is_read_again(serve):
    grow = "for i = #T + 1, 4 * #T do T[i] = true end"
    server = with_lua(serve, "T = {} for i = 1, 30000 do T[i] = {i} end", grow)
    with memory_of(server, Busy) as memory:
        spans = luajit.heap_spans(memory)
        memory.countdown, memory.disturb = 2_000_000, server.get
        [census] = lua_census.take(memory, spans)
        [at_rest] = lua_census.take(memory, luajit.heap_spans(memory))
    assert (census.torn, census.tree.entries.max()) == (0, 120000)
    assert census.used_by_type.total() == pytest.approx(at_rest.used_by_type.total(), abs=20_000)


@pytest.mark.usefixtures("as_if_large")
def test_objects_that_are_freed_meanwhile_cost_only_themselves(serve):
    start = "Stays, T = {}, {} for i = 1, 2000 do Stays[i], T[i] = text(), text() end"
    server = with_lua(serve, start, f"for i = 1, #T do T[i] = nil end {COLLECT}")
    with memory_of(server, Busy) as memory:
        spans = luajit.heap_spans(memory)
        memory.countdown, memory.disturb = 2_000_000, server.get
        [census] = lua_census.take(memory, spans)
    assert 0 < census.torn <= 2000
    assert census.used_by_type["string"] > 2000 * 1000


class Outdated(Memory):
    """The first copy of the table at `address` shows an empty one, as if made before the worker reused its block."""

    address = None

    def read(self, address, size):
        data = bytearray(super().read(address, size))
        if self.address and address <= self.address + 48 < address + size:
            sizes = self.address + 48 - address
            data[sizes : sizes + 8] = bytes(8)
            self.address = None
            self.disturb()
        return bytes(data)


def test_an_object_that_is_newer_than_the_copy_of_its_page_loses_nothing(serve):
    server = with_lua(serve, "for i = 1, 2000 do T = {next = T, text()} end", "G = {} ngx.print(('%p'):format(T))")
    head = int(server.get().body.split()[1], 16)
    with memory_of(server, Outdated) as memory:
        spans = luajit.heap_spans(memory)
        memory.address, memory.disturb = head, server.get
        [census] = lua_census.take(memory, spans)
    assert memory.address is None
    assert census.used_by_type["string"] > 2000 * 1000


class Damaged(Memory):
    """Shows a wrong type in the objects at `addresses`."""

    addresses = ()

    def read(self, address, size):
        data = bytearray(super().read(address, size))
        for damaged in self.addresses:
            if address <= damaged + 9 < address + size:
                data[damaged + 9 - address] = 99
        return bytes(data)


def test_a_damaged_object_of_a_resting_worker_stops_a_gauge_but_not_an_account(serve):
    server = with_lua(serve, "T, U = fill(2000), fill(1000)", "ngx.print(('%p'):format(U))")
    address = int(server.get().body.split()[1], 16)
    with memory_of(server, Damaged) as memory:
        memory.addresses = [address]
        found = holders(memory, luajit.heap_spans(memory), show_contents=False)
        with pytest.raises(UnknownLayout):
            lua_census.take(memory, luajit.heap_spans(memory))
    assert (large_parts(found), found.torn) == ({"_G.T": (2, 2000)}, 1)


def test_a_type_of_which_no_object_passes_is_an_unknown_layout(serve, monkeypatch):
    server = with_lua(serve, "")
    monkeypatch.setattr("proberlib.probe.allocators.lua_visits.PROTOTYPE_SIZE", 96)
    with memory_of(server) as memory, pytest.raises(UnknownLayout):
        lua_census.take(memory, luajit.heap_spans(memory), torn_share=1)


def test_a_census_leaves_no_copy_of_the_heap_behind(serve):
    with memory_of(with_lua(serve, "T = fill(10000)")) as memory:
        holders(memory, luajit.heap_spans(memory), show_contents=False)
        gc.disable()
        tracemalloc.start()
        try:
            holders(memory, luajit.heap_spans(memory), show_contents=False)
            left, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
            gc.enable()
    assert left < 1_000_000 < 10_000_000 < peak


def test_growth_is_named_by_its_holder(serve):
    server = with_lua(serve, "Still = fill(2000)", "for i = 1, 100 do Log = {next = Log, text()} end")
    reader = OutsideReader(lambda: server.pid, settle_seconds=60)
    server.get()
    before = reader.snapshot(["lua_bytes"], "inventory")
    server.get()
    after = reader.snapshot(["lua_bytes"], "inventory")
    lines = in_words(left_behind(before.workers, after.workers, ["lua_bytes"]))
    [(size, name)] = re.findall(r"(\d+) more bytes held by (.*)", "\n".join(lines))
    assert (int(size), name) == (pytest.approx(100 * 1120, rel=0.01), "_G.Log")


def holding(*held):
    items = {Item("lua holder", name, name.rpartition(".")[0]): size for name, size in held}
    return [ProcessSnapshot(1, "worker", {}, items)]


@pytest.mark.parametrize(
    ("before", "after", "gained"),
    [
        ([("G", 900)], [("G", 100), ("G.a", 0), ("G.a.b", 850)], {"G.a.b": 50}),
        ([("G", 100), ("G.a", 800)], [("G", 950)], {"G": 50}),
        ([("G", 100), ("G.a", 800)], [("G", 101), ("G.a", 900)], {"G.a": 100}),
        ([], [("G", 100)], {"G": 100}),
    ],
)
def test_a_holder_that_is_listed_only_once_gains_nothing_by_that(before, after, gained):
    leftovers = left_behind(holding(*before), holding(*after), ["lua_bytes"])
    assert {item.label: number for item, number in leftovers} == gained
