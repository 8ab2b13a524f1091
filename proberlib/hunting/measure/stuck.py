"""Tells a request that is stuck from one that is meant to wait, such as a long poll.

To the client both are silence. The difference is whether anything could still end the wait. Three things can: an
upstream, a timer, and a module that keeps the request to answer it later. So for a client that has waited in vain:

1. If the worker has a connection, a thread or a child that may be at work for it, it is waiting rightly.
2. The worker's timers are run one after another, in their order. If the reply goes on, it was only slow.
3. If it has no timer of its own and no module holds it, it is stuck. At best, nginx's timeout will drop the client.
4. A module that holds it must let go once the client leaves. If the request outlives that and all timers, it is stuck.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from proberlib.hunting.measure.progress import at_work
from proberlib.hunting.measure.replies import ReplyJudge, broken_reply
from proberlib.hunting.measure.worker_timers import WorkerTimers
from proberlib.hunting.operations.base import DoesNotApply, Misbehaved
from proberlib.probe import procfs, sockets
from proberlib.probe.memory import Unreadable
from proberlib.probe.requests import OpenRequest, open_requests
from proberlib.server.boot import OwnServer
from proberlib.traffic.client import Client
from proberlib.verdict.findings import Incident, Occurrence
from proberlib.waiting import wait_until

# A job that runs every second comes before a timeout of a minute this many times.
_MOST_TIMERS = 64
_LOOK_SECONDS = 0.001
_POLL_SECONDS = 0.0001


def _stuck(why: str) -> Misbehaved:
    return Misbehaved(Occurrence(Incident.STUCK_REQUEST, 1, [why]))


class WaitingClient:
    """One whose reply has stopped coming, though the workers are at rest. `receive(seconds)` waits for the rest."""

    def __init__(
        self, server: OwnServer, workers: Sequence[int], client: Client, receive: Callable[[float], object]
    ) -> None:
        self._server = server
        self._workers = workers
        self._client = client
        self._receive = receive

    def hurry(self, most_timers: int) -> bool:
        """Run the timers in their order, and return whether the wait came to an end."""
        with suppress(DoesNotApply), closing(WorkerTimers(self._workers, self._server.timeout)) as timers:
            for _ in range(most_timers):
                if not timers.run_next():
                    break
                await_quiet(self._server, self._workers)
                with suppress(TimeoutError):
                    self._receive(_LOOK_SECONDS)
                    return True
        return False

    def is_awaited(self) -> bool:
        """Whether it has a timer or a module that holds it. If we cannot see, we take it that it has."""
        requests = self._open_requests()
        return requests is None or any(request.is_awaited for request in requests)

    def judge(self, replies: ReplyJudge, *, is_malformed: bool = False) -> None:
        """For a client that has waited a whole timeout. It leaves in any case. Raises Misbehaved.

        nginx should have refused a malformed request, so no module may keep that waiting.
        """
        with closing(self._client):
            requests = self._open_requests()
            if requests is None or self.has_help_outside():
                return
            if not requests:
                if replies.upstreams_behave:
                    raise broken_reply(f"{self._client.defect}, though nginx has finished with the request")
                return
            is_awaited = any(request.is_awaited for request in requests) and not is_malformed
            heard = len(self._client.response.raw)
            has_ended = self.hurry(_MOST_TIMERS)
            if len(self._client.response.raw) > heard or (has_ended and not self._client.defect):
                return
            if not is_awaited:
                raise _stuck(f"{self._so_far()}, and it has no timer and no upstream that could end the wait")
        self.leave()

    def leave(self) -> None:
        """For one that was meant to wait. Raises Misbehaved if its request is kept all the same."""
        self._client.close()
        if self._outlives_its_client():
            raise _stuck(f"{self._so_far()}, and it is still open after its client has left and all timers have run")

    def _so_far(self) -> str:
        return "its reply stops halfway" if self._client.response.raw else "it gets no reply"

    def _outlives_its_client(self) -> bool:
        await_quiet(self._server, self._workers)
        with suppress(DoesNotApply), closing(WorkerTimers(self._workers, self._server.timeout)) as timers:
            timers.run_all()
            await_quiet(self._server, self._workers)
            requests = self._open_requests() or ()
            return any(not request.has_timer for request in requests) and not self.has_help_outside()
        return False

    def _open_requests(self) -> list[OpenRequest] | None:
        # A hunt in which no client waits never loads this.
        from proberlib.trace.objects import Objects

        found = []
        with suppress(Unreadable, PermissionError, procfs.Gone, FileNotFoundError):
            for pid in self._workers:
                found += open_requests(pid, Objects(pid).is_module_code)
            return found
        return None

    def has_help_outside(self) -> bool:
        """Whether a connection, a thread, a child or a library may be at work for it. If we cannot see, one may."""
        backends = self._server.backends
        if any(backend.activity().stalled for backend in backends.running.values()):
            return True
        listening = {endpoint.port for endpoint in self._server.endpoints}
        with suppress(procfs.Gone, PermissionError):
            of_the_master = set(procfs.descriptor_targets(self._server.master()))
            for pid in self._workers:
                if procfs.children(pid) or procfs.status_field(pid, "Threads") != "1" or procfs.sleeps_in_library(pid):
                    return True
                tcp = sockets.tcp_sockets(pid)
                for target in set(procfs.descriptor_targets(pid)) - of_the_master:
                    if held := tcp.get(target):
                        # A connection to a fake upstream that has nothing more to say is only being kept.
                        if held.port not in listening and held.peer_port not in backends.ports():
                            return True
                    elif target.startswith(("socket:", "pipe:")):
                        return True
            return False
        return True


def await_quiet(server: OwnServer, workers: Sequence[int]) -> None:
    """Return once the workers and the fake upstreams have nothing more to say to each other."""
    backends = list(server.backends.running.values())
    before = None

    def is_quiet() -> bool:
        nonlocal before
        earlier, before = before, [backend.activity() for backend in backends]
        return not at_work(workers) and (not backends or earlier == before)

    wait_until(is_quiet, server.timeout, _POLL_SECONDS)
