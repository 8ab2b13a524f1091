import os
import threading

import pytest

import proberlib
from proberlib.errors import ProberError
from proberlib.probe import procfs
from proberlib.waiting import abandoned_when


def test_stop_leaves_no_process_folder_thread_or_descriptor(serve):
    serve().stop()
    threads, descriptors = threading.active_count(), len(os.listdir("/proc/self/fd"))
    server = serve(workers=2)
    pids = [process.pid for process in server.snapshot("pid").processes]
    server.stop()
    assert (len(pids), list(filter(procfs.is_alive, pids)), server.prefix.exists()) == (3, [], False)
    assert (threading.active_count(), len(os.listdir("/proc/self/fd"))) == (threads, descriptors)


def test_a_location_alone_is_enough():
    with proberlib.Server.start(
        location='return 201 "$greeting";', http="map $uri $greeting { default hi; }"
    ) as server:
        response = server.get("/any")
    assert (response.status, response.body) == (201, b"hi")


def test_a_broken_conf_gives_nginxs_own_message(serve):
    with pytest.raises(proberlib.ProberError, match=r'unknown directive "bogus" in .*/nginx-0.conf:12'):
        serve("bogus on;")


def test_directives_with_nowhere_to_go_are_refused(tmp_path):
    (tmp_path / "a.conf").write_text("events {}")
    with pytest.raises(proberlib.ProberError, match="would go untested"):
        proberlib.Server.start(tmp_path / "a.conf", location="return 200;")


def test_check_log_fails_on_an_alert_unless_allowed(serve):
    server = serve("leak alert;")
    server.check_log()
    server.get()
    server.check_log(allow="planted")
    with pytest.raises(AssertionError, match="planted alert"):
        server.check_log()


def test_a_rejected_reload_raises(serve):
    server = serve()
    (server.prefix / "conf" / "nginx.conf").write_text("bogus;")
    with pytest.raises(AssertionError, match="rejected the reload"):
        server.reload()


def test_current_needs_a_runner():
    with pytest.raises(proberlib.ProberError, match="only in a driver"):
        proberlib.Server.current()


def test_a_body_may_be_a_bytearray(serve):
    server = serve("return 200 $content_length;")
    assert server.request("POST", "/", body=bytearray(b"abc")).body == b"3"


def test_a_reload_that_nobody_waits_for_any_longer_is_not_begun(serve):
    server = serve()
    with abandoned_when(lambda: True), pytest.raises(ProberError, match="nobody waits"):
        server.reload()
    server.reload()
    assert server.snapshot().workers[0].number("config_generation") == 2
