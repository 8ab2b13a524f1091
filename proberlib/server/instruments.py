"""The environment that makes nginx measurable: allocator settings, sanitizers and valgrind."""

from __future__ import annotations

import os
import shutil
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from proberlib.errors import UsageError
from proberlib.probe import procfs
from proberlib.probe.allocators.glibc import TUNABLES
from proberlib.server.binary import file_holds
from proberlib.waiting import wait_until

SUPPRESSIONS = Path(__file__).with_name("nginx.supp")
# nginx never frees some start-up memory, and a module may repeat a symbol of the binary.
_ASAN_OPTIONS = "detect_leaks=0:detect_odr_violation=0:halt_on_error=1:abort_on_error=1"


def is_sanitized(files: Sequence[Path], inherited: Mapping[str, str]) -> bool:
    if "libasan" in inherited.get("LD_PRELOAD", ""):
        return True
    return any(file_holds(file, symbol) for file in files for symbol in (b"__asan_", b"__ubsan_"))


def checking_variables(sanitized: bool, inherited: Mapping[str, str]) -> dict[str, str]:
    variables = {"ASAN_OPTIONS": ":".join(filter(None, [_ASAN_OPTIONS, inherited.get("ASAN_OPTIONS")]))}
    if not sanitized:
        # glibc's own poisoning still turns many a use after free into a crash.
        variables.update(MALLOC_PERTURB_="165", MALLOC_CHECK_="3")
    return variables


def with_asan_options(variables: Mapping[str, str], options: str) -> dict[str, str]:
    """They go last, and so override any others."""
    return {**variables, "ASAN_OPTIONS": ":".join(filter(None, [variables.get("ASAN_OPTIONS"), options]))}


def server_variables(inherited: Mapping[str, str], modules: Sequence[Path], tunables: bool) -> dict[str, str]:
    """For nginx alone: a driver and its tools run without these."""
    variables = dict(inherited)
    # Makefiles name the binary so, but nginx would take it for the sockets that an old master hands down.
    variables.pop("NGINX", None)
    if tunables:
        variables["GLIBC_TUNABLES"] = ":".join(filter(None, [inherited.get("GLIBC_TUNABLES"), TUNABLES]))
    # ASan refuses to start unless it is loaded first, and a stock nginx does not link it.
    linked = [module for module in modules if file_holds(module, b"libasan")]
    runtimes = [name for module in linked for name in _needed_libraries(module) if name.startswith("libasan")]
    if runtimes and "libasan" not in inherited.get("LD_PRELOAD", ""):
        variables["LD_PRELOAD"] = ":".join(filter(None, [runtimes[0], inherited.get("LD_PRELOAD")]))
    return variables


def _needed_libraries(module: Path) -> list[str]:
    from elftools.common.exceptions import ELFError
    from elftools.elf.dynamic import DynamicSection
    from elftools.elf.elffile import ELFFile

    try:
        with module.open("rb") as file:
            section = ELFFile(file).get_section_by_name(".dynamic")
            if not isinstance(section, DynamicSection):
                return []
            return [vars(tag)["needed"] for tag in section.iter_tags("DT_NEEDED")]
    except (OSError, ELFError):
        # nginx will say what is wrong with the file.
        return []


def memcheck_command() -> list[str]:
    if not shutil.which("valgrind"):
        raise UsageError("valgrind is not installed; install it with `apt-get install valgrind`")
    return [
        "valgrind",
        "--error-exitcode=99",
        "--leak-check=full",
        "--errors-for-leak-kinds=definite",
        "--show-leak-kinds=definite",
        "--track-origins=yes",
        # A module's symbols would otherwise be dropped when nginx unloads it, just before leaks are listed.
        "--keep-debuginfo=yes",
        "--vgdb=no",
        "--gen-suppressions=all",
        f"--suppressions={SUPPRESSIONS}",
    ]


def let_workers_finish(master: int, seconds: float) -> None:
    """Hold still a master that was just sent SIGTERM. After 1.5 s it would kill workers in their leak check."""
    with suppress(procfs.Gone, ProcessLookupError):
        wait_until(lambda: procfs.status(master).awaits_signals, seconds)
        try:
            os.kill(master, signal.SIGSTOP)
            wait_until(lambda: not any(map(procfs.is_alive, procfs.children(master))), seconds, interval=0.01)
        finally:
            os.kill(master, signal.SIGCONT)
