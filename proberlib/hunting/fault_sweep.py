"""The trial of `faults`: finds the sites, fails each in turn, and repeats those that did harm."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from proberlib.hunting import incidents, statuses, suspects
from proberlib.hunting.causes import Traced
from proberlib.hunting.fault_upkeep import GiveUp, Upkeep
from proberlib.hunting.findings import Finding, Key
from proberlib.hunting.judge import Conviction, Judge
from proberlib.hunting.leak_search import LeakSearch, tracer_for
from proberlib.hunting.operations.base import DoesNotApply
from proberlib.hunting.operations.faults import Damage, Damaged, Faults
from proberlib.hunting.results import Sites, Trial
from proberlib.hunting.sampler import Sample, Sampler
from proberlib.hunting.tracing import described
from proberlib.probe import procfs
from proberlib.probe.snapshot import NoSnapshot
from proberlib.server.boot import OwnServer
from proberlib.server.error_log import LogCursor
from proberlib.trace.faults import FaultSite, SiteFinder
from proberlib.trace.frames import describe_caller
from proberlib.trace.objects import Objects
from proberlib.trace.stack import Stack, Untraceable
from proberlib.trace.tracee import Watcher
from proberlib.traffic.request import NO_STATUS

# A workload is sent this often to find its sites, and to come to one of them again.
_ROUNDS = 3
# The operations in which a leak must show under the tracer, where the gauges cannot tell it from another.
_TRACED_REQUESTS, _TRACED_RELOADS = 8, 4
_NO_REPLY = "the client is left waiting, with no answer and no timeout"


class _RanOut(Exception):
    """What leaks is used up, and so can grow no further."""


class FaultSweep:
    """The judge's `Subject`. It leaves the server with new workers, unless a failure has ended it."""

    def __init__(self, faults: Faults) -> None:
        if not isinstance(faults.target, OwnServer):
            raise DoesNotApply("calls are made to fail only in a server that this process started")
        self._faults, self._options = faults, faults.options
        self._first = faults.target
        self._upkeep = Upkeep(faults, faults.target)
        step = faults.step
        self._sites = Sites()
        self._trial = Trial(step.operation, step.path, step.way, step.workload.path, faults.unit, sites=self._sites)
        self._trial.statuses = faults.statuses
        self._deadline = time.monotonic() + self._options.max_seconds * self._server.scale
        self._sampler = Sampler(self._server, self._options.ignore, self._options.detail, faults.watches)
        self._ops = 0
        self._on_young_workers: set[str] = set()
        """The sites that only a worker's first request comes to."""
        self._is_harmed = False
        self._usual: list[Finding] | None = None
        """What grows even when nothing fails."""
        self._known_leaks: set[object] = set()

    def run(self) -> Trial:
        trial, began = self._trial, time.monotonic()
        log = LogCursor(self._server.log_path(self._server.master()))
        with closing(self._upkeep):
            try:
                self._sweep(self._find_sites())
                if (
                    self._server is self._first
                    and self._upkeep.has_master
                    and (self._is_harmed or not self._is_of_reload)
                ):
                    self._renew()
            except (Untraceable, PermissionError) as reason:
                raise DoesNotApply(f"nginx cannot be traced: {reason}") from None
            except Damaged as error:
                self._record(error.damage, None)
            except (GiveUp, NoSnapshot) as reason:
                trial.doubt = str(reason)
        # What nginx says of the failures is no fault, should the caller check the log.
        self._first.expected_in_log += {re.escape(line.text) for line in log.take_notable() if line.is_severe}
        trial.ops, trial.doubt = self._faults.failures, trial.doubt or self._sampler.doubt()
        trial.not_measured, trial.seconds = self._sampler.not_measured, time.monotonic() - began
        return trial

    @property
    def _is_of_reload(self) -> bool:
        return self._faults.is_of_reload

    @property
    def _server(self) -> OwnServer:
        return self._upkeep.server

    @contextmanager
    def _traced(self, *others: Watcher) -> Iterator[None]:
        watchers = [*self._faults.watchers(), *others]
        try:
            with tracer_for(self._server, watchers):
                try:
                    yield
                except Damaged as error:
                    if error.damage.incident == "hangs":
                        self._upkeep.end(self._server.master() if error.damage.process == "master" else None)
                    raise
        except Damaged:
            self._is_harmed = True
            raise

    def _find_sites(self) -> list[FaultSite]:
        faults, options, trial = self._faults, self._options, self._trial
        if self._is_of_reload and not self._upkeep.has_master:
            raise DoesNotApply("with `master_process off`, nginx keeps no old cycle")
        loaded = Objects(self._server.master()).by_path.values()
        if not (options.fail_in or options.fail_at or any(one.origin == "module" for one in loaded)):
            raise DoesNotApply("no dynamic module is loaded; name what is built in with --fail-in")
        if self._upkeep.has_master and not self._is_of_reload:
            self._upkeep.replace_workers(by_force=self._is_harmed)
        sites = self._watch_for_sites()
        sites = [site for site in sites if site.id == options.fail_at or not options.fail_at]
        if options.fail_at and not sites:
            raise DoesNotApply(f"it has no site {options.fail_at}; a site's id changes when its code is rebuilt")
        sites = [site for site in sites if options.fail_at or site.is_within(options.fail_in)]
        self._sites.found = len(sites)

        owner = " or ".join(options.fail_in) or "a dynamic module"
        if self._is_of_reload:
            if not sites:
                raise DoesNotApply(f"as the conf is loaded, no call that can fail has {owner} on its stack")
            return sites
        expected = {*options.expect_status, *faults.step.workload.expected}
        trial.served, trial.doubt = (
            statuses.served(faults.statuses, expected),
            statuses.refusal(faults.statuses, expected),
        )
        faults.traffic.review(trial)
        if not sites and not trial.doubt:
            trial.unexercised = f"no call that can fail has {owner} on its stack"
            cure = "a stripped nginx has few names" if options.fail_in else "or name other code with --fail-in"
            trial.doubt = f"{trial.unexercised}; send a request that reaches it ({cure})"
        return sites

    def _is_answered(self) -> bool:
        try:
            self._faults.send_unharmed()
        except Damaged as error:
            if error.damage.incident != "unanswered":
                raise
            return False
        return True

    def _watch_for_sites(self) -> list[FaultSite]:
        faults, finder = self._faults, SiteFinder(in_master=self._is_of_reload)
        # Until it is known how many get no answer, any number may.
        faults.usually_unanswered = 1 << 30
        with self._traced(finder):
            # OpenSSL sets itself up in a worker's first handshake, which under the tracer may outlast the client.
            if self._is_answered() or (faults.traffic.endpoint.tls and self._is_answered()):
                faults.usually_unanswered = faults.statuses[NO_STATUS]
            elif self._is_of_reload:
                faults.usually_unanswered = None
            else:
                raise GiveUp(
                    "it gets no answer even when nothing fails; for a slow handler, raise PROBER_PROBE_TIMEOUT"
                )
            first, finder.sites = finder.sites, {}
            began = time.monotonic()
            for _ in range(1 if self._is_of_reload else _ROUNDS - 1):
                faults.perform(1)
            faults.patience += time.monotonic() - began
        self._on_young_workers = first.keys() - finder.sites.keys()
        return list({**first, **finder.sites}.values())

    def _sweep(self, sites: Sequence[FaultSite]) -> None:
        counts, previous = self._sites, None
        for site in sites:
            if time.monotonic() > self._deadline:
                raise self._out_of_time()
            if self._options.claim_site and not self._options.claim_site(site.id):
                counts.skipped += 1
                continue
            known, failures = len(self._trial.findings), self._faults.failures
            try:
                is_handled = self._try(site)
            except Damaged as error:
                is_handled = self._confirm(error.damage, site, previous, self._faults.failures - failures)
            counts.tried += is_handled is not None
            counts.handled += bool(is_handled)
            previous = site if known == len(self._trial.findings) else None
        if sites and not counts.tried + counts.skipped:
            raise GiveUp("none of its sites was reached a second time")

    def _out_of_time(self) -> GiveUp:
        done = self._sites.tried + self._sites.skipped
        return GiveUp(f"the time ran out after {done} of {self._sites.found} sites; raise --max-seconds")

    def _try(self, site: FaultSite) -> bool | None:
        """Whether its failure is handled. None if the workload no longer comes to it. Raises Damaged."""
        for is_young in (True,) if site.id in self._on_young_workers else (False, True):
            # As after a failure that made nginx shun an upstream server.
            if is_young or self._is_harmed:
                self._renew(warm=not is_young)
            self._faults.aim_at(site)
            with self._traced():
                before = self._sampler.look(self._ops)
                if not self._fail_once():
                    continue
                after = self._sampler.take(self._ops, before, self._faults.latency, patient=False)
            if after.values != before.values and self._leaks(site, after.above(before)):
                return False
            if self._faults.left_client_waiting:
                raise Damaged(self._faults.silence(_NO_REPLY))
            return True
        return None

    def _fail_once(self) -> bool:
        before = self._faults.failures
        for _ in range(_ROUNDS):
            self._ops += self._faults.perform(1)
            if self._faults.failures > before:
                return True
        return False

    def _confirm(self, damage: Damage, site: FaultSite, previous: FaultSite | None, times: int) -> bool:
        """Repeats it on new processes, and returns whether `site` is handled after all.

        The damage may be the late effect of the failure before.
        """
        for suspect in filter(None, (site, previous)):
            self._renew(warm=suspect.id not in self._on_young_workers)
            self._faults.aim_at(suspect)
            try:
                with self._traced():
                    for _ in range(max(1, times)):
                        self._fail_once()
                    if self._faults.left_client_waiting and suspect is site:
                        raise Damaged(self._faults.silence(_NO_REPLY))
                    with self._faults.unaimed():
                        for _ in range(1 if self._is_of_reload else _ROUNDS):
                            self._faults.perform(1)
            except Damaged as error:
                self._record(error.damage, suspect)
                self._sites.handled -= suspect is not site
                return suspect is not site
        # A busy machine can look like a hang, but nothing looks like a crash.
        if damage.incident == "crashes":
            evidence = f"{damage.evidence} once, as site {site.id} was tried, but not when that was repeated"
            self._record(damage._replace(evidence=evidence), None)
        return damage.incident != "crashes"

    def _record(self, damage: Damage, site: FaultSite | None) -> None:
        what = damage.what._replace(stack=damage.what.stack or _failed_stack(site))
        finding = self._trial.finding(Key(damage.process, damage.incident), 1, [damage.evidence], 1)
        self._trial.findings.append(finding)
        self._trial.traced.append(self._blamed_on(site, Traced(what, 1, damage.process, (finding,))))

    def _blamed_on(self, site: FaultSite | None, traced: Traced) -> Traced:
        if site is None:
            return traced
        return traced._replace(failed=_failed_stack(site), failure=site.failure, replay=self._replay(site))

    def _replay(self, site: FaultSite) -> str:
        if self._options.command:
            return f"{self._options.command} --op faults --fail-at {site.id}"
        return f"proberlib.hunt(server, 'faults', path={self._trial.target!r}, fail_at={site.id!r})"

    def sample_after(self, more_ops: int, previous: Sample, *, patient: bool) -> Sample:
        for _ in range(more_ops):
            if time.monotonic() > self._deadline:
                raise self._out_of_time()
            self._ops += self._faults.perform(1)
        sample = self._sampler.take(self._ops, previous, self._faults.latency, patient=patient)
        if not self._is_of_reload and incidents.unlogged(previous.snapshot, sample.snapshot):
            raise _RanOut
        return sample

    def _growth(self, *, is_control: bool = False) -> list[Finding]:
        """What keeps growing as the operation is repeated."""
        schedule = self._faults.schedule(len(self._faults.traffic.workers))
        schedule = replace(schedule, quiet=schedule.horizon // 2) if is_control else schedule
        with self._traced():
            judge = Judge(schedule, self._sampler.look(self._ops))
            try:
                verdict = judge.decide(self)
            except _RanOut:
                verdict = judge.conviction(1)
            except Damaged as error:
                # A worker with no connection left answers nobody.
                if not (verdict := (error.damage.incident == "unanswered" and judge.conviction(2)) or None):
                    raise
        if verdict is None and not is_control:
            self._trial.doubt = "after one failure, the gauges neither settled nor kept growing"
        if not isinstance(verdict, Conviction):
            return []
        return suspects.convict(self._trial, verdict.keys, verdict.first, verdict.last, reloads=self._is_of_reload)

    def _leaks(self, site: FaultSite, grown: set[Key]) -> bool:
        """Records what the failure leaks, and returns whether it does."""
        usual = self._usual or []
        if grown and grown <= self._keys_of(usual) and not self._new_leaks(usual):
            return False
        if not (findings := self._growth()):
            return False
        # What has run out cannot be taken again.
        if self._upkeep.has_master and not self._is_of_reload:
            self._upkeep.replace_workers(by_force=self._is_harmed)
        if self._usual is None:
            self._learn_usual()
        traced = self._new_leaks(findings)
        explained = [finding for one in traced for finding in one.findings]
        usual_keys = self._keys_of(self._usual or [])
        unexplained = [
            replace(one, facts=[*one.facts, f"after {site.failure}; replay: {self._replay(site)}"])
            for one in findings
            if one not in explained and Key(one.process, one.gauge) not in usual_keys
        ]
        self._trial.findings += [*(one for one in findings if one in explained), *unexplained]
        self._trial.traced += [self._blamed_on(site, one) for one in traced]
        if self._is_of_reload:
            # nginx undoes a load in one way, wherever it failed, so every later site would leak the same.
            self._take_as_usual(findings, traced)
        return bool(traced or unexplained)

    def _keys_of(self, findings: Sequence[Finding]) -> set[Key]:
        keys = {Key(finding.process, finding.gauge) for finding in findings}
        return keys | {Key(key.process, "heap_bytes") for key in keys if key.gauge == "heap_chunks"}

    def _learn_usual(self) -> None:
        """A leak that needs no failure is for the other operations, which give a cache its time to fill."""
        with self._faults.unaimed():
            findings = self._growth(is_control=True)
            self._take_as_usual(findings, self._new_leaks(findings) if findings else [])
        self._sites.growing_anyway = [finding.gauge for finding in findings]

    def _take_as_usual(self, findings: Sequence[Finding], traced: Sequence[Traced]) -> None:
        ops = _TRACED_RELOADS if self._is_of_reload else _TRACED_REQUESTS
        brief = {Key(one.process, one.gauge): replace(one, ops=ops) for one in (*(self._usual or ()), *findings)}
        self._usual = list(brief.values())
        self._known_leaks |= {one.site for one in traced}

    def _new_leaks(self, findings: Sequence[Finding]) -> list[Traced]:
        found = LeakSearch(self._faults, findings, {finding.gauge for finding in findings}).run()
        self._is_harmed = not self._is_of_reload
        traced = [described(one, findings) for one in found]
        return [one for one in traced if one.site not in self._known_leaks]

    def _renew(self, *, warm: bool = False) -> None:
        """Leaves processes behind that no failure has touched, as far as the server has a way to."""
        self._faults.aim_at(None)
        self._is_harmed = False
        try:
            if not (self._upkeep.has_master and procfs.is_alive(self._server.master())):
                self._boot_again()
            elif not self._is_of_reload:
                self._upkeep.replace_workers(by_force=self._is_harmed)
            if warm or self._is_of_reload:
                with self._traced():
                    self._faults.perform(1)
        except Damaged:
            # A zone may have been left in disorder.
            self._upkeep.end(self._server.master())
            self._boot_again()
        self._is_harmed = False

    def _boot_again(self) -> None:
        self._upkeep.boot_again()
        self._sampler = Sampler(self._server, self._options.ignore, self._options.detail, self._faults.watches)


def _failed_stack(site: FaultSite | None) -> Stack:
    return describe_caller(site.places) if site else ()
