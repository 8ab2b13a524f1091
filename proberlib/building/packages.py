"""Unpacks a Debian or Ubuntu package into the cache: no root, no maintainer scripts, nothing installed."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from proberlib.building.cache import Cache, digest
from proberlib.building.recipe import BuildFailed, TargetNginx
from proberlib.process.bounded import run_bounded
from proberlib.process.folders import remove_folder
from proberlib.settings import Settings

_SECONDS = 300
_SECONDS_BETWEEN_UPDATES = 3600
# The machine's update hooks act on its own apt state, which is not ours to touch.
_APT_CONF = """\
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
Acquire::Languages "none";
"""


class NoPackage(BuildFailed):
    """The message says why it could not be fetched."""


def has_apt(environment: Mapping[str, str]) -> bool:
    return all(shutil.which(name, path=environment.get("PATH", os.defpath)) for name in ("apt-get", "dpkg-deb"))


class Packages:
    """They are fetched again for another version of nginx, since most are tied to one."""

    def __init__(self, nginx: TargetNginx, settings: Settings, cache: Cache) -> None:
        self._nginx, self._cache = nginx, cache
        self._environment = {**settings.environment, "LC_ALL": "C"}

    def unpacked(self, package: str) -> Path:
        """The folder that holds its `usr`. Raises NoPackage."""
        with self._cache.changing(self._entry_name(package)) as entry:
            if not (entry / "root").is_dir():
                self._fetch(package, entry)
            return entry / "root"

    def forget(self, package: str) -> None:
        """For one that was of no use, so that the next run asks for a newer one."""
        with self._cache.changing(self._entry_name(package)) as entry:
            remove_folder(str(entry / "root"))

    def _entry_name(self, package: str) -> str:
        return f"{package}-{digest(self._nginx.version)}"

    def _fetch(self, package: str, entry: Path) -> None:
        if not has_apt(self._environment):
            raise NoPackage("this machine has no apt")
        print(f"proberlib: unpacking {package} into {self._cache.folder}", file=sys.stderr, flush=True)
        download = entry / "download"
        remove_folder(str(download))
        download.mkdir()
        self._download(package, download)
        for archive in download.glob("*.deb"):
            self._run(["dpkg-deb", "--extract", archive.name, "root"], download)
        if not (download / "root").is_dir():
            raise NoPackage(f"apt-get gave no file for {package}")
        _link_to_installed_libraries(download / "root")
        (download / "root").rename(entry / "root")
        remove_folder(str(download))

    def _download(self, package: str, folder: Path) -> None:
        with self._cache.changing("apt") as state:
            (state / "lists" / "partial").mkdir(parents=True, exist_ok=True)
            (state / "cache" / "archives" / "partial").mkdir(parents=True, exist_ok=True)
            (state / "apt.conf").write_text(_APT_CONF)
            apt = ["apt-get", "-q", "-c", str(state / "apt.conf")]
            apt += ["-o", f"Dir::State::lists={state}/lists", "-o", f"Dir::Cache={state}/cache"]
            updated = state / "updated"
            if not updated.exists() or time.time() - updated.stat().st_mtime > _SECONDS_BETWEEN_UPDATES:
                # One broken source need not matter: the download decides.
                run_bounded([*apt, "update"], timeout=_SECONDS, env=self._environment)
                updated.touch()
            try:
                self._run([*apt, "download", package], folder)
            except NoPackage:
                updated.unlink()
                raise

    def _run(self, command: list[str], folder: Path) -> None:
        done = run_bounded(command, timeout=_SECONDS, env=self._environment, cwd=folder)
        if done.failed:
            said = done.stderr.strip().splitlines() or [done.line()]
            raise NoPackage(f"{command[0]} said: {said[-1]}")


def _link_to_installed_libraries(root: Path) -> None:
    """A development package's libfoo.so is a link to a file of another package, which this machine has."""
    for link in root.glob("usr/lib/*/*.so"):
        if link.is_symlink() and not link.exists():
            installed = Path("/", link.parent.relative_to(root), link.readlink())
            link.unlink()
            link.symlink_to(installed)
