import argparse

import pytest

from proberlib.cli import flags
from proberlib.errors import UsageError
from proberlib.process.limits import Limits
from proberlib.settings import Settings
from tests.process.trees import MIB


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "setup.cfg"


def max_memory(*words):
    parser = argparse.ArgumentParser()
    flags.add_limits(parser)
    return Limits.of(Settings.resolve(vars(parser.parse_args(words)))).max_memory


def test_a_flag_beats_a_variable_which_beats_the_file(config, monkeypatch):
    assert max_memory() is None
    config.write_text("[proberlib]\nmax_memory = 1M\n")
    monkeypatch.setenv("PROBER_MAX_MEMORY", "")
    assert max_memory() == MIB
    monkeypatch.setenv("PROBER_MAX_MEMORY", "2M")
    assert max_memory() == 2 * MIB
    assert max_memory("--max-memory", "3M") == 3 * MIB


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf[proberlib]\r\n\r\nmax_memory\t=\t8M \r\n",
        b"[metadata]\nauthor = Ren\xe9\n[proberlib]\n  max-memory: 8M  # enough\n  timeout = 5\n",
        b"[proberlib]\nmax_memory =\n    8M",
    ],
)
def test_a_file_as_people_save_it(config, saved):
    config.write_bytes(saved)
    assert max_memory() == 8 * MIB


def test_a_percent_sign_is_text(config):
    config.write_text("[proberlib]\noutput = out/100%(x)s#1\n")
    assert str(Settings.resolve({}).output) == "out/100%(x)s#1"


def test_a_broken_file_that_is_not_for_us_is_ignored(config):
    config.write_text("not an ini file\n")
    assert max_memory() is None


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"[proberlib]\nmax_memory = lots\n", r"max_memory in \[proberlib\] of setup.cfg: 'lots' is not a size"),
        (b"[proberlib]\nmax_memory = 1M\nmax_memory = 2M\n", r"setup.cfg.*line 3.*already exists"),
        (b"[proberlib]\nmax_memory 1M\n", r"setup.cfg.*line 2"),
        (b"[proberlib]\noutput = x\n\tmax_memory = 1M\n", "after output is indented"),
        (b"[a]\nb = c\n [proberlib]\nmax_memory = 1M\n", r"\[proberlib\] is indented"),
        (b"[proberlib]\nmax_memroy = 1M\n", "max_memroy.*max_memory"),
        ("[proberlib]\nmax_memory = 1M\n".encode("utf-16"), "UTF-16"),
    ],
)
def test_a_limit_is_never_silently_lost(config, saved, message):
    config.write_bytes(saved)
    with pytest.raises(UsageError, match=message):
        max_memory()


def test_a_bad_value_names_its_origin(monkeypatch):
    with pytest.raises(UsageError, match=r"^--max-memory: .*at least 1M"):
        max_memory("--max-memory", "0")
    with pytest.raises(UsageError, match=r"^--max-memory needs a value"):
        max_memory("--max-memory", "")
    monkeypatch.setenv("PROBER_MEMORY_MECHANISM", "magic")
    with pytest.raises(UsageError, match=r"^PROBER_MEMORY_MECHANISM .*watchdog"):
        max_memory()


def test_a_list_comes_from_repeated_flags_or_commas_or_lines(config, monkeypatch):
    config.write_bytes(b"[proberlib]\r\naccept =\r\n\t3f9a1c  # known\r\n\r\n\tfoo_*, nginx\r\nlane = pr\r\n")
    assert (Settings.resolve({"accept": []}).accept, Settings.resolve({}).lane) == (("3f9a1c", "foo_*", "nginx"), "pr")
    monkeypatch.setenv("PROBER_ACCEPT", "a, b")
    assert Settings.resolve({}).accept == ("a", "b")
    assert Settings.resolve({"accept": ["c,d", "e"]}).accept == ("c", "d", "e")


def test_a_key_does_not_hide_in_a_list(config):
    config.write_text("[proberlib]\naccept = a\n  max_memory = 1M\n")
    with pytest.raises(UsageError, match="after accept is indented"):
        max_memory()


def test_a_value_is_resolved_once_and_a_bad_one_stops_only_its_users(config, monkeypatch):
    config.write_text("[proberlib]\njobs = 3\nlane = daily\n")
    settings = Settings.resolve({})
    assert settings.jobs == 3
    config.unlink()
    monkeypatch.setenv("PROBER_TIMEOUT", "5")
    assert (settings.jobs, settings.timeout, settings.replace(jobs=4).jobs, settings.jobs) == (3, None, 4, 3)
    with pytest.raises(UsageError, match=r"^lane in .* must be pr or weekly, not 'daily'"):
        _ = settings.lane


def test_python_callers_and_helpers_do_not_read_the_file(config):
    config.write_text("[proberlib]\ntunables = 0\n")
    assert (Settings.from_environment().tunables, Settings.resolve({}).tunables) == (True, False)
