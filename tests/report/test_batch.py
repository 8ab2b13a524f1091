"""The nested TAP, as the real prove reads it."""

import os
import re
import shutil

import pytest

from tests import support

pytestmark = support.needs("prove")
PASS = "echo 1..1; echo ok 1"


@pytest.fixture
def prove(tmp_path):
    def prove(drivers):
        for name, driver in drivers.items():
            support.write_scenario(tmp_path / "batch" / name, {"driver.sh": driver})
        (tmp_path / "batch.t").write_text(f"#!/bin/sh\nexec '{support.SCRIPTS}/proberlib' run -j2 batch\n")
        return support.command(shutil.which("prove"), "--norc", "--exec", "sh", "batch.t", cwd=tmp_path)

    return prove


def test_odd_names_and_bytes_pass(prove):
    noisy = r"printf 'TAP version 13\n1..2\nok 1\n\xff\0\rnot ok 9\n  ---\nok 2'; head -c 200000 /dev/zero | tr '\0' x"
    skips = "echo '1..0 # SKIP not here'"
    done = prove({"a\nnot ok 7": PASS, os.fsdecode(b"b\xff"): PASS, "c é": noisy, "d": skips})
    assert done.returncode == 0, done
    assert "Tests=4," in done.stdout


def test_a_bail_out_fails_its_own_scenario_and_a_name_excuses_nothing(prove):
    bails = "echo 'Bail out! no backend'; echo '  Bail out! nested'; exit 1"
    done = prove({"a": bails, "b # TODO": "exit 1", "c \\# TODO": "exit 1", "d": PASS})
    assert re.search(r"Tests: 4 Failed: 3\)\s+Failed tests:  1-3\n", done.stdout), done
    assert "Parse errors" not in done.stdout
