"""Turns what was observed into the verdict. This is the only place that does so.

Trials only observe. They hand back findings, sightings from the tracer, and doubts, and none of them knows whether the
run passes. `decide` works from the inside out, and at each level a finding goes before a doubt:

1. The sightings of the whole run are grouped into causes. A cause is excused if the user accepts it, or if it is one
   of nginx's known leaks.
2. A trial fails if it has a cause that is not excused, or a finding with no cause. Otherwise it is inconclusive if a
   doubt stands. Only one kind of doubt can fall: a request that we made up was refused, and others got through.
3. A block is as bad as its worst trial.
4. The run fails if any trial does. Otherwise it is inconclusive if a trial outside a suite is, if a block ran into
   something that could have hidden a leak, or if too little was tested: too few blocks or lines, no location, no
   call, no code of the user's module, or only part of a conf.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from proberlib.probe.evidence import counted
from proberlib.verdict import causes, code, consequences, coverage
from proberlib.verdict.causes import Cause, Excuses
from proberlib.verdict.coverage import Locations, Reach
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.findings import Finding, Kind, joined
from proberlib.verdict.no_stack import why_no_stack
from proberlib.verdict.observations import BlockRun, Claim, Observation, Run
from proberlib.verdict.report import BlockResult, Outcome, Part, Report, TrialResult
from proberlib.verdict.secrets import Secrets

MIN_BLOCKS = 80
NO_CALL_SITES = "faults: no call was found that could be made to fail"


@dataclass(frozen=True)
class Policy:
    """What the user asked of the verdict."""

    excuses: Excuses = Excuses()  # noqa: RUF009
    min_blocks: float = MIN_BLOCKS
    """The percentage of a suite's blocks that must be judged."""
    needs_call_sites: bool = False
    """The user asked for `faults` by name. Their own requests are always sent too, and must not vouch for it."""
    secrets: Secrets | None = None
    """None if the user asked to see them."""
    min_coverage: float | None = None
    """The percentage of a module's lines that must run."""


def decide(run: Run, policy: Policy) -> Report:
    if policy.secrets:
        run = _without_secrets(run, policy.secrets)
    run = consequences.traced_back(run)
    observations = [*run.observations, *(one for block in run.blocks for one in block.observations)]
    found = causes.group((sighting for one in observations for sighting in one.sightings), policy.excuses)
    found.sort(key=lambda cause: cause.is_excused)
    reaches = coverage.reaches(run.locations, (landing for one in observations for landing in one.traffic.landings))

    # A location that refuses a derived request is listed as not covered, and casts no doubt on the others.
    excuses_refusals = run.locations.is_derived and any(reach.reason is None for reach in reaches)
    own_trials = _judge_trials(run.observations, found, excuses_refusals=excuses_refusals)
    blocks = [_judge_block(block, found) for block in run.blocks]
    trials = [*own_trials, *(trial for block in blocks for trial in block.trials)]
    parts: list[Part] = [*own_trials, *blocks]

    unexplained = [finding for trial in trials for finding in trial.unexplained]
    shortfalls = _shortfalls(run, policy, observations, blocks, reaches)
    outcome = _worst_bug(found, unexplained) or Outcome.CLEAN
    if outcome is Outcome.CLEAN and (shortfalls or any(part.spoils_the_run for part in parts)):
        outcome = Outcome.INCONCLUSIVE

    vouching = [trial for block in blocks if block.is_in_the_claims for trial in block.trials]
    if outcome is Outcome.CLEAN:
        vouching += own_trials
    not_run = [*run.not_run, *(step for block in run.blocks for step in block.not_run)]
    not_run += [step for observation in observations for step in observation.left_out]
    used = {pattern for cause in found for pattern in cause.accepted_by}
    return Report(
        outcome,
        found,
        unexplained,
        run=run,
        parts=parts,
        blocks=blocks,
        trials=trials,
        not_run=list(dict.fromkeys(not_run)),
        shortfalls=shortfalls,
        coverage=reaches,
        claims=_claims(vouching),
        unused_patterns=[pattern for pattern in policy.excuses.accept if pattern not in used],
    )


def _without_secrets(run: Run, secrets: Secrets) -> Run:
    """A suite's requests stand in its own files, so only the others can hold a secret."""
    return replace(
        run,
        observations=[secrets.hidden_in(observation) for observation in run.observations],
        not_run=[secrets.hidden_in_step(step) for step in run.not_run],
    )


def _worst_bug(found: Iterable[Cause], unexplained: Iterable[Finding]) -> Outcome | None:
    kinds = {cause.kind for cause in found if not cause.is_excused} | {finding.kind for finding in unexplained}
    return next((Outcome(kind.words) for kind in Kind if kind in kinds), None)


def _passing(excused: Sequence[Cause]) -> Outcome:
    if not excused:
        return Outcome.CLEAN
    return Outcome.KNOWN if all(cause.known for cause in excused) else Outcome.ACCEPTED


def _refusal_of_a_guess(observation: Observation) -> Doubt | None:
    return next((doubt for doubt in observation.doubts if doubt.kind is DoubtKind.UNEXERCISED), None)


def _judge_trials(
    observations: Sequence[Observation], found: Sequence[Cause], *, excuses_refusals: bool = False
) -> list[TrialResult]:
    """A static file rightly refuses a POST. That casts no doubt, as long as other requests did reach its path."""
    reached = {one.traffic.target for one in observations if one.traffic.served and not _refusal_of_a_guess(one)}
    results = []
    for observation in observations:
        standing = list(observation.doubts)
        if excuses_refusals or observation.traffic.target in reached:
            standing = [doubt for doubt in standing if doubt.kind is not DoubtKind.UNEXERCISED]
        results.append(_judge_trial(observation, found, standing))
    return results


