import socket

import pytest

import proberlib
from proberlib.probe.evidence import in_words, left_behind
from proberlib.probe.snapshot import Item, ProcessSnapshot
from proberlib.waiting import wait_until


def test_a_socket_is_named_by_its_peer_and_state(serve):
    with socket.create_server(("127.0.0.1", 0)) as upstream:
        port = upstream.getsockname()[1]
        server = serve(f"proxy_pass http://127.0.0.1:{port};")
        baseline = proberlib.Baseline(server, "fds")
        with server.connect() as client:
            client.sendall(b"GET / HTTP/1.0\r\n\r\n")
            assert wait_until(lambda: server.snapshot("connections_used")["connections_used"] == 4, 5)
            with pytest.raises(proberlib.CheckFailed) as failure:
                baseline.check()
    assert set(failure.value.evidence) == {
        f"1 descriptor: TCP socket from 127.0.0.1 to port {server.port}, ESTABLISHED",
        f"1 descriptor: TCP socket to 127.0.0.1:{port}, ESTABLISHED",
    }


def explain(before, after, names):
    return in_words(left_behind(before, after, names))


def holding(*targets):
    return [ProcessSnapshot(2, "worker", {}, {Item("fd", target): 1 for target in targets})]


def test_temporary_files_are_grouped_and_a_replaced_pipe_is_no_gain():
    temporary = [f"/tmp/t1/{number:010} (deleted)" for number in range(9)]
    assert explain(holding("pipe:[1]"), holding("pipe:[2]", "/a\nb", *temporary), ["fds"]) == [
        "9 descriptors: /tmp/t1/* (deleted)",
        "1 descriptor: /a\\nb",
    ]


def test_a_long_list_is_cut_short():
    assert explain([], holding(*(f"/{letter}" for letter in "abcdefgh")), ["fds"])[-1] == "and 3 more in 3 groups"


@pytest.mark.parametrize(
    ("gained", "lines"),
    [
        ({80: 9, 96: 1}, ["10 blocks of 80 bytes"]),
        ({80: 10, 96: 9}, ["10 blocks of 80 bytes", "9 blocks of 96 bytes"]),
        ({80: 9, 64: 1}, ["9 blocks of 80 bytes", "1 block of 64 bytes"]),
        ({80: 20, 96: 4, 112: 1}, ["24 blocks of 80 bytes", "1 block of 112 bytes"]),
    ],
)
def test_the_few_blocks_that_malloc_padded_count_with_the_rest(gained, lines):
    after = ProcessSnapshot(2, "worker", {}, {Item("heap", str(size)): count for size, count in gained.items()})
    assert explain([], [after], ["heap_chunks"]) == lines
