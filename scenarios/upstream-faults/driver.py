"""An upstream misbehaves in each way in turn. No way may leave anything behind."""

import os
import re

import proberlib

modules = re.findall(r'load_module\s+"?([^";]+)', os.environ["PROBER_LOAD"])
conf = f"{os.environ['PROBER_SCENARIO']}/nginx.conf"
path = "/" if "@BACKEND_PORT@" in os.environ.get("PROBER_LOCATION", "") else "/proxied"
# Only the process that starts a server may move its timers, so the runner's will not do.
with proberlib.Server.start(conf, nginx=os.environ["PROBER_SERVER_BIN"], load=modules) as server:
    unread = proberlib.Baseline(server, "*").not_measured
    report = proberlib.hunt(server, "upstream", path=path, ops=40, ignore=list(unread), check=False)

with proberlib.Tap(max(1, len(report.trials))) as tap:
    assert report.trials, report.not_run[0].reason
    for trial in report.trials:
        with tap.check(f"{trial.way} on {path} leaves nothing behind") as note:
            if unread:
                note(f"not measured: {', '.join(unread)}")
            assert trial.verdict == "clean", "\n".join(trial.in_words()) or trial.reason
