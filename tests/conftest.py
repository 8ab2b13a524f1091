import gc
import itertools
import os
import shutil
import signal
from contextlib import ExitStack

import pytest
from hypothesis.internal.conjecture import providers

import proberlib
from tests import support, warm

pytest_plugins = ["pytester", "tests.users"]

_FILES_TO_RUN_FIRST = (
    *("test_packaging.py", "test_halts.py", "test_leaks.py"),
    *("test_watch.py", "test_memory_gauges.py", "test_large_workers.py", "test_old_workers.py", "test_feeds.py"),
)
# With Python's default of 700, a hunt inside a test spends a fifteenth of its time in the collector.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000

gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
# A shell starts a background job with Ctrl-C ignored, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Hypothesis mixes in the literals of whichever of our modules are imported. A seeded test would then get other examples
# depending on the tests that ran before it. It has no setting for this.
providers.is_local_module_file = lambda path: False


def pytest_collection_modifyitems(items):
    """A long file that came last would run while the other cores had nothing to do."""
    items.sort(key=lambda item: item.path.name not in _FILES_TO_RUN_FIRST)


def pytest_collection_finish():
    """Each full garbage collection would walk all the collected tests again, and stall a test for up to a second."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _known_nginx(monkeypatch):
    """A developer's own PROBER_* settings must not decide a test."""
    for name in [name for name in os.environ if name.startswith("PROBER_") and name != "PROBER_TEST_NGINX"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PROBER_NGINX", str(support.NGINX))
    monkeypatch.setenv("PROBER_CACHE", str(support.ROOT / ".cache" / "test-builds"))


@pytest.fixture
def serve(tmp_path):
    """serve(location, ...) boots a real nginx; the keywords are those of `support.conf`.

    leaky=True loads the leaky module, as any location that mentions `leak` does; probe=True also makes it answer
    /__probe.
    """
    numbers = itertools.count()

    def start(location=support.OK, *, leaky=False, probe=False, load=(), env=None, tunables=True, **parts):
        text = support.conf(location, **parts)
        load = list(load) or ([support.LEAKY] if leaky or probe or "leak" in text.replace(str(tmp_path), "") else [])
        support.skip_if_modules_cannot_load(*load)
        path = tmp_path / f"nginx-{next(numbers)}.conf"
        path.write_text(text)
        env = {**(env or {}), **({"PROBER_PROBE": "leaky_probe;"} if probe else {})}
        return servers.enter_context(proberlib.Server.start(path, load=load, env=env, tunables=tunables))

    with ExitStack() as servers:
        yield start


@pytest.fixture
def run(tmp_path):
    """run(*arguments) is `proberlib run`, in a scratch folder."""

    def run(*arguments, env=None):
        done = warm.proberlib("run", *arguments, env=env, cwd=tmp_path)
        return support.Run(done.returncode, done.stdout, done.stderr, tmp_path / "prober.out")

    return run


@pytest.fixture
def run_scenario(tmp_path, run):
    """run_scenario({"driver.sh": ..., "a.rule": ..., "nginx.conf": support.conf(...)}, *flags) runs such a folder."""
    return lambda files, *flags, env=None: run(support.write_scenario(tmp_path / "case", files), *flags, env=env)


@pytest.fixture
def edited(tmp_path):
    """edited(name, file, old, new) is a copy of a bundled scenario with that one change."""

    def copy(name, file, old, new):
        folder = shutil.copytree(support.ROOT / "scenarios" / name, tmp_path / "edited")
        text = (folder / file).read_text()
        assert old in text
        (folder / file).write_text(text.replace(old, new))
        return folder

    return copy


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    return support.tls_parts(tmp_path_factory.mktemp("tls"))
