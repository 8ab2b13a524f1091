"""How a real conf is read, with no nginx."""

from pathlib import Path

import pytest

from proberlib.conf import dump, languages
from proberlib.conf.links import followed
from proberlib.conf.origin import ConfOrigin
from proberlib.conf.real import RealConf
from tests.conf.confs import parsed, write_files


@pytest.fixture
def machine(tmp_path):
    """Stands for this machine's /etc/nginx."""
    files = {
        "sites/live": "server { server_name live; }",
        "mime.types": "types { a/b c; }",
        "secret.conf": "allow all;",
    }
    return write_files(tmp_path / "etc" / "nginx", files | {"lua/app.lua": "", "lua/more.lua": ""}).parent


def real(path, machine=Path("/nowhere"), **origin):
    return RealConf(path, ConfOrigin(**origin), {"conf-path": f"{machine}/nginx.conf"}).conf


def words(conf, name):
    return [" ".join(directive.arguments) for directive in conf.walk(name)]


def test_nothing_of_a_copied_tree_comes_from_the_machine_but_stock_files(tmp_path, machine):
    includes = " ".join(
        f"include {machine}/{name};" for name in ("sites/*", "mime.types", *["secret.conf"] * 2, "conf.d/*")
    )
    code = f'init_by_lua_file {machine}/lua/more.lua; init_worker_by_lua_block {{ dofile("{machine}/lua/app.lua") }}'
    files = {
        "nginx.conf": f'events {{}} http {{ {includes} {code} lua_package_path "{machine}/lua/?.lua;;"; }}',
        "conf.d/own": f"server {{ server_name own; location {machine}/lua {{ }} }}",
    }
    conf = real(write_files(copy := tmp_path / "copy [2]", files), machine)
    assert words(conf, "server_name") == ["own"]
    assert [file.path for file in conf.files() if file.path.is_relative_to(machine)] == [machine / "mime.types"]
    gaps = [
        f"the include {machine}/secret.conf",
        f"the folder of {machine}/sites/*",
        f"the code in {machine}/lua/more.lua",
    ]
    assert conf.gaps == [f"{gap} (nginx.conf:1)" for gap in gaps]
    assert words(conf, "init_by_lua_file") + words(conf, "lua_package_path") + words(conf, "location") == [
        *(f"{copy}/lua/more.lua", f"{copy}/lua/?.lua;;", f"{machine}/lua")
    ]
    assert f'dofile("{copy}/lua/app.lua")' in next(conf.walk("init_worker_by_lua_block")).script


def test_a_lone_file_reads_the_machines_sites_as_nginx_would_and_says_so(tmp_path, machine):
    conf = real(
        write_files(tmp_path / "lone", {"nginx.conf": f"events {{}} http {{ include {machine}/sites/*; }}"}), machine
    )
    assert words(conf, "server_name") == ["live"]
    assert [remark.startswith("Read from this machine") for remark in conf.remarks] == [True]


def test_a_path_that_is_missing_here_is_found_by_its_end(tmp_path):
    http = "include /nowhere/nginx/sites/*.conf; include /nowhere/other/*.conf; include /nowhere/a/b/headers.inc;"
    files = {"nginx.conf": f"events {{}} http {{ {http} }}", "headers.inc": "root /nowhere/www/html/$host;"}
    conf = real(write_files(tmp_path, files | {"sites/a.conf": "server { root /usr; }", "html/a": "", "usr/a": ""}))
    assert words(conf, "root") == ["/usr", f"{tmp_path}/html/$host"]
    assert conf.gaps == ["the folder of /nowhere/other/*.conf (nginx.conf:1)"]


def test_a_site_finds_the_includes_of_its_tree_and_a_dead_link_is_a_gap(tmp_path):
    write_files(tmp_path, {"sites-available/a": "server { include snippets/*; }", "snippets/tls": "root x;"})
    (tmp_path / "snippets" / "dead").symlink_to("/nowhere/gone")
    conf = real(tmp_path / "sites-available" / "a")
    assert (words(conf, "root"), conf.gaps) == (["x"], [f"the file that the link {tmp_path}/snippets/dead leads to"])


@pytest.mark.parametrize(
    ("files", "gaps"),
    [
        ({}, ["the folder of /nowhere/sites/* (nginx.conf:1)", "the code in lua/a.lua (nginx.conf:1)"]),
        ({"conf/sites/.keep": "", "lua/a.lua": ""}, []),
    ],
)
def test_sites_and_code_that_were_left_behind_are_gaps(tmp_path, files, gaps):
    text = "events {} http { include /nowhere/sites/*; server { log_by_lua_file lua/a.lua; } }"
    write_files(tmp_path, files | {"conf/nginx.conf": text})
    assert real(tmp_path / "conf" / "nginx.conf").gaps == gaps


def test_the_templates_of_a_container_image_stand_for_conf_d(tmp_path):
    files = {"nginx.conf": "events {} http { include /nowhere/nginx/conf.d/*.conf; }"}
    conf = write_files(tmp_path, files | {"templates/a.conf.template": "server { listen ${PORT}; }"})
    assert words(real(conf, variables={"PORT": "81"}), "listen") == ["81"]


def test_only_what_packages_leave_empty_or_ship_may_be_missing(tmp_path):
    server = "server { include app/*.conf; include waf_params; include proxy_params; include default.d/*; }"
    main = "include modules-enabled/*; events {} http { include conf.d/*; include own/*; include sites-enabled/*; }"
    gaps = real(write_files(tmp_path, {"nginx.conf": main, "own/a": server})).gaps
    assert [gap.split()[-2] for gap in gaps] == ["waf_params", "app/*.conf", "sites-enabled/*"]


