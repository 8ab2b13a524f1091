import json
from textwrap import dedent

import pytest

from tests import support, warm
from tests.suites.files import PLAIN, QUICK
from tests.users import skip_without_namespaces


@pytest.fixture(scope="module", autouse=True)
def _has_private_networks():
    skip_without_namespaces()


@pytest.fixture
def write(tmp_path):
    def write(*blocks, name="t/a.t", program=PLAIN):
        (path := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{dedent(program)}\n__DATA__\n\n{''.join(map(dedent, blocks))}" if blocks else dedent(program))
        return path

    return write


@pytest.fixture
def hunt(tmp_path):
    def hunt(*arguments, env=None):
        flags = ("--load", support.LEAKY, *QUICK, "--json", tmp_path / "r.json")
        done = warm.proberlib("hunt", *flags, *(arguments or ["t"]), cwd=tmp_path / "project", env=env)
        assert done.stdout, done.stderr
        done.report = json.loads((tmp_path / "r.json").read_text())
        done.rows = {row["name"]: row.get("reason", row["verdict"]) for row in done.report["blocks"]}
        done.verdicts = [row["verdict"] for row in done.report["blocks"]]
        return done

    return hunt
