"""Every setting as a typed value. A flag beats a PROBER_* variable, which beats [proberlib] in ./setup.cfg.

An edge of the program (a command, the pytest plugin, `Server.start`) makes one `Settings` and passes it down. The
helpers load this file each time they start, so it imports little.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from proberlib import parsing
from proberlib.errors import UsageError

T = TypeVar("T")
Default = TypeVar("Default")
Self = TypeVar("Self", bound="Settings")

CONFIG = "setup.cfg"
SECTION = "proberlib"
MECHANISMS = ("auto", "cgroup", "rlimit", "watchdog")
VALGRIND_SCALE = 40


class Setting(Generic[T, Default]):
    """One value. Its flag is `--NAME`, where a command declares it, and its variable is PROBER_NAME.

    `variable` gives the variable another name, or with False none. With `in_file` it is also a key of setup.cfg.
    A tuple as the default makes it a list: its flag may repeat, and its key may go on over several lines.
    """

    def __init__(
        self, parse: Callable[[str], T], default: Default, *, variable: str | bool = True, in_file: bool = False
    ) -> None:
        self.parse, self.default, self.in_file = parse, default, in_file
        self._variable = variable

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.flag = f"--{name.replace('_', '-')}"
        if self._variable is True:
            self.variable = f"PROBER_{name.upper()}"
        else:
            self.variable = self._variable or ""

    def __get__(self, settings: Settings, owner: type | None = None) -> T | Default:
        # Parsed on first use, so that a bad value stops only the commands that need it.
        origin, given = self._look_up(settings)
        try:
            value = self._convert(given) if given else self.default
        except parsing.MustBe as error:
            raise UsageError(f"{origin} {error}") from None
        except ValueError as error:
            raise UsageError(f"{origin}: {error}") from None
        vars(settings)[self.name] = value
        return value

    def _look_up(self, settings: Settings) -> tuple[str, object]:
        flag = settings.flags.get(self.name)
        if flag == "" and self.in_file:
            raise UsageError(f"{self.flag} needs a value")
        if flag or flag == "":
            return self.flag, flag
        if text := settings.environment.get(self.variable):
            return self.variable, text
        if self.in_file:
            return f"{self.name} in [{SECTION}] of {CONFIG}", settings.configured(self)
        return self.flag, None

    def _convert(self, given: object) -> Any:
        if isinstance(given, list | tuple):
            lists: list[Any] = [self.parse(str(text)) for text in given]
            return tuple(item for items in lists for item in items)
        return self.parse("1" if given is True else str(given))


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


def _one_item(text: str) -> tuple[str, ...]:
    return (text,)


def _names(text: str) -> tuple[str, ...]:
    """Whole as well as split, since a folder's name may hold a comma."""
    return (text.strip(), *parsing.parse_list(text))


