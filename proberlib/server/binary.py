"""Finding the nginx binary and the modules that the settings name, and what nginx says about its own build."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from proberlib.building.folder import has_config
from proberlib.errors import ProberError, UsageError
from proberlib.interruptions import interruptions_held
from proberlib.settings import Settings
from proberlib.waiting import wait_until

if TYPE_CHECKING:
    from proberlib.building.recipe import Built, TargetNginx

# The shell harness's defaults, which name the build folder under PROBER_ROOT.
DEFAULT_FLAVOR = "nginx"
DEFAULT_VERSION = "1.31.3"

_SYSTEM_FOLDERS = ("/usr/sbin", "/usr/local/sbin", "/usr/local/nginx/sbin", os.path.join(sys.prefix, "bin"))
_VERSION_SECONDS = 30
_INSTALL_HINT = "install one (`apt-get install nginx`), or name it with --nginx or PROBER_NGINX"
_checked_builds: ContextVar[dict[tuple[Path, ...], tuple[Built, list[Path]]]] = ContextVar("checked_builds")


class NoNginx(ProberError):
    """None was named, and the system has none."""


class NotBuilt(ProberError):
    """The source build that the settings name holds no binary."""


class NoModule(UsageError):
    """A module that was named is not there."""


@dataclass(frozen=True)
class Nginx:
    path: Path
    flavor: str
    version: str
    configured: Mapping[str, str]
    """The arguments of `configure`: `--pid-path=/run/nginx.pid` is {"pid-path": "/run/nginx.pid"}."""
    core_version: str = ""
    """The nginx that a fork is built on, where it says so. Tengine 2.3.3 is nginx 1.18.0."""
    arguments: Sequence[str] = ()
    """Those of `configure` again, in order and with their repeats."""
    original: Nginx | None = None
    """For an nginx that we built with a module in it, the one whose place it takes."""

    def is_at_least(self, *version: int) -> bool:
        """Whether it has what that version of nginx has."""
        core = self.core_version or self.version
        # Angie began as nginx 1.23.2 and counts its own versions from 1.0.
        if self.flavor == "angie" and not self.core_version:
            core = "1.23.2"
        return tuple(map(int, re.findall(r"\d+", core)[:3])) >= version

    def own_conf(self) -> Path:
        """Beside it are mime.types and fastcgi_params. A package that was only unpacked has it under its own root."""
        if self.original:
            return self.original.own_conf()
        built_in = Path(self.configured.get("prefix", "/"), self.configured.get("conf-path", "/etc/nginx/nginx.conf"))
        unpacked = self.path.resolve().parent.parent.parent / str(built_in).lstrip("/")
        return unpacked if unpacked.exists() else built_in

    def module_folders(self) -> list[Path]:
        """Where its dynamic modules may be: beside it, as in a source build, or where its package put them."""
        if self.original:
            return self.original.module_folders()
        real = self.path.resolve()
        packaged = real.parent.parent / "lib" / self.flavor / "modules"
        configured = Path(self.configured.get("prefix", "/"), self.configured.get("modules-path", "modules"))
        return [folder for folder in dict.fromkeys([real.parent, packaged, configured]) if folder.is_dir()]

    def as_target(self) -> TargetNginx:
        from proberlib.building.recipe import TargetNginx

        return TargetNginx(self.path, self.flavor, self.version, self.arguments, self.module_folders())


@dataclass
class ServerFiles:
    """The binary and the modules that the settings name."""

    nginx: Nginx
    modules: list[Path] = field(default_factory=list)
    """In load order, each once."""
    helper_modules: list[Path] = field(default_factory=list)
    """Those of `modules` that are there only because another needs them."""
    probe_module: Path | None = None
    """The file that holds PROBER_MODULE's code."""
    builds: list[Built] = field(default_factory=list)
    """One for each folder among the modules."""


def program_name(flavor: str | None) -> str:
    return "angie" if flavor == "angie" else "nginx"


