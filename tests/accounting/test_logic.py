"""The parts of an account that touch no process."""

import json
from collections import Counter, deque
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from proberlib.accounting import cycle_pieces, graph
from proberlib.accounting.growth import with_enough
from proberlib.accounting.pages import numbers
from proberlib.accounting.parts import MemoryAccount, MemoryPart, PartKind, ProcessAccount
from proberlib.accounting.shared_dicts import by_prefix
from proberlib.probe import spans
from proberlib.probe.spans import Span
from proberlib.report import memory, memory_html

SEEDED = settings(derandomize=True, deadline=None, max_examples=60, database=None)
NODES = 200
nodes = st.integers(0, NODES - 1)


def distances_from(seed, edges, barriers):
    found, pending = {seed: 0}, deque([seed])
    while pending:
        node = pending.popleft()
        for source, target in edges:
            if source == node and target not in found and target not in barriers:
                found[target] = found[node] + 1
                pending.append(target)
    return found


@SEEDED
@given(st.integers(0, 2**32), st.integers(0, 600), st.lists(nodes, min_size=1, max_size=90, unique=True))
@example(seed=1_359_350_666, count=545, owned=[1, 0])
def test_each_node_goes_to_a_nearest_seed_and_no_path_crosses_an_owned_node(seed, count, owned):
    edges = sorted(np.random.default_rng(seed).integers(0, NODES, (count, 2)).tolist())
    links, owners = graph.Links(NODES, count), np.zeros(NODES, np.uint16)
    for part in edges[: count // 2], edges[count // 2 :]:
        links.add(numbers(source for source, _ in part), numbers(target for _, target in part))
    owners[owned] = np.array(owned) + 1
    seeds = owned[: len(owned) * 4 // 5 + 1]
    links.spread(owners, numbers(seeds))

    distances = {seed: distances_from(seed, edges, set(owned)) for seed in seeds}
    for node in set(range(NODES)) - set(owned):
        reaching = {seed + 1: found[node] for seed, found in distances.items() if node in found}
        nearest = [owner for owner, distance in reaching.items() if distance == min(reaching.values())]
        assert owners[node] in (nearest or [0])


def test_a_doubtful_link_is_followed_only_once_all_are_trusted():
    links, owners = graph.Links(4, 3), np.array([1, 0, 0, 0], np.uint16)
    links.add(numbers([0, 1, 2]), numbers([1, 2, 3]), np.array([False, True, False]))
    links.spread(owners, numbers([0]))
    assert owners.tolist() == [1, 1, 0, 0]
    links.spread(owners, links.trust_all())
    assert owners.tolist() == [1, 1, 1, 1]


def test_the_cycle_pool_is_shared_out_but_not_through_the_cycle():
    addresses = numbers(range(1000, 1080, 8))
    #        the cycle   a's conf    b's conf    a's own     the cycle's own
    words = [1064, 0, 1000, 1048, 1000, 0, 7, 7, 7, 7]
    claimants = np.array([1, 2], np.uint16)
    owners = cycle_pieces.owners_of_words(
        addresses, numbers(words), numbers([1016, 1032]), claimants, Span(1000, 1016), 9
    )
    assert owners.tolist() == [9, 9, 1, 1, 2, 2, 1, 1, 9, 9]


some_spans = st.lists(st.tuples(st.integers(0, 40), st.integers(1, 9)).map(lambda pair: Span(pair[0], sum(pair))))


@SEEDED
@given(some_spans, some_spans)
def test_spans_without_others(wanted, holes):
    def covered(several):
        return [address for span in several for address in range(*span)]

    assert covered(spans.without(spans.joined(wanted), holes)) == sorted(set(covered(wanted)) - set(covered(holes)))


def test_keys_are_grouped_by_what_many_share():
    keys = [b"session:%032x" % (number * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128) for number in range(1, 1001)]
    keys += [b"rate:ip:10.%d.0.1" % number for number in range(200)] + [b"user%d" % number for number in range(100)]
    groups = by_prefix([(key, 10) for key in [*keys, b"lone"]])
    assert groups == [(b"session:", 1000, 10000), (b"rate:ip:10.", 200, 2000), (b"user", 100, 1000), (b"", 1, 10)]


def test_only_a_holder_with_enough_blocks_can_have_gained_them():
    assert with_enough(Counter({"few": 40, "many": 1000, "most": 5000}), 1000) == ["most", "many"]


@SEEDED
@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=40))
def test_a_tree_map_gives_each_size_its_share_with_no_overlap(sizes):
    sizes.sort(reverse=True)
    boxes = memory_html.squarified(sizes, memory_html.MAP)
    assert [box.width * box.height for box in boxes] == pytest.approx([4000 * size / sum(sizes) for size in sizes])
    for index, box in enumerate(boxes):
        assert (box.left + box.width <= 100.001, box.top + box.height <= 40.001) == (True, True)
        for other in boxes[:index]:
            is_apart = other.left + other.width <= box.left + 1e-6 or other.top + other.height <= box.top + 1e-6
            assert is_apart


def test_names_stay_text_in_every_output():
    name = '"><script>alert(1)</script>\n\x1b[2J'
    parts = [MemoryPart(PartKind.LUA, name, 1 << 20, 1, "entry", [name]), MemoryPart(PartKind.ZONE, "unused", 0)]
    process = ProcessAccount(7, "retiring", 1 << 20, parts, kept_by=[name], remarks=[name])
    tags = []

    class Tags(HTMLParser):
        def handle_starttag(self, tag, _):
            tags.append(tag)

    Tags().feed(memory_html.render(MemoryAccount([process])))
    assert ("table" in tags, "script" in tags) == (True, False)
    assert [line.isprintable() for line in memory.as_text(process).split("\n")] == [True] * 7
    assert json.loads(memory.as_json(MemoryAccount([process])))["processes"][0]["parts"][0]["name"] == name
