"""The parts of `variety` that touch no server."""

import gzip
from collections import Counter

import brotli
import pytest
import zstandard

from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import ServerKind
from proberlib.hunting.plan.workload import Base, PathWorkload
from proberlib.hunting.variety import catalogue, plan, suspects
from proberlib.hunting.variety.catalogue import SHAPES
from proberlib.hunting.variety.long_exchanges import Stop, keeps_pace
from proberlib.hunting.variety.shape import DATE, ETAG
from proberlib.traffic.encodings import decoding_error
from proberlib.traffic.request import Request
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.findings import Incident, Key, Label, Occurrence
from proberlib.verdict.observations import NotRun, Observation

BASE = Request("/a/?k=v", headers=(("Range", "bytes=0-0"), ("X-Key", "k")))
WITH_BODY = BASE._replace(method="POST", body=b"mine", headers=(*BASE.headers, ("Content-Type", "a/b")))
ROOT = PathWorkload.of_path("/")
HEAP, FDS = Key("worker", "heap_chunks"), Key("worker", "fds")


def shaped(name, base=BASE):
    return SHAPES[name].applied_to(base, WITH_BODY, {ETAG: '"e"', DATE: "then"})


@pytest.mark.parametrize(
    ("name", "method", "path", "body"),
    [
        ("plain", "GET", "/a/?k=v", b""),
        ("head", "HEAD", "/a/?k=v", b""),
        ("query", "GET", "/a/?k=v&id=1&name=value&q=a+b&callback=f", b""),
        ("path-absent", "GET", "/a/absent.html?k=v", b""),
        ("put", "PUT", "/a/proberlib.txt?k=v", b"mine"),
        ("body-without-type", "POST", "/a/?k=v", b"a=1"),
        ("body-on-get", "GET", "/a/?k=v", b"a=1"),
        ("body-chunked", "POST", "/a/?k=v", b"4\r\nmine\r\n0\r\n\r\n"),
    ],
)
def test_a_shape_changes_only_its_own_part_of_the_base(name, method, path, body):
    request = shaped(name)
    assert (request.method, request.path, request.body, request.header("x-key")) == (method, path, body, "k")


def test_a_header_replaces_that_of_the_base_and_takes_the_validators_of_the_plain_reply():
    assert shaped("if-range").headers == (("X-Key", "k"), ("Range", "bytes=0-1"), ("If-Range", '"e"'))
    assert shaped("copy").header("destination") == "/a/proberlib.txt.copy"


def test_a_method_that_takes_no_body_drops_that_of_the_base():
    request = shaped("head", WITH_BODY)
    assert (request.body, request.header("content-type")) == (b"", None)


def test_every_shape_that_is_sent_as_harmless_has_a_method_that_only_reads():
    steps, _ = plan.steps_for([ROOT], ())
    harmless = [part.shape for step in steps if step.server is ServerKind.VARIED for part in plan.parts_of(step)]
    sent = [*harmless, *(shape.after for shape in harmless if shape.after)]
    assert {shaped(shape.name).method for shape in sent} == {"GET", "HEAD", "OPTIONS", "POST", "PROPFIND"}


def test_a_base_that_deletes_makes_its_variations_changing_ones():
    steps, _ = plan.steps_for([PathWorkload.of_path("/", Base(method="DELETE"))], ["range", "head"])
    by_server = {step.server: [part.shape.name for part in plan.parts_of(step)] for step in steps}
    assert by_server == {ServerKind.VARIED: ["head"], ServerKind.SEALED: ["range"]}


def places(count, kinds):
    return [PathWorkload(name=f"/{n}", path=f"/{n}", likeness=f"kind {n % kinds}") for n in range(count)]


def test_a_few_locations_get_every_shape():
    parts, left_out = plan.shared_out(places(12, 12), catalogue.choose(()))
    assert (len(parts), left_out) == (12 * len(SHAPES), [])


def test_like_locations_take_turns_and_each_kind_meets_every_shape_once():
    parts, left_out = plan.shared_out(places(100, 4), catalogue.choose(()))
    assert set(Counter((part.likeness, part.shape.name) for part in parts).values()) == {1}
    assert (len(parts), len({part.name for part in parts}), len(left_out)) == (4 * len(SHAPES), 100, 1)