def find_nginx(settings: Settings) -> Nginx:
    """The one that was named, else the source build's, else the system's."""
    if settings.nginx:
        return nginx_at(settings.nginx)
    program = program_name(settings.flavor)
    if build := _named_build(settings):
        built = build / "objs" / program
        if settings.flavor is None and not built.exists() and built.with_name("angie").exists():
            built = built.with_name("angie")
        if not shutil.which(built):
            raise NotBuilt(f"no executable server binary at {built}")
        return nginx_at(built)
    folders = [settings.environment.get("PATH", os.defpath), *_SYSTEM_FOLDERS]
    installed = shutil.which(program, path=os.pathsep.join(folders))
    if not installed:
        raise NoNginx(f"no {program} found: {_INSTALL_HINT}")
    return nginx_at(installed)


def nginx_at(named: str | Path) -> Nginx:
    found = shutil.which(named)
    if not found:
        raise ProberError(f"no executable server binary at {named}")
    return _inspect(Path(found).absolute(), os.stat(found).st_mtime_ns)


def source_build(settings: Settings, nginx: Nginx) -> Path | None:
    """The folder that holds objs/. None for a packaged nginx."""
    if (folder := _named_build(settings)) and folder.is_dir():
        return folder
    if nginx.path.parent.name == "objs":
        return nginx.path.parent.parent
    return None


def _named_build(settings: Settings) -> Path | None:
    """The one that PROBER_BUILD or PROBER_ROOT names, or that lies under the current directory."""
    if settings.build:
        return settings.build
    name = f"{settings.flavor or DEFAULT_FLAVOR}-{settings.nginx_version or DEFAULT_VERSION}"
    folder = (settings.root or Path.cwd()) / ".build" / name
    return folder if settings.root or folder.is_dir() else None


@contextmanager
def builds_checked_once() -> Iterator[None]:
    """Within the block, a folder that has been built is not read again to see whether it has changed."""
    token = _checked_builds.set({})
    try:
        yield
    finally:
        _checked_builds.reset(token)


def find_server_files(settings: Settings, nginx: Nginx | None = None) -> ServerFiles:
    """A module's folder is built, unless the cache has that build."""
    files = ServerFiles(nginx or find_nginx(settings))
    for name in settings.load:
        if has_config(name):
            _add_build(files, Path(name).resolve(), settings)
        else:
            _add_file(files, _find_module(name, files.nginx.module_folders()))
    # A folder that declares no module is of use only for its headers, to one that comes after it.
    if files.builds and not files.builds[-1].files:
        raise NoModule(f"{files.builds[-1].folder / 'config'} declares no module for this nginx")
    if settings.module:
        files.probe_module = _probe_module(settings.module, settings, files.nginx, files.modules)
        if files.probe_module != files.nginx.path:
            files.modules.insert(0, files.probe_module)
    files.modules = list({path.resolve(): path for path in files.modules}.values())
    return files


def _add_file(files: ServerFiles, module: Path) -> None:
    """nginx refuses two copies of a module. One that we built beats the user's file, and that beats a helper."""
    if any(module.name == other.name for built in files.builds for other in built.modules):
        return
    _put(files, module, in_place_of=files.helper_modules)


def _put(files: ServerFiles, module: Path, in_place_of: Sequence[Path]) -> None:
    same = next((other for other in in_place_of if other.name == module.name), None)
    if same is None:
        files.modules.append(module)
        return
    files.modules[files.modules.index(same)] = module
    if same in files.helper_modules:
        files.helper_modules.remove(same)


def _add_build(files: ServerFiles, folder: Path, settings: Settings) -> None:
    from proberlib.building.builder import Builder
    from proberlib.building.cache import Cache

    earlier = [built.folder for built in files.builds]
    if folder in earlier:
        return
    original = files.nginx.original or files.nginx
    checked, key = _checked_builds.get({}), (original.path, folder, *earlier, *files.modules)
    if key not in checked:
        checked[key] = Builder(original.as_target(), settings, Cache.of(settings)).build(folder, earlier, files.modules)
    built, needed = checked[key]
    if built.nginx:
        # It holds the modules of the earlier folders too.
        files.nginx = replace(nginx_at(built.nginx), original=original)
        held = [*files.helper_modules, *(module for other in files.builds for module in other.modules)]
        files.modules = [module for module in files.modules if module not in held]
        files.helper_modules = []
    for helper in needed:
        if all(helper.name != module.name for module in files.modules):
            files.modules.append(helper)
            files.helper_modules.append(helper)
    for module in built.modules:
        _put(files, module, in_place_of=files.modules)
    files.builds.append(built)


