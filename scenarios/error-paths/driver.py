"""Fail each allocation and system call of a request in turn. The worker must live, and give back what it took."""

import os
import re

import proberlib

modules = re.findall(r'load_module\s+"?([^";]+)', os.environ["PROBER_LOAD"])
conf = f"{os.environ['PROBER_SCENARIO']}/nginx.conf"
# Only the process that starts a server may trace it, so the runner's will not do.
with proberlib.Server.start(conf, nginx=os.environ["PROBER_SERVER_BIN"], load=modules) as server:
    # A module that is built in cannot be told from nginx, so every call of the request is failed.
    report = proberlib.hunt(server, "faults", fail_in="ngx_process_events_and_timers", check=False)

if not report.trials:
    print(f"1..0 # SKIP {report.not_run[0].reason}")
    raise SystemExit

with proberlib.Tap(1) as tap, tap.check("each failure is handled") as note:
    note(f"{report.trials[0].sites.tried} calls were made to fail")
    report.check()