def test_the_work_is_bounded_however_many_kinds_there_are():
    parts, (left_out,) = plan.shared_out(places(2000, 2000), catalogue.choose(()))
    assert len(parts) <= 24 * len(SHAPES) and len({part.name for part in parts}) == 2000
    assert {part.shape.name for part in parts} == set(SHAPES) and "1 shape in 84" in left_out.reason


@pytest.mark.parametrize(("name", "horizon"), [("plain", 8000), ("reply-megabytes", 2500)])
def test_only_a_heavy_shape_is_convicted_on_fewer_operations(name, horizon):
    (step,), _ = plan.steps_for([ROOT], [name])
    assert plan.schedule_for(step, 1, HuntOptions(), 4, tour_seconds=0.003).horizon == horizon


class Gauges:
    """Each shape adds its amounts whenever it is sent. Those of `once` do so only the first time."""

    def __init__(self, amounts, once=()):
        self._amounts, self._once, self.totals = dict(amounts), once, Counter({HEAP: 0, FDS: 0})

    def send(self, number):
        self.totals.update(self._amounts.get(number, {}))
        if number in self._once:
            self._amounts[number] = {}

    def look(self):
        return Reading({key: [total] for key, total in self.totals.items()})


class Reading:
    def __init__(self, values):
        self.values = values

    def above(self, other):
        return [key for key in self.values if self.values[key] > other.values[key]]


def test_shapes_that_grow_in_the_same_proportions_are_one_group_and_a_single_rise_is_none():
    amounts = {1: {HEAP: 1, FDS: 2}, 2: {HEAP: 5}, 3: {HEAP: 3, FDS: 6}, 4: {HEAP: 1, FDS: 1}, 5: {FDS: 1}}
    gauges = Gauges(amounts, once={2})
    assert suspects.that_grow(range(7), gauges.send, gauges.look) == [[1, 3], [4], [5]]


@pytest.mark.parametrize(("count", "groups"), [(7, []), (8, [list(range(8))])])
def test_a_rise_that_many_shapes_share_needs_no_second_look(count, groups):
    gauges = Gauges({number: {HEAP: 1} for number in range(count)}, once=range(count))
    assert suspects.that_grow(range(count), gauges.send, gauges.look) == groups


def tried(names, crashing=(), leaking=(), settling=(), may_hide_a_leak=False):
    """What `take` yields, each as the names of its shapes and whether it has findings."""

    def attempt(step):
        present = [part.shape.name for part in plan.parts_of(step)]
        label, findings, groups = Label("variety", way=" ".join(present)), [], []
        is_seeking = step.is_mix and step.seeks_suspects
        growing = [n for n, name in enumerate(present) if name in leaking or (name in settling and is_seeking)]
        if crashed := [number for number, name in enumerate(present) if name in crashing]:
            findings, groups = [label.occurrence(Occurrence(Incident.CRASH, 1, []), 1)], [crashed[:1]]
        elif growing:
            findings, groups = [label.growth(HEAP, 1, 1, [])], [growing]
        return Observation(label, findings=findings, suspects=groups)

    (step,), _ = plan.steps_for([ROOT], names)
    taken = suspects.take(step, attempt, may_hide_a_leak=may_hide_a_leak)
    return [one.reason if isinstance(one, NotRun) else (one.label.way, bool(one.findings)) for one in taken]


FOUR = ["plain", "head", "options", "range"]


def test_a_healthy_mix_is_one_trial():
    assert tried(FOUR) == [("plain head options range", False)]


def test_each_crash_is_taken_out_and_the_rest_is_still_judged():
    assert tried(FOUR, crashing={"head", "range"}) == [("head", True), ("range", True), ("plain options", False)]


def test_one_shape_stands_for_all_that_leak_alike_unless_its_leak_may_be_accepted():
    leaking = {"head", "options", "range"}
    assert tried(FOUR, leaking=leaking) == [("head", True), ("plain", False)]
    assert ("options range", True) in tried(FOUR, leaking=leaking, may_hide_a_leak=True)


