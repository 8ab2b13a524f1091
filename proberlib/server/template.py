"""Fills the placeholders of a conf template."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from proberlib.errors import UsageError
from proberlib.probe.document import STUB_DIRECTIVES
from proberlib.server import conf

LOCATION = "@PROBER_LOCATION@"
HTTP = "@PROBER_HTTP@"
_DEFAULT_LOCATION = r'return 200 "ok\n";'
# Long enough for gzip and other filters to take an interest.
_INDEX_PAGE = "<!doctype html>\n<title>proberlib</title>\n" + "<p>A page for a filter module to work on.</p>\n" * 20


def load_directives(modules: Sequence[Path]) -> str:
    return " ".join(f"load_module {conf.quote(module)};" for module in modules)


def render(template: str, settings: Mapping[str, str], *, objs: Path, port: int, prefix: Path) -> str:
    """`settings` holds PROBER_* variables. Without PROBER_PROBE, the probe location gets the stub."""
    for placeholder, flag in ((LOCATION, "--location"), (HTTP, "--http")):
        if settings.get(placeholder.strip("@")) and not mentions(template, placeholder):
            raise UsageError(f"{flag} would go untested: the conf has no {placeholder} to put it in")
    values = {
        "@LOAD@": settings.get("PROBER_LOAD", ""),
        LOCATION: settings.get("PROBER_LOCATION") or _DEFAULT_LOCATION,
        HTTP: settings.get("PROBER_HTTP", ""),
    }
    # These come first so that a user's directives can use the placeholders below, more than once too.
    later = {
        "@BUILD_OBJS@": str(objs),
        "@PORT@": str(port),
        "@PREFIX@": str(prefix),
        "@PROBE@": settings.get("PROBER_PROBE") or _stub_for(template),
        "@PROBE_ZONE@": settings.get("PROBER_PROBE_ZONE", ""),
        "@BACKEND_PORT@": settings.get("PROBER_BACKEND_PORT", ""),
    }
    for placeholder in ("@BUILD_OBJS@", "@PREFIX@"):
        # A TMPDIR with a blank in it would split the word that the path stands in.
        if re.search(r"[\s;{]", later[placeholder]):
            template = conf.quote_words_with(template, placeholder)
            values |= {name: conf.quote_words_with(values[name], placeholder) for name in (LOCATION, HTTP)}
    for placeholder in (LOCATION, HTTP):
        for name, value in later.items():
            values[placeholder] = values[placeholder].replace(name, value)
        # A trailing comment must not swallow the brace that follows the placeholder.
        values[placeholder] += "\n" if "#" in values[placeholder] else ""

    lines = template.split("\n")
    for placeholder, value in (values | later).items():
        # Several lines would break out of a comment.
        lines = [
            line if "\n" in value and not mentions(line, placeholder) else line.replace(placeholder, value, 1)
            for line in lines
        ]
    return "\n".join(lines)


def _stub_for(template: str) -> str:
    """The stub sets a default_type, and nginx refuses a second one in the same block."""
    blocks = re.split("[{}]", re.sub("#.*", "", template))
    if any("@PROBE@" in block and "default_type" in block for block in blocks):
        return re.sub("default_type [^;]*; *", "", STUB_DIRECTIVES)
    return STUB_DIRECTIVES


def with_load_placeholder(template: str) -> str:
    """For modules named with --load, which would otherwise go untested."""
    return template if mentions(template, "@LOAD@") else f"@LOAD@ {template}"


def mentions(template: str, placeholder: str) -> bool:
    """Whether the placeholder stands anywhere but in a comment line."""
    return any(placeholder in line and not line.lstrip().startswith("#") for line in template.split("\n"))


def write_index_page(prefix: Path) -> None:
    """A location whose directives have no content handler serves this, rather than 404."""
    page = prefix / "html" / "index.html"
    if not page.exists():
        page.parent.mkdir(exist_ok=True)
        page.write_text(_INDEX_PAGE)
