"""The same names and lines, whichever compiler wrote the debug information and however it was packed."""

import os
import re
import shutil
import subprocess

import pytest

from proberlib.trace.cxx_names import readable
from proberlib.trace.frames import describe
from proberlib.trace.objects import Object
from proberlib.trace.unwind import Place
from tests import support
from tests.verdict.made_up import decided, leaking

pytestmark = support.needs("objdump")
C = """#include <stdlib.h>
void *volatile kept;
static inline __attribute__((always_inline)) void inner(int n) {
    kept = malloc(n);
}
void outer(int n) {
    inner(n);
}
"""
CXX = """#include <cstdlib>
void *volatile kept;
#define APART __attribute__((noinline))
namespace shop {
struct Cart { int n; void add(int k); inline __attribute__((always_inline)) void grow(int k) { kept = malloc(k); } };
template <class T> APART T twice(T k) { kept = malloc(k); return 2 * k; }
APART void Cart::add(int k) {
    grow(k);
    n += twice(k);
}
}
extern "C" void entry(shop::Cart *cart, int k) { cart->add(k); }
"""
INLINED = [[("inner", "a.c", 4), ("outer", "a.c", 7)]]


def run(folder, command):
    name, *arguments = command.split()
    program = shutil.which(name) or shutil.which(name, path=support.DEBS / "usr" / "bin")
    if not program:
        pytest.skip(f"{name} is not installed")
    subprocess.run([program, *arguments], cwd=folder, env=os.environ | support.WITH_LIBRARIES, check=True)


def stacks_at_malloc(path):
    code = subprocess.check_output(["objdump", "-d", path], text=True)
    calls = [int(at, 16) for at in re.findall(r"(\w+):.*call.*<malloc@plt>", code)]
    return [describe([Place(Object(str(path), 0, is_executable=False), at)]) for at in calls]


def lines_at_malloc(path):
    return sorted([(frame.function, frame.file, frame.line) for frame in stack] for stack in stacks_at_malloc(path))


@pytest.fixture
def build(tmp_path):
    (tmp_path / "a.c").write_text(C)
    (tmp_path / "a.cpp").write_text(CXX)

    def build(command, name="a.so"):
        run(tmp_path, f"{command} -O2 -shared -fPIC -o {name}")
        return tmp_path / name

    return build


@pytest.mark.parametrize(
    "compiler", ["clang -gdwarf-4", "clang -gdwarf-5", "gcc -g -Wl,--compress-debug-sections=zlib"]
)
def test_inlined_functions_are_named(build, compiler):
    assert lines_at_malloc(build(f"{compiler} a.c")) == INLINED


def test_and_so_they_are_in_a_debug_file_that_zstd_has_compressed(build, tmp_path):
    module = build("gcc -g a.c")
    if "zstd" not in subprocess.check_output(["objcopy", "--help"], text=True):
        pytest.skip("this objcopy cannot write zstd")
    run(tmp_path, "objcopy --only-keep-debug --compress-debug-sections=zstd a.so a.debug")
    run(tmp_path, "objcopy --strip-all --add-gnu-debuglink=a.debug a.so")
    assert lines_at_malloc(module) == INLINED


@pytest.mark.parametrize("is_of_this_build", [True, False])
@pytest.mark.parametrize("dwz", ["dwz", "dwz --dwarf-5"])
def test_names_come_from_the_supplement_unless_it_is_of_another_build(build, tmp_path, dwz, is_of_this_build):
    module, _ = build("gcc -g a.c"), build("gcc -g a.c", "b.so")
    run(tmp_path, f"{dwz} -m common.debug a.so b.so")
    if is_of_this_build:
        assert lines_at_malloc(module) == INLINED
        return
    (tmp_path / "a.c").write_text(C.replace("inner", "other"))
    build("gcc -g a.c", "c.so"), build("gcc -g a.c", "d.so")
    run(tmp_path, f"{dwz} -m common.debug c.so d.so")
    assert lines_at_malloc(module) == [[(None, "a.c", 4), ("outer", "a.c", 7)]]


def test_split_dwarf_gives_the_line_and_the_function_that_holds_it(build):
    assert lines_at_malloc(build("gcc -g -gsplit-dwarf a.c")) == [[("outer", "a.c", 4)]]


@pytest.mark.parametrize("compiler", ["g++ -g", "g++ -g -flto", "clang++ -g"])
def test_cxx_functions_have_their_full_names(build, compiler):
    assert lines_at_malloc(build(f"{compiler} a.cpp")) == [
        [("shop::Cart::grow", "a.cpp", 5), ("shop::Cart::add", "a.cpp", 8)],
        [("shop::twice", "a.cpp", 6)],
    ]


def test_and_so_they_have_from_their_symbols_alone(build):
    assert lines_at_malloc(build("g++ a.cpp")) == [[("shop::Cart::add", None, None)], [("shop::twice", None, None)]]


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("_Znwm", "operator new"),
        ("_ZN1altERKNS_1BES2_", "a::operator<"),
        ("_ZN12_GLOBAL__N_16hiddenEi", "hidden"),
        ("_ZN4shop4nameB5cxx11Ev", "shop::name"),
        ("_ZZN4shop4Cart3addEiENKUliE_clEi", "shop::Cart::add::{lambda#1}::operator()"),
        ("_ZNKSt6vectorIiSaIiEE4sizeEv", "std::vector::size"),
        ("_Zebra", "_Zebra"),
        ("i", "i"),
    ],
)
def test_a_mangled_name_is_made_readable(symbol, name):
    assert readable(symbol) == name


@pytest.mark.parametrize(("compiler", "name"), [("g++ -g", "add"), ("g++", "_ZN4shop4Cart3addEi")])
def test_ids_and_accepted_names_are_made_of_the_name_in_the_file(build, compiler, name):
    (frame,) = [stack[-1] for stack in stacks_at_malloc(build(f"{compiler} a.cpp")) if "add" in stack[-1].function]
    (cause,) = decided(leaking((frame,)), accept=[name]).causes
    (undecoded,) = decided(leaking((frame._replace(function=name, lasting_name=""),))).causes
    assert (cause.id, cause.accepted) == (undecoded.id, True)
