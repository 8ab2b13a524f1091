"""Leaks in Debian's own packages. Each test skips on a version that is not known to have its leak."""

import pytest

from proberlib.server.binary import nginx_at
from tests import support

LUA = ["--load", support.MODULES / "ndk_http_module.so", "--load", support.MODULES / "ngx_http_lua_module.so"]
LUA_PATH = f'lua_package_path "{support.DEBS}/usr/share/lua/5.1/?.lua;;";'
LUA_ENV = support.WITH_LIBRARIES


def require_known_version():
    """The modules' versions go with the distribution's nginx."""
    if (version := nginx_at(support.NGINX).version) != "1.22.1":
        pytest.skip(f"this leak is known in the packages that go with nginx 1.22.1, not {version}")


def test_a_regex_location_leaks_one_block_per_reload(hunt):
    require_known_version()
    done = hunt("--location", r"location ~ \.php$ { return 204; }", "--op", "reload")
    assert done.report["findings"] == [
        {
            "operation": "reload",
            "process": "master",
            "gauge": "heap_chunks",
            "per_op": 1.0,
            "evidence": ["10 blocks of 80 bytes"],
            "ops": 10,
        }
    ]
    (cause,) = done.report["causes"]
    assert (cause["owner"], "ngx_regex_compile" in [frame.get("function") for frame in cause["stack"]]) == (
        "nginx",
        True,
    )
    assert "1 heap block of 72 bytes a reload" in done.stdout
    assert (done.returncode, cause["known"], cause["id"]) == (0, "fixed in nginx 1.25.3", "8104af")
    assert "known: fixed in nginx 1.25.3" in done.stdout


def test_the_known_regex_leak_hides_no_leak_of_a_module(hunt_location):
    require_known_version()
    done = hunt_location(r"location ~ \.php$ { return 204; }", "reload", http="leak_on_reload malloc size=72;")
    causes = [(cause["owner"], "known" in cause) for cause in done.report["causes"]]
    assert (done.returncode, causes) == (1, [(support.LEAKY.name, False), ("nginx", True)])


@pytest.mark.weekly
def test_the_regex_leak_is_not_blamed_on_a_module_that_compiles_a_regex(hunt):
    require_known_version()
    location = "fancyindex on; fancyindex_ignore a.*b;"
    done = hunt("--load", support.MODULES / "ngx_http_fancyindex_module.so", "--location", location, "--op", "reload")
    assert (done.returncode, [cause["owner"] for cause in done.report["causes"]]) == (0, ["nginx"]), done.stdout


@pytest.mark.weekly
def test_the_regex_leak_is_known_in_a_conf_with_many_certificates(hunt, tmp_path, tls):
    require_known_version()
    others = "".join(f"server {{ listen 127.0.0.1:@PORT@; server_name s{n}; {tls['server']} }}" for n in range(40))
    (tmp_path / "nginx.conf").write_text(support.conf("location ~ a { return 204; }", http=others, **tls))
    done = hunt("nginx.conf", "--path", "/a", "--op", "reload")
    assert (done.returncode, [cause["id"] for cause in done.report["causes"]]) == (0, ["8104af"]), done.stdout


@pytest.mark.weekly
def test_a_prefix_location_does_not(hunt):
    assert hunt("--location", "location /php { return 204; }", "--op", "reload").returncode == 0


@pytest.mark.weekly
@pytest.mark.parametrize("mode", ["local", "subrequest"])
def test_fancyindex_leaks_its_local_header_file_at_each_reload(hunt, tmp_path, mode):
    require_known_version()
    (header := tmp_path / "header.html").write_text("<h1>")
    location = f"fancyindex on; fancyindex_header {header} {mode};"
    done = hunt("--load", support.MODULES / "ngx_http_fancyindex_module.so", "--location", location, "--op", "reload")
    found = [(f["process"], f["gauge"], f["per_op"], f["evidence"]) for f in done.report["findings"]]
    assert found == ([("master", "fds", 1.0, [f"10 descriptors: {header}"])] if mode == "local" else [])
    assert [cause["owner"] for cause in done.report["causes"]] == ["ngx_http_fancyindex_module.so"] * (mode == "local")


@pytest.mark.weekly
@pytest.mark.parametrize(("condition", "gauges"), [("true", ["retiring_workers"]), ("not ngx.worker.exiting()", [])])
def test_an_endless_lua_timer_keeps_old_workers_alive(hunt, condition, gauges):
    require_known_version()
    loop = f"while {condition} do ngx.sleep(0.05) end"
    http = f"{LUA_PATH} init_worker_by_lua_block {{ ngx.timer.at(0, function() {loop} end) }}"
    done = hunt(*LUA, "--http", http, "--location", support.OK, "--op", "reload", env=LUA_ENV)
    assert done.gauges == gauges, done.stdout + done.stderr
    assert done.returncode == len(gauges)
    assert ("ngx_http_lua_module.so" in str(done.report["findings"])) == bool(gauges)


@pytest.mark.weekly
def test_an_old_worker_that_leaves_after_one_long_timer_is_no_finding(hunt):
    require_known_version()
    linger = "while not ngx.worker.exiting() do ngx.sleep(0.05) end ngx.sleep(7)"
    sleep_once = f'if ngx.shared.seen:add("first", true) then ngx.timer.at(0, function() {linger} end) end'
    http = f"{LUA_PATH} lua_shared_dict seen 64k; init_worker_by_lua_block {{ {sleep_once} }}"
    done = hunt(*LUA, "--http", http, "--location", support.OK, "--op", "reload", env=LUA_ENV)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.report["operations"][0]["duration_s"] > 5


@pytest.mark.weekly
def test_memory_that_a_periodic_timer_sweeps_is_no_leak(hunt):
    require_known_version()
    http = f"""{LUA_PATH} init_worker_by_lua_block {{
        package.loaded.open = {{}}
        ngx.timer.every(1, function()
            for _, file in ipairs(package.loaded.open) do file:close() end
            package.loaded.open = {{}}
        end)
    }}"""
    location = """content_by_lua_block {
        if math.random(10) == 1 then table.insert(package.loaded.open, io.open("/dev/null")) end
    }"""
    done = hunt(*LUA, "--http", http, "--location", location, "--op", "get", "--ignore", "mapped_kb", env=LUA_ENV)
    assert done.returncode == 0, done.stdout + done.stderr
