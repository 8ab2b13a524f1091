"""Observations as a trial would hand them back, for the tests of all that comes after one."""

from collections import Counter

from proberlib.trace.stack import Frame, Halt, Leak
from proberlib.verdict.causes import Excuses, Sighting
from proberlib.verdict.coverage import Landing
from proberlib.verdict.decide import Policy, decide
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.findings import ConfPlace, Incident, Key, Label, Occurrence
from proberlib.verdict.observations import BlockRun, Claim, Observation, Quiet, Run, Traffic

GET = Label("get", "/", unit="request")


def own(function, line, offset=0):
    return Frame("foo.so", line * 16 + offset, function, "src/foo.c", line, object_kind="module")


def core(function):
    return Frame("nginx", len(function), function, object_kind="nginx")


def library(function):
    return Frame("lib.so", len(function), function)


IN_MODULE = (own("lookup", 88), own("handler", 131), core("ngx_http_core_content_phase"))
IN_NGINX = (core("ngx_http_finalize_request"), core("ngx_http_core_content_phase"))


def place(name):
    return ConfPlace("example.org", name, "nginx.conf", len(name), 0)


def clean(label=GET, one_in=333, *, target="/", landings=(), **more):
    traffic = Traffic(target, Counter({200: 1000}), 1000, [Landing(at, Counter({200: 1000}), True) for at in landings])
    quiet = Quiet(1000, [Claim(("fds",), label.unit, one_in)])
    return Observation(label, 1000, **{"traffic": traffic, "quiet": quiet, **more})


def doubted(kind=DoubtKind.REFUSED, label=GET, *, target="/", served=0, **more):
    doubt = Doubt(kind, f"it is {kind.name.lower()}", brief="405")
    return Observation(label, 10, **{"doubts": [doubt], "traffic": Traffic(target, served=served), **more})


def leaking(stack=IN_MODULE, label=GET, *, gauge="heap_chunks", process="worker", **more):
    finding = label.growth(Key(process, gauge), 100, 100, ["100 blocks"])
    sightings = [Sighting(Leak("heap block", stack, 8, 128), 8, process, [finding])] if stack else []
    return Observation(label, 100, findings=[finding], sightings=sightings, **more)


def halted(incident=Incident.CRASH, stack=IN_NGINX, label=GET):
    finding = label.occurrence(Occurrence(incident, 1, ["worker 7 exited"]), 1)
    sighting = Sighting(Halt(incident.kind.value, stack, "SIGSEGV", 8), 1, "worker", [finding])
    return Observation(label, 1, 0, [finding], [Doubt(DoubtKind.CUT_SHORT, "it was cut short")], [sighting])


def block(*observations, obstacle=None, line=1):
    doubt = obstacle and Doubt(obstacle, f"it is {obstacle.name.lower()}")
    return BlockRun("t/a.t", line, f"TEST {line}", observations, obstacle=doubt, rerun=f"hunt t/a.t:{line}")


def decided(*observations, accept=(), known=(), policy=(), **run):
    return decide(Run(observations, **run), Policy(Excuses(accept, known), **dict(policy)))
