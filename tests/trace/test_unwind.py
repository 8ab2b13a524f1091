"""The unwinder, on stacks that a small library takes of itself in this process. No nginx and no ptrace."""

import ctypes
import os
import struct
import subprocess

import pytest

from proberlib.trace import x86_64
from proberlib.trace.frames import function_of
from proberlib.trace.objects import Objects
from proberlib.trace.unwind import unwind
from tests import support

pytestmark = [support.needs("gcc"), pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs x86-64")]
SOURCE = """
#define _GNU_SOURCE
#include <alloca.h>
#include <signal.h>
#include <string.h>
#include <ucontext.h>

unsigned long registers[17], stack_size;
char stack[1 << 16];
static char *top;
static volatile int sink;

void capture(void) {
    static const int dwarf_order[] = {REG_RAX, REG_RDX, REG_RCX, REG_RBX, REG_RSI, REG_RDI, REG_RBP, REG_RSP,
        REG_R8, REG_R9, REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15, REG_RIP};
    static ucontext_t context;
    getcontext(&context);
    for (int i = 0; i < 17; i++) registers[i] = context.uc_mcontext.gregs[dwarf_order[i]];
    stack_size = top - (char *) registers[7];
    memcpy(stack, (char *) registers[7], stack_size);
}

void plain(int n) { volatile char local[200] = {0}; capture(); sink = local[n]; }
void variable_frame(int n) { volatile char *local = alloca(n + 100); local[0] = 0; plain(n); sink = local[0]; }
void recursive(int n) { if (n) recursive(n - 1); else capture(); sink = n; }
void handler(int signum) { capture(); sink = signum; }

void signalled(int n) {
    struct sigaction ours = {.sa_handler = handler}, theirs;
    sigaction(SIGUSR1, &ours, &theirs);
    raise(SIGUSR1);
    sigaction(SIGUSR1, &theirs, 0);
}

/* The copy of the stack ends just below the address to which this returns. */
void outermost(void (*function)(int), int n) { top = (char *) __builtin_dwarf_cfa() - 8; function(n); sink = n; }
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("unwind") / "stacks.so"
    flags = ["-shared", "-fPIC", "-O1", "-fno-inline", "-fomit-frame-pointer"]
    subprocess.run(["gcc", *flags, "-o", path, "-xc", "-"], input=SOURCE.encode(), check=True)
    return ctypes.CDLL(str(path))


def captured(library, function, argument=0):
    library.outermost(library[function], argument)
    size = ctypes.c_ulong.in_dll(library, "stack_size").value
    return list((ctypes.c_ulong * 17).in_dll(library, "registers")), (ctypes.c_char * size).in_dll(library, "stack").raw


def functions(registers, stack):
    places = unwind(Objects(os.getpid()), registers, stack)
    return [function_of(place) for place in places if not place.object.is_c_library]


@pytest.mark.parametrize(
    ("function", "between"),
    [("plain", []), ("variable_frame", ["plain"]), ("recursive", ["recursive"] * 3), ("signalled", ["handler"])],
)
def test_each_caller_is_found_without_frame_pointers(library, function, between):
    assert functions(*captured(library, function, 3)) == ["capture", *between, function, "outermost"]


def test_a_deep_stack_keeps_its_innermost_frames(library):
    assert functions(*captured(library, "recursive", 500)) == ["capture", *["recursive"] * 95]


@pytest.mark.parametrize("damage", [lambda stack: b"", lambda stack: b"\xa5" * len(stack)])
def test_a_stack_that_is_missing_or_overwritten_gives_no_false_caller(library, damage):
    registers, stack = captured(library, "plain")
    assert functions(registers, damage(stack)) == ["capture"]


def test_a_call_through_a_bad_pointer_starts_at_its_caller(library):
    registers, stack = captured(library, "plain")
    pushed = struct.pack("Q", registers[x86_64.DWARF_PC])
    registers[x86_64.DWARF_PC] = 0
    registers[x86_64.DWARF_SP] -= len(pushed)
    assert functions(registers, pushed + stack) == ["capture", "plain", "outermost"]


def test_a_return_address_just_past_a_function_belongs_to_that_function(library):
    """A call that never returns may be a function's last instruction."""
    registers, _ = captured(library, "plain")
    next_function = ctypes.cast(library.variable_frame, ctypes.c_void_p).value
    registers[x86_64.DWARF_PC] = 0
    assert functions(registers, struct.pack("Q", next_function)) == ["plain"]


@pytest.mark.parametrize(
    ("instruction", "copy"),
    [
        ("f30f1efa", "f30f1efa"),  # endbr64
        ("4157", "4157"),  # push %r15
        ("4881ec00010000", "4881ec00010000"),  # sub $0x100, %rsp
        ("488b442408", "488b442408"),  # mov 8(%rsp), %rax
        ("488d04fd00000000", "488d04fd00000000"),  # lea 0(,%rdi,8), %rax
        ("803d0020000007", "803d0010000007"),  # cmpb $7, 0x2000(%rip)
        ("66ff87c8040000", "66ff87c8040000"),  # incw 0x4c8(%rdi)
        ("66c705002000000100", "66c705001000000100"),  # movw $1, 0x2000(%rip)
    ],
)
def test_a_detour_runs_one_instruction_and_jumps_back(instruction, copy):
    code = bytes.fromhex(instruction).ljust(16, b"\x90")
    assert x86_64.detour(code, 0x1000) == bytes.fromhex(copy) + b"\xe9" + struct.pack("i", -0x1005)


@pytest.mark.parametrize("instruction", ["e900000000", "7405", "e800000000", "ff2510000000", "0f05", "06"])
def test_a_jump_a_call_or_no_instruction_has_no_detour(instruction):
    assert x86_64.detour(bytes.fromhex(instruction).ljust(16, b"\x90"), 0x1000) is None
