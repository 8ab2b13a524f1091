"""The functions of lib.sh, on stock nginx and with a module's own probe."""

import pytest

from tests import support
from tests.scenario.drivers import assert_held, asserting, both_sources, probe_module_weekly

GOLDEN = (
    '{"flavor":"MASKED","flavor_version":"MASKED","pid":MASKED,"ppid":MASKED,"config_generation":MASKED,'
    '"page_size":PAGE,"connections":{"total":10,"free":MASKED},"fds":MASKED,"timers":0,'
    '"fds_by_kind":{"socket":MASKED,"file":MASKED,"anon":MASKED,"other":MASKED},'
    '"smaps":{"pss":MASKED,"private_dirty":MASKED},'
    '"pool":{"cycle_used":MASKED,"cycle_blocks":MASKED,"cycle_large":MASKED,"cycle_cleanup":MASKED},'
    '"zone":{"present":false}}\n'
)
STRACE_TABLE = """\
% time     seconds  usecs/call     calls    errors syscall
------ ----------- ----------- --------- --------- ----------------
 50.00    0.000100           5        20           accept4
 25.00    0.000050           5        10         3 recvfrom
 25.00    0.000050           5         7           accept
------ ----------- ----------- --------- --------- ----------------
100.00    0.000200           5        37         3 total
"""


def test_the_functions_on_text(run_scenario):
    driver = r"""
        state() { set +o; shopt; trap; }
        is "$(state; . "$PROBER_LIB" 2>&1; state)" "$(state; state)"

        text='junk {"ppid":1,"pid" : 22,"a":{"fds":-1,"name":"7","on":true,"deep":3},"deep":4,"axb":5}'
        is "$(prober_probe_field "$text" pid) $(prober_probe_field "$text" deep)" "22 3"
        for name in fds name on absent a.deep a.b; do is "$(gives 1 prober_probe_field "$text" $name)" ""; done

        gives 0 prober_served_by $'HTTP/1.1 200 OK\r\n\r\n{"pid":5}' 5
        gives 0 prober_served_by $'HTTP/1.0 200\r\n\r\n{"pid":5}' 5
        gives 1 prober_served_by $'HTTP/1.1 200 OK\r\n\r\n{"pid":55}' 5
        gives 1 prober_served_by $'HTTP/1.1 2000\r\n\r\n{"pid":5}' 5
        gives 1 prober_served_by $'HTTP/1.1 502 x\r\nHTTP/1.1 200 OK\r\n{"pid":5}' 5
        gives 1 prober_served_by $'HTTP/1.1 200 OK\r\n\r\n' ''

        text=$'"pid":1,"pid":2,"fds":-1,"free":-1,"slab_pages_free":3\r\n"pid":4\xff'
        is "$(prober_probe_normalize "$text"; echo .)" \
            $'"pid":MASKED,"pid":2,"fds":MASKED,"free":-1,"slab_pages_free":3\r\n"pid":MASKED\xff.'

        counts=$(prober_strace_counts "$PROBER_SCENARIO/table")
        is "$counts" $'accept4 20\nrecvfrom 10\naccept 7'
        is "$(prober_strace_family_sum "$counts"$'\naccept 1' accept+accept4+unseen)" 28
        for family in unseen accept+ 'accept+a.*' ''; do
            is "$(gives 1 prober_strace_family_sum "$counts" "$family")" ""
        done
    """
    assert_held(run_scenario({"driver.sh": asserting(driver), "table": STRACE_TABLE}))


@both_sources
def test_the_probe_document(run_scenario, source):
    driver = r"""
        prober_probe_body $AT >raw
        is "$(head -n1 raw) $(tail -c2 raw | tr '\n' .)" $'HTTP/1.1 200 OK\r }.'
        like "$(cat raw)" $'Content-Type: application/json\r\n'
        document=$(grep '^{' raw)
        like "$(cat raw)" "Content-Length: (${#document}|$((${#document} + 1)))"$'\r'
        sed "s/PAGE/$(getconf PAGESIZE)/" "$PROBER_SCENARIO/golden.json" >golden.json
        diff golden.json <(prober_probe_normalize "$document"; echo)

        worker=$(prober_probe_pid $AT)
        is "$worker " "$(cat /proc/$PROBER_SERVER_PID/task/*/children)"
        is "$(prober_probe_field "$document" ppid)" "$PROBER_SERVER_PID"
        gives 0 prober_served_by "$(cat raw)" "$worker"

        # Nothing else talks to the server, so single readings can be compared exactly.
        fds=$(field fds) free=$(field free)
        exec 3<>"/dev/tcp/127.0.0.1/$PROBER_RESOLVED_PORT"
        is "$(field fds) $(field free)" "$((fds + 1)) $((free - 1))"
        exec 3<&-
        is "$(field fds) $(field free)" "$fds $free"
        is "$(grep -c . "$PROBER_PREFIX/logs/requests")" 8
    """
    conf = support.conf(events="worker_connections 10;", http="access_log logs/requests;")
    assert_held(run_scenario({"driver.sh": asserting(driver), "nginx.conf": conf, "golden.json": GOLDEN}, env=source))


