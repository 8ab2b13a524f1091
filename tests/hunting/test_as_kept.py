"""Confs as people keep them. In each, the planted leak lies behind what the hunt has to find or supply."""

import codecs
import re
import shutil

import pytest

from tests import support
from tests.conf.confs import write_files
from tests.support import weekly

QUICK = ("--op", "get", "--ops", "20", "--settle", "60")
UNTRACED = (*QUICK, "--no-trace", "--load", support.LEAKY)

pytestmark = support.NEEDS_MODULES


def reasons(done):
    assert done.report, done.stderr
    return {row["location"]: row.get("reason") for row in done.report["coverage"]}


def said(done):
    return " ".join(done.stdout.split())


@pytest.mark.weekly
def test_lua_beside_conf_runs_with_the_module_that_the_conf_does_not_load(hunt, tmp_path):
    files = {
        "conf/nginx.conf": """events {} http { lua_package_path "$prefix/lib/?.lua;vendor/?.lua;;"; server { listen 80;
            location / { } location /app { content_by_lua_file lua/app.lua; }
            location /up/ { alias ../shared/; } } }""",
        "html/only-this.txt": "hello",
        "../shared/index.html": "hello",
        "lua/app.lua": 'require("orders").add(require("words").hello)\nngx.say("ok")',
        "lib/orders.lua": "local kept = {}\nreturn { add = function(word)\nkept[#kept + 1] = word .. #kept\nend }",
        "vendor/words.lua": 'return { hello = "hello" }',
    }
    write_files(tmp_path / "app", files)
    done = hunt("app/conf/nginx.conf", *QUICK)
    assert (done.returncode, reasons(done)) == (1, {"/": None, "/app": None, "/up/": None}), done
    assert "lib/orders.lua:3" in done.stdout
    assert "does not load them itself: ndk_http_module.so, ngx_http_lua_module.so" in said(done)


def test_a_lua_library_that_is_missing_gives_no_green_and_a_secret_is_not_shown(hunt, tmp_path):
    locations = 'location /${API_TOKEN} { return 200; } location /app { content_by_lua_block { require("shop") } }'
    (tmp_path / "site.template").write_text(f"server {{ listen 80; {locations} }}")
    done = hunt("site.template", *QUICK, "--no-trace", "--show-diff", env={"API_TOKEN": "s3cr3tvalue"})
    assert (done.returncode, "the conf ran without the Lua module shop;" in said(done)) == (2, True), done
    assert reasons(done)["/${API_TOKEN}"] is None
    assert "s3cr3tvalue" not in done.stdout + str(done.report)


@pytest.mark.weekly
def test_a_module_that_a_location_needs_is_loaded_too(hunt):
    done = hunt("--location", "more_set_headers 'A: b'; leak malloc;", *UNTRACED)
    assert done.gauges == ["heap_chunks"], done
    assert "does not load them itself: ngx_http_headers_more_filter_module.so" in said(done)


def test_a_copied_tree_is_hunted_and_not_its_original(hunt, tmp_path):
    original, copy = tmp_path / "live", tmp_path / "backup"
    files = {"nginx.conf": f"events {{}} http {{ include {original}/on/*; }}", "on/.keep": ""}
    write_files(original, files | {"sites/shop": "server { listen 80; location / { leak none; } }"})
    (original / "on" / "shop").symlink_to(original / "sites" / "shop")
    shutil.copytree(original, copy, symlinks=True)
    write_files(copy, {"sites/shop": "server { listen 80; location / { leak malloc; } }"})
    done = hunt(copy / "nginx.conf", *UNTRACED)
    assert done.gauges == ["heap_chunks"], done
    assert f"Paths under {original} were taken to mean the copy in {copy}." in done.report["remarks"]


