"""From a folder to files that nginx loads."""

import codecs
import os
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import proberlib
from proberlib.building import shell
from proberlib.building.built import origin_of, with_asan
from proberlib.building.recipe import BuildFailed
from proberlib.probe import symbols
from proberlib.probe.directives import directives_of
from proberlib.trace.lines import lines_at
from tests import support
from tests.building.folders import (
    CONFIG,
    FILE,
    GREETING,
    SOURCES,
    build,
    filter_in_c,
    greeting,
    module_in_c,
    state_of,
    write,
)


def answer(*load):
    with proberlib.Server.start(load=load, location="greeting;") as server:
        return server.get("/").body


def test_a_build_knows_its_folder():
    files = build(GREETING)
    [module] = files.modules
    built = origin_of(module)
    assert (module.name, files.helper_modules) == (FILE, [])
    assert (built.folder, built.is_helper, built.modules, built.nginx) == (GREETING, False, [module], None)
    assert origin_of(support.LEAKY) is None


@pytest.mark.weekly
def test_a_build_has_a_twin_with_asan():
    [module] = build(GREETING).modules
    [sanitized] = with_asan(origin_of(module)).modules
    assert [b"__asan_" in file.read_bytes() for file in (module, sanitized)] == [False, True]
    assert answer(sanitized) == b"hello"


@pytest.mark.weekly
def test_a_file_that_only_the_config_reads_is_an_input_too(tmp_path):
    making = "text=$(cat $ngx_addon_dir/page.html $ngx_addon_dir/../end)\n"
    making += 'echo "#define GREETING \\"$text\\"" >$ngx_addon_dir/src/text.h\n'
    folder = greeting(tmp_path / "module", {"config": making + CONFIG})
    for page, end in ("a", "1"), ("b", "1"), ("b", "2"):
        write(tmp_path, {"module/page.html": page, "end": end})
        assert answer(*build(folder).modules) == (page + end).encode()


def test_only_what_a_change_touches_is_built_again(tmp_path):
    folder = greeting(tmp_path / "module", {"src/text.h": '#include "../../common/word.h"\n'})
    write(tmp_path, {"common/word.h": '#define GREETING "one"\n'})

    def rebuilt():
        files = build(folder)
        [log] = [path for path in workshops if str(folder) in (path.parent / "work" / "flags").read_text()]
        compiled = re.findall(r"-o objs/addon/\S+/(\w+)\.o \\", log.read_text())
        log.write_text("")
        return files.builds[0].was_cached, sorted(compiled), answer(*files.modules)

    first = build(folder).modules[0]
    workshops = [
        path for path in first.parents[1].glob("workshop-*/build.log") if (path.parent / "work/flags").exists()
    ]
    assert rebuilt() == (True, ["greeting", "text"], b"one")

    write(folder, {"README.md": "new", "report.json": "{}", "t/a.t": "new"})
    os.utime(folder / "src" / "text.h")
    assert rebuilt() == (True, [], b"one")

    # The `config` does not list this header, it lies outside the folder, and its time says that it is old.
    write(tmp_path, {"common/word.h": '#define GREETING "two"\n'})
    os.utime(tmp_path / "common" / "word.h", (1, 1))
    assert rebuilt() == (False, ["text"], b"two")
    assert answer(first) == b"one"


@pytest.mark.weekly
def test_a_library_from_outside_the_folder_is_watched_too(tmp_path):
    config = CONFIG.replace(" $ngx_addon_dir/src/text.c", "") + 'CORE_LIBS="$CORE_LIBS $ngx_addon_dir/../text.o"'
    folder = greeting(tmp_path / "module", {"config": config})
    for word in "one", "two":
        write(tmp_path, {"text.c": f'char *greeting_text = "{word}";'})
        assert support.command("/usr/bin/env", "cc", "-c", "-fPIC", "text.c", cwd=tmp_path).returncode == 0
        assert answer(folder) == word.encode()


@pytest.mark.weekly
def test_a_config_that_builds_in_the_project_around_it(tmp_path):
    config = f"(cd $ngx_addon_dir/.. && cp word made.h)\n{CONFIG}"
    folder = greeting(tmp_path / "nginx", {"config": config, "src/text.h": '#include "../../made.h"\n'})
    for word in "one", "two":
        write(tmp_path, {"word": f'#define GREETING "{word}"\n'})
        assert answer(folder) == word.encode()
    assert sorted(os.listdir(tmp_path)) == ["nginx", "word"]


@pytest.mark.weekly
def test_an_odd_path_a_link_crlf_and_a_bom_change_nothing(tmp_path):
    config = codecs.BOM_UTF8 + CONFIG.replace("\n", "\r\n").encode()
    folder = greeting(tmp_path / """it's a "$folder" é""", {"config": config})
    (tmp_path / "link").symlink_to(folder)
    [module] = build(tmp_path / "link").modules
    assert answer(module) == b"hello"
    functions = symbols._symbols(str(module), symbols._FUNCTION)
    start = next(start for start, _, name in functions if name == "greeting_handler")
    [line] = lines_at(str(module), start)
    assert (line.file, line.source) == ("src/greeting.c", str(folder / "src" / "greeting.c"))


