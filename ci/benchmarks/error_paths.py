"""How fast and how repeatable the sweeps of failed calls and of upstream misbehaviours are."""

from collections.abc import Iterator

from .figure import Figure
from .runs import hunt, medians

RUNS = 20
_FAULTS = ("--http", "leaky_zone z 1m;", "--op", "faults")


def figures() -> Iterator[Figure]:
    careful = ("--location", "leak careful;", *_FAULTS)
    sites = sum(trial["sites"]["tried"] for trial in hunt(*careful, status=0)["operations"])
    [took] = medians(lambda: hunt(*careful, status=0), rounds=5)
    yield Figure(f"`--op faults` over {sites} sites", f"{took:.1f} s", "40 in under 5 s", sites >= 40 and took < 5)

    planted = ("--location", "leak unchecked; leak unfreed; leak unclosed; leak locked;", *_FAULTS)
    found = [[cause["id"] for cause in hunt(*planted, status=1)["causes"]] for _ in range(RUNS)]
    same = found.count(found[0]) * (len(found[0]) == 4)
    yield Figure("runs that name the same four planted causes", f"{same} of {RUNS}", "all", same == RUNS)

    proxy = ("--location", "proxy_pass http://127.0.0.1:@BACKEND_PORT@;", "--op", "upstream")
    [took] = medians(lambda: hunt(*proxy, status=0), rounds=3)
    yield Figure("`--op upstream` on a plain `proxy_pass`", f"{took:.1f} s", "under 15 s", took < 15)
