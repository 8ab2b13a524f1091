"""Paths, conf text and command runners shared by the tests. `ci/setup --dev` makes what the paths lead to."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from proberlib.conf.certificate import throwaway_certificate

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = Path(sys.executable).parent
DEBS = ROOT / ".cache" / "nginx"
LIBRARIES = DEBS / "usr" / "lib" / f"{os.uname().machine}-linux-gnu"
MODULES = DEBS / "usr" / "lib" / "nginx" / "modules"
LEAKY = ROOT / ".cache" / "leaky" / "ngx_http_leaky_module.so"
LEAKY_STREAM = LEAKY.with_name("ngx_stream_leaky_module.so")
LEAKY_ASAN = LEAKY.parent / "asan" / LEAKY.name

# The modules are built for the distribution's nginx. Under another one, the tests that load them skip.
OTHER_NGINX = os.environ.get("PROBER_TEST_NGINX")
NGINX = Path(OTHER_NGINX or DEBS / "usr" / "sbin" / "nginx")

OK = r'return 200 "ok\n";'
PREAMBLE = '#!/usr/bin/env bash\nset -euo pipefail\n. "$PROBER_LIB"\nAT="127.0.0.1 $PROBER_RESOLVED_PORT"\n'
LEAKY_PROBE = {"PROBER_MODULE": str(LEAKY), "PROBER_DIRECTIVE": "leaky_probe", "PROBER_PROBE": "leaky_probe;"}
AB = DEBS / "usr" / "bin" / "ab"
# Those of the unpacked programs' libraries that this machine lacks.
WITH_LIBRARIES = {"LD_LIBRARY_PATH": f"{LIBRARIES}:{DEBS / 'lib' / LIBRARIES.name}"}
# The keywords for the `serve` fixture that give it the distribution's Lua module.
LUA = {
    "load": [MODULES / "ndk_http_module.so", MODULES / "ngx_http_lua_module.so"],
    "http": f'lua_package_path "{DEBS}/usr/share/lua/5.1/?.lua;;";',
    "env": WITH_LIBRARIES,
}


def skip_if_modules_cannot_load(*mentions):
    if OTHER_NGINX and any(".so" in str(text) for text in mentions):
        pytest.skip("the test modules are built for the distribution's nginx")


def needs_the_distributions_nginx(why):
    return pytest.mark.skipif(bool(OTHER_NGINX), reason=f"it needs the distribution's nginx, for {why}")


NEEDS_DAV = needs_the_distributions_nginx("DAV")
NEEDS_MODULES = needs_the_distributions_nginx("its modules")
NEEDS_A_COPY = needs_the_distributions_nginx("a binary that still finds its libraries once it is copied")


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def weekly(*values):
    """A row of `parametrize` that only `ci/weekly cases` runs."""
    return pytest.param(*values, marks=pytest.mark.weekly)


def weekly_except(values, *kept):
    """The rows for one parameter, of which ci/test runs only the kept ones."""
    assert set(kept) <= set(values)
    return [value if value in kept else weekly(value) for value in values]


def examples(page, language):
    """The code blocks of a page of the manual."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def conf(location=OK, *, main="", events="", http="", server="", listen="", workers=1):
    return f"""\
@LOAD@
daemon off;
worker_processes {workers};
error_log logs/error.log notice;
{main}
events {{ {events} }}
http {{
    {http}
    server {{
        listen 127.0.0.1:@PORT@ {listen};
        location = /__probe {{ @PROBE@ }}
        location / {{ {location} }}
        {server}
    }}
}}
"""


def command(*argv, env=None, cwd=None, timeout=150, **options):
    """Run one of our console scripts, or any program given by its path."""
    skip_if_modules_cannot_load(*argv, *(env or {}).values())
    done = subprocess.run(
        [str(word) for word in (SCRIPTS / argv[0], *argv[1:])],
        env={**os.environ, **(env or {})},
        cwd=cwd,
        timeout=timeout,
        capture_output=True,
        text=True,
        errors="replace",
        **options,
    )
    done.stderr = without_progress(done.stderr)
    return done


def without_progress(stderr):
    """Whether a run is long enough to print such lines depends on the machine."""
    return re.sub(r"(?m)^# \d+ of \d+ done after .*\n", "", stderr)


def tls_parts(folder):
    """The keywords for `conf` that make its listener speak TLS."""
    for name in "key.pem", "cert.pem":
        (folder / name).write_bytes(throwaway_certificate())
    return {"listen": "ssl", "server": f"ssl_certificate {folder}/cert.pem; ssl_certificate_key {folder}/key.pem;"}


def write_scenario(folder, files):
    """Scripts get their execute bit, and driver.sh a preamble unless it has a #! line of its own."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in {"nginx.conf": conf(), **files}.items():
        if text is None:
            continue
        if name == "driver.sh" and "#!" not in text[:4]:
            text = f"{PREAMBLE}{text}\n"
        (folder / name).write_bytes(text.encode())
        if name in ("driver.sh", "requires"):
            (folder / name).chmod(0o755)
    return folder


@dataclass
class Run:
    """One `proberlib run`."""

    returncode: int
    stdout: str
    stderr: str
    output: Path

    def __repr__(self):
        return f"exit {self.returncode}\n{self.stdout}{self.stderr}"

    @property
    def outcomes(self):
        return json.loads((self.output / "outcomes.json").read_text())

    @property
    def red(self):
        """The numbers of the failed test lines."""
        return [int(line.split()[2]) for line in self.stdout.splitlines() if line.startswith("not ok")]
