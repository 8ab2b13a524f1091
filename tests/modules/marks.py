"""A planted bug's line ends in a comment in capitals, so that a test need not know its number."""

import re

from tests.modules import FOLDER


def blamed_marks(report, name):
    """For each cause, the mark on the first of its lines that is in that module. An unmarked line stands for itself."""
    lines, marks = (FOLDER / name / f"{name}.c").read_text().splitlines(), []
    for cause in report["causes"]:
        own = [lines[frame["line"] - 1] for frame in cause["stack"] if frame.get("file") == f"{name}.c"]
        marks.append(re.sub(r".*/\* ([A-Z ]+) \*/", r"\1", own[0]) if own else None)
    return marks
