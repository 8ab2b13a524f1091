"""A conf with more locations than one mix holds: its shares, and what its passes leave out."""

import json
import os
import signal
import subprocess
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proberlib.hunting.itinerary import Itinerary
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan import mixes, thinning
from proberlib.hunting.plan.discovery import Discovered
from proberlib.hunting.plan.step import Step
from proberlib.hunting.plan.workload import PathWorkload
from proberlib.hunting.shares import RunningShare, await_all
from proberlib.probe import procfs
from proberlib.process.confinement import Confinement
from proberlib.server.server import target_of
from proberlib.server.spec import ServerSpec
from proberlib.settings import Settings
from proberlib.verdict.causes import Excuses
from proberlib.waiting import wait_until
from tests import modules, support
from tests.conf import large
from tests.conf.test_large import planned
from tests.hunting.test_mixes import locations

pytestmark = pytest.mark.skipif(not Confinement().guards_files, reason="an unconfined hunt is never divided")

TWO_SHARES = ("--jobs", "2", "--ops", "20", "--settle", "60")


def write_conf(folder, usual, odd, count=200):
    """`odd` has the directives of some locations, by their numbers."""
    blocks = "\n".join(f"location /p{number}/ {{ {odd.get(number, usual)} }}" for number in range(count))
    (folder / "nginx.conf").write_text(f"user www-data;\nevents {{}}\nhttp {{ server {{ listen 80;\n{blocks}\n}} }}\n")


def sent(steps):
    return Counter((step.operation, step.way, part.name) for step in steps for part in step.workloads)


def itinerary(count, named=("get", "post", "reload", "variety"), jobs=8, **fields):
    spec = replace(ServerSpec.from_settings(Settings(os.environ)), is_real_conf=True, confinement=Confinement())
    return Itinerary(replace(spec, **fields), Discovered(locations(count)), named, HuntOptions(jobs=jobs))


@pytest.mark.parametrize(("count", "jobs", "shares"), [(200, 8, 2), (350, 8, 3), (1234, 5, 5)])
def test_the_shares_send_what_one_process_would_and_each_reloads_its_own_server(count, jobs, shares):
    divided, whole = itinerary(count, jobs=jobs), itinerary(count, jobs=1)
    assert [share[-1].operation for share in divided.shares] == ["reload"] * shares
    others = [step for share in divided.shares for step in share[:-1]]
    assert sent([*others, divided.shares[0][-1], *divided.steps]) == sent(whole.steps)


def test_a_hunt_stays_whole_where_two_servers_could_meet_or_there_is_nothing_to_share(tmp_path):
    assert itinerary(200).shares
    assert not itinerary(199).shares
    assert not itinerary(200, confinement=Confinement(opened=[tmp_path])).shares
    assert not itinerary(200, is_real_conf=False).shares
    assert not itinerary(200, conf_file=Path("/dev/stdin")).shares
    assert not itinerary(200, named=["reload"]).shares


def alike(kinds):
    """A location of each of these kinds."""
    return [replace(one, likeness=f"kind {kind}") for one, kind in zip(locations(len(kinds)), kinds, strict=True)]


def names_in(steps, operation):
    return {part.name for step in steps if step.operation == operation for part in step.workloads}


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(sizes=st.lists(st.integers(1, 150), min_size=1, max_size=4))
def test_a_pass_sends_the_plain_request_everywhere_and_the_rest_to_each_kind(sizes):
    workloads = alike([kind for kind, size in enumerate(sizes) for _ in range(size)])
    steps = mixes.plan(["get", "abort"], workloads)
    kept, spared = thinning.thinned(steps)
    assert sent([*kept, *spared]) == sent(steps)
    assert names_in(spared, "get") == set()
    aborted = [one for one in workloads if one.name in names_in(kept, "abort")]
    assert (len(aborted), len({one.likeness for one in aborted})) == (min(100, sum(sizes)), len(sizes))