def test_growth_that_settles_does_not_acquit_the_rest_of_its_group():
    assert tried(FOUR, settling=FOUR, leaking={"range"}) == [("plain", False), ("head options range", True)]


def test_a_crash_of_the_plain_request_ends_the_shapes_of_its_place():
    assert tried(FOUR, crashing=FOUR) == [("plain", True), "the plain request goes wrong there"]


def test_the_search_ends_after_ten_shapes():
    names = list(SHAPES)[1:15]
    taken = tried(names, crashing=names)
    assert (len(taken), taken[-1]) == (11, "too many other shapes went wrong first")


def scripted(answers, names=FOUR, places=(ROOT,)):
    """The steps that `take` attempts when it gets these answers in turn, and after them only clean ones.

    A step is its shapes, with a star if it seeks no suspects. An answer is a NotRun, or the findings and the suspects.
    """
    answers, attempted = list(answers), []

    def attempt(step):
        shapes = " ".join(part.shape.name for part in plan.parts_of(step))
        attempted.append(shapes if step.seeks_suspects else f"{shapes} *")
        assert len(attempted) < 30
        answer = answers.pop(0) if answers else ([], [])
        return answer if isinstance(answer, NotRun) else Observation(GET, findings=answer[0], suspects=answer[1])

    (step,), _ = plan.steps_for(places, names)
    return attempted, list(suspects.take(step, attempt, may_hide_a_leak=False))


GET = Label("get", "/")
GROWTH, CRASH = GET.growth(HEAP, 1, 1, []), GET.occurrence(Occurrence(Incident.CRASH, 1, []), 1)
CLEAN, ALL = ([], []), " ".join(FOUR)
REPEATS, WAITS = NotRun("variety", reason="they repeat", shapes=()), NotRun("variety", reason="they wait")


@pytest.mark.parametrize(
    ("answers", "attempted", "yielded"),
    [
        pytest.param([([GROWTH], []), ([GROWTH], [])], [ALL, f"{ALL} *"], 1, id="growth-with-no-suspect"),
        pytest.param([([CRASH], [[1], [0]])], [ALL, "head", "plain", f"{ALL} *"], 3, id="a-crash-that-takes-two"),
        pytest.param([([CRASH], [[1]]), WAITS], [ALL, "head", f"{ALL} *"], 2, id="a-suspect-that-cannot-be-sent"),
        pytest.param([([GROWTH], [[1]])], [ALL, "head", "plain options range"], 2, id="one-shape-that-settles"),
        pytest.param(
            [([GROWTH, CRASH], [[2], [1]]), ([CRASH], [])],
            [ALL, "options", "plain head range"],
            2,
            id="the-first-culprit-of-a-crash-is-enough",
        ),
        pytest.param(
            [([GROWTH], [[1], [2]]), ([GROWTH], []), ([GROWTH], [])],
            [ALL, "head", "options", "plain range"],
            3,
            id="each-group-that-grows-is-tried",
        ),
        pytest.param(
            [([GROWTH], [[1, 2, 3]]), ([GROWTH], []), ([GROWTH], [])], [ALL, "head", "plain"], 2, id="the-last-shape"
        ),
        pytest.param(
            [([GROWTH], [[0, 1, 2]])], [ALL, "plain", "head options *", "range"], 3, id="a-group-that-settles"
        ),
        pytest.param([([GROWTH], [[0, 1]]), WAITS], [ALL, "plain", "head *", "options range"], 3, id="a-group-waits"),
        pytest.param([REPEATS], [ALL], 1, id="nothing-to-send-at-all"),
        pytest.param([([CRASH], [[1]]), ([CRASH], []), REPEATS], [ALL, "head", "plain options range"], 1, id="no-rest"),
        pytest.param(
            [([CRASH], [[1]]), ([CRASH], []), WAITS], [ALL, "head", "plain options range"], 2, id="rest-waits"
        ),
    ],
)
def test_what_is_tried_next(answers, attempted, yielded):
    steps, taken = scripted(answers)
    assert (steps, len(taken)) == (attempted, yielded)


