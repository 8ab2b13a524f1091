"""Our own readers of ELF, DWARF and call frames: they agree with pyelftools, and damage costs only the answer."""

import random
import subprocess
from contextlib import suppress
from types import SimpleNamespace

import pytest
from elftools.dwarf.callframe import FDE
from elftools.elf.elffile import ELFFile

from proberlib.probe import symbols
from proberlib.probe.directives import directives_of
from proberlib.probe.elf import BadElf, open_elf
from proberlib.trace import unwind
from proberlib.trace.call_frames import CallFrames, FrameRow, FrameRule, SavedIn
from proberlib.trace.code_reader import read_code_map
from proberlib.trace.dwarf import dwarf_of
from proberlib.trace.dwarf_cursor import DwarfCursor
from proberlib.trace.dwarf_line_table import LineTable
from proberlib.trace.lines import lines_at
from proberlib.trace.stack import Untraceable
from tests import support

pytestmark = support.needs("gcc")
SOURCE = """void *malloc(unsigned long), use(char *);
void *volatile kept;
static inline __attribute__((always_inline)) void inner(int n) {
    kept = malloc(n);
}
void outer(int n) {
    for (int i = 0; i < n; i++) inner(i);
}
void realigned(int n) {
    char sized[n], aligned[64] __attribute__((aligned(64)));
    use(sized), use(aligned);
}
"""


def built(folder, *flags):
    (folder / "a.c").write_text(SOURCE)
    # The folder's name is chance, and must not decide which bytes get damaged.
    flags = (*flags, f"-fdebug-prefix-map={folder}=/build")
    subprocess.run(["gcc", "-O2", "-g", "-shared", "-fPIC", *flags, "a.c", "-o", "a.so"], cwd=folder, check=True)
    return folder / "a.so"


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    return built(tmp_path_factory.mktemp("readers"))


@pytest.mark.parametrize(
    ("stored", "unsigned", "signed"),
    [(b"\x02", 2, 2), (b"\x7e", 126, -2), (b"\xff\x00", 127, 127), (b"\x80\x7f", 16256, -128)],
)
def test_numbers_of_any_length(stored, unsigned, signed):
    assert (DwarfCursor(stored).unsigned(), DwarfCursor(stored).signed()) == (unsigned, signed)


def test_the_rows_of_a_line_table_are_those_of_pyelftools(module):
    with module.open("rb") as file:
        info = ELFFile(file).get_dwarf_info()
        states = [entry.state for entry in info.line_program_for_CU(next(info.iter_CUs())).get_entries()]
    theirs = [(one.address, one.file, one.line, one.is_stmt) for one in states if one and not one.end_sequence]
    [unit] = dwarf_of(str(module)).units
    assert len(theirs) > 5
    assert [row for sequence in LineTable(unit).sequences for row in sequence.rows] == theirs


def test_and_so_are_the_rules_of_each_call_frame(module):
    ours, places = CallFrames(str(module)), set()
    with module.open("rb") as file:
        entries = [entry for entry in ELFFile(file).get_dwarf_info().EH_CFI_entries() if isinstance(entry, FDE)]
    for theirs in (row for entry in entries for row in entry.get_decoded().table):
        row, frame = ours.row_at(theirs["pc"]), theirs["cfa"]
        if frame.expr:
            assert row.frame.expression == bytes(frame.expr)
        else:
            assert row.frame == (frame.reg, frame.offset, b"")
        saved = {register: rule.arg for register, rule in theirs.items() if isinstance(register, int)}
        assert {register: list(rule.expression) or rule.number for register, rule in row.saved.items()} == saved
        places |= {rule.place for rule in row.saved.values()}
    assert places == {SavedIn.FRAME, SavedIn.MEMORY}


@pytest.mark.parametrize("flags", ["-gdwarf-2", "-gdwarf-4", "-gdwarf64", "-flto"])
def test_each_format_gives_the_same_functions_and_lines(tmp_path, module, flags):
    def summary(path):
        code = read_code_map(str(path))
        return {(one.name, one.declared.number) for one in code.functions}, {line.number for line in code.lines}

    assert summary(module)[0] == {("inner", 3), ("outer", 6), ("realigned", 9)}
    assert summary(built(tmp_path, flags)) == summary(module)


def lines_of(path, function):
    offset = symbols.exported(str(path), (function,))[function]
    return [(line.function, line.file, line.line) for line in lines_at(str(path), offset)]


@pytest.mark.parametrize("flags", ["-gdwarf-2 -gstrict-dwarf", "-gdwarf64"])
def test_a_unit_in_several_sections_has_lines(tmp_path, flags):
    assert lines_of(built(tmp_path, "-ffunction-sections", *flags.split()), "realigned") == [("realigned", "a.c", 9)]


def test_a_unit_that_cannot_be_read_costs_only_its_own_lines(tmp_path):
    (tmp_path / "first.c").write_text("void first(void) {}\n")
    path = built(tmp_path, "first.c")
    assert lines_of(path, "first") == [("first", "first.c", 1)]
    with open_elf(str(path)) as elf:
        version_at = elf.sections[".debug_info"].offset + 4
    contents = bytearray(path.read_bytes())
    contents[version_at] = 99
    (newer := tmp_path / "newer.so").write_bytes(contents)
    assert lines_of(newer, "first") == []
    assert lines_of(newer, "realigned") == [("realigned", "a.c", 9)]


@pytest.mark.parametrize("contents", [b"", b"\x7fELF\x01\x01" + bytes(99), b"#!/bin/sh\n" * 20])
def test_a_file_of_another_kind_exports_nothing(tmp_path, contents):
    (path := tmp_path / "other").write_bytes(contents)
    assert symbols.exported(str(path), ("outer",)) == {}
    with pytest.raises(BadElf), open_elf(str(path)):
        pass


def test_a_damaged_expression_ends_the_stack(monkeypatch):
    endless = FrameRow(FrameRule(0, 0, expression=b"\x77" + b"\x80" * 30), {})
    monkeypatch.setattr(unwind, "_row_at", lambda place: endless)
    holder = SimpleNamespace(start=0)
    objects = SimpleNamespace(at=lambda address: holder)
    assert unwind.unwind(objects, [8] * 17, b"") == (unwind.Place(holder, 8),)


def test_damage_anywhere_is_no_internal_error(tmp_path, module):
    whole, chance = module.read_bytes(), random.Random(1)
    inside = symbols.exported(str(module), ("outer",))["outer"] + 20
    used = [offset for offset, byte in enumerate(whole) if byte]
    assert lines_at(str(module), inside)
    refused = 0
    for number in range(100):
        damaged = bytearray(whole)
        for offset in chance.sample(used, 8):
            damaged[offset + chance.randrange(-1, 1)] = chance.choice([0, 0x80, 0xFF, chance.randrange(256)])
        (copy := tmp_path / f"{number}.so").write_bytes(damaged)
        path = str(copy)
        lines_at(path, inside), directives_of(path), symbols.function_at(path, inside)
        with suppress(OSError):
            CallFrames(path).row_at(inside)
        try:
            read_code_map(path)
        except Untraceable:
            refused += 1
    assert 0 < refused < 100