@pytest.mark.weekly
@support.NEEDS_MODULES
def test_a_server_with_other_directives_is_of_another_kind_but_one_with_another_name_is_not(tmp_path):
    odd = "server { listen 80; server_name odd.example; gzip on; location / { leak none; } }"
    conf = large.with_servers(tmp_path, 150)
    (tmp_path / "sites" / "z.conf").write_text(odd)
    (tmp_path / "sites" / "zz.conf").write_text(odd.replace("odd", "usual").replace("gzip on;", ""))
    spared = names_in(thinning.thinned(mixes.plan(["abort"], planned(conf).workloads)).spared, "abort")
    assert (len(spared), "odd.example/" in spared, "usual.example/" in spared) == (52, False, True)


def test_a_location_with_a_bug_is_spared_nothing():
    thinned = thinning.thinned(mixes.plan(["get", "post", "abort"], alike([0] * 300)))
    assert sent(thinned.spared_at({"/7", "/250", None})) == {("post", "", "/250"): 1, ("abort", "", "/250"): 1}


def test_named_operations_are_never_thinned():
    assert not itinerary(300).for_passes.spared


@pytest.mark.weekly
def test_a_share_reports_its_bugs_and_its_lines(hunt, tmp_path):
    # A worker that runs as another user must reach the file that the hunt supplies.
    write_conf(tmp_path, "leak none;", {5: "root /srv/missing; try_files $uri =404;", 163: "leak file;"})
    flags = "--op", "get", "--ignore", "blocking_calls,missing_locks", *TWO_SHARES, "-v"
    done = hunt("nginx.conf", "--load", support.LEAKY, *flags)
    found = [(cause["stack"][0]["function"], cause["locations"][0]["location"]) for cause in done.report["causes"]]
    assert (done.returncode, found) == (1, [("leaky_plant_file", "/p163/")]), done
    assert done.stderr.count("launcher: worker: ") == 2
    assert [row.get("reason") for row in done.report["coverage"]] == [None] * 200
    assert "listeners moved to loopback ports" in " ".join(done.stdout.split())
    not_run = {function["function"] for function in done.report["code"][0]["not_run"]}
    assert ("leaky_plant_file" in not_run, "leaky_plant_socket" in not_run) == (False, True)


def test_a_share_tells_of_a_leak_before_it_has_traced_it(serve):
    spec = replace(target_of(serve("leak file;")).spec, confinement=Confinement())
    step = Step("get", (PathWorkload.of_path("/"),))
    with closing(RunningShare([step], spec, HuntOptions(ops=20, settle=60), Excuses((), ()))) as share:
        share.take_news()
        [early] = share.observations
        assert ([one.gauge for one in early.findings], early.sightings, share.steps_done) == (["fds"], (), 0)
        finished = []
        await_all([share], str, finished.append)
    [traced] = share.observations
    assert (traced.findings, len(traced.sightings), finished) == (early.findings, 1, ["get /"])


@pytest.mark.weekly
@support.NEEDS_MODULES
def test_what_a_request_leaves_in_a_worker_shows_in_the_reload_of_its_share(hunt, tmp_path):
    sleeps = "ngx.timer.at(0, function() ngx.sleep(600) end)"
    keeps_the_worker = f"content_by_lua_block {{ package.loaded.once = package.loaded.once or {sleeps} ngx.say(1) }}"
    write_conf(tmp_path, support.OK, {163: keeps_the_worker})
    done = hunt("nginx.conf", "--op", "get,reload", "--no-trace", *TWO_SHARES)
    assert (done.returncode, [one["operation"] for one in done.report["findings"]]) == (1, ["reload"]), done


