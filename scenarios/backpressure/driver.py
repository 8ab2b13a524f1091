"""A client that never reads blocks the worker's write. Others are still served, and it leaves nothing behind."""

import proberlib

server = proberlib.Server.current()

with proberlib.Tap(4) as tap:
    # A first round may set up what the module keeps.
    with proberlib.stall_reader(server):
        status = server.get("/").status
    assert 200 <= status < 400, f"GET / answers {status}"
    baseline = proberlib.Baseline(server, "*")
    heap = server.snapshot("heap_chunks")["heap_chunks"]
    heap_baseline = None if isinstance(heap, proberlib.Unavailable) else proberlib.Baseline(server, "heap_chunks")

    with proberlib.stall_reader(server) as stalled:
        with tap.check("the worker's write is blocked") as note:
            note(f"{stalled.unsent} bytes unsent after {stalled.requests} pipelined requests")
        with tap.check("another client is served meanwhile"):
            assert server.get("/").status == status, "it got another status than before"

    with tap.check("once the reader is gone, the worker is back at its baseline"):
        baseline.check()
    if heap_baseline:
        with tap.check("and so is its heap"):
            heap_baseline.check()
    else:
        tap.skip("and so is its heap", heap.reason)
