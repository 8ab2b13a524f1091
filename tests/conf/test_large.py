"""The work on a conf must grow no faster than the conf. It is counted in lines of our code that run, not in seconds."""

import os
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

import proberlib
from proberlib.conf import intentions
from proberlib.conf.targets import Names
from proberlib.hunting.plan import mixes, obstacles
from proberlib.hunting.plan.discovery import discover
from proberlib.hunting.plan.workload import PathWorkload
from proberlib.server.spec import ServerSpec
from proberlib.server.target import Patience
from proberlib.settings import Settings
from tests import support
from tests.conf import large
from tests.conf.confs import parsed
from tests.hunting.test_mixes import Hunt, convicted, leaks_in, locations
from tests.verdict.made_up import clean, leaking

PACKAGE = Path(proberlib.__file__).parent
COUNTED = (str(PACKAGE / "conf"), str(PACKAGE / "hunting" / "plan"))
# How often the survey looks for nginx's line in its log depends on the machine.
POLLS = ("_logged", "_send", "_workers", "<lambda>")

MORE_LOCATIONS = """
location /second{n}/ {{ proxy_pass http://app; }}
location /download{n}/ {{ internal; alias html/; }}
location /closed{n}/ {{ allow 192.0.2.1; deny all; error_page 502 /down{n}; }}
location = /down{n} {{ internal; return 200 down; }}
"""
MORE_SERVERS = """
upstream back{n} {{ server 192.0.2.2; }}
server {{ listen 80; server_name front{n}.example; location / {{ proxy_pass http://inner{n}.example:81; }} }}
server {{ listen 81; server_name inner{n}.example; location / {{ proxy_pass http://back{n}; }} }}
"""


def lines_run(work):
    """For each function."""
    counts = Counter()

    def count(frame, event, _):
        counts[frame.f_code] += 1
        return count

    def enter(frame, *_):
        code = frame.f_code
        is_poll = code.co_filename.endswith("survey.py") and code.co_name in POLLS
        return count if code.co_filename.startswith(COUNTED) and not is_poll else None

    earlier = sys.gettrace()
    sys.settrace(enter)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return counts


def faster_than_linear(work):
    """The functions that gain more lines from `work(2)` to `work(3)` than from `work(1)` to `work(2)`.

    The order of a set can end a loop a little sooner or later, so a few lines do not count.
    """
    one, two, three = (lines_run(partial(work, size)) for size in (1, 2, 3))
    found = [code for code in three if three[code] - two[code] > two[code] - one[code] + 30]
    return {(Path(code.co_filename).name, code.co_name) for code in found}


def planned(conf):
    spec = ServerSpec.from_settings(Settings(os.environ), conf)
    spec = replace(spec, modules=[support.LEAKY], is_real_conf=True, redirects_outbound=True, patience=Patience(10))
    discovered = discover(spec, [], PathWorkload.of_path("/"), ())
    mixes.plan((), discovered.workloads, discovered.width)
    return discovered


def unreached(discovered):
    reached = {place for one in discovered.workloads for place in (*one.places, *one.places_on_failure)}
    return {place.location for place in discovered.locations.obstacles if place not in reached}


@pytest.mark.weekly
@support.NEEDS_MODULES
def test_the_work_grows_with_the_locations_and_no_faster(tmp_path):
    def work(size):
        conf = large.with_mixed_locations(tmp_path / str(size), 10 * size, MORE_LOCATIONS)
        # Only a failing upstream could lead to these, and the locations that name them have none.
        assert unreached(planned(conf)) == {f"= /down{number}" for number in range(size)}

    assert faster_than_linear(work) == set()


@pytest.mark.weekly
@support.NEEDS_MODULES
def test_the_work_grows_with_the_servers_and_no_faster(tmp_path):
    def work(size):
        assert not unreached(planned(large.with_servers(tmp_path / str(size), 5 * size, MORE_SERVERS)))

    assert faster_than_linear(work) == set()


def closing_servers(count):
    return parsed(f"http {{ {'server { return 444; } server { return 200; }' * count} }}")


def test_whether_a_server_may_close_a_connection_is_not_sought_anew_for_each():
    def work(size):
        conf = closing_servers(5 * size)
        for number in range(10 * size):
            server = obstacles.places_in(conf)[number]
            assert intentions.may_close_without_reply(conf, Path(), [server]) == (number % 2 == 0)

    assert faster_than_linear(work) == set()


def test_the_count_shows_quadratic_work():
    def work(size):
        conf = closing_servers(5 * size)
        for _ in conf.blocks("http", "server"):
            list(conf.everything())

    assert faster_than_linear(work) == {("tree.py", "everything")}


def test_what_a_block_has_looked_up_follows_each_edit():
    conf = parsed("http { root a; server { location / { old x; } } }")
    [http], [location] = conf.children(), conf.walk("location")

    def said():
        everything = conf.remembered(words)
        assert everything == words(conf)
        return everything, str(location.effective("root")), len(location.children("new"))

    def words(block):
        return " ".join(str(one) for one in block.walk("root", "old", "new"))

    assert said() == ("root a old x", "root a", 0)
    own = location.add("root", "b", why="")
    assert said() == ("root a old x root b", "root b", 0)
    location.add("root", "c", why="", at_start=True).replace("d", why="")
    assert said() == ("root a root d old x root b", "root b", 0)
    own.replace("e", why="")
    assert said() == ("root a root d old x root e", "root e", 0)
    own.remove(why="")
    assert said() == ("root a root d old x", "root d", 0)
    location.children("old")[0].substitute("old", "new", why="")
    assert said() == ("root a root d new x", "root d", 1)
    http.children("server")[0].remove(why="")
    assert said()[0] == "root a"


@pytest.mark.parametrize(
    ("text", "candidates"),
    [
        ("http://a.example/\nback", ["back", "a.example:80", "a.example:81"]),
        ("[::1]:80 unix:/run/a", ["[::1]:80", "unix:/run/a"]),
        ("www.a.example backend", []),
    ],
)
def test_only_names_whose_host_is_in_a_text_are_searched_for(text, candidates):
    assert Names(["back", "a.example:80", "[::1]:80", "unix:/run/a", "a.example:81"]).candidates_in(text) == candidates


def test_a_very_large_conf_gets_wider_mixes_where_they_hold_nothing_open():
    steps = mixes.plan(["get", "keepalive"], locations(3000))
    assert Counter((step.operation, len(step.workloads)) for step in steps) == {
        ("get", 300): 10,
        ("keepalive", 100): 30,
    }


def test_a_wide_mix_gives_each_location_the_usual_rounds_and_time():
    usual, wide = Hunt(leaks_in()), Hunt(leaks_in(), 300)
    usual.take()
    wide.take()
    [(_, of_usual)], [(_, of_wide)] = usual.trials, wide.trials
    assert of_wide == replace(of_usual, max_seconds=3 * of_usual.max_seconds)


def test_a_leak_in_a_wide_mix_is_sought_in_mixes_of_the_usual_width():
    hunt = Hunt(leaks_in(237), 300)
    assert convicted(hunt.take()) == ["/237"]
    assert [len(numbers) for numbers, _ in hunt.trials[:5]] == [300, 100, 100, 100, 50]


def test_a_leak_that_takes_two_distant_locations_is_traced_in_the_wide_mix():
    hunt = Hunt(lambda numbers, label, _: leaking(label=label) if {0, 299} <= numbers else clean(label), 300)
    assert convicted(hunt.take()) == ["300 locations"]
