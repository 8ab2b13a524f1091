import argparse
import configparser
import importlib

import pytest

from proberlib.cli.main import COMMANDS
from tests import support


def console_scripts():
    config = configparser.ConfigParser()
    config.read(support.ROOT / "setup.cfg")
    return [line.split()[0] for line in config["options.entry_points"]["console_scripts"].strip().splitlines()]


@pytest.mark.parametrize(
    "command", [*(name for name in console_scripts() if name != "proberlib"), *(f"proberlib {c}" for c in COMMANDS)]
)
def test_help_gives_the_usage_and_the_exit_status(command):
    done = support.command(*command.split(), "--help")
    assert (done.returncode, done.stderr) == (0, "")
    assert f"usage: {command}" in done.stdout
    assert "exit status" in done.stdout.lower()


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_explained(name):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"proberlib.cli.{name}").add_arguments(parser)
    assert [action.option_strings for action in parser._actions if action.option_strings and not action.help] == []


def test_the_overview_lists_every_command():
    done = support.command("proberlib", "--help")
    assert done.returncode == 0
    assert [name for name in COMMANDS if f"    {name} " not in done.stdout] == []


@pytest.mark.parametrize("script", ["run-scenario.sh", "test-scenarios.sh", "valgrind-scenarios.sh"])
def test_the_old_command_lines_have_help(script):
    done = support.command(support.ROOT / "bin" / script, "--help")
    assert (done.returncode, "[FLAVOR] [VERSION]" in done.stdout) == (0, True)