def test_a_mix_that_is_clean_names_no_suspects():
    assert scripted([([], [[1]])])[0] == [ALL]


def test_the_ten_trials_are_counted_over_all_rounds():
    names = list(SHAPES)[1:15]
    attempted, _ = scripted([([GROWTH], [[0]]), CLEAN, ([GROWTH], [[number] for number in range(12)])], names)
    assert len([shapes for shapes in attempted if " " not in shapes]) == 10


def test_a_shape_that_crashes_is_not_tried_again_in_other_places():
    attempted, _ = scripted([([CRASH], [[1]]), ([CRASH], [])], ["plain", "head"], places(2, 2))
    assert attempted == ["plain head plain head", "head", "plain plain"]


@pytest.mark.parametrize(
    ("finding", "spoiled"),
    [
        (CRASH, {"/"}),
        (GET.growth(Key("worker", "connections_used"), 1, 1, []), {"/"}),
        (GROWTH, set()),
        (Label("post", "/").occurrence(Occurrence(Incident.CRASH, 1, []), 1), set()),
    ],
)
def test_a_place_is_spoiled_only_if_its_plain_request_fails_or_never_ends(finding, spoiled):
    assert suspects.spoiled_places([Observation(GET, findings=[finding])]) == spoiled


@pytest.mark.parametrize(("can_seal", "server"), [(True, ServerKind.SEALED), (False, ServerKind.VARIED)])
def test_an_invented_body_goes_to_the_sealed_server_if_there_is_one(can_seal, server):
    (step,), _ = plan.steps_for([ROOT], ["json", "body-chunked"], can_seal=can_seal)
    assert step.server is server


@pytest.mark.parametrize(("shape", "doubts"), [(1, [DoubtKind.UNREAD]), (0, [DoubtKind.CUT_SHORT, DoubtKind.UNREAD])])
def test_only_an_incident_of_the_plain_request_cuts_the_measuring_short(shape, doubts):
    seen = [Doubt(DoubtKind.CUT_SHORT, ""), Doubt(DoubtKind.UNREAD, "")]
    (step,), _ = plan.steps_for([ROOT], FOUR)
    answer = Observation(GET, findings=[CRASH], doubts=seen, suspects=[[shape]])
    first = next(suspects.take(step, lambda _: answer, may_hide_a_leak=False))
    assert [doubt.kind for doubt in first.doubts] == doubts


def test_touching_files_counts_as_a_change():
    assert SHAPES["files-touched"].could_change_things(BASE) and not SHAPES["logs-reopened"].could_change_things(BASE)


def test_a_first_rise_that_is_larger_than_the_steady_one_does_not_split_a_group():
    gauges = Gauges({0: {HEAP: 1, FDS: 1}, 1: {HEAP: 1, FDS: 1}})
    extra = [{HEAP: 5}]

    def send(number):
        gauges.send(number)
        if extra:
            gauges.totals.update(extra.pop())

    assert suspects.that_grow([0, 1], send, gauges.look) == [[0, 1]]


@pytest.mark.parametrize(
    ("heaps", "is_growth"),
    [((0, 101, 202), True), ((0, 100, 200), False), ((0, 9000, 9000), False), ((0, 0, 9000), False), ((0, 999), False)],
)
def test_growth_within_a_request_must_keep_pace_from_stop_to_stop(heaps, is_growth):
    assert keeps_pace([Stop(1600 * number, heap) for number, heap in enumerate(heaps)], 3) is is_growth


@pytest.mark.parametrize(
    ("encoding", "compress"), [("gzip", gzip.compress), ("br", brotli.compress), ("zstd", zstandard.compress)]
)
def test_a_body_decodes_only_if_it_is_whole(encoding, compress):
    whole = compress(bytes(range(256)) * 20)
    assert decoding_error(encoding, whole) is None
    assert decoding_error(encoding, whole[:-5]) == "the stream does not end"
    assert decoding_error(encoding, b"\xff not compressed at all")


def test_an_encoding_that_we_do_not_know_is_no_defect():
    assert decoding_error("lzma", b"anything") is None
