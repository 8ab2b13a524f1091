"""From fork to exec: giving a command exactly the state that was asked for, and our limits."""

from __future__ import annotations

import errno
import fcntl
import os
import resource

from proberlib.process.light import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from proberlib.process.sandbox.box import Box


class CannotConfine(Exception):
    """The command was not run, since its sandbox could not be set up."""


def spawn(request: dict[str, Any], descriptors: list[int], limit_memory: Callable[[], None]) -> int:
    """`descriptors` are the working directory and one for each of the request's targets.

    Raises OSError or CannotConfine.
    """
    box = _box_for(request)
    # The child writes an errno to this pipe, or the reason why it cannot be confined.
    reader, writer = os.pipe()
    pid = os.fork()
    if not pid:
        try:
            above = max(request["targets"]) + 1
            writer = fcntl.fcntl(writer, fcntl.F_DUPFD_CLOEXEC, above)
            _prepare(request, descriptors, above, limit_memory, box)
        except CannotConfine as error:
            os.write(writer, str(error).encode(errors="replace"))
        except OSError as error:
            os.write(writer, b"%d" % (error.errno or errno.EINVAL))
        except MemoryError:
            os.write(writer, b"%d" % errno.ENOMEM)
        except BaseException:
            os.write(writer, b"%d" % errno.EINVAL)
        finally:
            os._exit(127)
    os.close(writer)
    failure = os.read(reader, 1000)
    os.close(reader)
    if failure:
        os.waitpid(pid, 0)
        if failure.isdigit():
            raise OSError(int(failure), os.strerror(int(failure)))
        raise CannotConfine(failure.decode(errors="replace"))
    if box:
        box.start_referee()
    return pid


def _box_for(request: dict[str, Any]) -> Box | None:
    if request["plan"] is None:
        return None
    from proberlib.process.sandbox.box import Box
    from proberlib.process.sandbox.plan import Plan

    return Box(Plan(**request["plan"]))


def _prepare(
    request: dict[str, Any], descriptors: list[int], above: int, limit_memory: Callable[[], None], box: Box | None
) -> None:
    for signum in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        if signal.getsignal(signum) != signal.SIG_DFL:
            signal.signal(signum, signal.SIG_DFL)
    if request["group"] is None:
        os.setsid()
    else:
        os.setpgid(0, request["group"])
    directory, *sources = descriptors
    os.fchdir(directory)
    if request["umask"] is not None:
        os.umask(request["umask"])
    # Move the sources clear of the targets first, or one dup2 could overwrite the next one's source.
    sources = [fcntl.fcntl(source, fcntl.F_DUPFD_CLOEXEC, above) for source in sources]
    for which, (soft, hard) in request["rlimits"].items():
        if which != resource.RLIMIT_NOFILE:
            _replay_limit(which, soft, hard)
    limit_memory()
    if box:
        try:
            box.enter()
        except OSError as error:
            raise CannotConfine(error) from None
    for source, target in zip(sources, request["targets"], strict=True):
        os.dup2(source, target)
    if resource.RLIMIT_NOFILE in request["rlimits"]:
        _replay_limit(resource.RLIMIT_NOFILE, *request["rlimits"][resource.RLIMIT_NOFILE])
    _execute(request["paths"], request["argv"], request["env"])


def tighter(one: int, other: int) -> int:
    if one == resource.RLIM_INFINITY:
        return other
    if other == resource.RLIM_INFINITY:
        return one
    return min(one, other)


def _replay_limit(which: int, soft: int, hard: int) -> None:
    try:
        resource.setrlimit(which, (soft, hard))
    except ValueError:
        hard = tighter(hard, resource.getrlimit(which)[1])
        resource.setrlimit(which, (tighter(soft, hard), hard))


def _execute(paths: list[bytes], argv: list[bytes], env: dict[bytes, bytes]) -> NoReturn:
    """As execvp(3), which also hands a script without a #! line to the shell."""
    failure = errno.ENOENT
    for path in paths:
        try:
            os.execve(path, argv, env)
        except PermissionError:
            failure = errno.EACCES
        except OSError as error:
            if error.errno == errno.ENOEXEC:
                os.execve(b"/bin/sh", [b"sh", path, *argv[1:]], env)
            if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                raise
    raise OSError(failure, "")
