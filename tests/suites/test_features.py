"""Each leak lies behind one feature of Test::Nginx, so its block turns red only if the feature works."""

import sys
from textwrap import dedent

import pytest

from proberlib.process import kernel
from tests import support
from tests.confinement import levels
from tests.suites.files import CHEAP, QUICK, block

pytestmark = support.needs("perl")
WITH_LUA = [word for module in support.LUA["load"] for word in ("--load", module)]
LUA_ENVIRONMENT = {**support.WITH_LIBRARIES, "LUA_PATH": f"{support.DEBS}/usr/share/lua/5.1/?.lua;;"}
NO_CONTENT = r'"HTTP/1.0 204 OK\r\n\r\n"'
MEMCACHED_MISS = "set $memcached_key k; memcached_pass 127.0.0.1:$TEST_NGINX_MEMCACHED_PORT; error_page 404 = /leak;"


def leaking(name, config, request="GET /t", more=""):
    """Its location /t may go on to /leak."""
    return block(name, f"{config} }} location /leak {{ leak file;", request, more)


def gated(name, gate, more=""):
    """It leaks if a subrequest to `gate` succeeds."""
    return block(name, f"auth_request /gate; leak file; }} location /gate {{ {gate}", more=more)


def in_lua(name, code, more=""):
    """It leaks if the Lua code gets to its end."""
    return leaking(name, f'content_by_lua_block {{\n{code}\nngx.exec("/leak") }}', more=more)


def all_leak(done, count):
    assert done.rows == dict.fromkeys(done.rows, "leak"), done.stdout
    assert len(done.rows) == count


@pytest.mark.weekly
def test_mock_servers(write, hunt):
    tcp = "local s = ngx.socket.tcp() assert(s:connect('127.0.0.1', 7000))"
    udp = "local s = ngx.socket.udp() assert(s:setpeername(%s)) s:send('ab')"
    write(
        gated("tcp", "proxy_pass http://127.0.0.1:7000;", f"--- tcp_listen: 7000\n--- tcp_reply eval\n{NO_CONTENT}"),
        gated(
            "unix",
            "proxy_pass http://unix:$TEST_NGINX_HTML_DIR/a.sock;",
            f"--- tcp_listen: $TEST_NGINX_HTML_DIR/a.sock\n--- tcp_reply eval\n[{NO_CONTENT}]",
        ),
        in_lua(
            "a function of a query in two pieces",
            f"{tcp} s:send('ab') ngx.sleep(0.001) s:send('cd') assert(s:receive('*a') == 'ABCD')",
            "--- tcp_listen: 7000\n--- tcp_query_len: 4\n--- tcp_reply eval\nsub { uc shift }",
        ),
        in_lua(
            "stays open",
            f"{tcp} s:send('a') assert(s:receive(1)) s:settimeout(2) assert(select(2, s:receive(1)) == 'timeout')",
            "--- tcp_listen: 7000\n--- tcp_reply: b\n--- tcp_no_close",
        ),
        in_lua(
            "late",
            f"{tcp} s:send('a') s:settimeout(2) assert(select(2, s:receive(1)) == 'timeout')",
            "--- tcp_listen: 7000\n--- tcp_reply: b\n--- tcp_reply_delay: 600s",
        ),
        in_lua("shuts down", f"{tcp} assert(s:receive('*a') == '')", "--- tcp_listen: 7000\n--- tcp_shutdown: 1"),
        in_lua(
            "udp",
            udp % "'127.0.0.1', $TEST_NGINX_RAND_PORT_1" + " assert(s:receive() == 'x' and s:receive() == 'AB')",
            "--- udp_listen: $TEST_NGINX_RAND_PORT_1\n--- udp_reply eval\nsub { ['x', uc shift] }",
        ),
        in_lua(
            "a filter of the suite's own",
            udp % "'unix:a.sock'" + " assert(s:receive() == 'xxx!')",
            "--- udp_listen: a.sock\n--- udp_reply times=3\nx\n--- ending: !",
        ),
        program="""
            use Test::Nginx::Socket;
            sub Test::Base::Filter::times {
                my ($self, $text) = @_;
                substr($text, 0, 1) x $self->current_arguments . $self->current_block->ending
            }
            run_tests();
            """,
    )
    all_leak(hunt("t", *CHEAP, *WITH_LUA, env=LUA_ENVIRONMENT), 8)


@pytest.mark.weekly
def test_redis_and_memcached(write, hunt):
    count = "s:send('del n\\r\\nincrby n 5\\r\\n') s:receive() assert(s:receive() == ':5')"
    write(
        leaking("its variable is unset", MEMCACHED_MISS),
        leaking("the usual port", MEMCACHED_MISS.replace("$TEST_NGINX_MEMCACHED_PORT", "11211")),
        in_lua("its own port", f"local s = ngx.socket.tcp() s:connect('127.0.0.1', $TEST_NGINX_REDIS_PORT) {count}"),
        program="use Test::Nginx::Socket; $ENV{TEST_NGINX_REDIS_PORT} ||= 7001; run_tests();",
    )
    done = hunt("t", *CHEAP, *WITH_LUA, env=LUA_ENVIRONMENT)
    all_leak(done, 3)
    assert "stood in for memcached in 2 blocks" in done.stdout


