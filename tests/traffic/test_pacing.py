import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proberlib.traffic.pacing import WritePace, longest_stall_ms, pieces

CHUNKS = b"1\r\na\r\n2;x\r\n\r\n\r\n"


@pytest.mark.parametrize(
    ("data", "paces", "writes"),
    [
        (b"abc", [], [(0, b"abc")]),
        (b"abc", [WritePace(0, 1), WritePace(3, 2), WritePace(4, 9)], [(1, b"abc"), (2, b"")]),
        (b"abcdefg", [WritePace(1, 5, 2), WritePace(4, 7)], [(0, b"a"), (5, b"bc"), (5, b"d"), (7, b"efg")]),
        (
            CHUNKS + b"0\r\n\r\nGET",
            [WritePace(0, 1, "chunk")],
            [(1, CHUNKS[:6]), (1, CHUNKS[6:]), (1, b"0\r\n\r\n"), (1, b"GET")],
        ),
        (b"zz\r\n" + CHUNKS, [WritePace(0, 1, "chunk")], [(1, b"zz\r\n" + CHUNKS)]),
        (b"0\r\nT: 1\r\n\r\n", [WritePace(0, 1, "chunk")], [(1, b"0\r\nT: 1\r\n\r\n")]),
    ],
)
def test_where_a_request_is_cut(data, paces, writes):
    assert [write for write in pieces(data, paces) if write != (0, b"")] == writes


PACES = st.builds(WritePace, st.integers(0, 40), st.integers(1, 9), st.sampled_from([1, 3, "chunk", "all"]))


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.sampled_from([CHUNKS, b"0\r\n\r\n", b"5\r\n", b"x"])).map(b"".join), st.lists(PACES))
def test_pacing_changes_no_byte_and_keeps_to_its_stated_stall(data, paces):
    paces.sort(key=lambda pace: pace.offset)
    writes = list(pieces(data, paces))
    assert b"".join(piece for _, piece in writes) == data
    assert sum(ms for ms, _ in writes) <= longest_stall_ms(paces, len(data))
