from contextlib import ExitStack

import pytest

import proberlib


@pytest.fixture
def upstream():
    """upstream(*lines) starts a fake upstream with that script."""
    with ExitStack() as started:
        yield lambda *lines: started.enter_context(proberlib.FakeUpstream("\n".join(lines)))