def _find_module(name: str, module_folders: list[Path]) -> Path:
    """A path, or the bare name of a module that came with this nginx."""
    folders = [Path.cwd()]
    if not os.path.dirname(name):
        folders += module_folders
    for folder in folders:
        if (folder / name).is_file():
            return (folder / name).absolute()
    if os.path.isdir(name):
        raise NoModule(f"{name} is a folder, but not a module's, which holds nginx's `config` file")
    raise NoModule(f"no module {name} in {', '.join(map(str, folders))}")


def _probe_module(name: str, settings: Settings, nginx: Nginx, loaded: list[Path]) -> Path:
    directive = os.fsencode(settings.directive)
    if directive and file_holds(nginx.path, directive):
        return nginx.path
    module = _find_probe_module(name, source_build(settings, nginx), nginx, loaded)
    if not file_holds(module, directive):
        raise ProberError(f"neither {nginx.path} nor {module} defines PROBER_DIRECTIVE, {settings.directive}")
    if not settings.allow_stale_so:
        for source in Path(settings.root or ".", "src").glob("ngx_test_probe*.[ch]"):
            if source.stat().st_mtime_ns > module.stat().st_mtime_ns:
                raise ProberError(f"{module} is stale: {source} is newer; rebuild it, or set PROBER_ALLOW_STALE_SO=1")
    return module


def _find_probe_module(name: str, build: Path | None, nginx: Nginx, loaded: list[Path]) -> Path:
    """Raises no UsageError: like any missing build, a missing module is for a scenario's `requires` to skip on."""
    # nginx refuses two copies of a module, so one that --load names takes the place of the build's.
    for path in loaded:
        if path.name == os.path.basename(name):
            return path
    if build is None:
        try:
            return _find_module(name, nginx.module_folders())
        except NoModule as error:
            raise ProberError(f"PROBER_MODULE: {error}") from None
    built = build / "objs" / name
    for path in built, Path.cwd() / name:
        if path.is_file():
            return path
    raise ProberError(f"PROBER_MODULE is neither built into {nginx.path} nor at {built}")


def file_holds(path: Path, text: bytes) -> bool:
    stat = path.stat()
    return _holds(path, text, stat.st_ctime_ns, stat.st_size)


@cache
def _holds(path: Path, text: bytes, *_version: int) -> bool:
    return text in path.read_bytes()


@cache
def _inspect(path: Path, _modified: int) -> Nginx:
    import sh

    # With its own `_timeout`, or with no file for `_in`, `sh` sleeps for a tenth of a second before it returns.
    options: dict[str, Any] = {"_bg": True, "_err_to_out": True, "_tty_out": False, "_ok_code": [*range(-64, 256)]}
    with open(os.devnull) as no_input:
        try:
            # If it were interrupted, `sh` would leave a thread behind that keeps us from exiting.
            with interruptions_held():
                running = sh.Command(str(path))("-V", _in=no_input, _return_cmd=True, **options)
                if not wait_until(lambda: not running.is_alive(), _VERSION_SECONDS, interval=0.0005):
                    running.kill()
                    raise ProberError(f"cannot run {path}: timed out")
                said = str(running.wait())
        except sh.ForkException as error:
            raise ProberError(f"cannot run {path}: {str(error).strip().splitlines()[-1]}") from None
    return described_by(said, path)


def described_by(said: str, path: Path) -> Nginx:
    """`said` is the output of its option -V."""
    banner = re.search(r"^(\w+) version: .*?/(\S+)", said, re.MULTILINE)
    if not banner:
        raise ProberError(f"{path} is not an nginx; with -V it said: {said.strip()[:300]!r}")
    arguments = said.partition("configure arguments:")[2]
    configured = dict(re.findall(r" --([\w-]+)(?:=('[^']*'|\S*))?", arguments))
    configured = {name: value.strip("'") for name, value in configured.items()}
    core = re.search(r"^nginx version: .*?/(\S+)", said, re.MULTILINE)
    words = arguments.split()
    with suppress(ValueError):
        words = shlex.split(arguments)
    return Nginx(path, banner[1].lower(), banner[2], configured, core[1] if core else "", tuple(words))
