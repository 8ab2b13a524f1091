"""In an nginx that we built with a module in it, only its source file tells that module's code from nginx's."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from proberlib.building.built import origin_of
from proberlib.trace.stack import Frame, Halt, is_source_of_a_module
from proberlib.verdict.causes import Sighting
from proberlib.verdict.findings import Kind
from proberlib.verdict.observations import Observation


def name_of_module_in(nginx: Path) -> str:
    """What reports call it. Empty unless we built that nginx."""
    built = origin_of(nginx)
    return built.folder.name if built and built.nginx else ""


def as_of_module(frame: Frame, name: str) -> Frame:
    """With no `name`, the source file stands for the module."""
    if frame.object_kind == "nginx" and frame.file and is_source_of_a_module(frame.file):
        return frame._replace(object=name or os.path.basename(frame.file), object_kind="module")
    return frame


def with_its_owner(observation: Observation, name: str) -> Observation:
    return replace(observation, sightings=[_of_module(sighting, name) for sighting in observation.sightings])


def _of_module(sighting: Sighting, name: str) -> Sighting:
    stack = tuple(as_of_module(frame, name) for frame in sighting.what.stack)
    what = sighting.what._replace(stack=stack)
    if isinstance(what, Halt) and sighting.kind in (Kind.LOCK, Kind.BLOCKING) and stack != sighting.what.stack:
        what = what._replace(is_owner_unknown=False)
    return sighting._replace(what=what)