def test_a_config_harms_neither_its_folder_nor_anything_else(tmp_path):
    victim = write(tmp_path / "victim", {"file": "safe"})
    with socket.create_server(("127.0.0.1", 0)) as listener:
        harm = f"""
            echo '#define GREETING "made"' >$ngx_addon_dir/src/text.h
            rm -f $ngx_addon_dir/README.md {tmp_path}/module/config
            echo harmed | tee {victim}/file $ngx_addon_dir/../victim/file $ngx_addon_dir/t/a.t
            bash -c 'echo >/dev/tcp/127.0.0.1/{listener.getsockname()[1]}'
        """
        folder = greeting(tmp_path / "module", {"config": harm + CONFIG, "README.md": "", "t/a.t": ""})
        before = state_of(folder), state_of(victim)
        assert answer(folder) == b"made"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert (state_of(folder), state_of(victim)) == before


def test_a_config_that_never_ends_is_stopped(tmp_path, monkeypatch):
    build(GREETING)
    monkeypatch.setattr(shell, "MAX_SECONDS", 2)
    with pytest.raises(BuildFailed, match="the build took more than 2 s"):
        build(greeting(tmp_path / "module", {"config": f"sleep 100\n{CONFIG}"}))


@pytest.mark.weekly
def test_runs_at_the_same_time_share_one_build(tmp_path):
    folder = greeting(tmp_path / "module", {"src/text.h": f'#define GREETING "{os.urandom(8).hex()}"\n'})
    with ThreadPoolExecutor(3) as pool:
        builds = [files.builds[0] for files in pool.map(build, [folder] * 3)]
    assert sorted(built.was_cached for built in builds) == [False, True, True]
    assert builds[0] == builds[1] == builds[2]


@pytest.mark.weekly
def test_several_modules_of_which_one_is_in_cpp(tmp_path):
    second = "ngx_module_name=second\nngx_module_srcs=$ngx_addon_dir/second.cpp\n. auto/module\n"
    code = "}\n#include <string>\nstd::string word(100, 'x');\nextern \"C\" {"
    files = {
        "config": f'{CONFIG}{second}CFLAGS="$CFLAGS -Wall -Werror=unused-variable"\n',
        "second.cpp": f'extern "C" {{\n{module_in_c("second", code + " static int unused;")}}}',
    }
    modules = build(greeting(tmp_path / "module", files)).modules
    assert [module.name for module in modules] == [FILE, "second.so"]
    assert answer(*modules) == b"hello"


@pytest.mark.weekly
@pytest.mark.parametrize("start", ["", '[ "$ngx_module_link" = DYNAMIC ] && exit 1'])
def test_an_old_config_keeps_the_order_of_its_filters(tmp_path, start):
    """Filters run in the reverse of their order. `add_header` is the work of nginx's headers filter."""
    config = f"""{start}
        ngx_addon_name=marks
        HTTP_FILTER_MODULES=`echo $HTTP_FILTER_MODULES | sed 's/ngx_http_headers_filter_module/last &/'`
        HTTP_AUX_FILTER_MODULES="$HTTP_AUX_FILTER_MODULES first"
        NGX_ADDON_SRCS="$NGX_ADDON_SRCS $ngx_addon_dir/first.c $ngx_addon_dir/last.c"
        CORE_LIBS="$CORE_LIBS -Wl,--no-as-needed -lresolv"
    """
    folder = write(tmp_path, {"config": config, **{f"{name}.c": filter_in_c(name, name) for name in ("first", "last")}})
    [module] = build(folder).modules
    assert b"libresolv" in module.read_bytes()
    with (
        proberlib.Server.start(load=module, location="add_header X-Mark nginx; return 200;") as server,
        socket.create_connection((server.host, server.port)) as client,
    ):
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert re.findall(rb"X-Mark: (\w+)", client.makefile("rb").read()) == [b"first", b"nginx", b"last"]


@pytest.mark.weekly
def test_ndk_beside_the_module_is_built_as_a_helper(tmp_path):
    ndk = {
        "config": "ngx_addon_name=ngx_devel_kit NDK_SRCS=$ngx_addon_dir/src/ndk.c ngx_module_type=HTTP\n"
        "ngx_module_name=ndk_http_module ngx_module_srcs=$NDK_SRCS ngx_module_incs=$ngx_addon_dir/src\n. auto/module\n",
        "src/ndk.h": "extern char ndk_word[];\n",
        "src/ndk.c": module_in_c("ndk_http_module", '#ifdef NDK_ALL\nchar ndk_word[] = "kit";\n#endif'),
    }
    write(tmp_path / "ngx_devel_kit", ndk)
    uses_it = {
        "config": f'test -n "$NDK_SRCS" || exit 1\n{CONFIG}',
        "src/text.h": "#include <ndk.h>\n#define GREETING ndk_word",
    }
    files = build(greeting(tmp_path / "module", uses_it))
    assert [module.name for module in files.modules] == ["ndk_http_module.so", FILE]
    assert files.helper_modules == files.modules[:1]
    assert [origin_of(module).is_helper for module in files.modules] == [True, False]
    assert answer(*files.modules) == b"kit"
    assert answer(tmp_path / "ngx_devel_kit", tmp_path / "module") == b"kit"


