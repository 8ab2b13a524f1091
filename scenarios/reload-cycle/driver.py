"""Every reload must leave the worker and the master exactly as the first one did."""

import proberlib

RELOADS = 4
server = proberlib.Server.current()


def serve_and_reload():
    status = server.get("/").status
    assert 200 <= status < 400, f"GET / answers {status}"
    server.reload()
    return server.snapshot("config_generation").number("config_generation")


if server.snapshot("pid").master is None:
    print("1..0 # SKIP with `master_process off`, nginx starts no new worker on a reload")
    raise SystemExit

with proberlib.Tap(4) as tap:
    # The first load differs from every reload, so the origin is the first reload.
    first = serve_and_reload()
    worker = proberlib.Baseline(server, across_reloads=True)
    master, everything = proberlib.Baseline(server, master=True), proberlib.Baseline(server, "*", master=True)
    heap = server.snapshot("heap_chunks").master.get("heap_chunks")
    master_heap = (
        None if isinstance(heap, proberlib.Unavailable) else proberlib.Baseline(server, "heap_chunks", master=True)
    )

    with tap.check(f"{RELOADS} more reloads each brought a new configuration and drained the old"):
        generations = [serve_and_reload() - first for _ in range(RELOADS)]
        assert generations == list(range(1, RELOADS + 1)), f"the generation advanced by {generations}"
    with tap.check("the new worker equals the first reload's"):
        worker.check(exact=True)
    with tap.check("the master equals itself after the first reload"):
        master.check(exact=True)
        everything.check()
    if master_heap:
        with tap.check("and so does its heap"):
            master_heap.check(exact=True)
    else:
        tap.skip("and so does its heap", heap.reason)
