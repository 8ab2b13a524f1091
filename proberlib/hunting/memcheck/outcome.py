"""Turns the diaries of tours into observations. It touches no server."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from proberlib.hunting.memcheck import crashes
from proberlib.hunting.memcheck.blame import Misuse
from proberlib.hunting.memcheck.crashes import Collapse, Seen
from proberlib.hunting.memcheck.tour import Diary
from proberlib.hunting.operations import statuses
from proberlib.hunting.operations.catalogue import PLAIN_OPERATIONS
from proberlib.hunting.options import HuntOptions
from proberlib.text import one_line
from proberlib.verdict.causes import Sighting, blamed, identity
from proberlib.verdict.coverage import Landing
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.findings import Finding, Incident, Label, Occurrence, joined
from proberlib.verdict.observations import NotRun, Observation, Traffic

NAME = "memcheck"


def is_asked_for(options: HuntOptions) -> bool:
    return NAME in options.named or options.uses_valgrind


def unable(reason: str, options: HuntOptions) -> Observation | NotRun:
    """As a default, it leaves the verdict to the trials."""
    if is_asked_for(options):
        return Observation(Label(NAME), doubts=[Doubt(DoubtKind.UNSUPPORTED, one_line(reason))])
    return NotRun(NAME, None, one_line(reason))


def observations(
    diaries: Sequence[Diary], collapses: Sequence[Collapse], options: HuntOptions, *, has_modules: bool
) -> Iterator[Observation | NotRun]:
    """One for each diary. `collapses` are those of the trials."""
    seen = [one for diary in diaries for one in diary.misuses]
    culprits = [(crashes.culprit_of(collapse, seen), collapse.finding) for collapse in collapses]
    for diary in diaries:
        if not diary.has_run:
            reason = next(iter(diary.given_up.values()), "it had nothing to send")
            # One tool is enough.
            yield NotRun(NAME, None, reason) if any(one.has_run for one in diaries) else unable(reason, options)
            continue
        findings: dict[object, Finding] = {}
        sightings = []
        for label, misuse in diary.misuses:
            if not _is_news(misuse, seen, collapses):
                continue
            halt = misuse.halt
            incident = Incident.CRASH if halt.kind == "crash" else Incident.MEMORY_ERROR
            evidence = [halt.detail or f"a worker died of {halt.signal}"]
            finding = _own_label(label).occurrence(Occurrence(incident, 1, evidence), 1)
            # Only the first request that shows a bug in a place is worth naming.
            finding = findings.setdefault((label.path, identity(blamed(halt.mistake or halt.stack)[:1])), finding)
            accounted = [collapse for culprit, collapse in culprits if culprit is misuse]
            sightings.append(Sighting(halt, 1, "worker", [finding, *accounted], is_amid_modules=has_modules))
        yield replace(_of_the_traffic(diary, collapses, options), findings=list(findings.values()), sightings=sightings)


def _is_news(misuse: Misuse, seen: Sequence[Seen], collapses: Sequence[Collapse]) -> bool:
    halt = misuse.halt
    # valgrind raises SIGILL at an instruction that it does not know.
    if halt.kind == "crash" and (collapses or halt.signal == "SIGILL"):
        return False
    if halt.mistake or (halt.stack and halt.stack[0].object_kind == "module"):
        return True
    # Trouble that names no module most likely follows from harm that does.
    return not any(other.halt.mistake and not other.is_harmless_read for _, other in seen)


def _own_label(label: Label) -> Label:
    way = label.way if label.operation == "variety" else joined(label.operation, label.way)
    if label.operation in PLAIN_OPERATIONS:
        way = ""
    replay = label.replay and f"{label.replay} --op {NAME}"
    return label._replace(operation=NAME, path=label.path or None, way=way, replay=replay)


def _of_the_traffic(diary: Diary, collapses: Sequence[Collapse], options: HuntOptions) -> Observation:
    answers: Counter[int] = Counter()
    landings, refusals = [], []
    plain = [sent for sent in diary.sent if sent.label.operation in PLAIN_OPERATIONS]
    for sent in diary.sent:
        answers.update(sent.statuses)
    for sent in plain:
        refusal = statuses.refusal(sent.statuses, {*options.expect_status, *sent.step.workload.expected})
        landings += [Landing(place, sent.statuses, not refusal) for place in sent.label.locations]
        if refusal and not sent.step.workload.is_guessed:
            refusals.append(Doubt(DoubtKind.REFUSED, f"{sent.label.path}: {refusal}"))

    label = Label(NAME, None, diary.checker.name, "request")
    seen = Observation(label, len(diary.sent), diary.seconds, checker=diary.checker)
    left_out = [NotRun(NAME, "every place", reason) for reason in diary.left_out]
    seen = replace(seen, left_out=left_out)
    if not is_asked_for(options):
        # The trials have sent the same requests, and have their own doubts of them.
        left_out = [*left_out, *(NotRun(NAME, path, reason) for path, reason in diary.given_up.items())]
        return replace(seen, traffic=Traffic(statuses=answers), left_out=left_out)
    # Where a trial has lost a worker, that trial has this doubt already.
    doubted = {collapse.finding.path for collapse in collapses}
    unfinished = [(path, why) for path, why in diary.given_up.items() if path not in doubted]
    gaps = [Doubt(DoubtKind.CUT_SHORT, joined(path and f"{path}:", why)) for path, why in unfinished]
    return replace(seen, traffic=Traffic(statuses=answers, landings=landings), doubts=[*gaps, *refusals])
