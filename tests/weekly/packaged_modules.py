"""Every module that Debian packages is clean with ordinary settings, but for its real bugs. `ci/weekly` runs this."""

import json
from typing import NamedTuple

import pytest

from tests import support

UNPACKED = support.ROOT / ".cache" / "modules"
PASS = "proxy_pass http://127.0.0.1:@BACKEND_PORT@;"
PERL = next((path.parent for path in UNPACKED.rglob("nginx.pm")), "")
ON_RELOAD = (("reload", "heap_chunks"),)


class Use(NamedTuple):
    location: str
    http: str = ""
    needs: tuple[str, ...] = ()
    main: str = ""
    flags: tuple[str, ...] = ()
    leaks: tuple[tuple[str, str], ...] = ()
    """The operation and the gauge of each real leak."""
    bug: str = ""
    """The gauge of a real bug that `variety` finds under --location."""
    is_idle: bool = False
    """No request to `location` runs it, so a hunt that finds nothing has no verdict."""


def stream(server, more=""):
    return Use(
        support.OK,
        needs=("ngx_stream",),
        main=f"stream {{ {more} server {{ listen 127.0.0.1:1; {server} }} }}",
        is_idle=True,
    )


USES = {
    # PAM sleeps after a wrong password.
    "ngx_http_auth_pam": Use("auth_pam staff;", flags=("--expect-status", "401"), bug="blocking_calls"),
    "ngx_http_brotli_filter": Use("brotli on; brotli_min_length 1;"),
    "ngx_http_brotli_static": Use("brotli_static on;"),
    "ngx_http_cache_purge": Use(
        f"{PASS} proxy_cache c; proxy_cache_valid 1h; proxy_cache_purge PURGE from all;",
        "proxy_cache_path cache keys_zone=c:1m;",
        # Any PURGE crashes the worker.
        bug="crashes",
    ),
    "ngx_http_dav_ext": Use("dav_ext_methods PROPFIND OPTIONS;", flags=("--expect-status", "405")),
    "ngx_http_echo": Use("echo a; echo_flush; echo $request_uri;"),
    # As a subrequest, it still marks its last buffer as the end of the whole reply.
    "ngx_http_fancyindex": Use("fancyindex on; index absent;", bug="broken_replies"),
    "ngx_http_geoip": Use('return 200 "$geoip_country_code";'),
    # Its log handler runs for every request, even with no database.
    "ngx_http_geoip2": Use(support.OK),
    "ngx_http_headers_more_filter": Use("more_set_headers 'Server: a'; more_set_input_headers 'A: b';"),
    "ngx_http_image_filter": Use("empty_gif; image_filter resize 1 1;", flags=("--expect-status", "415")),
    "ngx_http_js": Use("js_content main.hello;", "js_import FOLDER/main.js;"),
    "ngx_http_lua": Use("content_by_lua_block { ngx.say(ngx.md5(ngx.now())) }", support.LUA["http"], ("ndk_http",)),
    "ngx_http_memc": Use("set $memc_key a; set $memc_cmd get; memc_pass 127.0.0.1:@BACKEND_PORT@;"),
    # It crashes in a subrequest.
    "ngx_http_modsecurity": Use("modsecurity on; modsecurity_rules 'SecRuleEngine On';", bug="crashes"),
    "ngx_http_perl": Use(
        """perl 'sub { my $r = shift; $r->send_http_header; $r->print("a"); 0 }';""", f"perl_modules {PERL};"
    ),
    "ngx_http_set_misc": Use("set_md5 $a $uri; set_encode_base64 $b $a; return 200 $b;", needs=("ndk_http",)),
    "ngx_http_srcache_filter": Use("srcache_fetch GET /none; srcache_store PUT /none;"),
    "ngx_http_subs_filter": Use("subs_filter a b;"),
    "ngx_http_uploadprogress": Use(f"{PASS} track_uploads up 30s;", "upload_progress up 1m;"),
    "ngx_http_upstream_fair": Use("proxy_pass http://app;", "upstream app { fair; server 127.0.0.1:@BACKEND_PORT@; }"),
    "ngx_http_xslt_filter": Use("default_type text/xml; xslt_stylesheet FOLDER/a.xslt; return 200 '<a/>';"),
    # A publisher never answers a method that it does not know, such as HEAD.
    "ngx_nchan": Use(
        "nchan_publisher; nchan_channel_id a;", flags=("--expect-status", "404"), leaks=ON_RELOAD, bug="broken_replies"
    ),
    "ngx_mail": Use(support.OK, is_idle=True),
    "ngx_rtmp": Use(
        support.OK,
        main="rtmp { server { listen 127.0.0.1:1935; application a { live on; } } }",
        leaks=(*ON_RELOAD, ("reload", "heap_bytes")),
    ),
    "ngx_stream_geoip": stream("return a;"),
    "ngx_stream_geoip2": stream("return a;"),
    "ngx_stream_js": stream("return a;"),
}


