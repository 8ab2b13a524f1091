import os
from dataclasses import replace

import pytest

from proberlib.errors import ProberError, UsageError
from proberlib.server.spec import ServerSpec
from proberlib.settings import Settings
from tests import support


@pytest.fixture
def objs(tmp_path):
    objs = tmp_path / ".build/nginx-1.31.3/objs"
    objs.mkdir(parents=True)
    (objs / "nginx").symlink_to(support.NGINX)
    (objs / "mine.so").write_bytes(b"..my_probe..")
    return objs


def resolve(objs, load=(), **settings):
    settings = {"ROOT": str(objs.parents[2]), "MODULE": "mine.so", "DIRECTIVE": "my_probe", **settings}
    variables = {f"PROBER_{name}": value for name, value in settings.items()}
    return ServerSpec.from_settings(Settings(variables, {"load": load}))


def test_a_dynamic_module_is_loaded_once(objs):
    spec = resolve(objs, load=[str(objs / "mine.so")])
    assert (spec.modules, spec.probe_module) == ([objs / "mine.so"], objs / "mine.so")
    assert not spec.sanitized


def test_a_directive_in_the_binary_makes_a_static_build(objs):
    spec = resolve(objs, MODULE="absent.so", DIRECTIVE="worker_connections")
    assert (spec.modules, spec.probe_module) == ([], objs / "nginx") and replace(spec, probe="any;").has_probe


def test_a_probe_needs_a_module_that_has_it(objs):
    spec = resolve(objs, load=[str(objs / "mine.so")], MODULE="")
    probes = (" my_probe zone;", "other_probe;", "")
    assert [replace(spec, probe=probe).has_probe for probe in probes] == [True, False, False]


def test_a_sanitized_module_makes_a_sanitized_build(objs):
    (objs / "mine.so").write_bytes(b"my_probe __asan_init")
    assert resolve(objs).sanitized


def test_a_stale_module_is_refused_unless_allowed(objs, tmp_path):
    source = tmp_path / "src/ngx_test_probe_pool.c"
    source.parent.mkdir()
    source.touch()
    os.utime(source, (0, 0))
    assert resolve(objs).modules
    os.utime(source, (2**32, 2**32))
    with pytest.raises(ProberError, match="is stale"):
        resolve(objs, ALLOW_STALE_SO="yes")
    assert resolve(objs, ALLOW_STALE_SO="1").modules


def test_what_is_missing_is_named(objs):
    with pytest.raises(ProberError, match="defines PROBER_DIRECTIVE, other_probe"):
        resolve(objs, DIRECTIVE="other_probe")
    with pytest.raises(ProberError, match=r"nor at .*absent\.so"):
        resolve(objs, MODULE="absent.so")
    with pytest.raises(UsageError, match=r"no module absent\.so in"):
        resolve(objs, load=["absent.so"])
