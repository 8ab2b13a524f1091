from xml.etree import ElementTree

from tests import support


def test_each_ending_has_its_element_and_odd_text_stays_text(run, tmp_path):
    drivers = {
        "a <&>\x01": r"printf '1..1\nok 1 ]]> \x1b[31m\xff\0\n'",
        "b": "echo 'not ok 1 - <leak>'; exit 3",
        "c": "echo '1..0 # SKIP no \"redis\"'",
        "d": "echo '1..0 # SKIP no redis'",
    }
    for name, driver in drivers.items():
        support.write_scenario(tmp_path / "suite" / name, {"driver.sh": driver})
    run("suite", "-j2", "--junit", "new/r.xml", "--no-skips", "--allow-skip", "c")

    suite = ElementTree.parse(tmp_path / "new" / "r.xml").find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "errors", "skipped")] == ["4", "2", "0", "1"]
    a, b, c, d = suite
    assert (a.get("name"), float(a.get("time")) > 0) == ("a <&>\\x01", True)
    assert "ok 1 ]]> \\x1b[31m\ufffd\\x00" in a.findtext("system-out")
    assert "exit code 3" in b.find("failure").get("message")
    assert "not ok 1 - <leak>" in b.findtext("failure")
    assert c.find("skipped").get("message") == 'no "redis"'
    assert d.find("failure").get("message") == "skipped but not allowlisted: no redis"


def test_a_timeout_is_a_failure(run_scenario, tmp_path):
    run_scenario({"driver.sh": "sleep 100"}, "--timeout", "0.5", "--junit", "r.xml")
    assert ElementTree.parse(tmp_path / "r.xml").find(".//failure").get("type") == "timeout"


def test_a_flood_of_output_is_cut_to_its_end(run_scenario, tmp_path):
    run_scenario({"driver.sh": "head -c 12000000 /dev/zero | tr '\\0' x; echo; echo the end"}, "--junit", "r.xml")
    assert (tmp_path / "r.xml").stat().st_size < 1 << 20
    assert "the end" in ElementTree.parse(tmp_path / "r.xml").findtext(".//system-out")


def test_the_file_is_red_until_the_run_is_over(run_scenario, tmp_path):
    assert run_scenario({"driver.sh": f"cp {tmp_path}/r.xml {tmp_path}/during.xml"}, "--junit", "r.xml").returncode == 0
    failures = [
        ElementTree.parse(tmp_path / name).find("testsuite").get("failures") for name in ("during.xml", "r.xml")
    ]
    assert failures == ["1", "0"]
