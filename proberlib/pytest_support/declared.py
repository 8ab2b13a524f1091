"""The plugin's settings. Every pytest run loads this file."""

from typing import Any

# Each is a flag, --prober-NAME, and an ini option, prober_NAME: its metavar, its ini type and its help.
SETTINGS: dict[str, tuple[str, Any, str]] = {
    "nginx": ("BIN", "string", "the nginx binary (the system's)"),
    "load": ("MODULE.so", "linelist", "load a module; repeatable"),
    "location": ("DIRECTIVES", "string", "what `location /` holds"),
    "http": ("DIRECTIVES", "string", "directives for the http block"),
    "valgrind": ("", "bool", "run the server under memcheck"),
    "conf": ("FILE", "string", "the conf template that prober_server boots"),
    "allow_log": ("REGEX", "string", "alert, crit and emerg lines that prober_server excuses"),
    "timeout": ("SECONDS", "string", "the time limit of each scenario"),
    "max_memory": ("SIZE", "string", "the memory limit of each scenario"),
    "scenarios": ("DIR", "linelist", "also collect these scenarios, named as for `proberlib run`; repeatable"),
    "output": ("DIR", "string", "the folder for the scenarios' logs and outcomes.json (prober.out)"),
}
MARKER_SETTINGS = tuple(name for name in SETTINGS if name not in ("scenarios", "output"))