@pytest.mark.weekly
def test_a_store_holds_what_earlier_blocks_put_there_and_no_more(write, hunt):
    redis = "local s = ngx.socket.tcp() s:connect('127.0.0.1', 6379) s:send('incr n\\r\\n') local n = s:receive()"
    write(
        block("earlier", f"content_by_lua_block {{ {redis} }}"),
        in_lua("later", f"{redis} assert(n == ':2')"),
        program="use Test::Nginx::Socket; no_shuffle(); run_tests();",
    )
    all_leak(hunt("t", "--block", "later", *CHEAP, *WITH_LUA, env=LUA_ENVIRONMENT), 1)


def test_a_block_that_never_gets_its_body_is_not_clean(write, hunt):
    write(
        block("fails", 'return 200 "failed to connect\\n";', more="--- response_body\nconnected"),
        block("unlike", "return 200 b;", more="--- response_body_like: ^a"),
        block("other numbers", 'return 200 "id $connection\\n";', more="--- response_body\nid 0"),
        block("like", "return 200 Abc;", more="--- response_body eval\nqr/^a.c$/i"),
        block("the root", "return 200 $document_root;", more="--- response_body_like: t/servroot/html$"),
        block("all of it", "return 200 $document_root;", more="--- response_body\n$TEST_NGINX_HTML_DIR"),
    )
    done = hunt("t", *CHEAP)
    assert done.verdicts == ["inconclusive", "inconclusive", *["clean"] * 4], done.stdout
    assert "has 'failed to connect' where the block expects 'connected'" in done.rows["fails"]


@pytest.mark.weekly
def test_a_script_may_fail_only_in_a_block_that_expects_it_to(write, hunt):
    failing = "return 200; log_by_lua_block { error('meant') }"
    write(
        block("asserts it", failing, more="--- error_log\nmeant"),
        block("forbids it", failing, more="--- error_log\nother\n--- no_error_log\n[error]"),
        block("says nothing", failing),
    )
    assert hunt("t", *CHEAP, *WITH_LUA, env=LUA_ENVIRONMENT).verdicts == ["clean", "inconclusive", "inconclusive"]


@pytest.mark.weekly
def test_slow_requests_that_disturb_each_other_go_one_at_a_time(write, hunt):
    locked = "if busy then ngx.exit(503) end busy = true ngx.sleep(0.02) busy = false"
    write(block("lock", f"content_by_lua_block {{ {locked.replace('busy', 'package.busy')} }}"))
    assert hunt("t", *CHEAP, *WITH_LUA, "--ignore", "lua_bytes", env=LUA_ENVIRONMENT).rows == {"lock": "clean"}


def test_on_the_machines_network_a_store_takes_a_port_of_ours_and_never_its_usual_one(write, tmp_path):
    if not kernel.means().landlock_abi:
        pytest.skip("this kernel has no Landlock")
    write(
        leaking("named", MEMCACHED_MISS),
        block("port", "if ($http_x != 11211) { return 200; }", more="--- more_headers\nX: $TEST_NGINX_MEMCACHED_PORT"),
        program="use Test::Nginx::Socket; $ENV{TEST_NGINX_MEMCACHED_PORT} ||= 11211; run_tests();",
    )
    python = (sys.executable, levels.__file__, "no-namespaces", sys.executable, "-m", "proberlib")
    done = support.command(*python, "hunt", "t", "--load", support.LEAKY, *QUICK, *CHEAP, cwd=tmp_path / "project")
    assert "2 blocks: 1 clean, 1 leak" in done.stdout, done


@pytest.mark.weekly
def test_the_backend_flag(write, hunt, tmp_path):
    (tmp_path / "seeded").write_text("proto memcached\nseed k v\n")
    write(
        gated("memcached", "set $memcached_key k; memcached_pass 127.0.0.1:$TEST_NGINX_MEMCACHED_PORT;"),
        gated("http", "proxy_pass http://127.0.0.1:$TEST_NGINX_APP_PORT;"),
        program="use Test::Nginx::Socket; $ENV{TEST_NGINX_APP_PORT} = 7002; run_tests();",
    )
    assert hunt("t", *CHEAP, "--backend", tmp_path / "seeded").verdicts == ["leak", "skipped"]
    assert hunt("t", *CHEAP, "--backend", "http").verdicts == ["inconclusive", "leak"]
    assert "--backend went unused" in hunt("t", "--block", "http", *CHEAP, "--backend", "redis").stdout


