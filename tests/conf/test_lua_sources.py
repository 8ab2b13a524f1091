"""The lasting name of a line in a block of Lua, of which a cause's id is made."""

from itertools import count

import pytest

from proberlib.conf.copies import CONF, Copies
from proberlib.conf.lua_sources import LuaSources
from proberlib.conf.reader import read_conf

SERVER = "server {{ server_name {name};\nlocation {path} {{\ncontent_by_lua_block {{\n{code}\n}}\n}}\n}}\n"


def server(code="take(1)", path="/a", name="a.example"):
    return SERVER.format(code=code, path=path, name=name)


@pytest.fixture
def find(tmp_path):
    """find(text, chunk, line) copies a conf with that http block to a new prefix, and looks up the line there."""
    numbers = count()

    def find(text, chunk, line=2):
        folder = tmp_path / str(next(numbers))
        (folder / "prefix" / CONF).parent.mkdir(parents=True)
        (folder / "my.conf").write_text(f"http {{\n{text}}}\n")
        copies = Copies(read_conf(folder / "my.conf"), folder / "prefix", pads_lua=True)
        return LuaSources(copies, folder, [], {}).find(chunk, line, 0)

    return find


def test_it_outlasts_edits_before_the_block_and_within_it(find):
    before = find(server(), "content_by_lua(nginx.conf:4)")
    after = find(server(name="b.example") + server("local a\n\n    take( 1 )"), "content_by_lua(nginx.conf:11)", 4)
    assert (before.line, after.line, after.lasting_name) == (5, 14, before.lasting_name)


def test_no_two_blocks_or_lines_share_one(find):
    alone = [server(), server("take(2)"), server(path="/a.php"), server(path="/a.html"), server(name="b.example")]
    found = [find(text, "content_by_lua(nginx.conf:4)") for text in alone]
    found.append(find(server() + server(), "content_by_lua(nginx.conf:11)"))
    found.append(find(server("take(1)\ntake(1)\ntake(1)"), "content_by_lua(nginx.conf:4)", 4))
    assert len({one.lasting_name for one in found}) == 7


@pytest.mark.parametrize("chunk", ["content_by_lua(nginx.conf:6)", "content_by_lua(...inx.conf:4)", "content_by_lua"])
def test_each_way_of_naming_a_block_leads_to_it(find, chunk):
    found = find(server(), chunk)
    assert (found.file.endswith("/my.conf"), found.line) == (True, 5)


def test_a_block_that_is_not_in_the_conf_keeps_the_name_that_lua_gave_it(find):
    assert find(server(), "log_by_lua(nginx.conf:4)")[:2] == ("log_by_lua(nginx.conf:4)", 2)
