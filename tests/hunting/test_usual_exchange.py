"""A trial takes a short cut once a reply keeps coming back the same. Any reply that differs is still judged in full."""

import pytest

SHORT = {"ops": 100, "settle": 100, "trace": False}


def usual_but_for(number, otherwise):
    """A location that gives ten bytes, but runs `otherwise` in place of that for one request."""
    return f"""content_by_lua_block {{
        package.loaded.count = (package.loaded.count or 0) + 1
        ngx.header.content_length = 10
        if package.loaded.count == {number} then {otherwise} else ngx.print("0123456789") end
    }}"""


@pytest.mark.parametrize("broken", ['ngx.print("01234")', 'ngx.header.content_length = 11 ngx.print("0123456789")'])
def test_one_broken_reply_among_the_usual_ones_is_a_finding(hunt_location, broken):
    done = hunt_location(usual_but_for(80, broken), **SHORT)
    assert (done.returncode, done.gauges) == (1, ["broken_replies"]), done.stdout


def test_a_reply_that_pauses_halfway_is_read_to_its_end(hunt_location):
    done = hunt_location(usual_but_for(80, 'ngx.print("01234") ngx.flush() ngx.sleep(0.2) ngx.print("56789")'), **SHORT)
    assert done.returncode == 0, done.stdout


def test_each_status_is_counted_once(hunt_location):
    done = hunt_location(usual_but_for(80, 'ngx.status = 201 ngx.print("0123456789")'), **SHORT)
    (trial,) = done.report["operations"]
    assert trial["statuses"] == {"200": trial["ops"] - 1, "201": 1}