def test_the_conf_and_the_files(write, hunt):
    write(name="t/suite/gate", program="text")
    write(name="t/leak.conf", program="leak file;")
    modified = "Wed, 31 Jan 2024 12:59:30 GMT"
    write(
        gated("from the prefix", "root ../../t/suite;"),
        block("from the conf's folder", "include ../../leak.conf;"),
        block(
            "GMT",
            "auth_request /file; auth_request_set $m $sent_http_last_modified; try_files /none /then; }"
            f' location /file {{ root html; }} location /then {{ if ($m != "{modified}") {{ return 500; }} leak file;',
            more="--- user_files\n>>> file 202401311259.30\ntext",
        ),
        leaking(
            "http2", "if ($server_protocol = HTTP/2.0) { rewrite ^ /leak last; }", "POST /t\nbody", more="--- http2"
        ),
        leaking(
            "its own Connection",
            "if ($http_connection = upgrade) { rewrite ^ /leak last; }",
            more="--- more_headers\nConnection: upgrade",
        ),
    )
    all_leak(hunt("t", *CHEAP, env={"TZ": "XYZ-9"}), 5)


@pytest.mark.weekly
def test_a_block_with_no_config_goes_to_the_server_of_the_one_before(write, hunt):
    config = "dav_methods PUT; } location /if { try_files /t =404; } location /leak { auth_request /if; leak file;"
    write(
        block("first", config, "PUT /t\ntext", "--- error_code_like: 20[14]"),
        block("left out", "return 200;", more="--- SKIP"),
        "=== second\n--- request\nGET /leak\n",
    )
    assert hunt("t", *CHEAP).verdicts == ["clean", "skipped", "leak"]


@pytest.mark.weekly
def test_what_lwp_sends(write, hunt):
    write(
        leaking("headers", "if ($http_x = 1) { rewrite ^ /leak last; }", more="--- request_headers\nX: 1"),
        leaking(
            "chunks",
            "if ($http_transfer_encoding = chunked) { rewrite ^ /leak last; }",
            "POST /t",
            "--- chunked_body eval\n['ab', 'c']",
        ),
        program="use Test::Nginx::LWP; run_tests();",
    )
    all_leak(hunt("t", *CHEAP), 2)


@pytest.mark.weekly
def test_each_stream_server_gets_its_own_request(write, hunt):
    def stream_block(suffix):
        return dedent(f"""
            === server {suffix}
            --- stream_server_config
            return hi;
            --- stream_server_config{suffix}
            proxy_pass 127.0.0.1:$TEST_NGINX_SERVER_PORT;
            --- config
            location /leak {{ leak file; }}
            --- stream_request{suffix} eval
            "GET /leak HTTP/1.0\\r\\n\\r\\n"
            """)

    write(stream_block(2), stream_block(3), program="use Test::Nginx::Socket::Lua::Stream; run_tests();")
    all_leak(hunt("t", *CHEAP, "--load", "ngx_stream_module.so"), 2)


@pytest.mark.weekly
def test_perl_that_runs_beside_nginx(write, hunt):
    touch = 'open my $file, ">", "$HtmlDir/gate" or die;'
    is_up = "IO::Socket::INET->new('127.0.0.1:' . server_port) or die;"
    write(
        gated("init", "root html;", f"--- init\nuse IO::Socket::INET; {is_up} {touch}"),
        block(
            "before the boot",
            "include made.conf;",
            more='--- post_setup_server_root\nopen my $file, ">", "$ConfDir/made.conf"; print $file "leak file;";',
        ),
    )
    write(
        gated("a file under /tmp", "root $TEST_NGINX_DATA;"),
        name="t/b.t",
        program="""
            use Test::Nginx::Socket;
            mkdir($ENV{TEST_NGINX_DATA} ||= "/tmp/absent-data-of-a-suite");
            open my $file, '>', "$ENV{TEST_NGINX_DATA}/gate";
            run_tests();
            """,
    )
    write(
        gated("a helper that starts a server and changes the request", "proxy_pass http://127.0.0.1:7003;").replace(
            "GET /t", "GET /absent"
        ),
        name="t/c.t",
        program=rf"""
            use Test::Nginx::Socket; use Test::Nginx::Util qw($RunTestHelper); use IO::Socket::INET;
            my $usual = $RunTestHelper;
            $RunTestHelper = sub {{
                my $server = IO::Socket::INET->new(LocalAddr => '127.0.0.1:7003', Listen => 5, Reuse => 1) or die;
                unless (fork) {{
                    while (my $client = $server->accept) {{ sysread $client, $_, 9999; print $client {NO_CONTENT} }}
                }}
                $_[0]->set_value(request => 'GET /t');
                $usual->(@_);
            }};
            run_tests();
            """,
    )
    all_leak(hunt("t", *CHEAP), 4)


def test_perl_that_fails_beside_nginx_leaves_no_verdict(write, hunt):
    dies = "--- error_code: 502\n--- tcp_listen: 7000\n--- tcp_reply eval\nsub { die 'no reply' }"
    write(
        block("init", "return 200;", more="--- init\ndie 'no luck'"),
        block("reply", "proxy_pass http://127.0.0.1:7000;", more=dies),
    )
    program = "use Test::Nginx::Socket; $RunTestHelper = sub { }; run_tests();"
    write(block("helper", "return 200;"), name="t/b.t", program=program)
    done = hunt("t", *CHEAP)
    assert done.verdicts == ["inconclusive", "inconclusive", "skipped"], done.stdout
    for name, words in {"init": "no luck", "reply": "no reply", "helper": "its requests are not known"}.items():
        assert words in done.rows[name]
