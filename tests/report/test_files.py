"""A report replaces only an earlier report, and no earlier report outlives a failed run."""

import os
import subprocess

import pytest

from proberlib.errors import UsageError
from proberlib.report.files import claim_reports
from tests import support, warm

HUNT = ("hunt", "--location", "return 204;", "--op", "get", "--ops", "20", "--settle", "40")
# The least of what version 0.1.0 wrote.
EARLIER = {
    "json": '{"version": 1, "verdict": "clean", "findings": [], "not_measured": {}, "operations": []}',
    "html": '<!doctype html>\n<html lang="en">\n<head>\n<title>proberlib watch: flat</title>',
    "junit": "<?xml version='1.0' encoding='utf-8'?>\n"
    '<testsuites><testsuite name="proberlib"><testcase classname="proberlib" name="get"/></testsuite></testsuites>',
    "sarif": '{"version": "2.1.0", "runs": [{"tool": {"driver": {"name": "proberlib"}}, "results": []}]}',
    "outcomes": '{"version": 1, "outcomes": [{"name": "a", "status": "passed"}], "summary": {"passed": 1}}',
}
FOREIGN = [
    *("use Test::Nginx::Socket;", "\n", "[1]", '{"version": 1}', '{"runs": []}', '{"runs": 1}', "[" * 100_000),
    EARLIER["junit"].replace('classname="proberlib"', 'classname="tests.a"'),
    EARLIER["sarif"].replace("proberlib", "CodeQL"),
    EARLIER["html"].replace("watch", "notes"),
    EARLIER["json"] + "\nmy notes",
]
ALL_FLAGS = [word for name in ("json", "html", "junit", "sarif") for word in (f"--{name}", name)]


@pytest.mark.parametrize("name", EARLIER)
def test_only_an_empty_file_or_a_report_of_the_same_format_is_replaced(tmp_path, name):
    file, link = tmp_path / "file", tmp_path / "link"
    link.symlink_to(file)
    for text in [*FOREIGN, *(text for other, text in EARLIER.items() if other != name)]:
        file.write_text(text)
        with pytest.raises(UsageError, match="will not overwrite"):
            claim_reports({name: link})
        assert file.read_text() == text
    for text in (EARLIER[name], ""):
        file.write_text(text)
        claim_reports({name: link})
        assert (file.read_text(), link.is_symlink()) == ("", True)


def test_two_reports_may_share_a_device_but_not_a_file(tmp_path):
    (tmp_path / "null").symlink_to(os.devnull)
    claim_reports({"json": tmp_path / "null", "html": tmp_path / "null"})
    with pytest.raises(UsageError, match="--json and --html both name"):
        claim_reports({"json": tmp_path / "a", "html": tmp_path / "b/../a"})


def test_what_a_hunt_writes_today_is_recognised_and_does_not_outlive_a_bad_flag(tmp_path):
    assert warm.proberlib(*HUNT, *ALL_FLAGS, cwd=tmp_path).returncode == 0
    assert warm.proberlib(*HUNT, *ALL_FLAGS, "--help", cwd=tmp_path).returncode == 0
    assert [path.stat().st_size > 0 for path in tmp_path.iterdir()] == [True] * 4
    assert warm.proberlib(*HUNT, "--ops", *ALL_FLAGS, "-host", cwd=tmp_path).returncode == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == [""] * 4


@pytest.mark.parametrize(
    ("words", "env", "withdrawn"),
    [
        ("watch 1 --for never --json=json --html html", {}, {"json", "html"}),
        ("run missing --output .", {"PROBER_JUNIT": "junit"}, {"junit", "outcomes"}),
        ("bound -v --timeout never --output . true", {}, {"outcomes"}),
        ("bound true --output .", {}, set()),
    ],
)
def test_no_earlier_report_outlives_a_run_that_fails(tmp_path, words, env, withdrawn):
    paths = {name: tmp_path / name for name in EARLIER} | {"outcomes": tmp_path / "outcomes.json"}
    for name, path in paths.items():
        path.write_text(EARLIER[name])
    warm.proberlib(*words.split(), env=env, cwd=tmp_path)
    assert {name for name, path in paths.items() if not (path.exists() and path.read_text())} == withdrawn


@pytest.mark.parametrize(
    "words",
    ["hunt --json outcomes.json --location x", "run a --junit outcomes.json", "run a --output .", "bound --output . x"],
)
def test_a_file_of_the_users_is_refused_before_the_run(tmp_path, words):
    support.write_scenario(tmp_path / "a", {"driver.sh": "echo ok"})
    (tmp_path / "outcomes.json").write_text("mine")
    done = warm.proberlib(*words.split(), cwd=tmp_path)
    assert (done.stdout, (tmp_path / "outcomes.json").read_text()) == ("", "mine")
    assert done.returncode in (2, 125) and "will not overwrite outcomes.json" in done.stderr


def test_a_report_to_stdout_comes_once_and_erases_nothing(tmp_path):
    support.write_scenario(tmp_path / "a", {"driver.sh": "echo ok"})
    log = tmp_path / "log"
    log.write_text("earlier\n")
    with log.open("a") as stdout:
        words = [support.SCRIPTS / "proberlib", "run", "a", "--junit", "/dev/stdout"]
        subprocess.run(words, cwd=tmp_path, stdout=stdout, check=True)
    assert log.read_text().startswith("earlier\nok\n<?xml") and log.read_text().count("<testsuites>") == 1
