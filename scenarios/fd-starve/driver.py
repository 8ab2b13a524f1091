"""Run the worker out of descriptors, see accept() fail, let go, and check that everything comes back."""

import proberlib

server = proberlib.Server.current()

with proberlib.Tap(6) as tap:
    status = server.get("/").status
    assert 200 <= status < 400, f"GET / answers {status} before any pressure"
    baseline, everything = proberlib.Baseline(server), proberlib.Baseline(server, "*")

    with proberlib.starve_fds(server, check=tap.check):
        pass

    with tap.check("the same worker is back at its baseline") as note:
        note("unchanged: " + ", ".join(baseline.check(exact=True)))
        everything.check()
