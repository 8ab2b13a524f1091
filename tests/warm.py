"""Runs the `proberlib` command in a fork of a Python that has done its imports, which are most of a short run.

Each run is still a process of its own, which starts at `main` and exits as usual. A test of what a process inherits
from its caller, such as limits, signals or Python's own variables, needs `support.command`.
"""

import atexit
import functools
import gc
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

_IMPORTS = (
    *(f"proberlib.cli.{name}" for name in ("main", "earlier_reports", "preconditions", "run", "hunt", "doctor")),
    *("sh", "tenacity"),
    # A hunt loads these only once it needs them.
    *("proberlib.cli.hunt_run", "proberlib.trace.code_reader", "proberlib.trace.line_wires"),
    *("proberlib.hunting.explain.explain", "proberlib.hunting.detectors.patrol", "proberlib.accounting.growth"),
    *("proberlib.traffic.http2", "proberlib.upstream.fake", "proberlib.hunting.memcheck.outcome"),
    *("proberlib.hunting.memcheck.crashes", "proberlib.hunting.explore.trials", "h11", "statistics"),
)
_LONGEST_MESSAGE = 1 << 17


def proberlib(*arguments, env=None, cwd=None):
    """As `support.command("proberlib", ...)`. Only one may run at a time."""
    # The forking process imports this file too, and must not have pytest in it.
    from tests import support

    support.skip_if_modules_cannot_load(*arguments, *(env or {}).values())
    argv = [str(word) for word in (support.SCRIPTS / "proberlib", *arguments)]
    order = pickle.dumps((argv, {**os.environ, **(env or {})}, cwd or os.getcwd(), os.sched_getaffinity(0)))
    forker = _forker()
    readers, writers = zip(os.pipe(), os.pipe(), strict=True)
    socket.send_fds(forker, [order], writers)
    for descriptor in writers:
        os.close(descriptor)
    pid = int(forker.recv(_LONGEST_MESSAGE))
    with ThreadPoolExecutor(len(readers)) as pool:
        try:
            stdout, stderr = pool.map(_read_to_the_end, readers)
        except BaseException:
            os.kill(pid, signal.SIGKILL)
            raise
        finally:
            status = int(forker.recv(_LONGEST_MESSAGE))
    return subprocess.CompletedProcess(argv, status, stdout, support.without_progress(stderr))


def _read_to_the_end(descriptor):
    with open(descriptor, errors="replace") as pipe:
        return pipe.read()


@functools.cache
def _forker():
    """The socket of the process that forks. That process ends when the socket is closed."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        root = os.path.dirname(os.path.dirname(__file__))
        process = subprocess.Popen([sys.executable, "-m", __name__], stdin=theirs, cwd=root)
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


def _fork_for_each_order(caller):
    """Returns only in a fork, with its order and the descriptors for its output."""
    while True:
        order, outputs, _, _ = socket.recv_fds(caller, _LONGEST_MESSAGE, 2)
        if not order:
            sys.exit()
        pid = os.fork()
        if pid == 0:
            return pickle.loads(order), outputs
        for descriptor in outputs:
            os.close(descriptor)
        caller.send(b"%d" % pid)
        _, status = os.waitpid(pid, 0)
        caller.send(b"%d" % os.waitstatus_to_exitcode(status))


def _serve():
    # As in `main`, numpy must start no threads.
    os.putenv("OPENBLAS_NUM_THREADS", "1")
    for name in _IMPORTS:
        importlib.import_module(name)
    # A collection in a fork would copy every page that holds what was imported.
    gc.freeze()
    with socket.socket(fileno=os.dup(0)) as caller:
        (sys.argv, environment, folder, cpus), outputs = _fork_for_each_order(caller)
    for standard, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), *outputs]):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    os.sched_setaffinity(0, cpus)
    return sys.modules["proberlib.cli.main"].main()


if __name__ == "__main__":
    sys.exit(_serve())
