"""The leak trial of the requests that `explore` has kept. It is that of `variety`, whose shapes they are."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from proberlib.hunting.options import HuntOptions
from proberlib.hunting.variety import plan
from proberlib.hunting.variety.operation import Variety
from proberlib.hunting.variety.plan import ShapedWorkload
from proberlib.hunting.variety.shape import DATE, ETAG, URL, Manner, Shape
from proberlib.probe.evidence import counted
from proberlib.verdict.findings import Finding, Label, joined
from proberlib.verdict.secrets import without_query_values

NAME = "explore"
_LONGEST_NAME = 100
_MOST_NAMED_FLAGS = 2
# More than this most likely share one bug.
_MOST_APART = 6


class Explore(Variety):
    @property
    def label(self) -> Label:
        parts = list(self._parts.values())
        label = super().label._replace(operation=NAME)
        flags = self.step.flags
        needs = " ".join(f"{flag};" for flag in flags)
        if len(flags) > _MOST_NAMED_FLAGS:
            needs = f"{sum(flag.value == 'on' for flag in flags)} of {len(flags)} flags on"
        needs = needs and f"with {needs}"
        if self.step.is_mix:
            return label._replace(way=joined(counted(len(parts), "request"), needs))
        return label._replace(way=joined(label.way, needs), replay=self._replay(self.options))

    def _replay(self, options: HuntOptions) -> str:
        """A command that sends only this request, where flags can describe it. Failing that, the search finds it."""
        [part] = plan.parts_of(self.step)
        words, command = _flags_for(part, options), options.command
        if not words:
            return f"{command} --op {NAME}"
        spec = self._server.spec
        for name, text in ("location", spec.location), ("http", spec.http):
            if added := [f"{flag};" for flag in self.step.flags if flag.context == name]:
                command = command.replace(f" --{name} {shlex.quote(text)}", "")
                words = [f"--{name}", joined(text, *added), *words]
        return f"{command} {shlex.join(words)}"

    def suspects(self, findings: Sequence[Finding]) -> Sequence[Sequence[int]] | None:
        """These requests run different code, so a few that leak alike may well do so in different places."""
        groups = super().suspects(findings)
        if not groups or self.step.flags:
            return groups
        apart: list[Sequence[int]] = []
        for group in groups:
            apart += [group] if len(group) > _MOST_APART else [[number] for number in group]
        return apart


def _flags_for(part: ShapedWorkload, options: HuntOptions) -> list[str]:
    shape, base = part.shape, part.requests[-1]
    needs_more = shape.after or shape.lists_folder or shape.without or shape.chunk_bytes or shape.sends_own_body
    has_placeholders = any(word in value for _, value in shape.headers for word in (ETAG, DATE, URL))
    body = (shape.body or b"").decode("latin-1")
    if needs_more or has_placeholders or len(part.requests) > 1 or shape.manner is not Manner.PLAIN:
        return []
    if not (body.isascii() and body.isprintable()) or body.startswith("@"):
        return []
    if not options.show_contents:
        base = base._replace(path=without_query_values(base.path))
    request = shape.applied_to(base, base, {})
    words = ["--op", "get", "--path", request.path]
    if request.method != "GET":
        words += ["--method", request.method]
    if part.seen and request.host:
        words += ["--host", request.host]
    for name, value in shape.headers:
        words += ["--header", f"{name}: {value}"]
    return [*words, "--body", body] if body else words


def name_for(shape: Shape, taken: Sequence[str]) -> str:
    """What a guess adds to the user's request, such as `?debug=1`. It differs from all that are `taken`."""
    target = joined(shape.below and f"/{shape.below}") + (f"?{shape.query}" if shape.query else "")
    headers = [f"[{name}: {value}]" for name, value in shape.headers]
    folder = "a folder" if shape.lists_folder else ""
    name = joined(shape.method, folder, target, *headers, "and a body" if shape.body else "") or "plain"
    if len(name) > _LONGEST_NAME:
        name = f"{name[:_LONGEST_NAME]}..."
    return f"{name} ({len(taken)})" if name in taken else name
