import os

import pytest

from proberlib.errors import ProberError
from proberlib.probe import procfs
from proberlib.server import binary
from proberlib.server.binary import find_nginx, nginx_at
from proberlib.settings import Settings
from proberlib.waiting import wait_until
from tests import support


def test_a_flag_beats_the_variable_which_beats_the_build_which_beats_the_path(tmp_path):
    places = [tmp_path / folder / "nginx" for folder in ("flag", "variable", "build/objs", "path")]
    for place in places:
        place.parent.mkdir(parents=True)
        place.symlink_to(support.NGINX)
    variables = {"PROBER_NGINX": str(places[1]), "PROBER_BUILD": f"{tmp_path}/build", "PATH": f"{tmp_path}/path"}
    found = [find_nginx(Settings(variables, {"nginx": places[0]})).path]
    for name in list(variables):
        found.append(find_nginx(Settings(variables)).path)
        del variables[name]
    assert found == places


def test_angie_is_known_by_its_banner_and_its_name(tmp_path):
    angie = tmp_path / "objs/angie"
    angie.parent.mkdir()
    banner = "Angie version: Angie/1.12.0\nnginx version: nginx/1.29.3\n"
    banner += "configure arguments: --with-cc-opt='-g --x' --pid-path=/p"
    angie.write_text(f'#!/bin/sh\necho "{banner}" >&2')
    angie.chmod(0o755)
    found = find_nginx(Settings({"PROBER_BUILD": str(tmp_path)}))
    assert (found.path, found.flavor, found.version) == (angie, "angie", "1.12.0") and found.is_at_least(1, 19, 5)
    assert found.configured == {"with-cc-opt": "-g --x", "pid-path": "/p"}


@pytest.mark.parametrize(
    ("content", "mode", "message"),
    [
        ("", 0o644, "no executable server binary"),
        ("#!/bin/sh\necho hi", 0o755, "is not an nginx"),
        ("#!/absent", 0o755, "cannot run"),
    ],
)
def test_what_is_not_an_nginx(tmp_path, content, mode, message):
    (tmp_path / "nginx").write_text(content)
    (tmp_path / "nginx").chmod(mode)
    with pytest.raises(ProberError, match=message):
        nginx_at(tmp_path / "nginx")


def test_a_binary_that_never_tells_its_version_is_given_up_and_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(binary, "_VERSION_SECONDS", 1)
    (tmp_path / "nginx").write_text("#!/bin/sh\nexec sleep 60")
    (tmp_path / "nginx").chmod(0o755)
    earlier = set(procfs.children(os.getpid()))
    with pytest.raises(ProberError, match="timed out"):
        nginx_at(tmp_path / "nginx")
    assert wait_until(lambda: not any(map(procfs.is_alive, set(procfs.children(os.getpid())) - earlier)), 10)
