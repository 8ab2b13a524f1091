"""The two checkers, and which of them can run on a server."""

from __future__ import annotations

import logging
import resource
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import ClassVar

from proberlib.building.built import Built, origin_of, with_asan
from proberlib.errors import ProberError
from proberlib.hunting.memcheck import asan_reports, valgrind_reports
from proberlib.hunting.memcheck.asan_guard import AsanGuard
from proberlib.hunting.memcheck.complaints import Complaint
from proberlib.hunting.memcheck.private_copy import PrivateCopy, launch_of
from proberlib.probe import procfs
from proberlib.probe.allocators import asan
from proberlib.server import instruments
from proberlib.server.binary import file_holds, nginx_at
from proberlib.server.spec import ServerSpec
from proberlib.trace.tracee import Watcher
from proberlib.verdict.observations import Checker

_FRAMES = 30
_log = logging.getLogger(__name__)


class Tool(ABC):
    checker: ClassVar[Checker]
    slowness: ClassVar[int] = 1
    """The factor for every wait."""
    knows_origins = True
    """Whether a complaint of unwritten memory says where that was taken."""

    @abstractmethod
    def applied_to(self, spec: ServerSpec, copy: PrivateCopy, reports: Path) -> ServerSpec:
        """Each process of that server writes a file of its own into the folder `reports`."""

    def watchers(self) -> Sequence[Watcher]:
        """What helps it from under the tracer."""
        return ()

    @abstractmethod
    def is_in(self, pid: int) -> bool:
        """Whether that process really runs under it."""

    @abstractmethod
    def complaints(self, report: str) -> list[Complaint]: ...


class Asan(Tool):
    checker = Checker("ASan", "the use of unwritten memory, or an overflow within a helper such as ngx_sprintf")

    def applied_to(self, spec: ServerSpec, copy: PrivateCopy, reports: Path) -> ServerSpec:
        options = [
            f'log_path="{reports}/asan"',
            "symbolize=0",
            # A stock nginx keeps no frame pointers, so the quick way would lose whoever called ngx_palloc.
            "fast_unwind_on_malloc=0",
            f"malloc_context_size={_FRAMES}",
            # nginx compares a long string with a short one, and relies on the first difference.
            "strict_memcmp=0",
            "handle_abort=1",
        ]
        variables = instruments.with_asan_options(spec.context.env, ":".join(options))
        return copy.in_place_of_nginx(replace(spec, context=replace(spec.context, env=variables)), [])

    def watchers(self) -> Sequence[Watcher]:
        return [AsanGuard()]

    def is_in(self, pid: int) -> bool:
        return asan.is_loaded(procfs.mappings(pid))

    def complaints(self, report: str) -> list[Complaint]:
        return asan_reports.parse(report)


class Valgrind(Tool):
    checker = Checker("valgrind", "an overflow of a local or a global variable")
    slowness = 2

    def __init__(self, *, knows_origins: bool = False) -> None:
        """To track origins takes half as long again, so that is done only once there is a need."""
        self.knows_origins = knows_origins

    def applied_to(self, spec: ServerSpec, copy: PrivateCopy, reports: Path) -> ServerSpec:
        command = [
            *(shutil.which("valgrind") or "valgrind", "--command-line-only=yes", "--quiet", "--vgdb=no"),
            *("--xml=yes", f"--xml-file={str(reports).replace('%', '%%')}/valgrind.%p"),
            *("--show-leak-kinds=none", "--errors-for-leak-kinds=none", "--run-libc-freeres=no", "--error-limit=no"),
            # We name the frames ourselves.
            *("--read-inline-info=no", f"--num-callers={_FRAMES}"),
            "--redzone-size=64",
            f"--track-origins={'yes' if self.knows_origins else 'no'}",
        ]
        # valgrind would write a core file of its own into the user's folder.
        limits = {**spec.context.rlimits, resource.RLIMIT_CORE: (0, 0)}
        context, edits = replace(spec.context, rlimits=limits), [*spec.edits, copy.mute_clangs_modules]
        return copy.in_place_of_nginx(replace(spec, context=context, edits=edits), command)

    def is_in(self, pid: int) -> bool:
        return any("vgpreload_memcheck" in mapping.path for mapping in procfs.mappings(pid))

    def complaints(self, report: str) -> list[Complaint]:
        return valgrind_reports.parse(report)


def has_asan(spec: ServerSpec) -> bool:
    """Raises ProberError."""
    if "asan" in spec.context.env.get("LD_PRELOAD", ""):
        return True
    return any(file_holds(file, b"__asan_init") for file in (launch_of(spec).binary, *spec.modules))


def why_no_valgrind(spec: ServerSpec) -> str | None:
    if has_asan(spec):
        return "valgrind cannot run code that was built with ASan; build it without, or leave out --valgrind"
    if spec.origin.has_other_libc:
        return "this machine's valgrind cannot run with the container's C library; hunt from within the container"
    if not shutil.which("valgrind"):
        return "it needs valgrind (`apt-get install valgrind`), or a module that was built with -fsanitize=address"
    return None


def our_builds(spec: ServerSpec) -> list[Path]:
    """One file of each build that we made of the user's own modules."""
    builds = (origin_of(path) for path in (spec.nginx.path, *spec.modules))
    return list(dict.fromkeys(built.files[0] for built in builds if built and not built.is_helper))


def rebuilt_with_asan(spec: ServerSpec) -> ServerSpec | None:
    """None unless we built its modules, and can build one of them that way too."""
    twins = list(filter(None, map(_twin_with_asan, our_builds(spec))))
    for twin in twins:
        by_name = {path.name: path for path in twin.modules}
        spec = replace(spec, modules=[by_name.get(path.name, path) for path in spec.modules], sanitized=True)
        if twin.nginx:
            spec = replace(spec, nginx=nginx_at(twin.nginx))
    return spec if twins else None


@cache
def _twin_with_asan(file: Path) -> Built | None:
    """Each block of a suite asks, and a build that fails must not be tried for each."""
    built = origin_of(file)
    try:
        return built and with_asan(built)
    except ProberError as error:
        _log.debug("no build with ASan: %s", error)
        return None
