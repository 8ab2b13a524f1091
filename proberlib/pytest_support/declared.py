"""The plugin's settings. Every pytest run loads this file."""

from typing import Any

import pytest

# Each is a flag, --prober-NAME, and an ini option, prober_NAME: its metavar, its ini type and its help.
SETTINGS: dict[str, tuple[str, Any, str]] = {
    "nginx": ("BIN", "string", "the nginx binary (the system's)"),
    "load": ("MODULE", "linelist", "load a .so file, or build and load a module's folder; repeatable"),
    "nginx_src": ("DIR", "string", "nginx's sources, to build with (its development package)"),
    "location": ("DIRECTIVES", "string", "what `location /` holds"),
    "http": ("DIRECTIVES", "string", "directives for the http block"),
    "valgrind": ("", "bool", "run the server under memcheck"),
    "conf": ("FILE", "string", "the conf template that prober_server boots"),
    "allow_log": ("REGEX", "string", "alert, crit and emerg lines that prober_server excuses"),
    "accept": ("PATTERN", "linelist", "a cause that hunts let pass: its id, a function, or a leak's owner; repeatable"),
    "timeout": ("SECONDS", "string", "the time limit of each scenario or block"),
    "max_memory": ("SIZE", "string", "the memory limit of each scenario or block"),
    "scenarios": ("DIR", "linelist", "also collect these scenarios, named as for `proberlib run`; repeatable"),
    "output": ("DIR", "string", "the folder for the scenarios' logs and outcomes.json (prober.out)"),
    "blocks": ("", "bool", "also collect the blocks of Test::Nginx files (*.t), and hunt each"),
    "op": ("LIST", "linelist", "operations to hunt each block with, beside its own requests; repeatable"),
    "min_blocks": ("PERCENT", "string", "the share of the blocks that must reach a verdict (80)"),
    "allow_unisolated": ("", "bool", "hunt blocks even where the kernel cannot confine the server"),
}
_OF_THE_RUN = ("scenarios", "output", "blocks", "op", "min_blocks", "allow_unisolated")
MARKER_SETTINGS = tuple(name for name in SETTINGS if name not in _OF_THE_RUN)

# pytest 9 keeps the types of TOML values, and accepts only the declared one. These settings have a second natural form.
_OTHER_TYPE: dict[str, Any] = {
    "timeout": "float",
    "min_blocks": "float",
    "max_memory": "int",
    "load": "string",
    "scenarios": "string",
    "op": "string",
    "accept": "string",
}


def from_ini(config: pytest.Config, name: str) -> Any:
    """The setting in pytest's own file. A number comes as text, so that it is checked as a flag's would be."""
    option, (_, declared, description) = f"prober_{name}", SETTINGS[name]
    complaints = []
    for kind in filter(None, (declared, _OTHER_TYPE.get(name))):
        config._parser.addini(option, description, kind)
        try:
            value = config.getini(option)
        except (TypeError, ValueError, pytest.UsageError) as error:
            complaints.append(str(error))
        else:
            return str(value) if type(value) in (int, float) else value
    raise pytest.UsageError(complaints[0])