@pytest.mark.weekly
def test_a_pasted_dump_names_the_original_file_and_line(hunt, tmp_path):
    paths = " ".join(f"{name}_temp_path .;" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    http = f"access_log off; {paths} include sites/*;"
    files = {
        "nginx.conf": f"load_module {support.LEAKY}; pid pid; events {{}}\nhttp {{ {http} }}",
        "sites/shop": f"server {{ listen unix:{tmp_path}/s;\n\ninclude part; }}\n",
        "part": "location /a { leak none; }\nlocation /b { leak malloc; }\n",
    }
    conf = write_files(tmp_path / "gone", files)
    dumped = support.command(support.NGINX, "-T", "-p", conf.parent, "-c", conf)
    shutil.rmtree(conf.parent)
    pasted = f"$ sudo nginx -T\n{dumped.stderr}{dumped.stdout}".replace("\n", "\r\n")
    assert "syntax is ok" in pasted
    (tmp_path / "report.txt").write_bytes(codecs.BOM_UTF8 + pasted.encode())
    done = hunt("report.txt", *QUICK)
    assert [(at["file"], at["line"]) for at in done.report["causes"][0]["locations"]] == [("part", 2)], done
    piped = support.command("proberlib", "hunt", "-", input=dumped.stdout.replace("leak none", "leek none"))
    assert f'unknown directive "leek" in {conf.parent}/part:1' in piped.stderr


@pytest.mark.weekly
def test_a_template_takes_the_environment_and_stand_ins_that_nginx_accepts(hunt, tmp_path):
    template = """server { listen ${PORT}; server_name ${DOMAIN} ${LONG}; sendfile ${SENDFILE};
        client_max_body_size ${MAX}m;
        ssl_protocols ${PROTOCOLS};
        location /api { proxy_pass http://${API}:${API_PORT}; }
        location /own { if ($uri != /own) { return 500; } set $own "${uri}"; if ($own != /own) { return 500; }
            leak ${KIND}; } }
        server { listen ${PORT}; server_name b; return 200; }"""
    (tmp_path / "site.conf.template").write_text(template)
    done = hunt(
        "site.conf.template", *UNTRACED, env={"KIND": "malloc", "uri": "/other", "LONG": "long." * 40 + "example"}
    )
    assert (done.gauges, reasons(done)) == (["heap_chunks"], {"/api": None, "/own": None, "": None}), done
    assert "Taken from the environment: LONG, KIND." in done.report["remarks"]
    assert "unset: PORT=8080 DOMAIN=domain SENDFILE=on MAX=60" in said(done)


@pytest.mark.parametrize(
    ("kind", "flags", "status"),
    [("none", (), 2), weekly("none", ("--ignore", "missing_files"), 0), weekly("malloc", (), 1)],
)
def test_a_missing_include_is_left_out_but_gives_no_green(hunt, tmp_path, kind, flags, status):
    server = f"listen 80; access_log a.log main; limit_req zone=all; location / {{ include auth.inc; leak {kind}; }}"
    (tmp_path / "site").write_text(f"server {{ {server} add_header A $connection_upgrade; }}")
    done = hunt("site", *UNTRACED, *flags)
    assert done.returncode == status, done
    assert "the include auth.inc (site:1)" in said(done)


@pytest.mark.weekly
def test_tls_with_no_certificate_and_only_rsa_suites_is_spoken_at_both_ends(hunt, tmp_path):
    def server(port, ciphers, location):
        return f"server {{ listen {port} ssl; ssl_protocols TLSv1.2; ssl_ciphers {ciphers}; {location} }}"

    upstream = "proxy_ssl_protocols TLSv1.2; proxy_ssl_ciphers ECDHE-RSA-AES128-GCM-SHA256; proxy_pass https://app;"
    servers = [
        server(441, "ECDHE-RSA-AES128-GCM-SHA256", "location /a { leak malloc; }"),
        server(442, "ECDHE-ECDSA-AES128-GCM-SHA256", f"location /b {{ {upstream} }}"),
        server(443, "AES256-SHA", "ssl_certificate /gone; ssl_certificate_key /gone; location /c { return 200; }"),
    ]
    (tmp_path / "site").write_text("\n".join(servers))
    (tmp_path / "bin").mkdir()
    done = hunt("site", *UNTRACED, env={"PATH": str(tmp_path / "bin")})
    assert (done.gauges, reasons(done)) == (["heap_chunks"], dict.fromkeys(["/a", "/b", "/c"])), done


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("server { listen 80; http2 on; }", r"http2 needs nginx 1\.25\.1 or later, and this is nginx 1\.22.*--nginx"),
        ("server { listen 80; brotli on; }", "not installed: get Debian's libnginx-mod-http-brotli-filter"),
        ("server {\nserver_name {{ domain }}; }", "site is a Jinja or Mustache template: line 2"),
        ("server { listen <%= @port %>; }", "site is an ERB or EJS template: line 1"),
        ("\x7fELF\0", "a module goes after --load"),
        ("nginx: [emerg] oh\nnginx: configuration file /etc/nginx/nginx.conf test failed\n", "holds no conf"),
    ],
)
def test_what_cannot_boot_is_explained(hunt, tmp_path, text, advice):
    (tmp_path / "site").write_text(text)
    done = hunt("site", env={"NGINX": "/usr/sbin/nginx"})
    assert (done.returncode, bool(re.search(advice, done.stderr))) == (2, True), done.stderr
    assert "NGINX environment variable" not in done.stderr
