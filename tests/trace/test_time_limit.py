"""With many modules, one traced reload can take longer than a trial may."""

from itertools import count
from types import SimpleNamespace

import proberlib
from proberlib.hunting.explain import traced_run
from tests import support
from tests.trace.conftest import only_cause


def test_a_leak_gets_its_stack_even_if_the_first_reload_uses_up_the_time(serve, monkeypatch):
    clock = count(step=40)
    monkeypatch.setattr(traced_run, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    report = proberlib.hunt(serve(http="leak_on_reload malloc;"), "reload", settle=100, max_seconds=30, check=False)
    assert only_cause(report).owner == support.LEAKY.name
