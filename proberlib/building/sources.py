"""Finds what a module is compiled against: nginx's sources, the headers of nginx's libraries, and NDK."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from proberlib.building.folder import config_text
from proberlib.building.packages import NoPackage, Packages
from proberlib.building.recipe import BuildFailed, TargetNginx
from proberlib.settings import Settings

_SYSTEM = Path("/")
# Those of Debian's nginx-dev, Fedora's nginx-mod-devel and Arch's nginx-src.
_PACKAGED_SOURCES = ("usr/share/nginx/src", "usr/src/nginx-[0-9]*", "usr/src/nginx")
_PACKAGED_NDK = "usr/share/nginx-ndk/src"
# For each library, by a function that nginx calls if it has that library: its header, and the package with that.
_LIBRARIES = {
    b"pcre2_compile": ("pcre2.h", "libpcre2-dev"),
    b"pcre_compile": ("pcre.h", "libpcre3-dev"),
    b"SSL_CTX_new": ("openssl/ssl.h", "libssl-dev"),
    b"deflateInit2": ("zlib.h", "zlib1g-dev"),
}


def configure_script(sources: Path) -> Path:
    """A release has it at the top, and a checkout in `auto`."""
    if (sources / "configure").is_file():
        return sources / "configure"
    return sources / "auto" / "configure"


def are_complete(sources: Path) -> bool:
    """A development package may hold only the headers, which are enough for a dynamic module."""
    return (sources / "src" / "core" / "nginx.c").is_file()


def how_to_get_sources(nginx: TargetNginx) -> str:
    if nginx.flavor != "nginx":
        return f"unpack the sources of {nginx.flavor} {nginx.version}, and name their folder with --nginx-src"
    name = f"nginx-{nginx.version}"
    return f"run `curl https://nginx.org/download/{name}.tar.gz | tar xz`, and pass --nginx-src {name}"


def installed_sources(nginx: TargetNginx, settings: Settings) -> Path | None:
    """Those that were named, else those that this nginx was built in, else a package's."""
    if settings.nginx_src:
        if reason := _why_unfit(settings.nginx_src, nginx):
            raise BuildFailed(f"--nginx-src {settings.nginx_src} {reason}")
        return settings.nginx_src.resolve()
    candidates = [nginx.path.resolve().parent.parent]
    candidates += [found for root in _roots(nginx) for place in _PACKAGED_SOURCES for found in sorted(root.glob(place))]
    return next((folder.resolve() for folder in candidates if not _why_unfit(folder, nginx)), None)


def nginx_sources(nginx: TargetNginx, settings: Settings, packages: Packages) -> Path:
    if installed := installed_sources(nginx, settings):
        return installed
    missing = f"the sources of {nginx.flavor} {nginx.version} are needed to build a module"
    if nginx.flavor != "nginx":
        raise BuildFailed(f"{missing}; {how_to_get_sources(nginx)}")
    try:
        fetched = packages.unpacked("nginx-dev") / _PACKAGED_SOURCES[0]
    except NoPackage as error:
        raise BuildFailed(
            f"{missing}, and nginx-dev could not be fetched: {error}\n"
            "install the package that goes with your nginx (`apt-get install nginx-dev`, `dnf install nginx-mod-devel`)"
            f"\nor {how_to_get_sources(nginx)}"
        ) from None
    if reason := _why_unfit(fetched, nginx):
        packages.forget("nginx-dev")
        raise BuildFailed(f"{missing}, and the package nginx-dev {reason}\n{how_to_get_sources(nginx)}")
    return fetched


def _why_unfit(sources: Path, nginx: TargetNginx) -> str | None:
    if not (os.path.isfile(sources / "src" / "core" / "nginx.h") and os.path.isfile(sources / "auto" / "modules")):
        return "is not a folder of nginx's sources, which holds `auto` and `src`"
    if not configure_script(sources).is_file():
        return "has no `configure`"
    # A fork defines its own version beside that of nginx, and OpenResty adds a fourth number.
    headers = [sources / "src" / "core" / name for name in ("nginx.h", "angie.h")]
    text = "".join(header.read_text(errors="replace") for header in headers if header.is_file())
    versions = re.findall(r'#define\s+[A-Z]+_VERSION\s+"([^"]+)"', text)
    if any(f"{nginx.version}.".startswith(f"{version}.") for version in versions):
        return None
    return f"is of version {' or '.join(versions) or 'unknown'}, but {nginx.path} is {nginx.flavor} {nginx.version}"


def _roots(nginx: TargetNginx) -> list[Path]:
    if nginx.path.resolve().parent == nginx.root / "usr" / "sbin":
        return list(dict.fromkeys([nginx.root, _SYSTEM]))
    return [_SYSTEM]


def library_roots(nginx: TargetNginx, settings: Settings, packages: Packages) -> list[Path]:
    """Unpacked packages with the headers that this machine lacks. If one cannot be had, `configure` will name it."""
    roots = [root for root in _roots(nginx) if root != _SYSTEM]
    folders = [root / "usr" / "include" for root in _roots(nginx)]
    folders += map(Path, ["/usr/local/include", *settings.environment.get("CPATH", "").split(os.pathsep)])
    folders += map(Path, re.findall(r"[=\s]-I\s*(/\S+)", " ".join(nginx.arguments)))
    program = nginx.path.read_bytes()
    # A script that starts nginx does not tell, so it gets what nginx links by default.
    is_script = program.startswith(b"#!")
    for function, (header, package) in _LIBRARIES.items():
        is_linked = function in program or (is_script and header != "pcre.h")
        if is_linked and not any(os.path.isfile(folder / header) for folder in folders):
            with suppress(NoPackage):
                roots.append(packages.unpacked(package))
    return roots


def is_ndk(folder: Path) -> bool:
    return os.path.isfile(folder / "src" / "ndk.h") and os.path.isfile(folder / "config")


def find_ndk(folder: Path, nginx: TargetNginx, packages: Packages) -> Path | None:
    """NDK's folder, if the module uses it. Without one the build goes on, since to some modules it is optional."""
    if is_ndk(folder) or not _uses_ndk(folder):
        return None
    for candidate in _places_for_ndk(folder, nginx):
        if is_ndk(candidate):
            return candidate.resolve()
    try:
        return packages.unpacked("libnginx-mod-http-ndk-dev") / _PACKAGED_NDK
    except NoPackage:
        return None


def _uses_ndk(folder: Path) -> bool:
    if re.search(r"NDK_|ndk_http_module|ngx_devel_kit", config_text(folder)):
        return True
    files = [*folder.glob("*.[ch]"), *folder.glob("src/*.[ch]")]
    return any(re.search(rb'#\s*include\s*[<"]ndk\.h', file.read_bytes()) for file in files if file.is_file())


def _places_for_ndk(folder: Path, nginx: TargetNginx) -> Iterator[Path]:
    for parent in folder, folder.parent:
        yield from sorted(parent.glob("ngx_devel_kit*"))
        yield parent / "ndk-nginx-module"
    for root in _roots(nginx):
        yield root / _PACKAGED_NDK
