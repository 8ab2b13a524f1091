"""Why a finding has no stack, where the tracer itself met no obstacle. No finding is left without one or the other."""

from __future__ import annotations

from proberlib.probe.gauges import WATCHED
from proberlib.verdict.causes import unexplained
from proberlib.verdict.findings import Finding, Incident
from proberlib.verdict.observations import Observation

_NOT_PILING = (
    "under the tracer, nothing piled up at one place that would account for {gauge};"
    " if the operation is slow there, raise --max-seconds"
)
_UNSEEN = "{incident}, but the tracer did not see it happen"
_NO_MODULE_CODE = "{incident}, and the tracer saw no module's code at work on that request"
_ONLY_LATER = "{incident}, which shows only once the code that brought it about has returned"
_BY_INCIDENT = {
    Incident.HANG: "{incident}, but the tracer could not find where",
    Incident.UNDEFINED_BEHAVIOR: "{incident}, whose own message gives the line",
    **dict.fromkeys((Incident.STUCK_REQUEST, Incident.BROKEN_REPLY), _NO_MODULE_CODE),
    **dict.fromkeys((Incident.UNANSWERED, Incident.EXHAUSTION, Incident.RETIRING_WORKER), _ONLY_LATER),
    **dict.fromkeys((Incident.OPEN_SOCKETS, Incident.LOCK_HELD), _ONLY_LATER),
}


def why_no_stack(observation: Observation) -> str | None:
    """None if each of its findings has one."""
    with_stacks = [one for one in observation.sightings if one.guilty_stack or one.failure.stack]
    return "; ".join(dict.fromkeys(map(_reason, unexplained(observation.findings, with_stacks)))) or None


def _reason(finding: Finding) -> str:
    if finding.incident:
        return _BY_INCIDENT.get(finding.incident, _UNSEEN).format(incident=finding.incident.words)
    gauge = f"the {finding.process}'s {finding.gauge}"
    is_opaque = finding.gauge in WATCHED and WATCHED[finding.gauge].is_opaque
    if is_opaque and (finding.process == "master" or finding.operation == "faults"):
        return f"{gauge} grew, but Lua and arenas are traced only in a worker in which no call is made to fail"
    return _NOT_PILING.format(gauge=gauge)
