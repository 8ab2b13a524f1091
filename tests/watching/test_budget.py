"""The schedule of a watch, on a clock that moves only when a job works or the watch pauses."""

from types import SimpleNamespace

import pytest

from proberlib.probe.checkpoints import checkpoint
from proberlib.verdict.findings import Label
from proberlib.verdict.observations import Observation, Run
from proberlib.watching import budget, watch
from proberlib.watching.budget import TimedJob

STEP = 0.002


class Clock:
    def __init__(self):
        self.wall = self.cpu = 0.0

    def monotonic(self):
        return self.wall

    def thread_time(self):
        return self.cpu

    def pause(self, seconds):
        self.wall += max(seconds, 1e-6)

    def work(self, seconds):
        for _ in range(round(seconds / STEP)):
            checkpoint()
            self.wall += STEP
            self.cpu += STEP


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in budget, watch:
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(watch, "pause", clock.pause)
    return clock


class Server:
    """Its jobs take the given seconds of CPU. For each cost, `done` has the times at which that job was finished."""

    has_exited = False
    family = SimpleNamespace(workers=[1])

    def __init__(self, clock, *costs):
        self.done = {cost: [] for cost in costs}
        self._jobs = [
            TimedJob(lambda cost=cost: (clock.work(cost), self.done[cost].append(clock.wall))) for cost in costs
        ]

    def look(self, seconds):
        slow = [job for job in self._jobs if not job.is_quick]
        for job in self._jobs:
            if job.is_quick:
                job.run()
        return slow

    def observed(self, seconds, *, is_final):
        return Run([Observation(Label("watch"))])


def run(server, seconds, every=None):
    watch._Watch(server, seconds, every, [], None).run()


@pytest.mark.parametrize("cost", [0.01, 0.05, 0.4, 3, 15, 1000])
@pytest.mark.parametrize("seconds", [40, 600])
def test_time_and_cpu_are_bounded_and_the_cheap_gauge_is_read_whatever_the_other_costs(clock, cost, seconds):
    run(server := Server(clock, 0.006, cost), seconds)
    assert seconds <= clock.wall < seconds + 0.03
    assert clock.cpu < 0.09 * seconds
    cheap = server.done[0.006]
    assert max(later - earlier for earlier, later in zip([0, *cheap], [*cheap, seconds], strict=True)) < 1.2


@pytest.mark.parametrize(("cost", "seconds"), [(0.3, 45), (3, 600), (15, 3600)])
def test_a_costly_gauge_is_read_often_enough_in_a_watch_that_is_long_enough(clock, cost, seconds):
    run(server := Server(clock, 0.006, cost), seconds)
    assert len(server.done[cost]) >= 5


def test_a_slow_job_goes_on_saving_while_it_runs(clock):
    job = TimedJob(lambda: clock.work(0.01))
    job.allowance = job.savings = 1
    job.run(meanwhile=lambda: budget.share_out(0.1, [job]))
    assert job.savings == pytest.approx(1 + 5 * 0.1 - 0.01)


def test_a_job_that_can_never_finish_leaves_half_to_the_other_slow_one(clock):
    run(server := Server(clock, 0.1, 1000), 100)
    assert (len(server.done[0.1]) > 30, server.done[1000]) == (True, [])


def test_looks_that_the_user_asks_for_do_not_starve_a_slow_job(clock):
    run(server := Server(clock, 0.01, 0.1), 30, every=0.001)
    assert len(server.done[0.1]) >= 10


def test_a_job_is_given_up_at_its_allowance_and_gets_more_each_time(clock):
    job, attempts = TimedJob(lambda: clock.work(0.1)), []
    for _ in range(3):
        job.run()
        attempts.append((job.was_given_up, round(job.cost, 2), round(job.allowance, 2)))
    assert attempts == [(True, 0.02, 0.06), (True, 0.06, 0.18), (False, 0.1, 0.15)]


def test_what_is_done_meanwhile_is_not_charged_to_the_job(clock):
    assert budget.attempt(lambda: clock.work(0.01), 0.02, lambda: clock.work(1)) == (True, pytest.approx(0.01))


def test_income_is_shared_equally_up_to_each_jobs_need():
    jobs = [TimedJob(print) for _ in range(3)]
    for job, allowance in zip(jobs, (100, 1, 50), strict=True):
        job.allowance = allowance
    assert (budget.share_out(21, jobs), [job.savings for job in jobs]) == (0, [10, 1, 10])
    assert (budget.share_out(200, jobs), [job.savings for job in jobs]) == (70, [100, 1, 50])
