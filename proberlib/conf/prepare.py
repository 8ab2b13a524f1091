"""The steps from a user's conf to the one that nginx boots."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from proberlib.conf import additions, modsecurity, module_paths, neighbours, paths
from proberlib.conf.copies import CONF, Copies
from proberlib.conf.layout import prefix_around
from proberlib.conf.origin import ConfOrigin
from proberlib.conf.page import HTML_PAGE
from proberlib.conf.placeholders import LOAD, LOCATION, Filler, Placeholders
from proberlib.conf.reader import read_conf, require_sound_syntax, within
from proberlib.conf.real import RealConf
from proberlib.conf.tree import Conf

Edit = Callable[[Conf], None]

_MINIMAL = """\
@LOAD@
events { worker_connections 256; }
http {
    @PROBER_HTTP@
    server {
        listen 127.0.0.1:@PORT@;
        location = /__probe { @PROBE@ }
        location / { @PROBER_LOCATION@ }
    }
}
"""


def prepare(
    template: Path | None,
    prefix: Path,
    values: Placeholders,
    configured: Mapping[str, str],
    edits: Sequence[Edit] = (),
    *,
    text: str | None = None,
    origin: ConfOrigin | None = None,
) -> Conf:
    """A conf whose logs, caches and the like lie in `prefix`. Without a template, it is `text` or a minimal one.

    A real conf has an `origin`.
    """
    filler = Filler(values, prefix)
    if template and origin:
        conf = RealConf(template, origin, configured, filler).conf
    elif template:
        conf = read_conf(template, fill=filler)
        conf.prefix = prefix_around(conf.folder)
    else:
        conf = read_conf(prefix / CONF, text or _MINIMAL, fill=filler)
    filler.finish(conf)
    require_sound_syntax(conf)
    if LOAD not in filler.met:
        additions.add_modules(conf, values.load)
    for edit in edits:
        edit(conf)
    if template is not None:
        neighbours.link(conf, prefix, is_real=origin is not None)
    _write_index_page(prefix)
    additions.add_own_paths(conf, configured)
    additions.add_process_settings(conf, foreground=True)
    paths.move_written_paths(conf, prefix)
    module_paths.move_built_in_paths(conf, prefix, configured)
    modsecurity.move_paths(conf, prefix)
    additions.add_error_log(conf, prefix)
    return conf


def prepare_scenario(
    template: Path, prefix: Path, values: Placeholders, configured: Mapping[str, str], *, must_load: bool = False
) -> Copies:
    """A scenario's paths stay as it wrote them. With `must_load`, a conf with no @LOAD@ gets the modules too."""
    filler = Filler(values, prefix)
    conf = read_conf(template, fill=filler, find=within((prefix / CONF).parent, template.absolute().parent))
    filler.finish(conf)
    if must_load and LOAD not in filler.met:
        additions.add_modules(conf, values.load)
    if LOCATION in filler.met:
        _write_index_page(prefix)
    return _completed(conf, prefix, configured)


def complete_again(prefix: Path, configured: Mapping[str, str], edits: Sequence[Edit] = ()) -> Copies:
    """A driver may have written a whole new conf, without what was added to the first."""
    conf = read_conf(prefix / CONF)
    for edit in edits:
        edit(conf)
    return _completed(conf, prefix, configured)


def _completed(conf: Conf, prefix: Path, configured: Mapping[str, str]) -> Copies:
    additions.add_own_paths(conf, configured)
    additions.add_process_settings(conf, foreground=False)
    additions.add_error_log(conf, prefix)
    return Copies(conf, prefix)


def _write_index_page(prefix: Path) -> None:
    """A location whose directives have no content handler serves this, rather than 404."""
    page = prefix / "html" / "index.html"
    if not page.parent.is_symlink() and not page.exists():
        page.parent.mkdir(exist_ok=True)
        page.write_bytes(HTML_PAGE)
