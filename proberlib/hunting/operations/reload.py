"""SIGHUP, until the old workers are gone."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from proberlib.hunting.measure import progress
from proberlib.hunting.operations.base import DoesNotApply, Operation
from proberlib.hunting.schedule import Schedule
from proberlib.oracles.pending import LATE_TIMER_SECONDS, RETIRE_SECONDS, time_to_last_timer
from proberlib.server.reload import RELOAD_SECONDS, NoMaster, StillRetiring, have_exited, reload
from proberlib.waiting import wait_until


class Reload(Operation):
    unit = "reload"

    def perform(self, count: int) -> int:
        try:
            reload(
                self.target,
                drain=True,
                retire_seconds=RETIRE_SECONDS,
                meanwhile=self.meanwhile,
                await_master=self._await_master,
            )
        except NoMaster as error:
            raise DoesNotApply(str(error)) from None
        except StillRetiring as error:
            self._await_pending_timers(error)
        return 1

    def meanwhile(self) -> AbstractContextManager[object]:
        """What goes on from before the signal until the new workers have taken over."""
        return nullcontext()

    def _await_master(self) -> None:
        """Under the tracer, or on a busy machine, a healthy master can take very long to load its conf."""
        master = self.target.master()
        progress.hung(lambda: progress.at_work([master]), RELOAD_SECONDS * self.target.scale)

    def schedule(self, workers: int) -> Schedule:
        return Schedule.for_reloads(self.options.ops, self.options.settle)

    def _await_pending_timers(self, overdue: StillRetiring) -> None:
        """A worker that leaves once its timers have run was only late. One that sets new ones never will."""
        old = [p for p in self.target.snapshot(["timers"], "inventory").processes if p.role == "retiring"]
        patience = time_to_last_timer(old, LATE_TIMER_SECONDS * self.target.scale) + 0.5 * self.target.scale
        if not wait_until(lambda: have_exited(self.target.master(), [p.pid for p in old]), patience):
            raise overdue
