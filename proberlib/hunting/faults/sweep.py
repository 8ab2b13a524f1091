"""The trial of `faults`: finds the call sites, fails each in turn, and repeats the failures that did harm.

The workload is first run with nothing failing, to list the calls that can fail and have the module on their stack.
Each of them is then made to fail once. If a process dies, hangs or falls silent, that is confirmed on new processes.
If a gauge moves, an ordinary trial repeats the failure until it is clear whether it leaks.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from proberlib.hunting.explain.explain import has_modules
from proberlib.hunting.faults.bed import Bed, GiveUp
from proberlib.hunting.faults.damage import Damaged
from proberlib.hunting.faults.failing import FailingReload, FailingRequest
from proberlib.hunting.faults.leaks import FailureLeaks
from proberlib.hunting.measure import doubts
from proberlib.hunting.measure.progress import NoProcessorTime
from proberlib.hunting.measure.sampler import Sampler
from proberlib.hunting.operations import statuses
from proberlib.hunting.operations.base import DoesNotApply
from proberlib.hunting.options import HuntOptions, TriedCallSites
from proberlib.hunting.plan.step import Step
from proberlib.hunting.servers import ServerSupply
from proberlib.probe.snapshot import NoSnapshot
from proberlib.server.boot import OwnServer
from proberlib.server.error_log import LogCursor
from proberlib.trace.faults import CallSite, CallSiteFinder
from proberlib.trace.frames import describe_caller
from proberlib.trace.objects import Objects
from proberlib.trace.stack import Untraceable
from proberlib.traffic.request import NO_STATUS
from proberlib.verdict import causes
from proberlib.verdict.causes import Failure, Sighting
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.findings import Finding, Incident
from proberlib.verdict.observations import CallSites, Observation, Traffic
from proberlib.verdict.secrets import without_query_values

# A call site that is not reached again in so many operations is passed over.
_TRIES = 3
_NO_REPLY = "the client is left waiting, with no answer and no timeout"


class FaultSweep:
    """A server that the caller holds is left with new workers, unless a failure has ended it."""

    def __init__(
        self, supply: ServerSupply, step: Step, options: HuntOptions, so_far: Callable[[Observation], object]
    ) -> None:
        self._first = server = supply.server
        if not isinstance(server, OwnServer):
            raise DoesNotApply("calls are made to fail only in a server that this process started")
        self._supply, self._options, self._so_far = supply, options, so_far
        self._failing = (FailingReload if step.is_of_server else FailingRequest)(server, step, options)
        self._bed = Bed(supply, self._failing)
        self._began = time.monotonic()
        self._deadline = self._began + options.max_seconds * server.scale
        self._findings: list[Finding] = []
        self._sightings: list[Sighting] = []
        self._doubts: list[Doubt] = []
        self._leaks = FailureLeaks(self._bed, self._deadline, self._doubts.append)
        self._sampler = Sampler(server, options.ignore, options.detail, self._failing.watches)
        self._served = 0
        self._sites: list[CallSite] = []
        self._tried: set[str] = set()
        self._handled: set[str] = set()
        self._skipped = 0
        self._on_young_workers: set[str] = set()
        """The call sites that only a worker's first request comes to."""

    def run(self) -> Observation:
        """Raises DoesNotApply."""
        log = LogCursor(self._first.log_path(self._first.master()))
        try:
            self._find_sites()
            self._sweep()
            if self._supply.is_lent and self._bed.has_master and (self._bed.is_harmed or not self._failing.in_master):
                self._bed.renew()
        except (Untraceable, PermissionError) as reason:
            raise DoesNotApply(f"nginx cannot be traced: {reason}") from None
        except Damaged as damage:
            self._record(damage, None)
            self._doubts.append(doubts.cut_short(damage.incident, self._failing.failures))
        except GiveUp as reason:
            self._doubts.insert(0, reason.doubt)
        except NoProcessorTime as reason:
            self._doubts.insert(0, Doubt(DoubtKind.LIMIT, str(reason)))
        except NoSnapshot as reason:
            self._doubts.insert(0, Doubt(DoubtKind.CUT_SHORT, str(reason)))
        if self._tried or self._findings:
            self._supply.can_quit = False
        # A caller who checks the log must not be shown what nginx said of our failures.
        self._first.expected_in_log += {re.escape(line.text) for line in log.take_notable() if line.is_severe}
        return self._observation()

    def _observation(self) -> Observation:
        failing, ids = self._failing, frozenset(site.id for site in self._sites)
        landings = failing.landings(reached_the_code=bool(self._sites and self._served))
        return Observation(
            failing.label,
            failing.failures,
            time.monotonic() - self._began,
            list(self._findings),
            [*doubts.of_the_surroundings(failing.target, self._options), *self._doubts, *self._sampler.doubts()],
            list(self._sightings),
            traffic=Traffic(failing.step.workload.requests[0].path, failing.statuses.copy(), self._served, landings),
            sites=CallSites(
                ids, frozenset(self._tried), frozenset(self._handled), self._skipped, self._leaks.growing_anyway
            ),
            not_measured=self._sampler.not_measured,
        )

    def _find_sites(self) -> None:
        failing, options = self._failing, self._options
        if failing.in_master and not self._bed.has_master:
            raise DoesNotApply("with `master_process off`, nginx keeps no old cycle")
        loaded = Objects(failing.target.master()).by_path.values()
        if not (options.fail_in or options.fail_at or any(one.kind == "module" for one in loaded)):
            raise DoesNotApply("no dynamic module is loaded; name what is built in with --fail-in")
        self._bed.replace_workers()
        seen = self._watch_for_sites()
        if options.fail_at:
            self._sites = [site for site in seen if site.id == options.fail_at]
            if not self._sites:
                raise DoesNotApply(f"it has no call site {options.fail_at}; an id changes when the code is rebuilt")
        else:
            self._sites = [site for site in seen if site.is_within(options.fail_in)]

        lack = f"no call that can fail has {' or '.join(options.fail_in) or 'a dynamic module'} on its stack"
        if not failing.in_master:
            self._review_the_requests(lack)
        elif not self._sites:
            raise DoesNotApply(f"as the conf is loaded, {lack}")

    def _review_the_requests(self, lack: str) -> None:
        traffic = self._failing.traffic
        self._served = statuses.served(traffic.statuses, traffic.meant_statuses)
        self._doubts += traffic.review(traffic.statuses, ())
        if not self._sites and not self._doubts:
            cure = "a stripped nginx has few names" if self._options.fail_in else "or name other code with --fail-in"
            text = f"{lack}; send a request that reaches it ({cure})"
            self._doubts.append(Doubt(DoubtKind.UNEXERCISED, text, brief=lack))

    def _watch_for_sites(self) -> list[CallSite]:
        failing = self._failing
        finder = CallSiteFinder(in_master=failing.in_master)
        with self._bed.traced(finder):
            self._count_the_unanswered()
            on_first_request, finder.sites = finder.sites, {}
            self._bed.unwatched_tls.learn_from(on_first_request.values())
            began = time.monotonic()
            for _ in range(max(1, failing.rounds - 1)):
                failing.perform(1)
            # A server that is slow when nothing fails gets that much more time.
            failing.patience += time.monotonic() - began
        self._on_young_workers = on_first_request.keys() - finder.sites.keys()
        return list((on_first_request | finder.sites).values())

    def _count_the_unanswered(self) -> None:
        failing = self._failing
        # Until it is known how many get no answer, any number may.
        failing.usually_unanswered = 1 << 30
        try:
            failing.send_unharmed()
            failing.usually_unanswered = failing.statuses[NO_STATUS]
        except Damaged as damage:
            if damage.incident is not Incident.UNANSWERED:
                raise
            if not failing.in_master:
                text = "it gets no answer even when nothing fails; for a slow handler, raise PROBER_PROBE_TIMEOUT"
                raise GiveUp(DoubtKind.REFUSED, text) from None
            failing.usually_unanswered = None

    def _sweep(self) -> None:
        by_any_trial = self._options.tried_call_sites or TriedCallSites()
        previous = None
        for site in self._sites:
            if time.monotonic() > self._deadline:
                done = f"{len(self._tried) + self._skipped} of {len(self._sites)} call sites"
                raise GiveUp(DoubtKind.LIMIT, f"the time ran out after {done}; raise --max-seconds")
            if site.id in by_any_trial:
                self._skipped += 1
                continue
            findings, doubted, failures = len(self._findings), len(self._doubts), self._failing.failures
            try:
                self._try(site)
            except Damaged as damage:
                self._confirm(damage, site, previous, self._failing.failures - failures)
            if site.id in self._tried and len(self._doubts) == doubted:
                by_any_trial.add(site.id)
            previous = site
            if len(self._findings) > findings:
                previous = None
                self._so_far(self._observation())
        if self._sites and not (self._tried or self._skipped):
            raise GiveUp(DoubtKind.MISSED, "none of its call sites was reached a second time")

    def _try(self, site: CallSite) -> None:
        """Raises Damaged."""
        if site.id not in self._on_young_workers:
            if self._bed.is_harmed:
                self._bed.renew(warm=True)
            if self._try_here(site):
                return
        # It is also out of reach after a failure that made nginx shun an upstream server.
        self._bed.renew()
        self._try_here(site)

    def _try_here(self, site: CallSite) -> bool:
        """Return whether the present processes came to the call."""
        failing = self._failing
        failing.aim_at(site)
        self._sampler.target = failing.target
        with self._bed.traced():
            before = self._sampler.look(0)
            if not self._fail_once():
                return False
            after = self._sampler.take(1, before, failing.latency, patient=False)
        self._tried.add(site.id)
        if after.values != before.values:
            leaked = self._leaks.of_the_present_aim(after.above(before))
            if leaked.findings or leaked.sightings:
                self._record_leaks(site, leaked.findings, leaked.sightings)
                return True
        if failing.left_client_waiting:
            raise Damaged.by_silence(_NO_REPLY)
        self._handled.add(site.id)
        return True

    def _fail_once(self) -> bool:
        before = self._failing.failures
        for _ in range(_TRIES):
            self._failing.perform(1)
            if self._failing.failures > before:
                return True
        return False

    def _confirm(self, damage: Damaged, site: CallSite, previous: CallSite | None, times: int) -> None:
        """The damage may be the late effect of the failure before, or no effect of a failure at all."""
        self._tried.add(site.id)
        if again := self._repeat(site, times):
            self._record(again, site)
        elif previous and (again := self._repeat(previous, times)):
            self._record(again, previous)
            self._handled = (self._handled - {previous.id}) | {site.id}
        elif damage.incident is Incident.CRASH:
            # Chance can look like a hang, but nothing looks like a crash.
            evidence = f"{damage} once, as call site {site.id} was tried, but not when that was repeated"
            self._record(Damaged(damage.incident, evidence, damage.what, damage.occurrence.process), None)
        else:
            self._handled.add(site.id)

    def _repeat(self, site: CallSite, times: int) -> Damaged | None:
        """On new processes."""
        failing = self._failing
        self._bed.renew(warm=site.id not in self._on_young_workers)
        failing.aim_at(site)
        try:
            with self._bed.traced():
                for _ in range(max(1, times)):
                    self._fail_once()
                if failing.left_client_waiting:
                    raise Damaged.by_silence(_NO_REPLY)
                with failing.unaimed():
                    for _ in range(failing.rounds):
                        failing.perform(1)
        except Damaged as damage:
            return damage
        return None

    def _record(self, damage: Damaged, site: CallSite | None) -> None:
        failure = self._failure_at(site) if site else Failure()
        finding = self._failing.label.occurrence(damage.occurrence, 1)
        what = damage.what._replace(stack=damage.what.stack or failure.stack)
        self._findings.append(finding)
        self._sightings.append(
            Sighting(what, 1, finding.process, [finding], failure, has_modules(self._failing.target))
        )

    def _record_leaks(self, site: CallSite, findings: Sequence[Finding], sightings: Sequence[Sighting]) -> None:
        failure, unexplained = self._failure_at(site), causes.unexplained(findings, sightings)
        self._findings += [finding for finding in findings if finding not in unexplained]
        self._sightings += [sighting._replace(failure=failure) for sighting in sightings]
        note = f"after {failure.words}; replay: {failure.replay}"
        self._findings += [replace(finding, evidence=[*finding.evidence, note]) for finding in unexplained]

    def _failure_at(self, site: CallSite) -> Failure:
        if self._options.command:
            replay = f"{self._options.command} --op faults --fail-at {site.id}"
        else:
            path = self._failing.step.workload.requests[0].path
            shown = path if self._options.show_contents else without_query_values(path)
            replay = f"proberlib.hunt(server, 'faults', path={shown!r}, fail_at={site.id!r})"
        return Failure(describe_caller(site.places), site.failure, replay)
