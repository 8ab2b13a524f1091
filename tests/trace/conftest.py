import pytest

import proberlib
from tests import support


@pytest.fixture
def trace(serve):
    """trace(location, operation, ...) hunts briefly on a server of its own, and gives the report."""

    def trace(location, operation="get", *, ops=40, settle=100, **parts):
        report = proberlib.hunt(serve(location, **parts), operation, ops=ops, settle=settle, check=False)
        assert [trial.observation.untraced for trial in report.trials if trial.observation.untraced] == []
        return report

    return trace


def line_of(frame):
    """The text of the leaky module's line that a frame names."""
    assert frame.object == support.LEAKY.name, frame
    return (support.ROOT / "tests" / "leaky" / frame.file).read_text().splitlines()[frame.line - 1].strip()


def only_cause(report):
    assert (len(report.causes), report.unexplained) == (1, []), "\n".join(report.in_words())
    return report.causes[0]
