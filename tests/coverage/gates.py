"""What these tests know of the module in tests/modules/gates."""

import re

from tests.modules import FOLDER

NAME = "ngx_http_gates_module.so"
SOURCE = FOLDER / "gates" / "gates.c"


def line_of(comment):
    [number] = [n for n, text in enumerate(SOURCE.read_text().splitlines(), 1) if f"/* {comment} */" in text]
    return number


def marks_in(tracefile):
    """For each line of gates.c that has code, whether it ran."""
    [record] = tracefile.read_text().split("end_of_record\n")[:-1]
    assert f"SF:{SOURCE}\n" in record
    return {int(line): count != "0" for line, count in re.findall(r"(?m)^DA:(\d+),(\d+)$", record)}
