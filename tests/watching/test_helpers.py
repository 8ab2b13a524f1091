"""The cache manager and loader of a server that runs Lua."""

from proberlib.probe.gauges import Unavailable
from proberlib.waiting import wait_until
from tests.watching.cases import DEADLINE, start_lua


def test_a_cache_helper_has_no_lua_and_no_unknown_layout(tmp_path):
    def helpers():
        """A helper sets its timer once it has closed its Lua."""
        found = [one for one in server.snapshot().processes if one.role == "helper"]
        return [one for one in found if isinstance(timers := one.get("timers"), int) and timers]

    with start_lua(tmp_path, http="proxy_cache_path cache keys_zone=pages:1m;") as server:
        helper, *_ = wait_until(helpers, DEADLINE)
    assert [
        value for value in helper.values.values() if isinstance(value, Unavailable) and "layout" in value.reason
    ] == []
    assert (helper.get("lua_bytes"), helper.get("mapped_kb") > 0) == (0, True)
