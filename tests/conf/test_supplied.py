from pathlib import Path

import pytest

from proberlib.conf.supplied import SuppliedFile, Views
from tests.conf.confs import parsed


@pytest.fixture
def site(tmp_path):
    """A real root with a link that leads out of it, the views of a conf that has it, and the folder of its view."""
    real, prefix = tmp_path / "real", tmp_path / "prefix"
    for folder in real / "www", real / "shared", prefix:
        folder.mkdir(parents=True)
    (real / "shared" / "old.txt").write_text("old")
    (real / "www" / "link").symlink_to("../shared")
    (real / "www" / "dangling").symlink_to("../shared/nothing")
    before = sorted(real.rglob("*"))
    conf = parsed(f"http {{ root {real}/www; }}")
    views = Views(conf, prefix)
    yield str(real / "www"), views, Path(next(conf.walk("root")).first)
    assert sorted(real.rglob("*")) == before
    assert (real / "shared" / "old.txt").read_text() == "old"


@pytest.mark.parametrize("name", ["new.txt", "link/new.txt", "link/deep/new.txt", "dangling", "dangling/new.txt"])
def test_a_file_is_added_and_taken_back_in_the_view_alone(site, name):
    root, views, view = site
    assert views.add(SuppliedFile(root, name))
    assert (view / name).is_file()
    views.take_back(SuppliedFile(root, name))
    assert not any((view / gone).exists() for gone in (name, "link/deep", "dangling"))
    assert (view / "link" / "old.txt").read_text() == "old"


@pytest.mark.parametrize("name", [".", "link", "link/old.txt", "link/old.txt/new.txt", "a\0b", "a" * 300])
def test_nothing_is_replaced(site, name):
    root, views, _ = site
    assert not views.add(SuppliedFile(root, name))


def test_a_path_that_leaves_the_view_names_no_file(site):
    root, views, view = site
    assert views.file_at(f"{view}//a/./b") == SuppliedFile(root, "a/b")
    assert views.file_at(f"{view}/../a") is views.file_at(f"{root}/a") is None


def test_a_dav_root_keeps_its_place(tmp_path):
    conf = parsed("http { server { location / { root /srv/dav; dav_methods PUT; } } }")
    Views(conf, tmp_path)
    assert next(conf.walk("root")).first == "/srv/dav"
