"""Small modules with planted bugs, one in each folder. Tests compile them as an author would, with their own flags."""

import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

from tests import support

FOLDER = Path(__file__).parent
_NGINX_SOURCE = support.DEBS / "usr" / "share" / "nginx" / "src"
_HEADERS = ("core", "event", "event/modules", "os/unix", "http", "http/modules", "http/v2", "stream")
_MODULE_LIST = """
#include <ngx_config.h>
#include <ngx_core.h>
extern ngx_module_t {name};
ngx_module_t *ngx_modules[] = {{ &{name}, NULL }};
char *ngx_module_names[] = {{ "{name}", NULL }};
"""


def compiled(name, *flags):
    """The .so of the folder `name`, whose C files define `ngx_http_NAME_module`. It has debug information."""
    support.skip_if_modules_cannot_load(".so")
    module, sources = f"ngx_http_{name}_module", sorted((FOLDER / name).glob("*.[ch]"))
    digest = hashlib.sha256(repr([str(FOLDER), flags, [source.read_bytes() for source in sources]]).encode())
    out = support.ROOT / ".cache" / "test-modules" / digest.hexdigest()[:16]
    out.mkdir(parents=True, exist_ok=True)
    target = out / f"{module}.so"
    with (out / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            (out / f"{module}_modules.c").write_text(_MODULE_LIST.format(name=module))
            includes = [f"-I{_NGINX_SOURCE}/src/{folder}" for folder in _HEADERS]
            includes += [f"-I{_NGINX_SOURCE}/objs", f"-I{support.DEBS}/usr/include"]
            files = [source.name for source in sources if source.suffix == ".c"] + [out / f"{module}_modules.c"]
            command = ["gcc", "-shared", "-fPIC", "-pthread", "-g", *includes, *files, *flags, "-o", out / "new"]
            subprocess.run(command, cwd=FOLDER / name, check=True)
            os.rename(out / "new", target)
    return target