@pytest.mark.weekly
@support.NEEDS_MODULES
def test_a_lua_library_that_only_a_share_misses_gives_no_green(hunt, tmp_path):
    needs_it = 'content_by_lua_block { if ngx.req.get_method() == "POST" then require("shop") end ngx.say(1) }'
    write_conf(tmp_path, support.OK, {163: needs_it})
    done = hunt("nginx.conf", "--op", "get,post", "--no-trace", "--ignore", "script_errors", *TWO_SHARES)
    assert (done.returncode, "without the Lua module shop;" in " ".join(done.stdout.split())) == (2, True), done


@pytest.mark.weekly
def test_a_default_hunt_gives_an_odd_location_all_that_its_passes_send(hunt, tmp_path):
    write_conf(tmp_path, "manners on_nothing;", {140: "manners usleep;"}, count=150)
    done = hunt("nginx.conf", "--load", modules.compiled("manners", "-O2", "-w"), "--ops", "20", "--settle", "60")
    assert [(one["kind"], one["locations"][0]["location"]) for one in done.report["causes"]] == [("blocking", "/p140/")]
    assert any(remark.startswith("At 50 locations, memcheck") for remark in done.report["remarks"]), done


@contextmanager
def in_the_second_shares_trial(folder):
    """Gives the hunt, and all that it has started by then. That trial would take minutes."""
    write_conf(folder, "leak none;", dict.fromkeys(range(100, 200), "leak none delay=20;"))
    (folder / "tmp").mkdir()
    flags = ("--load", support.LEAKY, "--op", "get", "--jobs", "2", "--ops", "8000", "--json", "r.json", "-v")
    support.skip_if_modules_cannot_load(*flags)
    command, pipe = [support.SCRIPTS / "proberlib", "hunt", "nginx.conf", *flags], subprocess.PIPE
    env = {**os.environ, "TMPDIR": str(folder / "tmp")}
    with subprocess.Popen(command, cwd=folder, env=env, stdout=pipe, stderr=pipe, text=True) as hunting:
        try:
            # The main process begins its lines with the time, and an assistant with its pid.
            ready = (line for line in hunting.stderr if " is ready on " in line and " ms " not in line)
            assistants = [int(next(ready).split()[1]) for _ in range(2)]
            yield hunting, assistants, psutil.Process(hunting.pid).children(recursive=True)
        finally:
            hunting.kill()


def is_all_gone(processes, folder):
    return not any(procfs.is_alive(process.pid) for process in processes) and not os.listdir(folder / "tmp")


@pytest.mark.parametrize("signum", [signal.SIGINT, support.weekly(signal.SIGKILL)])
def test_no_share_outlives_the_hunt(tmp_path, signum):
    with in_the_second_shares_trial(tmp_path) as (hunting, _, started):
        hunting.send_signal(signum)
        assert "Traceback" not in hunting.communicate(timeout=60)[1]
    assert wait_until(lambda: is_all_gone(started, tmp_path), 60)
    if signum == signal.SIGINT:
        assert (hunting.returncode, json.loads((tmp_path / "r.json").read_text())["partial"]) == (130, True)


@pytest.mark.weekly
def test_a_share_that_dies_leaves_no_verdict(tmp_path):
    with in_the_second_shares_trial(tmp_path) as (hunting, assistants, started):
        os.kill(assistants[0], signal.SIGKILL)
        stderr = hunting.communicate(timeout=60)[1]
    assert (hunting.returncode, "has died; try --jobs 1" in stderr) == (2, True), stderr
    assert wait_until(lambda: is_all_gone(started, tmp_path), 60)


@pytest.mark.weekly
def test_each_kind_of_user_gets_shares(python, public_folder):
    write_conf(public_folder, "leak none;", {163: "leak file;"})
    flags = ("--load", support.LEAKY, "--op", "get", *TWO_SHARES, "-v")
    done = support.command("/usr/bin/env", *python, "-m", "proberlib", "hunt", "nginx.conf", *flags, cwd=public_folder)
    assert (done.returncode, done.stderr.count("launcher: worker: ")) == (1, 2), done
    assert "in location /p163/ of " in done.stdout
