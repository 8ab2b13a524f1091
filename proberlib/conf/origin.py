"""What is known of a real conf besides its path."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class ConfOrigin:
    """The default stands for a file on this machine, of which nothing more is known."""

    texts: Mapping[Path, str] = field(default_factory=dict)
    """All of its files, if they are not those of this machine: from a dump, or from a container."""
    saved_in: Path | None = None
    """The folder that a dump lies in. Its Lua code and its sites may have been saved with it."""
    prefix: Path | None = None
    """That of the nginx which runs it, as that nginx sees it."""
    root: Path | None = None
    """A folder that holds copies of a container's files, each under its own path."""
    has_other_libc: bool = False
    """Whether that container's C library is not this machine's, so that no program of ours can run with it."""
    directives: str = ""
    """Those of nginx's option -g."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """The environment, for a template."""
    refusals: Mapping[str, int] = field(default_factory=dict)
    """For a template's variable that is unset, how many of its stand-ins nginx has refused."""

    @property
    def was_loaded(self) -> bool:
        """Whether an nginx has accepted the conf as it stands. It is then no template."""
        return bool(self.texts or self.prefix)