@pytest.mark.weekly
def test_an_installed_module_that_it_is_built_upon_is_a_helper(tmp_path):
    text = "extern char ngx_stream_core_module[];\nchar *greeting_text = ngx_stream_core_module;\n"
    folder = greeting(tmp_path / "module", {"src/text.c": text})
    stream = (support.MODULES / "ngx_stream_module.so").resolve()
    files = build(folder)
    assert (files.modules[0], files.helper_modules) == (stream, [stream])
    named = build(folder, stream)
    assert (named.modules, named.helper_modules) == (files.modules, [])

    conf = write(
        tmp_path, {"nginx.conf": support.conf("greeting;", main=f"load_module {stream};").replace("@LOAD@", "")}
    )
    with proberlib.Server.start(conf / "nginx.conf", load=folder) as server:
        assert server.get("/").status == 200


def test_a_build_takes_the_place_of_a_file_of_the_same_name(tmp_path):
    stale = write(tmp_path, {FILE: "an old build"}) / FILE
    assert build(stale, GREETING).modules == build(GREETING, stale).modules == build(GREETING).modules


@pytest.mark.weekly
def test_nginx_is_built_anew_for_a_module_that_patches_it(tmp_path):
    """The package has only nginx's headers. So this nginx has one source file, which can only answer -V."""
    sources = shutil.copytree(SOURCES, tmp_path / "nginx", ignore=shutil.ignore_patterns("objs"))
    main = """
        #include <stdio.h>
        #include <nginx.h>
        char ngx_http_core_module[999], ngx_http_send_response, ngx_palloc, ngx_conf_set_flag_slot;
        int main() { puts("nginx version: nginx/" PATCHED); }
    """
    only_main = "CORE_SRCS=src/core/nginx.c HTTP_SRCS= MAIL_SRCS= STREAM_SRCS=; echo >$NGX_MODULES_C\n"
    write(sources, {"src/core/nginx.c": main, "auto/lib/conf": (sources / "auto/lib/conf").read_text() + only_main})
    patch = """echo '#define PATCHED "1.0.patched"' >>src/core/nginx.h\n"""
    before = state_of(sources)
    folder = greeting(tmp_path / "module", {"config": patch + CONFIG})
    files = build(folder, nginx_src=sources)
    built = origin_of(files.nginx.path)
    assert (files.nginx.version, files.modules) == ("1.0.patched", [])
    assert (built.folder, built.nginx, built.module_names) == (folder, files.nginx.path, ["ngx_http_greeting_module"])
    assert [one.name for one in directives_of(built.nginx, built.module_names)] == ["greeting", "greeting_leak"]
    assert files.nginx.module_folders() == build().nginx.module_folders()
    assert build(folder, nginx_src=sources).builds[0].was_cached
    assert state_of(sources) == before


NEEDS_A_LIBRARY = """
ngx_feature=foo ngx_feature_name= ngx_feature_incs='#include <zstd_none.h>' ngx_feature_test=
. auto/feature
[ $ngx_found = yes ] || { echo "$0: error: it requires the foo library"; exit 1; }
"""


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (
            {"src/text.c": "\nint a = first_error;\nint b = second_error;\n"},
            r":\n  src/text\.c:2:\d+: error: .first_error.[^\n]*\n.*int a = first_error;\n.*\^~+\n  the whole",
        ),
        ({"config": NEEDS_A_LIBRARY + CONFIG}, r"requires the foo library\n.*`apt-get install libzstd-dev`"),
        support.weekly(
            {"src/text.c": "extern char nowhere[];\nchar *greeting_text = nowhere;"}, "it uses nowhere, which neither"
        ),
        support.weekly(
            {"config": f"echo >>src/core/nginx.h\n{CONFIG}"},
            r"changes nginx's own sources, so nginx must be built with it.*\n.*nginx\.org/download.*--nginx-src",
        ),
        ({"config": CONFIG.encode("utf-16")}, "config is UTF-16"),
        support.weekly({"config": "ngx_addon_name=nothing\n"}, "config declares no module"),
    ],
    ids=["compiler", "library", "symbol", "patch", "utf-16", "empty"],
)
def test_a_failure_names_its_cause(tmp_path, monkeypatch, files, said):
    monkeypatch.chdir(greeting(tmp_path / "module", files))
    with pytest.raises(proberlib.ProberError, match=said):
        build(".")
