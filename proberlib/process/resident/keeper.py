"""The parent of one job. It adopts the job's orphans, so having no children proves that the job is gone."""

from __future__ import annotations

import os

from proberlib.process.channel import Channel, readable
from proberlib.process.resident import tree
from proberlib.process.resident.spawn import CannotConfine, spawn
from proberlib.process.resident.sweep import Sweep
from proberlib.process.resident.wakeup import Wakeup

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def keep(
    caller: Channel, descriptors: list[int], limit_memory: Callable[[], None], grace: float, stop: int, hurry: int
) -> None:
    """Run the job that `caller` asks for, until it is gone or the caller or the pipe `stop` hangs up."""
    wakeup = Wakeup()
    tree.adopt_orphans()
    line = caller.socket.fileno()
    if line not in readable([line, stop], None):
        return
    request = caller.receive()
    if not request:
        return
    try:
        command = spawn(request, descriptors, limit_memory)
    except CannotConfine as error:
        caller.send(unconfined=str(error))
        return
    except OSError as error:
        caller.send(errno=error.errno)
        return
    # A reader of the job's output must see its end when the job closes it.
    for descriptor in descriptors:
        os.close(descriptor)
    caller.send(pid=command)

    def any_left() -> bool:
        nonlocal command
        wakeup.clear()
        # Reap a limited number at a time, or a job that forks without pause would keep us here past every deadline.
        for _ in range(1000):
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid == command:
                command = 0
                caller.send(returncode=os.waitstatus_to_exitcode(status))
        wakeup.again()
        return True

    while any_left() and not wakeup.told_to_stop:
        if readable([wakeup.descriptor, line, stop], None) != [wakeup.descriptor]:
            break
    sweep = Sweep(any_left)
    sweep.ask(grace, hurry)
    sweep.kill()
    caller.send(**sweep.report())
