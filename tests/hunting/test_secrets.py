"""No query value, header value or body reaches a report without --show-contents."""

import pytest

import proberlib
from tests import support
from tests.hunting.test_real_leaks import LUA, LUA_ENV, LUA_PATH
from tests.support import weekly

FORMATS = ("html", "junit", "sarif")
FILES = [word for name in FORMATS for word in (f"--{name}", f"r.{name}")]
QUICK = ("--ops", "50", "--settle", "100")
SECRET = "Zx81token"


def everything_written(done, folder):
    assert done.returncode in (1, 2) and done.stdout, done.stderr
    files = ["report.json", *(f"r.{name}" for name in FORMATS)]
    return "\n".join([done.stdout, done.stderr, *((folder / name).read_text() for name in files)])


@pytest.mark.parametrize("shown", [False, weekly(True)])
def test_a_token_in_a_logged_query(hunt_leak, tmp_path, shown):
    (tmp_path / "access.log").write_text(f'::1 - - [x] "GET /a?token={SECRET} HTTP/1.1" 200 2\n')
    flags = ["--show-contents"] if shown else []
    done = hunt_leak("leak file;", "--from-log", "access.log", "--op", "get,timers", *QUICK, *FILES, *flags)
    written = everything_written(done, tmp_path)
    assert (SECRET in written, "/a?token=" in written) == (shown, True)


@pytest.mark.weekly
@pytest.mark.parametrize("shown", [False, True])
def test_the_command_that_replays_a_failure(hunt_leak, tmp_path, shown):
    asked = ("--header", f"Authorization: Bearer {SECRET}", "--path", f"/?key={SECRET}", "--body", f"pin={SECRET}")
    flags = ["--show-contents"] if shown else []
    done = hunt_leak("leak unchecked;", "--op", "faults", *asked, *QUICK, *FILES, *flags)
    assert "--header 'Authorization: " in done.report["causes"][0]["replay"]
    assert (SECRET in everything_written(done, tmp_path)) == shown


@pytest.mark.weekly
@pytest.mark.parametrize(
    "lua",
    [
        "error('bad ' .. ngx.var.http_x_key)",
        "T = T or {}; T[#T + 1] = io.open('@FOLDER@/' .. ngx.var.http_x_key); ngx.log(ngx.CRIT, ngx.var.http_x_key)",
    ],
)
def test_what_the_server_repeats_of_a_request(hunt, tmp_path, lua):
    (tmp_path / SECRET).touch()
    (tmp_path / "a.http").write_text(f"GET / HTTP/1.1\nHost: a\nX-Key: {SECRET}\n\n")
    location = f"return 200; log_by_lua_block {{ {lua.replace('@FOLDER@', str(tmp_path))} }}"
    flags = (*LUA, "--http", LUA_PATH, "--location", location, "--request", "a.http", "--op", "request", *QUICK, *FILES)
    assert SECRET not in everything_written(hunt(*flags, env=LUA_ENV), tmp_path)
    assert SECRET in everything_written(hunt(*flags, "--show-contents", env=LUA_ENV), tmp_path)


@pytest.mark.parametrize("token", [SECRET + "a1" * 100, weekly(SECRET + "b2c" * 1200), weekly(SECRET + "@N@")], ids=len)
def test_a_token_that_is_cut_short_or_numbered(hunt, tmp_path, token):
    location = "return 200; log_by_lua_block { ngx.log(ngx.ALERT, ngx.var.http_x_key) error(ngx.var.http_x_key) }"
    flags = (*LUA, "--http", LUA_PATH, "--location", location, "--header", f"X-Key: {token}", "--op", "get", *QUICK)
    written = everything_written(hunt(*flags, *FILES, env=LUA_ENV), tmp_path)
    assert "nginx logged" in written
    assert SECRET not in written and "a1a1" not in written and "b2cb2c" not in written


@pytest.mark.weekly
def test_a_lua_key_is_named_only_if_it_stands_in_the_program(hunt):
    """A watch knows none of its clients' values, so this cannot rest on a search for them."""
    code = f"local key = ('{SECRET[::-1]}'):reverse() S.by[key] = S.by[key] or {{}} table.insert(S.by[key], 1)"
    http = f"{LUA_PATH} init_by_lua_block {{ S = {{by = {{}}}} }}"
    done = hunt(
        *LUA, "--http", http, "--location", f"return 200; log_by_lua_block {{ {code} }}", "--op", "get", env=LUA_ENV
    )
    assert "more entries in _G.S.by[...]" in done.stdout


def test_from_python(serve):
    with pytest.raises(AssertionError, match=r"/\?key=\.\.\.") as failure:
        proberlib.hunt(serve("leak file;", load=[support.LEAKY]), path=f"/?key={SECRET}", settle=100)
    assert SECRET not in str(failure.value)
