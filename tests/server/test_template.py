from pathlib import Path

import pytest

from proberlib.errors import UsageError
from proberlib.probe.document import STUB_DIRECTIVES
from proberlib.server import template


def render(text, prefix="/p", **settings):
    settings = {f"PROBER_{name}": value for name, value in settings.items()}
    return template.render(text, settings, objs=Path("/b/objs"), port=81, prefix=Path(prefix))


def test_every_placeholder():
    text = "@LOAD@|@BUILD_OBJS@|@PORT@|@PREFIX@|@PROBE@|@PROBE_ZONE@|@BACKEND_PORT@|@OTHER@"
    assert (
        render(text, LOAD="l;", PROBE="p;", PROBE_ZONE="z;", BACKEND_PORT="82") == "l;|/b/objs|81|/p|p;|z;|82|@OTHER@"
    )
    assert render(text) == f"|/b/objs|81|/p|{STUB_DIRECTIVES}|||@OTHER@"


def test_values_go_in_literally_in_order_and_once_on_each_line():
    assert render("@PROBE@", PROBE=r'& \1 # "q";') == r'& \1 # "q";'
    assert render("@PROBE@", PROBE="@PORT@ @BACKEND_PORT@", BACKEND_PORT="82") == "@PORT@ 82"
    assert render("@PORT@ @PORT@\n# @PORT@") == "81 @PORT@\n# 81"


def test_a_path_with_a_blank_stays_one_word():
    text = "listen unix:@PREFIX@/s;\nroot '@PREFIX@';\n# it's @PREFIX@\n@PROBER_HTTP@"
    expected = 'listen "unix:/a b/s";\nroot \'/a b\';\n# it\'s /a b\nroot "/a b";'
    assert render(text, "/a b", HTTP="root @PREFIX@;") == expected


def test_directives_from_flags_may_hold_placeholders_and_comments():
    text = "# @PROBER_LOCATION@ goes below\n{ @PROBER_LOCATION@ }"
    assert render(text, LOCATION="a @PORT@ @PORT@; # why") == "# @PROBER_LOCATION@ goes below\n{ a 81 81; # why\n }"


@pytest.mark.parametrize("name", ["LOCATION", "HTTP"])
def test_directives_with_nowhere_to_go_are_refused(name):
    with pytest.raises(UsageError, match=f"--{name.lower()} would go untested"):
        render(f"# @PROBER_{name}@", **{name: "foo on;"})
