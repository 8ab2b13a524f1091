"""No shape makes a false red of nginx's ordinary directives. `ci/weekly` runs this."""

import pytest

from tests import support

FAKE = "127.0.0.1:@BACKEND_PORT@"
PASS = f"proxy_pass http://{FAKE};"
KEPT = 'proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection "";'
CACHE = "proxy_cache_path cache keys_zone=c:1m;"
CACHED = f"{PASS} proxy_cache c; proxy_cache_valid 200 206 1h;"
GZIP = "gzip on; gzip_min_length 1; gzip_types *; gzip_proxied any; gzip_vary on;"

# For each: the directives of the location, and those of the http block.
USES = {
    "sendfile": ("sendfile on; tcp_nopush on; expires 1h;", ""),
    "threads": ("aio threads; directio 4k;", ""),
    "autoindex": ("autoindex on; index absent;", ""),
    "try_files": ("try_files $uri $uri/ /index.html;", ""),
    "redirect": ("return 301 https://$host$request_uri;", ""),
    "error_page": ("error_page 404 405 /index.html; error_page 500 502 = /index.html;", ""),
    "gzip": (GZIP, ""),
    "gzip_static": ("gzip_static on; gunzip on;", ""),
    "charset": ("charset utf-8; add_header A b always; add_trailer C d;", ""),
    "ssi": ("ssi on;", ""),
    "sub_filter": ("sub_filter_once off; sub_filter page leaf;", ""),
    "addition": ("add_after_body /after; location /after { return 200 a; }", ""),
    "auth_request": ("auth_request /auth; location /auth { auth_request off; return 204; }", ""),
    "dav": ("dav_methods PUT DELETE MKCOL COPY MOVE; create_full_put_path on;", ""),
    "limit_rate": ("limit_rate 100k;", ""),
    "limit_req": ("limit_req zone=r burst=100;", "limit_req_zone $server_name zone=r:1m rate=5000r/s;"),
    "limit_conn": ("limit_conn c 100;", "limit_conn_zone $server_name zone=c:1m;"),
    "open_file_cache": ("open_file_cache max=100 inactive=60s; open_file_cache_errors on;", ""),
    "realip": ("set_real_ip_from 127.0.0.1; real_ip_header X-Forwarded-For; real_ip_recursive on; userid on;", ""),
    "buffered_log": ("access_log logs/a.log combined buffer=32k flush=10s;", ""),
    "short_timeouts": (f"{PASS} send_timeout 1s; client_body_timeout 1s; proxy_read_timeout 1s;", ""),
    "proxy": (PASS, ""),
    "proxy_gzip": (f"{PASS} {GZIP} gunzip on;", ""),
    "proxy_keepalive": (KEPT, f"upstream app {{ server {FAKE}; keepalive 8; }}"),
    "proxy_unbuffered": (f"{PASS} proxy_http_version 1.1; proxy_buffering off; proxy_request_buffering off;", ""),
    "proxy_errors": (f"{PASS} proxy_intercept_errors on; error_page 404 502 /e; location /e {{ return 200 e; }}", ""),
    "proxy_cache": (f"{CACHED} proxy_cache_lock on; proxy_cache_revalidate on;", CACHE),
    "slice": (
        f"{CACHED} slice 1m; proxy_set_header Range $slice_range; proxy_cache_key $request_uri$slice_range;",
        CACHE,
    ),
    "mirror": (f"mirror /copy; {PASS} location /copy {{ internal; {PASS} }}", ""),
    "fastcgi": (f"fastcgi_pass {FAKE}; fastcgi_param REQUEST_METHOD $request_method;", ""),
    "uwsgi": (f"uwsgi_pass {FAKE}; uwsgi_param CONTENT_LENGTH $content_length;", ""),
    "scgi": (f"scgi_pass {FAKE}; scgi_param SCGI 1;", ""),
    "memcached": (f"set $memcached_key a; memcached_pass {FAKE};", ""),
}


@pytest.mark.parametrize("name", USES)
def test_it_is_clean(name):
    location, http = USES[name]
    done = support.command("proberlib", "hunt", "--location", location, "--http", http, "--op", "variety,memcheck")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", [name for name, (location, _) in USES.items() if "location" not in location])
def test_and_on_a_listener_of_http2_with_small_buffers(tmp_path, name):
    location, http = USES[name]
    small = "large_client_header_buffers 2 1k; client_max_body_size 10k;"
    (tmp_path / "a.conf").write_text(support.conf(location, http=f"{http} {small}", listen="http2"))
    done = support.command("proberlib", "hunt", tmp_path / "a.conf", "--op", "variety")
    assert done.returncode == 0, done.stdout + done.stderr
