"""Words that several of these tests share."""

import pytest

from tests import support
from tests.confinement import harms

CONFINING_LEVELS = ("everything", "no-namespaces", "no-landlock")
at_each_level = pytest.mark.parametrize("level", CONFINING_LEVELS)
at_lesser_levels_weekly = pytest.mark.parametrize("level", support.weekly_except(CONFINING_LEVELS, "everything"))
UNCONFINED = "--allow-unisolated"
TEMPLATE = "127.0.0.1:@PORT@"
LOAD_LUA = [word for module in support.LUA["load"] for word in ("--load", module)]
LUA_PATH = support.LUA["http"]


def lua_that_harms(python, victims):
    """For the http block. It runs in the master, which has the most privileges."""
    harm = f'init_by_lua_block {{ os.execute("{python[-1]} -IS {harms.__file__} {victims.folder}") }}'
    # A hunt has a verdict only if its requests run the module too.
    return f"{LUA_PATH} {harm} log_by_lua_block {{ return }}"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
