"""Generates confs as people lay them out, together with what they say."""

from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st

from proberlib.conf.reader import read_conf

seeded = settings(derandomize=True, max_examples=80, deadline=None, database=None)

_GAPS = st.sampled_from([" ", "\t", "\n", "\n\n    ", " # it's a } comment; {\n"])
# As written, and as nginx reads it.
_WORDS = st.sampled_from(
    [("off", "off"), ("a#b", "a#b"), ("${var}x", "${var}x"), ('"};#"', "};#"), ("'it\\'s\n{'", "it's\n{"), ("é", "é")]
)
_NAMES = st.sampled_from(["access_log", "client_body_temp_path", "error_log", "index", "pid", "user"])


@st.composite
def _directive(draw, context):
    name, words = draw(_NAMES), draw(st.lists(_WORDS, min_size=1, max_size=3))
    text = name + "".join(draw(_GAPS) + written for written, _ in words) + ";"
    return text, [(context, name, tuple(read for _, read in words))]


@st.composite
def _block(draw, name, context):
    text, said = draw(_contents((*context, name)))
    return f"{name}{draw(_GAPS | st.just(''))}{{{text}}}", [(context, name, ()), *said]


@st.composite
def _contents(draw, context):
    part = _directive(context) | _block("server", context) if 0 < len(context) < 3 else _directive(context)
    parts = draw(st.lists(part, max_size=3))
    return "".join(draw(_GAPS) + text for text, _ in parts) + draw(_GAPS), [d for _, said in parts for d in said]


@st.composite
def confs(draw):
    """The text, and the context, name and arguments of each directive in it."""
    parts = [draw(_contents(())), draw(_block("http", ())), draw(_contents(()))]
    return "".join(text for text, _ in parts), [directive for _, said in parts for directive in said]


def parsed(text):
    return read_conf(Path("/nowhere/nginx.conf"), text)


def said_by(conf):
    return [(directive.context, directive.name, directive.arguments) for directive in conf.walk()]


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder / "nginx.conf"
