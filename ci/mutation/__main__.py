"""Runs each target's own tests on each of its mutants, in a copy of the package. Exits 1 if one survives."""

import argparse
import itertools
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import proberlib
from mutation.mutants import mutants
from mutation.targets import TARGETS
from tests.support import ROOT

_versions = itertools.count(1)


def run_tests(copy, target, source, timeout):
    path = copy / "proberlib" / target.file
    path.write_text(source)
    # Python would reuse the byte code of a file with the same size and time.
    os.utime(path, (0, next(_versions)))
    # The test that caught the last mutant goes first, since it often catches the next one too.
    options = ["-x", "-q", "--failed-first", "--assert=plain", f"-ocache_dir={copy}/cache", f"--basetemp={copy}/tmp"]
    options += [f"-opythonpath={copy} {ROOT}", "-p", "pytest_timeout"]
    env = {**os.environ, "PYTHONPATH": str(copy), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    argv = [sys.executable, "-m", "pytest", *options, *(f"{ROOT}/tests/{tests}" for tests in target.tests)]
    return proberlib.run_bounded(argv, timeout=timeout, max_memory="2G", memory_mechanism="watchdog", env=env, cwd=copy)


def complaints(copy, target):
    source = (ROOT / "proberlib" / target.file).read_text()
    chosen = [mutant for mutant in mutants(source) if not target.functions or mutant.function in target.functions]
    names = [f"{mutant.function}: {mutant.edit}" for mutant in chosen]
    print(f"{target.file}: {len(chosen)} mutants", flush=True)
    gone = {*target.harmless, *target.functions} - {*names, *(mutant.function for mutant in chosen)}
    yield from (f"{target.file} no longer has `{name}`; update ci/mutation/targets.py" for name in sorted(gone))

    # Tests that fail anyway, or that do not load the copy, would prove nothing about a mutant.
    broken = run_tests(copy, target, "raise ImportError", None)
    intact = run_tests(copy, target, source, None)
    if intact.status != "passed" or broken.status == "passed":
        yield f"{target.file}: its tests must pass with it, and fail without it\n{intact.stdout}{intact.stderr}"
        return
    for mutant, name in zip(chosen, names, strict=True):
        if name in target.harmless:
            continue
        if run_tests(copy, target, mutant.source, 3 * intact.duration_s + 5).status == "passed":
            yield f"proberlib/{target.file}:{mutant.line}: survived: {name}"


def check(target):
    """Prints what is wrong, and returns whether all is well."""
    is_well = True
    with tempfile.TemporaryDirectory(prefix="mutants.") as folder:
        shutil.copytree(ROOT / "proberlib", Path(folder, "proberlib"))
        for complaint in complaints(Path(folder), target):
            print(complaint, flush=True)
            is_well = False
    return is_well


parser = argparse.ArgumentParser(prog="ci/mutate", description=__doc__)
parser.add_argument("files", metavar="FILE", nargs="*", help="some of the targets, such as oracles/slope.py (all)")
files = parser.parse_args().files
if unknown := set(files) - {target.file for target in TARGETS}:
    parser.error(f"{', '.join(unknown)} is not in ci/mutation/targets.py")

with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
    passed = list(pool.map(check, [target for target in TARGETS if not files or target.file in files]))
sys.exit(not all(passed))