def _judge_trial(observation: Observation, found: Sequence[Cause], standing: Sequence[Doubt]) -> TrialResult:
    signatures = {sighting.signature for sighting in observation.sightings}
    own = [cause for cause in found if cause.signature in signatures]
    unexplained = causes.unexplained(observation.findings, observation.sightings)
    outcome = _worst_bug(own, unexplained)
    reason = None
    if outcome is None and standing:
        outcome, reason = Outcome.INCONCLUSIVE, str(standing[0])
    refusal = _refusal_of_a_guess(observation)
    return TrialResult(
        outcome or _passing(own),
        own,
        unexplained,
        name=str(observation.label),
        seconds=observation.seconds,
        reason=reason,
        spoils_the_run=reason is not None,
        rerun="",
        observation=replace(observation, untraced=observation.untraced or why_no_stack(observation)),
        unexercised=refusal.brief if refusal else None,
    )


def _judge_block(block: BlockRun, found: Sequence[Cause]) -> BlockResult:
    trials = _judge_trials(block.observations, found)
    ids = {cause.id for trial in trials for cause in trial.causes}
    own = [cause for cause in found if cause.id in ids]
    unexplained = [finding for trial in trials for finding in trial.unexplained]
    outcome = _worst_bug(own, unexplained)
    doubt = None if outcome else _gravest_doubt(block, trials)
    if doubt:
        is_skipped = doubt.kind in (DoubtKind.SKIPPED, DoubtKind.UNSUPPORTED)
        outcome = Outcome.SKIPPED if is_skipped else Outcome.INCONCLUSIVE
    return BlockResult(
        outcome or _passing(own),
        own,
        unexplained,
        name=joined(block.place, block.name),
        seconds=block.seconds,
        reason=str(doubt) if doubt else None,
        spoils_the_run=doubt is not None and doubt.kind.spoils_a_suite,
        rerun=block.rerun,
        block=block,
        trials=trials,
        is_counted=doubt is None or doubt.kind is not DoubtKind.SKIPPED,
    )


def _gravest_doubt(block: BlockRun, trials: Sequence[TrialResult]) -> Doubt | None:
    doubts = [block.obstacle] if block.obstacle else []
    for trial in trials:
        if trial.outcome is not Outcome.INCONCLUSIVE:
            continue
        label = trial.observation.label
        for doubt in trial.observation.doubts:
            # Every block has its own requests, so only another operation needs to be named.
            if label.operation != "request":
                doubt = doubt._replace(text=f"{joined(label.operation, label.way)}: {doubt.text}")
            doubts.append(doubt)
    if not trials:
        doubts.append(Doubt(DoubtKind.MISSED, "no operation applied to it"))
    return max(doubts, key=lambda doubt: doubt.kind.spoils_a_suite, default=None)


def _shortfalls(
    run: Run,
    policy: Policy,
    observations: Sequence[Observation],
    blocks: Sequence[BlockResult],
    reaches: Sequence[Reach],
) -> list[str]:
    if run.is_partial:
        return ["the run was interrupted, so this report is partial"]
    shortfalls = [_lack_of_locations(run.locations, reaches)]
    if run.gaps:
        shortfalls.append(
            f"the conf ran without {', '.join(run.gaps)}; supply what is missing or, if it runs no code that matters,"
            " pass --ignore missing_files"
        )
    if blocks:
        judged = sum(block.reason is None for block in blocks)
        shortfalls.append(lack_of_blocks(judged, sum(block.is_counted for block in blocks), policy.min_blocks))
    elif not observations:
        shortfalls.append("no operation applied")
    if policy.needs_call_sites and not any(one.sites and one.sites.ids for one in observations):
        shortfalls.append(NO_CALL_SITES)
    if run.locations.is_sought and any(observation.traffic.statuses for observation in observations):
        shortfalls.append(code.lack_of_requests(run.code))
    if policy.min_coverage:
        shortfalls += code.lack_of_coverage(run.code, policy.min_coverage)
    return [shortfall for shortfall in shortfalls if shortfall]


def lack_of_blocks(judged: int, total: int, min_blocks: float) -> str | None:
    """`total` leaves out the blocks that the suite itself skips."""
    if not judged:
        return "no block reached a verdict"
    if 100 * judged < min_blocks * total:
        return (
            f"only {judged} of the {counted(total, 'block')} that the suite does not itself skip reached a verdict,"
            f" where {min_blocks:g}% must; mend what holds up the others, or lower --min-blocks"
        )
    return None


def _lack_of_locations(locations: Locations, reaches: Sequence[Reach]) -> str | None:
    if not (locations.is_sought and (locations.is_derived or locations.is_surveyed)):
        return None
    exercised = [reach for reach in reaches if reach.reason is None]
    if not exercised:
        return "no location was exercised; give a request that one of them serves, or expect a status (--expect-status)"
    statuses = {status for reach in exercised for status in reach.statuses}
    if locations.needs_more_than_redirects and all(status // 100 == 3 for status in statuses):
        return "only redirects were exercised; give a request that is served, or expect them (--expect-status)"
    return None


def _claims(trials: Iterable[TrialResult]) -> list[Claim]:
    """For each set of gauges and each unit, the weakest claim of any trial that tested what it was meant to."""
    weakest: dict[tuple[object, ...], Claim] = {}
    for trial in trials:
        if trial.unexercised:
            continue
        for claim in trial.observation.quiet.claims:
            earlier = weakest.setdefault((claim.gauges, claim.unit), claim)
            weakest[claim.gauges, claim.unit] = min(earlier, claim)
    return list(weakest.values())