class Settings:
    # Which server to boot.
    nginx = Setting(str, None, in_file=True)
    flavor = Setting(str, None, variable=False)
    nginx_version = Setting(str, None, variable=False)
    root = Setting(parsing.parse_absolute_path, None)
    build = Setting(parsing.parse_absolute_path, None)
    load = Setting(_one_item, (), variable=False)
    nginx_src = Setting(parsing.parse_absolute_path, None, in_file=True)
    cache = Setting(parsing.parse_absolute_path, None)
    module = Setting(str, None)
    directive = Setting(str, "")
    allow_stale_so = Setting(lambda text: text == "1", False)

    # What goes into its conf.
    location = Setting(str, "")
    http = Setting(str, "")
    probe = Setting(str, "")
    probe_zone = Setting(str, "")
    backend = Setting(str, None, variable=False)

    # How it runs.
    tunables = Setting(parsing.parse_switch, True, in_file=True)
    valgrind = Setting(parsing.parse_switch, False, variable=False)
    wrapper = Setting(_words, (), variable="PROBER_VALGRIND")
    sanitized = Setting(lambda text: text == "1", False)
    port = Setting(parsing.whole_number(65535, "a port"), None)
    prefix = Setting(str, None)

    # How long to wait for it.
    timeout_scale = Setting(parsing.whole_number(1000), None)
    probe_timeout = Setting(parsing.parse_positive, 2.0)
    probe_attempts = Setting(lambda text: max(1, int(parsing.parse_positive(text))), 3)

    # What a helper knows of the run that it is part of.
    runner_socket = Setting(str, None, variable="PROBER_SOCKET")
    error_log = Setting(str, None)

    # Limits and results.
    timeout = Setting(parsing.parse_seconds, None, in_file=True)
    max_memory = Setting(parsing.parse_size, None, in_file=True)
    memory_mechanism = Setting(parsing.one_of(*MECHANISMS), "auto", in_file=True)
    output = Setting(parsing.parse_path, None, in_file=True)
    junit = Setting(parsing.parse_path, None, in_file=True)

    # Suites of scenarios or blocks.
    jobs = Setting(parsing.whole_number(), None, in_file=True)
    lane = Setting(parsing.one_of("pr", "weekly"), "weekly", in_file=True)
    shard = Setting(parsing.parse_shard, None, in_file=True)
    no_skips = Setting(parsing.parse_switch, False, in_file=True)
    allow_skip = Setting(_names, (), in_file=True)

    # Hunts.
    min_blocks = Setting(parsing.parse_percent, None, in_file=True)
    min_coverage = Setting(parsing.parse_percent, None, in_file=True)
    accept = Setting(parsing.parse_list, (), in_file=True)

    def __init__(
        self, environment: Mapping[str, str], flags: Mapping[str, Any] | None = None, *, reads_file: bool = False
    ) -> None:
        self.environment = environment
        """Every variable, ours or not. The programs that we start inherit these."""
        self.flags = flags or {}
        self._section: Mapping[str, str] | None = None if reads_file else {}

    @classmethod
    def resolve(cls: type[Self], flags: Mapping[str, Any]) -> Self:
        """For a command. A flag that is None, False or an empty list was not given."""
        return cls(dict(os.environ), flags, reads_file=True)

    @classmethod
    def from_environment(cls: type[Self], extra: Mapping[str, str] | None = None, /, **flags: object) -> Self:
        """For the helpers and for Python callers, which setup.cfg does not concern."""
        return cls({**os.environ, **(extra or {})}, flags)

    def replace(self: Self, **values: object) -> Self:
        """A copy in which these settings have the given values, already parsed."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **values)
        return copy

    @property
    def scale(self) -> int:
        """The factor by which a slow server, such as one under valgrind, stretches every wait."""
        if self.timeout_scale:
            return self.timeout_scale
        return VALGRIND_SCALE if self.valgrind else 1

    def configured(self, setting: Setting[Any, Any]) -> str | None:
        """The text of its key in setup.cfg."""
        if self._section is None:
            self._section = _read_section()
        if self._section and setting.name not in self._section:
            import difflib

            # A misspelt key would otherwise mean a run without its limit, and no word of it.
            unknown = self._section.keys() - vars(Settings)
            if alike := difflib.get_close_matches(setting.name, unknown, 1, cutoff=0.85):
                raise UsageError(f"{CONFIG}: [{SECTION}] has no key {alike[0]}; did you mean {setting.name}?")
        return self._section.get(setting.name)


def _read_section() -> dict[str, str]:
    try:
        with open(CONFIG, encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read()
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise UsageError(f"cannot read {CONFIG}: {error.strerror}") from None
    if "\0" in text:
        raise UsageError(f"{CONFIG} is not UTF-8 text; if it is UTF-16, save it again as UTF-8")
    # Other tools use the file too. A mistake in it concerns us only if it has our section.
    if not re.search(rf"^\s*\[{SECTION}\]", text, re.MULTILINE):
        return {}
    return _parse_section(text)


def _parse_section(text: str) -> dict[str, str]:
    import configparser

    class Parser(configparser.ConfigParser):
        def optionxform(self, optionstr: str) -> str:
            return optionstr.lower().replace("-", "_")

    parser = Parser(interpolation=None, inline_comment_prefixes=("#", ";"))
    try:
        parser.read_string(text, source=CONFIG)
    except configparser.Error as error:
        raise UsageError(" ".join(str(error).split())) from None
    if SECTION not in parser:
        raise UsageError(f"{CONFIG}: [{SECTION}] is indented, which makes it part of the value above it")
    section = {key: value.strip() for key, value in parser[SECTION].items()}
    for key, value in section.items():
        is_list = isinstance(getattr(vars(Settings).get(key), "default", None), tuple)
        if re.search(r"\n[\w-]+\s*=" if is_list else "\n", value):
            raise UsageError(f"{CONFIG}: the line after {key} is indented, which makes it part of that value")
    return section
