from contextlib import ExitStack

import pytest

from proberlib.upstream.fake import FakeUpstream


@pytest.fixture
def upstream():
    """upstream(*lines) starts a fake upstream with that script."""
    with ExitStack() as started:
        yield lambda *lines: started.enter_context(FakeUpstream("\n".join(lines)))
