"""Modules' folders for the tests of building."""

import shutil

from proberlib.server.binary import find_server_files
from proberlib.settings import Settings
from tests import modules, support

GREETING = modules.FOLDER / "greeting"
CONFIG = (GREETING / "config").read_text()
FILE = "ngx_http_greeting_module.so"
SOURCES = support.DEBS / "usr" / "share" / "nginx" / "src"
_INCLUDES = "#include <ngx_config.h>\n#include <ngx_core.h>\n#include <ngx_http.h>\n"


def greeting(folder, files=None):
    """A copy of the greeting module, with these files added or replaced."""
    shutil.copytree(GREETING, folder)
    return write(folder, files or {})


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def build(*load, env=None, **flags):
    return find_server_files(Settings.from_environment(env, load=list(load), **flags))


def module_in_c(name, code="", *, init="NULL"):
    """A module with no directives. `init` is its postconfiguration handler."""
    return f"""{_INCLUDES}{code}
static ngx_http_module_t context = {{ NULL, {init} }};
ngx_module_t {name} = {{
    NGX_MODULE_V1, &context, NULL, NGX_HTTP_MODULE, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NGX_MODULE_V1_PADDING
}};
"""


def filter_in_c(name, mark):
    """It adds the header `X-Mark: mark`, so that a reply shows the order in which filters ran."""
    code = f"""
static ngx_http_output_header_filter_pt next;
static ngx_int_t mark(ngx_http_request_t *r) {{
    ngx_table_elt_t *header = ngx_list_push(&r->headers_out.headers);
    header->hash = 1;
    ngx_str_set(&header->key, "X-Mark");
    ngx_str_set(&header->value, "{mark}");
    return next(r);
}}
static ngx_int_t init(ngx_conf_t *cf) {{
    next = ngx_http_top_header_filter;
    ngx_http_top_header_filter = mark;
    return NGX_OK;
}}"""
    return module_in_c(name, code, init="init")


def state_of(folder):
    paths = [folder, *sorted(folder.rglob("*"))]
    return [
        (path, path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths
    ]
