"""The arguments for nginx's `configure`, from those that the nginx in use was built with.

They must stay alike enough for nginx to accept the module. What would only build or need something else is left out.
"""

from __future__ import annotations

import re
from pathlib import Path

from proberlib.building.recipe import Recipe, TargetNginx

_OURS_TO_CHOOSE = ("--builddir", "--with-cc", "--with-cpp", "--add-module", "--add-dynamic-module")
# nginx would compile each of these libraries in its own folder. The second names where its headers are after that.
_BUNDLED_LIBRARIES = {
    "--with-openssl": (".openssl/include",),
    "--with-pcre": (".", "src"),
    "--with-zlib": (".",),
    "--with-libatomic": ("src",),
}
_NEEDS_A_LIBRARY = re.compile(r"--with-(http_(geoip|image_filter|perl|xslt)|stream_geoip|google_perftools)_module")
_COMPILER_FLAG = re.compile(r"(?<!\S)-[DI]\s*(?!_FORTIFY_SOURCE)\S+")
_LINKER_FLAG = re.compile(r"(?<!\S)(?:-L\s*|-l|-Wl,-rpath[,=])\S+")


def is_compatible(nginx: TargetNginx) -> bool:
    """With --with-compat, the layout of nginx's structures does not depend on its modules."""
    return "--with-compat" in nginx.arguments


def linked_in(nginx: TargetNginx, sources: Path) -> list[Path]:
    """The folders of the modules that were added to this nginx, where they are still there."""
    named = [word.partition("=")[2] for word in nginx.arguments if word.startswith("--add-module=")]
    return [(sources / name).resolve() for name in named if (sources / name / "config").is_file()]


def configure_arguments(recipe: Recipe) -> list[str]:
    kept, compiler_flags = [], []
    for word in recipe.nginx.arguments:
        name, _, value = word.partition("=")
        if name == "--with-cc-opt":
            compiler_flags += _COMPILER_FLAG.findall(value)
        elif name == "--with-ld-opt":
            # What we build must find a library at run time where the linker found it.
            run_paths = [f"-Wl,-rpath,{folder}" for folder in re.findall(r"(?<!\S)-L\s*(/\S+)", value)]
            kept.append(f"{name}={' '.join([*_LINKER_FLAG.findall(value), *run_paths])}")
        elif name in _BUNDLED_LIBRARIES and value:
            compiler_flags += [f"-I{recipe.sources / value / inner}" for inner in _BUNDLED_LIBRARIES[name]]
        elif recipe.is_static and name in ("--with-stream", "--with-mail"):
            kept.append(name)
        elif not _is_left_out(name, value, recipe):
            kept.append(word)
    if compiler_flags:
        kept.append(f"--with-cc-opt={' '.join(compiler_flags)}")
    # Where both are installed, nginx prefers PCRE2.
    has_choice = "--without-pcre2" in (recipe.sources / "auto" / "options").read_text(errors="replace")
    if has_choice and b"pcre_compile" in recipe.nginx.path.read_bytes():
        kept.append("--without-pcre2")
    return kept


def _is_left_out(name: str, value: str, recipe: Recipe) -> bool:
    if name in _OURS_TO_CHOOSE:
        return True
    if _NEEDS_A_LIBRARY.fullmatch(name):
        return value == "dynamic" or (is_compatible(recipe.nginx) and not recipe.is_static)
    # A module that compiles one of these paths in then gets the default, which lies in the prefix.
    return name.endswith("-temp-path")
