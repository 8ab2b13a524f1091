"""Where names and lines come from, and what is said without them."""

import re
import shutil
import subprocess

import pytest
from elftools.elf.elffile import ELFFile

import proberlib
from proberlib.report.notes import notes
from proberlib.trace import dwarf, lines
from tests import support
from tests.trace.conftest import line_of, only_cause

pytestmark = support.needs("objcopy")


def objcopy(*arguments):
    subprocess.run(["objcopy", *arguments], check=True)


@pytest.fixture
def module(tmp_path):
    """A copy of the leaky module. Its debug information is also in `leaky.debug` beside it."""
    objcopy("--only-keep-debug", "--compress-debug-sections", support.LEAKY, tmp_path / "leaky.debug")
    return tmp_path / shutil.copy(support.LEAKY, tmp_path)


def innermost(trace, module):
    report = trace("leak inlined;", load=[module])
    has_advice = any(note.startswith(f"No lines: {module.name} has no debug information") for note in notes(report))
    frame = only_cause(report).stack[0]
    assert has_advice == (frame.line is None)
    return frame


@pytest.mark.parametrize("folder", [".", ".debug"])
def test_a_debug_file_is_found_by_its_link(trace, module, folder):
    (module.parent / folder).mkdir(exist_ok=True)
    debug = module.with_name("leaky.debug").rename(module.parent / folder / "leaky.debug")
    objcopy("--strip-all", f"--add-gnu-debuglink={debug}", module)
    assert line_of(innermost(trace, module)) == "leaky_last = malloc(size);"


def test_a_debug_file_is_found_by_the_build_id(trace, module, monkeypatch):
    with module.open("rb") as file:
        build_id = next(ELFFile(file).get_section_by_name(".note.gnu.build-id").iter_notes())["n_desc"]
    (folder := module.parent / ".build-id" / build_id[:2]).mkdir(parents=True)
    module.with_name("leaky.debug").rename(folder / f"{build_id[2:]}.debug")
    monkeypatch.setattr(dwarf, "DEBUG_ROOT", module.parent)
    objcopy("--strip-all", module)
    assert line_of(innermost(trace, module)) == "leaky_last = malloc(size);"


def test_without_dwarf_the_function_is_named(trace, module):
    objcopy("--strip-debug", module)
    frame = innermost(trace, module)
    assert (frame.function, frame.line) == ("leaky_plant_inlined", None)


def test_with_only_a_stale_debug_file_the_offset_is_given_and_addr2line_agrees(trace, module):
    debug = module.with_name("leaky.debug")
    objcopy("--strip-all", f"--add-gnu-debuglink={debug}", module)
    debug.write_bytes(debug.read_bytes() + b"\0")
    frame = innermost(trace, module)
    assert (frame.function, frame.line) == (None, None)
    assert addr2line(support.LEAKY, [frame.offset])[0][0][0] == "leaky_inlined_helper"


def test_damaged_dwarf_costs_only_the_lines(trace, module):
    module.with_name("junk").write_bytes(bytes(range(256)) * 8)
    objcopy(f"--update-section=.debug_info={module.with_name('junk')}", module)
    assert innermost(trace, module).function == "leaky_plant_inlined"


def addr2line(path, offsets):
    """For each offset, its functions and lines, innermost first."""
    said = subprocess.check_output(["addr2line", "-afise", path, *map(hex, offsets)], text=True)
    # It loses the file's name in a build with -flto.
    said = said.replace("<artificial>", "nested.c")
    return [re.findall(r"^(\S+)\n(\S+):(\d+)", part, re.MULTILINE) for part in re.split(r"0x\w+\n", said)[1:]]


NESTED = """
#include <stdlib.h>
void *volatile kept;
static inline void innermost(int n) { if (n > 3) kept = malloc(n); }
static inline void middle(int n) { for (int i = 0; i < n; i++) { int twice = 2 * i; innermost(twice); } }
void outer(int n) {
    middle(n);
    if (__builtin_expect(n == 99, 0)) abort();
    middle(n / 2);
}
""".replace("{ ", "{\n")


@pytest.mark.parametrize("flags", ["-O2 -gdwarf-4", "-O2 -gdwarf-5", "-O2 -g -flto", "-O2 -g -gz", "-O0 -g", "-O2 -g1"])
def test_lines_agree_with_addr2line(tmp_path, flags):
    (tmp_path / "nested.c").write_text(NESTED)
    subprocess.run(["gcc", "-shared", "-fPIC", *flags.split(), "nested.c", "-o", "n.so"], check=True, cwd=tmp_path)
    code = subprocess.check_output(["objdump", "-d", tmp_path / "n.so"], text=True)
    calls = [int(at, 16) for at in re.findall(r"(\w+):.*call.*<(?:malloc|abort)@plt>", code)]
    ours = [[(f.function, f.file, str(f.line)) for f in lines.lines_at(str(tmp_path / "n.so"), at)] for at in calls]
    assert len(calls) > 1
    assert ours == addr2line(tmp_path / "n.so", calls)


def test_no_program_is_needed_at_run_time(serve, monkeypatch):
    server = serve("leak inlined;")
    monkeypatch.setenv("PATH", "/nonexistent")
    cause = only_cause(proberlib.hunt(server, ops=40, settle=100, check=False))
    assert line_of(cause.stack[0]) == "leaky_last = malloc(size);"
