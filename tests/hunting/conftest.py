import json

import pytest

from tests import support


@pytest.fixture
def hunt(tmp_path):
    """hunt(*arguments) runs the command, and gives its result with the JSON report as `.report`."""

    def hunt(*arguments, env=None):
        done = support.command("proberlib", "hunt", *arguments, "--json", "report.json", env=env, cwd=tmp_path)
        done.report = json.loads((tmp_path / "report.json").read_text()) if done.stdout else None
        done.gauges = [finding["gauge"] for finding in done.report["findings"]] if done.report else None
        return done

    return hunt


@pytest.fixture
def hunt_leak(hunt):
    return lambda location, *arguments, **options: hunt(
        "--load", support.LEAKY, "--location", location, *arguments, **options
    )
