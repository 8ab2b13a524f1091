"""Writes large confs of the kinds that people keep, for tests and for `ci/bench`."""

from pathlib import Path

_LOCATIONS = (
    "location /p{n}/ {{ leak none; }}",
    "location = /exact{n} {{ return 200 ok; }}",
    r"location ~ ^/r{n}/(\d+)/edit$ {{ leak none; }}",
    "location /api{n}/ {{ include proxy.inc; proxy_pass http://app; }}",
    "location /outer{n}/ {{ leak none; location /outer{n}/inner/ {{ return 200 ok; }} }}",
    "location ^~ /static{n}/ {{ alias html/; expires 1h; }}",
    "location /app{n}/ {{ try_files $uri @app{n}; }} location @app{n} {{ return 200 ok; }}",
    "location = /old{n} {{ return 301 /exact1; }}",
)
LOCATIONS_IN_A_SET = 10
_SITES = (
    "location / {{ leak none; }}",
    "location / {{ include proxy.inc; proxy_pass http://app; }}",
    "root /srv/site{n}; location / {{ try_files $uri $uri/ =404; }}",
    "set $backend site{n}.internal; location / {{ proxy_pass http://$backend:3000; }}",
    "return 301 https://$host$request_uri;",
)


def _write(folder: Path, http: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "proxy.inc").write_text("proxy_set_header Host $host;\nproxy_http_version 1.1;\n")
    tables = "server_names_hash_max_size 32768; server_names_hash_bucket_size 128;"
    upstream = "upstream app { server 192.0.2.1:8080; }"
    (folder / "nginx.conf").write_text(f"events {{}}\nhttp {{\n{tables}\n{upstream}\n{http}\n}}\n")
    return folder / "nginx.conf"


def with_alike_locations(folder: Path, count: int, leaking: int | None = None) -> Path:
    bodies = ["leak none;"] * count
    if leaking is not None:
        bodies[leaking] = "leak malloc size=16;"
    locations = "\n".join(f"location /p{number}/ {{ {body} }}" for number, body in enumerate(bodies))
    return _write(folder, f"server {{ listen 80;\n{locations}\n}}")


def with_mixed_locations(folder: Path, count: int, more: str = "") -> Path:
    """`count` is a multiple of LOCATIONS_IN_A_SET. `more` goes into each set, with its number for {n}."""
    sets = (kind.format(n=number) for number in range(count // LOCATIONS_IN_A_SET) for kind in (*_LOCATIONS, more))
    locations = "\n".join(sets)
    return _write(folder, f"server {{ listen 80; server_name example.com;\n{locations}\n}}")


def with_servers(folder: Path, count: int, more: str = "") -> Path:
    """Each has a file of its own, and one place to cover. `more` goes into each file, with its number for {n}."""
    (folder / "sites").mkdir(parents=True)
    for number in range(count):
        names = f"server_name site{number}.example www.site{number}.example;"
        body = _SITES[number % len(_SITES)].format(n=number)
        site = f"server {{ listen 80; {names} {body} }}\n{more.format(n=number)}"
        (folder / "sites" / f"{number:05}.conf").write_text(site)
    return _write(folder, "include sites/*.conf;")
