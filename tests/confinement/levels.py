"""Runs a command for which the kernel refuses some means of confinement, as a container's seccomp profile does.

usage: levels.py LEVEL COMMAND...
"""

import errno
import os
import sys

from proberlib.process.sandbox import seccomp
from proberlib.process.sandbox.box import forbid_new_privileges
from proberlib.process.sandbox.system_calls import NUMBERS

REFUSED = {
    "everything": {},
    "no-namespaces": {"unshare": errno.EPERM},
    "no-landlock": {"landlock_create_ruleset": errno.ENOSYS},
    "nothing": {"unshare": errno.EPERM, "landlock_create_ruleset": errno.ENOSYS, "seccomp": errno.ENOSYS},
}

if __name__ == "__main__":
    level, *command = sys.argv[1:]
    NUMBERS.update(unshare={"x86_64": 272, "aarch64": 97}[os.uname().machine], landlock_create_ruleset=444)
    if REFUSED[level]:
        forbid_new_privileges()
        rules = {name: seccomp.returning(seccomp.FAIL | error) for name, error in REFUSED[level].items()}
        seccomp.install(rules, with_listener=False)
    os.execvp(command[0], command)