@probe_module_weekly
def test_the_functions_around_a_reload(run_scenario, source):
    driver = r"""
        master=$PROBER_SERVER_PID conf=$PROBER_PREFIX/conf/nginx.conf
        old=$(prober_probe_pid $AT) was=$(field config_generation)
        is "$(gives 1 prober_config_wait $AT "$was" 2 50)" ""

        # A request under way holds the old worker: signal_wait returns, and drain_wait does not.
        exec 3<>"/dev/tcp/127.0.0.1/$PROBER_RESOLVED_PORT"
        printf 'GET / HTTP/1.0\r\n' >&3
        sed -i 's/"ok/"edited/' "$conf"
        is "$(gives 0 prober_signal_wait HUP "$master" $AT 5000 2>&1)" ""
        is "$(get /)" edited
        is "$(prober_config_wait $AT "$was" 3 5000)" $((was + 1))
        gives 1 prober_drain_wait "$master" 1 50
        printf '\r\n' >&3
        is "$(tail -n1 <&3)" ok
        is "$(gives 0 prober_drain_wait "$master" 1 5000 2>&1)" ""
        gives 0 gone "$old"

        echo 'nonsense;' >>"$conf"
        gives 1 prober_signal_wait 1 "$master" $AT 5000
        gives 0 grep -q 'unknown directive "nonsense"' "$PROBER_PREFIX/logs/error.log"
        is "$(field config_generation)" $((was + 1))

        worker=$(prober_probe_pid $AT)
        kill -KILL "$worker"
        eventually gone "$worker"
        gives 1 test "$(prober_probe_pid $AT)" = "$worker"
        is "$(field config_generation)" $((was + 1))
    """
    files = {"driver.sh": asserting(driver), "env": "PROBER_ALLOW_LOG='nonsense|signal 9'"}
    assert_held(run_scenario(files, env=source))


@probe_module_weekly
def test_the_slope_check(run_scenario, source):
    driver = r"""
        like "$(gives 0 prober_slope_check $AT fds / 2 5 0)" ' = 0 total \(~0/op\), within 0/op over 5 ops$'
        like "$(gives 1 prober_slope_check $AT fds /leak 2 5 0)" ' = \+5 total \(~1/op\), want <= 0/op over 5 ops$'
        gives 0 prober_slope_check $AT fds /leak 0 5 1
        gives 1 prober_slope_check $AT fds / 0 5 -1
        is "$(gives 1 prober_slope_check $AT fds / 0 0 0)" "# slope: SAMPLES must be >= 1 (got 0)"
        like "$(gives 1 prober_slope_check $AT absent / 0 5 0)" 'field "absent" unavailable at baseline'
        before=$(field fds)
        is "$(prober_stimulus_get $AT /leak)$(field fds)" $((before + 1))
    """
    files = {"driver.sh": asserting(driver), "nginx.conf": support.conf(server="location /leak { leak file; }")}
    assert_held(run_scenario(files, "--load", support.LEAKY, env=source))


@pytest.mark.weekly
def test_servers_that_do_not_answer_well(run_scenario):
    driver = r"""
        at() { echo "127.0.0.1 $((PROBER_RESOLVED_PORT + $1))"; }
        gives 0 prober_wait_listen $(at 0) 0
        gives 1 prober_wait_listen $(at 40) 20
        gives 0 prober_stimulus_get $(at 40) /
        is "$(gives 1 prober_probe_body $(at 40) 2>&1)$(gives 1 prober_probe_pid $(at 40) 2>&1)" ""
        gives 1 prober_signal_wait TERM "$PROBER_SERVER_PID" $(at 40) 50
        gives 1 prober_config_wait $(at 40) 0 1 20

        is "$(PROBER_PROBE_ATTEMPTS=5 gives 1 prober_probe_body $(at 1))$(gives 1 prober_probe_body $(at 1))" ""
        is "$(grep -c . "$PROBER_PREFIX/logs/attempts")" 8
        is "$(prober_probe_pid $(at 2))" 77
        gives 2 prober_config_wait $(at 2) 0 1 20

        worker=$(prober_probe_pid $AT)
        kill -STOP "$worker"
        is "$(PROBER_PROBE_TIMEOUT=0.1 gives 1 prober_probe_body $AT)" ""
        kill -CONT "$worker"
    """
    servers = """
        server { listen 127.0.0.1:@ONE@; access_log logs/attempts; return 404; }
        server { listen 127.0.0.1:@TWO@; return 503 '{"pid":77,"fds":1}'; }
    """
    env = """
        sed "s/@ONE@/$((PROBER_RESOLVED_PORT + 1))/; s/@TWO@/$((PROBER_RESOLVED_PORT + 2))/" "$SCENARIO/in" >conf
        PROBER_CONF=conf
    """
    files = {"driver.sh": asserting(driver), "env": env, "nginx.conf": None, "in": support.conf(http=servers)}
    assert_held(run_scenario(files))