def test_a_directive_that_no_stand_in_fits_is_a_gap(tmp_path):
    (tmp_path / "a.template").write_text("server { leak ${MODE}; }")
    assert real(tmp_path / "a.template", refusals={"MODE": 4}).gaps == ["the leak of an unset variable (a.template:1)"]


def test_code_beside_a_dump_beats_this_machines(tmp_path, machine):
    write_files(tmp_path / "saved", {"app.lua": ""})
    code = f"log_by_lua_file {machine}/lua/app.lua; access_by_lua_file {machine}/lua/more.lua;"
    texts = {machine / "nginx.conf": f"events {{}} http {{ {code} }}"}
    conf = real(machine / "nginx.conf", texts=texts, saved_in=tmp_path / "saved")
    assert words(conf, "log_by_lua_file") == [f"{tmp_path}/saved/app.lua"]
    assert ["from this machine" in remark and "more.lua" in remark for remark in conf.remarks] == [True]


@pytest.mark.parametrize("after", ["me@web1:~$ ", "```\nIt leaks; why?"])
def test_what_follows_a_dump_is_no_part_of_it(after):
    assert dump.files_in(f"# configuration file /a:\npid a;\n\n{after}", Path("/")) == {Path("/a"): "pid a;"}


@pytest.mark.parametrize("about", ["for the leak tests", "example"])
def test_a_comment_is_no_heading(about):
    assert dump.files_in(f"# configuration file {about}:\npid a;", Path("/")) == {}


def test_links_stay_within_a_root(tmp_path):
    (tmp_path / "etc").mkdir()
    for name, target in {"absolute": "/data/x", "up": "../../../../data", "loop": "loop"}.items():
        (tmp_path / "etc" / name).symlink_to(target)
    found = [str(followed(Path("/etc", name), tmp_path)) for name in ("absolute", "up/y", "loop")]
    assert found == ["/data/x", "/data/y", "/etc/loop"]


def test_a_dump_is_split_and_reads_nothing_of_the_machine(machine):
    main = f"events {{}} http {{ include {machine}/sites/*; include {machine}/secret.conf; }}"
    text = f"# configuration file {machine}/nginx.conf:\n{main}\n\n"
    text += f"# configuration file {machine}/sites/b:\n\nserver {{}}\n"
    texts = dump.files_in(f"```\n{text}nginx: configuration file x test is successful\n```\n", Path("/"))
    conf = real(machine / "nginx.conf", machine, texts=texts)
    assert [server.where for server in conf.walk("server")] == [f"{machine}/sites/b:2"]
    assert (len(conf.gaps), [file.fault for file in conf.files()]) == (1, [None, None])


def test_a_file_that_a_dump_has_under_two_names_is_not_doubled():
    text = "".join(
        f"# configuration file {name}:\n{body}\n" for name, body in [("/a", "x;"), ("/b", "y;"), ("/./b", "y;")]
    )
    assert [body.split() for body in dump.files_in(text, Path("/")).values()] == [["x;"], ["y;"]]


@pytest.mark.parametrize(
    "text", ["# configuration file /etc/nginx/nginx.conf:\ninclude a;", "pid a;\n# configuration file /b:\n", "pid a;"]
)
def test_a_conf_that_only_looks_like_a_dump_is_none(text):
    assert dump.files_in(text, Path("/")) == {}


@pytest.mark.parametrize(
    ("name", "written", "expected"),
    [
        ("a.template", "${SET} $SET ${host} ${uri}x ${own} ${UNSET:-b} ${EMPTY:-c}", "a a ${host} ${uri}x o b c"),
        ("a.template", "$MINE ${MINE} ${DOLLAR}host ${other}", "$MINE ${MINE} $host ${other}"),
        ("a.conf", "${HOST} ${own} $REQUEST_URI", "${HOST} ${own} $REQUEST_URI"),
        ("a.conf", "$PATH $REQUEST_URI", "$PATH $REQUEST_URI"),
        ("a.template", "$HOST $REQUEST_URI", "$HOST $REQUEST_URI"),
        ("a.conf", "${SERVER_PORT} ${SET}", "8080 a"),
    ],
)
def test_only_the_templates_own_variables_are_filled(tmp_path, name, written, expected):
    (tmp_path / name).write_text(f'server {{ return 200 "{written}"; set $MINE 1; set $path 1; }} # ${{IN_A_COMMENT}}')
    conf = real(tmp_path / name, variables={"SET": "a", "EMPTY": "", "host": "h", "own": "o", "MINE": "m", "PATH": "p"})
    assert words(conf, "return") == [f"200 {expected}"]
    assert "IN_A_COMMENT" not in str(conf.remarks)


def test_a_variable_for_whole_directives_keeps_the_lines_or_is_a_gap(tmp_path):
    (tmp_path / "a.template").write_text("server {\n${TLS}\n${MORE}\nlisten ${PORT};\n}")
    conf = real(tmp_path / "a.template", variables={"TLS": "root a; # why\nindex b;"})
    assert [(one.name, one.line) for one in conf.blocks("http", "server")[0].children()] == [
        *(("root", 2), ("index", 2), ("listen", 4))
    ]
    assert (words(conf, "listen"), conf.gaps) == (["8081"], ["the directives of the unset ${MORE} (a.template:3)"])


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("listen {{ .Env.PORT }};", "a Go template"),
        ("{% if a %} listen {{ b }}; {% endif %}", "a Jinja template"),
        ("listen ${{PORT}};", "a template of Kong's kind"),
        ("index {INDEX_FILE};", "a template that a script fills in"),
        ("# {{ a }}\nroot ${ROOT}; return 200 '{{ a }}'; content_by_lua_block { a = {{1}} }", None),
    ],
)
def test_a_template_language_is_named(text, language):
    said = languages.description(parsed(text))
    assert (said and said.partition(" is ")[2].partition(":")[0]) == language