def hunt(folder, name, *arguments):
    """The operation and the gauge of each finding, and the text."""
    use = USES[name]
    (folder / "main.js").write_text("export default {hello: r => r.return(200, r.uri)};")
    namespace = 'xmlns:xsl="http://www.w3.org/1999/XSL/Transform"'
    (folder / "a.xslt").write_text(f'<b xsl:version="1.0" {namespace}><xsl:value-of select="name(*)"/></b>')
    modules = [UNPACKED / "usr/lib/nginx/modules" / f"{one}_module.so" for one in (*use.needs, name)]
    libraries = UNPACKED / support.LIBRARIES.relative_to(support.DEBS)
    env = {"LD_LIBRARY_PATH": f"{libraries}:{UNPACKED / 'lib' / libraries.name}"}
    flags = [*(word for module in modules for word in ("--load", module)), *use.flags, "--path", "/"]
    # The conf has fixed ports, so the hunt gets a network of its own.
    program = "import sys; from proberlib.process.isolation import isolate; from proberlib.cli.main import main\n"
    program += "sys.exit(isolate() or main())"
    done = support.command("python", "-c", program, "hunt", *arguments, *flags, "--json", "r.json", env=env, cwd=folder)
    assert done.stdout, done.stderr
    findings = json.loads((folder / "r.json").read_text())["findings"]
    assert done.returncode == (1 if findings else 2 * use.is_idle), done.stdout
    return {(finding["operation"], finding["gauge"]) for finding in findings}, done.stdout


@pytest.mark.parametrize("name", USES)
def test_in_a_conf_the_module_has_only_its_known_bugs(tmp_path, name):
    use = USES[name]
    conf = support.conf(use.location, http=use.http, main=use.main)
    (tmp_path / "a.conf").write_text(conf.replace("FOLDER", str(tmp_path)))
    found, text = hunt(tmp_path, name, "a.conf")
    assert set(use.leaks) <= found <= {*use.leaks, ("variety", use.bug)}, text


@pytest.mark.parametrize("name", [name for name, use in USES.items() if not use.main])
def test_and_so_it_has_with_every_shape(tmp_path, name):
    use = USES[name]
    location, http = (text.replace("FOLDER", str(tmp_path)) for text in (use.location, use.http))
    found, text = hunt(tmp_path, name, "--location", location, "--http", http, "--op", "variety")
    assert {gauge for _, gauge in found} == {use.bug} - {""}, text


def test_njs_crashes_on_a_condition_that_is_not_met(tmp_path):
    """The 412 makes the first `return` throw, and takes away the state that the second one needs."""
    handler = "r => { try { r.return(200, 'a') } catch (e) { r.return(500, 'b') } }"
    (tmp_path / "careful.js").write_text(f"export default {{hello: {handler}}};")
    flags = "--location", "js_content careful.hello;", "--http", f"js_import {tmp_path}/careful.js;"
    found, text = hunt(tmp_path, "ngx_http_js", *flags)
    assert (found, "variety if-match" in text) == ({("variety", "crashes")}, True), text
